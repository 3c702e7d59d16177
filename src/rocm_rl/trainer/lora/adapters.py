"""Add LoRA adapters to this rank's part of a model, and freeze the model's own weights."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from torch import Tensor, nn

from rocm_rl.config.errors import UsageError
from rocm_rl.config.settings import LoraSettings
from rocm_rl.models.lora.targets import Projection, adapted_projections
from rocm_rl.models.shape import ModelShape
from rocm_rl.trainer.lora.adapter import NOT_ADAPTED, Adapter
from rocm_rl.trainer.lora.names import adapter_key, adapter_rules
from rocm_rl.trainer.mapping import WeightRule
from rocm_rl.trainer.model.gpt import decoder_layers
from rocm_rl.trainer.weights.hf_folder import HfFolder
from rocm_rl.trainer.weights.shards import entries_of, region, shards_of


def _require_grad(module: Any, inputs: Any, embeddings: Tensor) -> Tensor:
    """Make the embeddings need a gradient, or a recomputed layer would give its adapters none."""
    if torch.is_grad_enabled():
        embeddings.requires_grad_()
    return embeddings


class Adapters:
    """All adapters of this rank. Their values are unset until `load` is called."""

    def __init__(
        self,
        chunks: list[Any],
        shape: ModelShape,
        lora: LoraSettings,
        base_rules: list[WeightRule],
        base_weights: HfFolder,
    ) -> None:
        self.rules = adapter_rules(shape, lora)
        self._shape = shape
        self._lora = lora
        self._base_weights = base_weights
        self._base_rule_of = {key: rule for rule in base_rules for key in rule.keys}
        self._config = chunks[0].config
        self._groups = chunks[0].pg_collection

        self.frozen_parameters: list[Tensor] = []
        self._adapters: list[Adapter] = []
        for chunk in chunks:
            chunk.requires_grad_(False)
            self.frozen_parameters += chunk.parameters()
            self._adapters += self._adapt(chunk)

    def _adapt(self, chunk: Any) -> list[Adapter]:
        """Add adapters to the layers of one chunk of the model, and return them."""
        if chunk.pre_process:
            chunk.embedding.register_forward_hook(_require_grad)

        entry_of = {entry.data: entry for entry in entries_of([chunk])}
        layers = decoder_layers([chunk])
        adapters = []
        for projection in adapted_projections(self._shape, self._lora):
            if projection.layer not in layers:
                continue  # it is on another pipeline stage
            linear = layers[projection.layer].get_submodule(projection.module)
            if projection.experts:
                adapter = self._expert_adapter(projection)
            else:
                adapter = self._dense_adapter(projection, shards_of(entry_of[linear.weight]))
            # It must run before any hook that moves tokens.
            linear.register_forward_hook(adapter.hook, prepend=True)
            adapters.append(adapter)
        chunk.adapters = nn.ModuleList(adapters).cuda()
        return adapters

    def _dense_adapter(self, projection: Projection, shards: list[ShardedTensor]) -> Adapter:
        """Return the adapter of a layer whose weight has these shards on this rank."""
        rows = torch.cat([self._rows_of_b(projection, shard) for shard in shards])
        shard = shards[0]
        return Adapter(
            projection,
            self._lora,
            self._config,
            rows=rows,
            columns=region(shard)[1],
            is_column_parallel=shard.local_shape[0] < shard.global_shape[0],
            is_row_parallel=shard.local_shape[1] < shard.global_shape[1],
        )

    def _rows_of_b(self, projection: Projection, shard: ShardedTensor) -> Tensor:
        """Return the row of B for each row of a shard of the base weight.

        The rule that reorders the weight's rows for Megatron is applied to their numbers in B.
        """
        first_row_of = {}
        next_row = 0
        modules = projection.names(self._shape)[0]
        for module, num_rows in zip(modules, projection.parts.values(), strict=True):
            first_row_of[f"{module}.weight"] = next_row
            next_row += num_rows

        rule = self._base_rule_of[shard.key]
        hf_row_numbers = []
        for name in rule.names:
            numbers = torch.arange(self._base_weights.shape_of(name)[0])[:, None]
            if name in first_row_of:
                hf_row_numbers.append(numbers + first_row_of[name])
            else:
                hf_row_numbers.append(torch.full_like(numbers, NOT_ADAPTED))
        row_numbers = rule.to_megatron(*hf_row_numbers)[rule.keys.index(shard.key)]
        return row_numbers[region(shard)[0], 0]

    def _expert_adapter(self, projection: Projection) -> Adapter:
        """Return the adapter of the experts' first or second linear layer."""
        assert self._shape.experts
        width = self._shape.experts.moe_intermediate_size
        local_width = width // self._groups.expt_tp.size()
        start = self._groups.expt_tp.rank() * local_width
        local = slice(start, start + local_width)
        if projection.module.endswith("fc2"):
            rows = torch.arange(self._shape.hidden)
            return Adapter(projection, self._lora, self._config, rows=rows, columns=local)

        # The layer's outputs are this rank's part of the gate, and then of the up projection.
        # B has `width` rows for each of the two that is adapted.
        adapted_modules = list(projection.parts)
        halves = []
        for module in ("mlp.experts.gate_proj", "mlp.experts.up_proj"):
            if module in adapted_modules:
                half = torch.arange(width) + adapted_modules.index(module) * width
            else:
                half = torch.full((width,), NOT_ADAPTED)
            halves.append(half[local])
        rows = torch.cat(halves)
        return Adapter(projection, self._lora, self._config, rows=rows, columns=slice(None))

    def entries(self) -> list[ShardedTensor]:
        """Return a sharded tensor for each A and each B."""
        entries = []
        for adapter in self._adapters:
            for matrix, parameter in adapter.named_parameters():
                entries.append(self._entry(adapter_key(adapter.projection, matrix), parameter))
        return entries

    def _entry(self, key: str, parameter: Any) -> ShardedTensor:
        groups = self._groups
        if parameter.allreduce:
            replica_id = (0, groups.tp.rank(), groups.dp_cp.rank())
            return ShardedTensor.from_rank_offsets(key, parameter, replica_id=replica_id)
        expert_shard = (0, groups.ep.rank(), groups.ep.size())  # the axis, the part, the parts
        replica_id = (0, groups.expt_tp.rank(), groups.expt_dp.rank())
        return ShardedTensor.from_rank_offsets(key, parameter, expert_shard, replica_id=replica_id)

    @torch.no_grad()
    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Set the adapters from full tensors, given by the trainer's keys."""
        entry_of = {entry.key: entry for entry in self.entries()}
        for key, tensor in tensors:
            if key not in entry_of:
                continue
            entry = entry_of[key]
            if tensor.shape != entry.global_shape:
                raise UsageError(
                    f"The adapter is another model's: {key} has the shape {tuple(tensor.shape)}."
                )
            entry.data.copy_(tensor[region(entry)])

    def sum_gradients(self, ddp: Any) -> None:
        """Sum the gradients over the tensor-parallel ranks. DDP's buffers hold only adapters."""
        if self._groups.tp.size() > 1:
            for buffer in ddp.buffers:
                dist.all_reduce(buffer.grad_data, group=self._groups.tp)
        if self._groups.expt_tp.size() > 1:
            for buffer in ddp.expert_parallel_buffers:
                dist.all_reduce(buffer.grad_data, group=self._groups.expt_tp)

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """Make the model compute as its base model does."""
        for adapter in self._adapters:
            adapter.enabled = False
        try:
            yield
        finally:
            for adapter in self._adapters:
                adapter.enabled = True
