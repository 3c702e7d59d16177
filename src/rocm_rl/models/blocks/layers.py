"""Which blocks each layer of a model is made of."""

from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property, lru_cache

from rocm_rl.models.blocks.attention import GroupedQuerySpec
from rocm_rl.models.blocks.base import (
    AttentionSpec,
    BlockSpec,
    LoraTarget,
    MlpSpec,
    SoftmaxAttentionSpec,
    TensorSizes,
    with_prefix,
)
from rocm_rl.models.blocks.delta_net import DeltaNetSpec
from rocm_rl.models.blocks.latent import LatentAttentionSpec
from rocm_rl.models.blocks.mlp import DenseMlpSpec
from rocm_rl.models.blocks.moe import STACKED_GATE_UP, MoeSpec
from rocm_rl.models.blocks.mtp import MtpSpec
from rocm_rl.models.shape import ModelShape

INPUT_NORMS = ("input_layernorm", "post_attention_layernorm")
SANDWICH_NORMS = ("post_self_attn_layernorm", "post_mlp_layernorm")


@dataclass(frozen=True)
class LayerSpec:
    """One decoder layer: its norms, an attention block and an MLP block."""

    shape: ModelShape
    index: int
    prefix: str  # the start of its tensors' published names
    attention: AttentionSpec
    mlp: MlpSpec
    mtp: MtpSpec | None  # set if it is the decoder layer of an MTP layer

    @property
    def norms(self) -> tuple[str, ...]:
        if self.shape.traits.sandwich_norms:
            return INPUT_NORMS + SANDWICH_NORMS
        return INPUT_NORMS

    @property
    def parameters(self) -> int:
        total = len(self.norms) * self.shape.hidden
        total += self.attention.parameters + self.mlp.parameters
        if self.mtp:
            total += self.mtp.parameters
        return total

    def tensor_sizes(self) -> TensorSizes:
        """Return the full published name and the size of each tensor."""
        sizes: TensorSizes = {f"{norm}.weight": (self.shape.hidden,) for norm in self.norms}
        sizes |= self.attention.tensor_sizes()
        sizes |= self.mlp.tensor_sizes()
        sizes = with_prefix(self.prefix, sizes)
        if self.mtp:
            return self.mtp.tensor_sizes() | sizes
        return sizes

    def saved_activations(self, tp: int, cp: int, hidden_on_rank: float) -> float:
        """Return the values per token that the layer keeps for its backward pass.

        `hidden_on_rank` is the hidden size, divided by `tp` under sequence parallelism.
        """
        # Each norm keeps its input, and so do the two blocks.
        inputs = (len(self.norms) + 2) * hidden_on_rank
        attention = self.attention.saved_activations(tp, cp)
        mlp = self.mlp.saved_activations(tp, cp)
        return inputs + attention + mlp

    def lora_targets(self) -> list[LoraTarget]:
        return self.attention.lora_targets() + self.mlp.lora_targets()


class ModelBlocks:
    """The blocks of one model. Ask it, and do not branch on the kind of layer.

    `stored` has the names of a checkpoint's tensors, which show where experts are stacked. Only
    tensor names and weight rules depend on it.
    """

    def __init__(self, shape: ModelShape, stored: Container[str] = ()) -> None:
        self.shape = shape
        self.stored = stored

        self.attention: SoftmaxAttentionSpec
        if shape.latent:
            self.attention = LatentAttentionSpec(shape, shape.latent)
        else:
            self.attention = GroupedQuerySpec(shape)
        self._delta_net = DeltaNetSpec(shape, shape.delta_net) if shape.delta_net else None
        self._dense_mlp = DenseMlpSpec(shape, shape.ffn)
        self._moe = MoeSpec(shape, shape.experts) if shape.experts else None
        # The MLP of most layers.
        self.mlp: MlpSpec = self._moe or self._dense_mlp
        self.mtp = MtpSpec(shape)

    @property
    def kinds(self) -> list[BlockSpec]:
        """One spec for each kind of block that the model's config describes."""
        blocks = (self.attention, self._dense_mlp, self._delta_net, self._moe)
        return [block for block in blocks if block]

    @cached_property
    def layers(self) -> list[LayerSpec]:
        """The decoder's layers, without the MTP layers."""
        return [self.layer(index) for index in range(self.shape.layers)]

    @property
    def mtp_layers(self) -> list[LayerSpec]:
        first = self.shape.layers
        return [self.layer(first + number) for number in range(self.shape.mtp_layers)]

    def layer(self, index: int) -> LayerSpec:
        """Return a layer. Indices past the decoder's last layer are MTP layers."""
        shape = self.shape
        mtp = self.mtp if index >= shape.layers else None
        prefix = mtp.decoder_prefix if mtp else f"{shape.trunk}layers.{index}."
        return LayerSpec(
            shape=shape,
            index=index,
            prefix=prefix,
            attention=self._attention_of(index),
            mlp=self._mlp_of(index, prefix),
            mtp=mtp,
        )

    def _attention_of(self, index: int) -> AttentionSpec:
        if self._delta_net and index in self.shape.linear_layers:
            return self._delta_net
        return self.attention

    def _mlp_of(self, index: int, prefix: str) -> MlpSpec:
        if not (self._moe and self.shape.has_experts(index)):
            return self._dense_mlp
        if prefix + STACKED_GATE_UP in self.stored:
            return MoeSpec(self.shape, self._moe.experts, is_stacked=True)
        return self._moe

    @property
    def has_recurrent_state(self) -> bool:
        return self._delta_net is not None

    @property
    def needs_sequence_parallel(self) -> bool:
        """Whether gradients are wrong under tensor parallelism without sequence parallelism."""
        return any(block.needs_sequence_parallel for block in self.kinds)

    def tp_split_sizes(self) -> dict[str, int]:
        """Return the blocks' sizes that the trainer's tensor-parallel size must divide."""
        sizes: dict[str, int] = {}
        for block in self.kinds:
            sizes |= block.tp_split_sizes()
        return sizes


@lru_cache(maxsize=32)
def blocks_of(shape: ModelShape) -> ModelBlocks:
    """Return a shared `ModelBlocks`, for code that the layout search runs thousands of times."""
    return ModelBlocks(shape)
