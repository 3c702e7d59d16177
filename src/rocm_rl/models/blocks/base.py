"""What every block spec answers.

Activation and KV cache sizes are numbers of values per token on one rank, not bytes. `tp` and `cp`
are the tensor-parallel and context-parallel sizes.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from math import lcm, prod

from rocm_rl.models.shape import Config, ModelShape

TensorSizes = dict[str, tuple[int, ...]]


def with_prefix(prefix: str, sizes: TensorSizes) -> TensorSizes:
    return {prefix + name: size for name, size in sizes.items()}


def count_values(sizes: TensorSizes) -> int:
    return sum(prod(size) for size in sizes.values())


@dataclass(frozen=True)
class LoraTarget:
    """A linear layer of Megatron's that can have an adapter. Names are relative to the layer."""

    module: str  # Megatron's name
    inputs: int
    parts: dict[str, int]  # the Hugging Face modules that it fuses, and the outputs of each
    experts: int = 0  # the number of routed experts, if each of them has this linear layer


@dataclass(frozen=True)
class MiniatureSplits:
    """The parallel sizes that a miniature must allow."""

    tp: int
    ep: int
    engine_tp: int

    @property
    def heads(self) -> int:
        """The miniature's number of attention heads."""
        return lcm(4, self.tp)


class BlockSpec(ABC):
    """One kind of block, at the sizes of one model."""

    # Whether its gradients are wrong under tensor parallelism without sequence parallelism.
    needs_sequence_parallel = False
    # The fewest layers with which a miniature shows every layout of this block.
    miniature_layers = 2

    def __init__(self, shape: ModelShape) -> None:
        self.shape = shape

    @abstractmethod
    def tensor_sizes(self) -> TensorSizes:
        """Return the published name and size of each tensor. Names are relative to the layer."""

    @cached_property
    def parameters(self) -> int:
        return count_values(self.tensor_sizes())

    @abstractmethod
    def saved_activations(self, tp: int, cp: int) -> float:
        """Return the values per token that the block keeps for its backward pass."""

    @abstractmethod
    def lora_targets(self) -> list[LoraTarget]:
        """Return the linear layers that can have an adapter."""

    @abstractmethod
    def miniature_sizes(self, splits: MiniatureSplits) -> dict[str, int]:
        """Return the block's sizes in a miniature, by their keys in `config.json`.

        A size that selects a kernel, such as that of a head, must stay as in the real model.
        """

    def tp_split_sizes(self) -> dict[str, int]:
        """Return the sizes that `tp` must divide, by the names that messages give them."""
        return {}


class AttentionSpec(BlockSpec):
    """The block that mixes a layer's tokens. By default it costs nothing as the context grows."""

    def multiply_adds_per_token_pair(self) -> int:
        """Return the factor of length squared in the multiply-adds of a forward pass."""
        return 0

    def saved_by_sdpa(self, tp: int, cp: int) -> float:
        """Return the further values per token that are kept if the kernel is torch's SDPA."""
        return 0

    def kv_cache_width(self, tp: int, config: Config) -> int:
        """Return the values per token in the KV cache of one engine rank."""
        return 0

    def recurrent_state_bytes(self) -> int:
        """Return the size of one request's recurrent state, over all of an engine's ranks."""
        return 0

    def untrained_parameters(self, config: Config) -> int:
        """Return the parameters that a checkpoint stores for the block, but the trainer lacks."""
        return 0


class SoftmaxAttentionSpec(AttentionSpec):
    """Causal attention over all earlier tokens. The sizes are those that the kernel sees."""

    kv_heads: int
    key_dim: int
    value_dim: int
    supports_fast_decode: bool  # whether the decode kernel of --fast-engine can run it

    def multiply_adds_per_token_pair(self) -> int:
        # There are two matrix products, and the causal mask skips half of each.
        return self.shape.heads * (self.key_dim + self.value_dim) // 2

    def saved_by_sdpa(self, tp: int, cp: int) -> float:
        """SDPA keeps keys and values for every query head. Values are padded to the keys' size."""
        heads = self.shape.heads
        if cp > 1:
            # Each of a rank's two chunks keeps all earlier keys.
            return (cp + 1) * heads * 2 * self.key_dim / tp
        # It also keeps a second copy of the output.
        return heads * 3 * self.key_dim / tp

    def tp_split_sizes(self) -> dict[str, int]:
        return {"attention heads": self.shape.heads, "KV heads": self.shape.kv_heads}


class MlpSpec(BlockSpec):
    """The block that transforms each token by itself."""

    active_width: int  # that of a dense MLP with the same FLOPs
    prefill_width: int  # the widest intermediate result per token, in an engine's prefill
    expert_parameters = 0  # of the routed experts, which expert parallelism splits
    unused_parameters: float = 0  # those that any one token does not meet
