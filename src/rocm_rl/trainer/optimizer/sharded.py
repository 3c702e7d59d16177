"""Megatron's distributed optimizer around our Adam, with the schedule and gradient clipping."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.mapping import is_main_replica
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from rocm_rl.config.errors import StepRefused
from rocm_rl.config.settings import OptimizerSettings
from rocm_rl.trainer.optimizer.adam import Adam
from rocm_rl.trainer.optimizer.state_format import STATE_NAMES, convert, encode
from rocm_rl.trainer.weights.shards import Entry

# Each parameter's entry, with its master weight and moments on the host, in the parameter's shape.
HostState = list[tuple[Entry, dict[str, Tensor]]]


def learning_rate(settings: OptimizerSettings, step: int, total_steps: int) -> float:
    """Return the learning rate of a step, counted from 0."""
    warmup_steps = settings.lr_warmup_iters or round(settings.lr_warmup_fraction * total_steps)
    if step < warmup_steps:
        return settings.lr * (step + 1) / warmup_steps

    decay_steps = max(1, total_steps - warmup_steps)
    progress = min(1, (step - warmup_steps) / decay_steps)
    factors = {
        "constant": 1,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }
    factor = factors[settings.lr_decay_style]
    return settings.lr * factor + settings.min_lr * (1 - factor)


def empty_host_state(entry: Entry, dtypes: dict[str, torch.dtype]) -> dict[str, Tensor]:
    """Return an uninitialized tensor for each state of a parameter, in the parameter's shape."""
    return {name: torch.empty(entry.data.shape, dtype=dtypes[name]) for name in STATE_NAMES}


@dataclass(frozen=True)
class ParameterState:
    """This rank's part of the optimizer state of one parameter."""

    entry: Entry
    dp_group: dist.ProcessGroup  # the ranks among which the state is split
    span: slice  # of the flattened parameter
    tensors: dict[str, Tensor]  # by the state's name. It is empty if this rank has no part


def _shards_by_parameter(optimizer: Any) -> dict[Tensor, Tensor]:
    """Return this rank's flat shard of each parameter that it has a part of."""
    parameters = chain(*optimizer.model_float16_groups, *optimizer.model_fp32_groups)
    shards = chain(*optimizer.shard_float16_groups, *optimizer.shard_fp32_groups)
    return dict(zip(parameters, shards, strict=True))


def _span_of(optimizer: Any, parameter: Tensor) -> slice:
    """Return where this rank's shard lies in the flattened parameter."""
    shard_range = optimizer._get_model_param_range_map(parameter)["param"]
    return slice(shard_range.start, shard_range.end)


class ShardedOptimizer:
    """The optimizer of one model, with its state split among the data-parallel ranks."""

    def __init__(
        self,
        ddp_chunks: list[Any],
        settings: OptimizerSettings,
        total_steps: int,
        disk_folder: Path | None = None,
    ) -> None:
        self.ddp_chunks = ddp_chunks
        self.settings = settings
        self.total_steps = total_steps
        self.steps = 0

        model_config = ddp_chunks[0].config
        config = OptimizerConfig(
            lr=settings.lr,
            bf16=model_config.bf16,
            params_dtype=model_config.params_dtype,
            use_distributed_optimizer=True,
        )
        # In this mode Megatron keeps no master weights, and gives its inner optimizer the model's
        # own shards.
        config.use_precision_aware_optimizer_no_fp8_or_ds_fp8 = True
        with torch.no_grad():  # fp32 shards must be leaves
            self._chained = get_megatron_optimizer(config, ddp_chunks)

        # Megatron has one optimizer for the dense parameters, and one for the experts'.
        self._optimizers = [
            optimizer
            for optimizer in self._chained.chained_optimizers
            if not optimizer.is_stub_optimizer
        ]
        for optimizer in self._optimizers:
            offsets = {
                shard: _span_of(optimizer, parameter).start
                for parameter, shard in _shards_by_parameter(optimizer).items()
            }
            param_groups = optimizer.optimizer.param_groups
            optimizer.optimizer = Adam(param_groups, settings, disk_folder, offsets)
        self._adams: list[Adam] = [optimizer.optimizer for optimizer in self._optimizers]

    def step(self) -> tuple[float, float]:
        """Update the weights. Return the gradient norm before clipping, and the learning rate."""
        norm = self.grad_norm()
        if not math.isfinite(norm):
            raise StepRefused(
                f"The gradient norm is {norm} at step {self.steps}. The weights were not changed."
            )
        lr = learning_rate(self.settings, self.steps, self.total_steps)
        max_norm = self.settings.clip_grad
        grad_scale = max_norm / (norm + 1e-6) if 0 < max_norm < norm else 1.0
        for adam in self._adams:
            adam.lr = lr
            adam.steps = self.steps
            adam.grad_scale = grad_scale
        self.wait_for_weights()
        self._chained.step_with_ready_grads()
        for ddp in self.ddp_chunks:
            ddp.start_weight_gather()
        self.steps += 1
        return norm, lr

    def wait_for_weights(self) -> None:
        """Finish the gather that --overlap-param-gather has left running after a step.

        A forward pass waits by itself. All else that reads or writes the weights must call this.
        """
        for ddp in self.ddp_chunks:
            ddp.wait_for_weights()

    def grad_norm(self) -> float:
        """Return the norm of the gradients on all ranks. This is collective."""
        self._chained.prepare_grads()
        return float(self._chained.get_grad_norm())

    def state_tensors(self) -> list[Tensor]:
        """Return all master weights and moments of this rank."""
        tensors: list[Tensor] = []
        for adam in self._adams:
            for state in adam.state.values():
                tensors += state.values()
        return tensors

    def restore_weights(self) -> None:
        """Rebuild the model's weights from the master weights. This is collective."""
        for adam in self._adams:
            adam.restore_weights()
        for ddp in self.ddp_chunks:
            ddp.start_param_sync(force_sync=True)

    def reset_master_weights(self, entries: list[Entry]) -> None:
        """Set the master weights to the model's weights."""
        for state in self.local_states(entries):
            weights = state.entry.data.detach().view(-1)[state.span]
            encode("param", weights.float(), state.tensors["param"])

    def _all_states(self, entries: list[Entry]) -> Iterator[ParameterState]:
        """Yield a state for every parameter, in the same order on all data-parallel ranks."""
        entry_of = {entry.data: entry for entry in entries}
        for optimizer in self._optimizers:
            shard_of = _shards_by_parameter(optimizer)
            parameters = chain.from_iterable(buffer.param_index_map for buffer in optimizer.buffers)
            for parameter in parameters:
                span = slice(0)
                tensors = {}
                if parameter in shard_of:
                    span = _span_of(optimizer, parameter)
                    tensors = optimizer.optimizer.state[shard_of[parameter]]
                dp_group = optimizer.data_parallel_group
                yield ParameterState(entry_of[parameter], dp_group, span, tensors)

    def local_states(self, entries: list[Entry]) -> list[ParameterState]:
        """Return the state of each parameter that this rank has a part of."""
        return [state for state in self._all_states(entries) if state.tensors]

    def gather_to_host(self, entries: list[Entry], dtypes: dict[str, torch.dtype]) -> HostState:
        """Join each parameter's state from the data-parallel ranks. This is collective.

        Only a parameter's main replica gets values. The others get memory that is never touched.
        """
        host_state: HostState = []
        for state in self._all_states(entries):
            parameter = state.entry.data
            host_tensors = empty_host_state(state.entry, dtypes)
            for name, host_tensor in host_tensors.items():
                full = torch.zeros(parameter.numel(), dtype=dtypes[name], device=parameter.device)
                if state.tensors:
                    convert(name, state.tensors[name], full[state.span])
                # Each byte is zero on all ranks but one, so the sum is exact.
                dist.all_reduce(full.view(torch.uint8), group=state.dp_group)
                if is_main_replica(state.entry.replica_id):
                    host_tensor.view(-1).copy_(full)
            host_state.append((state.entry, host_tensors))
        return host_state

    def gather_gradients(self, entries: list[Entry]) -> list[tuple[Entry, Tensor]]:
        """Join each parameter's gradient from the data-parallel ranks. This is collective.

        After a backward pass, a rank has the reduced gradient of its own span only.
        """
        gradients = []
        for state in self._all_states(entries):
            parameter = state.entry.data
            full = torch.zeros(parameter.shape, device=parameter.device)
            full.view(-1)[state.span] = parameter.main_grad.view(-1)[state.span]
            dist.all_reduce(full, group=state.dp_group)
            gradients.append((state.entry, full))
        return gradients

    def counted_squared_norms(self, entries: list[Entry]) -> dict[str, float]:
        """Return, by key, the squared norm of each gradient that this rank adds to `grad_norm`."""
        counted_by_address = {}
        for optimizer in self._optimizers:
            for grad in optimizer.get_main_grads_for_grad_norm():
                counted_by_address[grad.data_ptr()] = grad

        squared_norms: dict[str, float] = defaultdict(float)
        for state in self.local_states(entries):
            address = state.entry.data.main_grad.view(-1)[state.span].data_ptr()
            if address in counted_by_address:
                grad = counted_by_address[address]
                squared_norms[state.entry.key] += float(grad.float().square().sum())
        return squared_norms
