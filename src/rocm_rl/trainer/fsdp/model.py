"""One of the job's models, with its weights sharded over the ranks."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch._inductor
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.utils.checkpoint import checkpoint
from torch.utils.hooks import RemovableHandle

from rocm_rl.config.settings import Settings
from rocm_rl.models import pretrained
from rocm_rl.models.shape import Config, shape_of
from rocm_rl.plan.trainer_memory import chunk_logits
from rocm_rl.trainer import value_head
from rocm_rl.trainer.fsdp import attention, lora
from rocm_rl.trainer.fsdp.head import ChunkedHead, OwnHead
from rocm_rl.trainer.fsdp.images import ImageInputs, prepare_tower
from rocm_rl.trainer.microbatch import MicroBatch, Predictions, TokenLayout
from rocm_rl.trainer.model.config import DTYPES
from rocm_rl.trainer.record import MicroBatches, TrainingRecord

# A layer is compiled for each role and kind of pass. Past its limit, torch would run it uncompiled.
COMPILED_VARIANTS = 32
LENGTH_DEPENDENT_FUSION = "triton.mix_order_reduction"

Result = TypeVar("Result")
# It takes a micro-batch and its final hidden states, and returns the loss and a result.
LastStage = Callable[[MicroBatch, Tensor], tuple[Tensor, Result]]


class _ZeroGradients(torch.autograd.Function):
    """Passes a tensor through, and gives some parameters a gradient of zero.

    FSDP reduces only the gradients that exist. An expert or a vision tower that only some ranks
    have used would leave the ranks with different collectives.
    """

    @staticmethod
    def forward(ctx: Any, passed: Tensor, *parameters: Tensor) -> Tensor:
        ctx.zeros = [weight.new_zeros(()).expand_as(weight) for weight in parameters]
        return passed.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients[0], *ctx.zeros


def _with_zero_gradients(tensor: Tensor, parameters: Iterable[Tensor]) -> Tensor:
    if dist.get_world_size() == 1 or not torch.is_grad_enabled():
        return tensor
    return _ZeroGradients.apply(tensor, *(weight for weight in parameters if weight.requires_grad))


def _give_layer_gradients(layer: nn.Module, inputs: Any, output: Any) -> Any:
    if isinstance(output, Tensor):
        return _with_zero_gradients(output, layer.parameters())
    return _with_zero_gradients(output[0], layer.parameters()), *output[1:]


def _compile(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a layer's forward pass, so that one graph serves micro-batches of every length."""
    torch._dynamo.config.cache_size_limit = COMPILED_VARIANTS
    # Otherwise each norm's epsilon would reach its kernel as a tensor on the host.
    torch._dynamo.config.specialize_float = True
    # From torch 2.10 on, this fusion holds only above certain lengths, and recompiles below each.
    options: dict[str, Any] = {}
    if LENGTH_DEPENDENT_FUSION in torch._inductor.list_options():
        options[LENGTH_DEPENDENT_FUSION] = False
    return torch.compile(forward, dynamic=True, options=options)


def _split_for_padding(records: list[TrainingRecord], budget: int) -> MicroBatches:
    """Cut a micro-batch that was filled for packing, so that each part fits with its padding."""
    parts: MicroBatches = [[records[0]]]
    for record in records[1:]:
        longest = max(len(other.tokens) for other in [*parts[-1], record])
        if longest * (len(parts[-1]) + 1) <= budget:
            parts[-1].append(record)
        else:
            parts.append([record])
    return parts


class ShardedModel(nn.Module):
    """transformers' model under FSDP. Every method is collective.

    Each of the decoder's layers is gathered on its own. This module is FSDP's root, which holds
    the rest: the embedding, the head and any vision tower. The model stays in evaluation mode, so
    it has no dropout, just as in an engine.
    """

    def __init__(
        self, settings: Settings, folder: Path, config: Config, mesh: DeviceMesh, role: str
    ) -> None:
        """Allocate the shards. `weights.load_weights` fills them.

        Of the roles, the actor and the critic train.
        """
        super().__init__()
        self.settings = settings
        self.mesh = mesh
        self.role = role
        self.is_trained = role in ("actor", "critic")
        self.has_adapters = self.is_trained and settings.lora.lora_rank > 0
        self.device = torch.empty(0, device=mesh.device_type).device
        self.dtype = DTYPES[settings.model.dtype]
        self.shape = shape_of(config)
        self.pg_collection = ProcessGroupCollection.use_mpu_process_groups(["cp"])
        self.passes_run = 0

        trusts_code = settings.fsdp.trust_remote_code
        self.config = pretrained.parse_config(folder, config, trusts_code)
        with torch.device("meta"):
            self.hf = pretrained.new_model(self.config, self.dtype, trusts_code)
            self.hf.requires_grad_(False)
            self.add_new_parameters(self.hf)
        if self.is_trained:
            self._choose_trained_parameters()
        self.images = None
        if settings.images.use_images:
            self.images = ImageInputs(folder, settings.images)
            prepare_tower(self.hf, trains=role == "actor" and settings.images.train_vision_tower)
        self.layers: list[Any] = list(pretrained.layers_of(self.hf))
        self._shard()

        # The trials may change these, and may compile the layers.
        self.packs = False
        self.chunk_logits = chunk_logits(settings, self.shape)
        self.head: ChunkedHead | OwnHead = ChunkedHead(self.hf, self.chunk_logits)
        self.wrap_layers(compiled=False)

    def add_new_parameters(self, hf_model: Any) -> None:
        """Give transformers' model what this role trains, and no folder holds."""
        if self.has_adapters:
            lora.add_adapters(hf_model, self.settings.lora)
        if self.role == "critic":
            hidden_size = hf_model.get_output_embeddings().weight.shape[1]
            head = value_head.ValueHead(hidden_size, self.dtype, self.settings.layers.seed)
            hf_model.add_module(value_head.NAME, head)

    def _choose_trained_parameters(self) -> None:
        """Train the text model, whose shards are then the master weights. Towers stay frozen."""
        if not self.has_adapters:
            self.hf.get_decoder().requires_grad_(True)
            if self.role == "actor":
                self.hf.get_output_embeddings().requires_grad_(True)
        for parameter in self.hf.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()

    def _shard(self) -> None:
        offloads = self.settings.fsdp.fsdp_cpu_offload and self.device.type != "cpu"
        # With copies of the model, FSDP keeps a second set of gradients through a backward pass.
        has_copies = self.mesh["replicate"].size() > 1
        options: dict[str, Any] = {
            "mesh": self.mesh if has_copies else self.mesh["shard"],
            "mp_policy": MixedPrecisionPolicy(
                param_dtype=self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
            ),
            "offload_policy": CPUOffloadPolicy() if offloads else OffloadPolicy(),
        }
        # A rank that holds all of the weights anyway gains little by freeing them between passes.
        is_split = offloads or self.mesh["shard"].size() > 1
        for layer in self.layers:
            layer.register_forward_hook(_give_layer_gradients)
            fully_shard(layer, reshard_after_forward=is_split, **options)
        fully_shard(self, reshard_after_forward=False, **options)
        for unit in self._units():
            # Tokens carry their own weights, so the ranks' gradients are summed.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            unit.set_reshard_after_backward(is_split)
        self.to_empty(device="cpu" if offloads else self.device)

    def _units(self) -> list[Any]:
        return [self, *self.layers]

    def wrap_layers(self, compiled: bool) -> None:
        """Make the layers recompute as the flags say. torch can also fuse their small kernels."""
        flags = self.settings.layers
        for index, layer in enumerate(self.layers):
            vars(layer).pop("forward", None)  # an earlier call's wrapper
            forward = _compile(layer.forward) if compiled else layer.forward
            is_chosen = flags.recompute_method == "uniform" or index < flags.recompute_num_layers
            if flags.recompute_granularity == "full" and is_chosen:
                forward = partial(checkpoint, forward, use_reentrant=False)
            layer.forward = forward

    def use_attention(self, name: str) -> None:
        """Give the decoder one of transformers' attention functions. A tower keeps its own."""
        self.hf.get_decoder().config._attn_implementation = name

    def hook_embedding(self, hook: Callable[..., Any]) -> RemovableHandle:
        return self.hf.get_input_embeddings().register_forward_hook(hook)

    # Passes

    def forward(self, batch: MicroBatch, last_stage: LastStage[Result]) -> tuple[Tensor, Result]:
        """Run the trunk and the last stage. The head's weights are gathered only in this call.

        A packed batch is one row, whose positions restart with each record. Otherwise each record
        has a row that is padded at its end, where causal layers cannot see it, so there is no mask.
        """
        rows, width = batch.input_ids.shape
        lengths = batch.packing.lengths if batch.packing else [width] * rows
        backend = self.settings.layers.attention_backend
        self.sequences = attention.set_sequences(lengths, self.device, backend)
        inputs = {"input_ids": batch.input_ids, "position_ids": batch.positions}
        if self.images:
            inputs |= self.images(self.hf, batch)
        output = pretrained.trunk_of(self.hf)(**inputs, use_cache=False)
        self.output_class = type(output)

        loss, result = last_stage(batch, output.last_hidden_state.transpose(0, 1))
        return _with_zero_gradients(loss, self._parameters_outside_layers()), result

    def _parameters_outside_layers(self) -> Iterator[Tensor]:
        in_layers = {weight for layer in self.layers for weight in layer.parameters()}
        yield from (weight for weight in self.parameters() if weight not in in_layers)

    def run(self, batches: MicroBatches, last_stage: LastStage[Result]) -> list[Result]:
        """Run forward passes, and backward passes too unless gradients are disabled.

        The results are in the order of the records. Gradients add up, already reduced.
        """
        passes, fillers = self._passes(batches)
        if self.has_adapters:
            lora.set_dropout(self.hf, enabled=torch.is_grad_enabled())
        layout = TokenLayout(packed=self.packs, tp=1, cp=1, cp_rank=0, device=self.device)
        results = []
        for number, records in enumerate(passes + fillers):
            self.passes_run += 1
            loss, result = self(MicroBatch(records, layout), last_stage)
            if number < len(passes):
                results.append(result)
            else:
                loss = loss * 0
            if torch.is_grad_enabled():
                loss.backward()
        self.free_gathered_weights()
        return results

    def _passes(self, batches: MicroBatches) -> tuple[MicroBatches, MicroBatches]:
        """Return the micro-batches to run, and fillers that give all ranks equally many."""
        batching = self.settings.batching
        was_filled_for_packing = batching.use_dynamic_batch_size and batching.qkv_format == "thd"
        if self.packs or not was_filled_for_packing or not batches:
            return batches, []
        budget = batching.max_tokens_per_gpu or 0
        passes = [part for records in batches for part in _split_for_padding(records, budget)]
        most_passes = torch.tensor(len(passes))
        dist.all_reduce(most_passes, dist.ReduceOp.MAX)
        filler = passes[-1][-1:]
        return passes, [filler] * (int(most_passes) - len(passes))

    def free_gathered_weights(self) -> None:
        """Leave only the shards. Weights that stayed gathered would miss the next step."""
        for unit in self._units():
            unit.reshard()

    def recover(self) -> None:
        """Make FSDP forget a pass that has raised, as the end of a backward pass does."""
        fully_shard.state(self)._root_post_backward_final_callback()  # type: ignore[attr-defined]
        self.free_gathered_weights()

    # What a loss asks of its model

    def log_probs(
        self, hidden: Tensor, predictions: Predictions, temperature: Tensor | float
    ) -> tuple[Tensor, Tensor]:
        """Return the log-prob of each predicted token, and the entropy at its position."""
        rows = hidden.flatten(0, 1)[predictions.rows]
        return self.head.log_probs(rows, predictions.targets, temperature)

    def candidate_log_probs(
        self, hidden: Tensor, predictions: Predictions, candidates: Tensor
    ) -> Tensor:
        """Return the log-probs, at temperature 1, of several tokens at each predicted position."""
        return self.head.candidate_log_probs(hidden.flatten(0, 1)[predictions.rows], candidates)
