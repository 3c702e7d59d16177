"""AdamW over the shards of Megatron's distributed optimizer, with its state on the GPU or the host.

Megatron would pick one of three Adams, by what is installed. Their states differ, and the one that
offloads cannot be resumed and ignores 16-bit moments. So this one is used everywhere.

The arithmetic is torch's fused kernel, and always runs on the GPU. State on the host passes through
the GPU in pieces, which is several times faster than updating it on the host's cores.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from rocm_rl.config.settings import OptimizerSettings
from rocm_rl.trainer.model.config import DTYPES
from rocm_rl.trainer.optimizer import host_memory
from rocm_rl.trainer.optimizer.rounding import RoundingNoise
from rocm_rl.trainer.optimizer.state_format import STATE_NAMES, decode, encode
from rocm_rl.trainer.weights.shards import in_buckets

PIECE_SIZE = 1 << 26  # elements that are updated at once, which bounds the temporaries
HOST_PIECE_SIZE = 1 << 23  # the same, for state on the host
NUM_STREAMS = 3  # while one piece arrives, another is updated and a third leaves


class Piece(NamedTuple):
    """A range of the elements of a shard."""

    shard: Tensor
    span: slice


class Adam:
    """AdamW, in the place of the inner optimizer of Megatron's distributed one.

    Each shard is a flat view of model weights. Megatron sets its `decoupled_grad` before a step.
    """

    def __init__(
        self,
        param_groups: list[dict[str, Any]],
        settings: OptimizerSettings,
        disk_folder: Path | None = None,
        offsets: Mapping[Tensor, int] | None = None,
        shards_are_masters: bool = False,
    ) -> None:
        """Allocate the state. `offsets` says where a shard starts in its parameter, if not at 0.

        FSDP's shards are in fp32, and are the master weights themselves.
        """
        self.param_groups = param_groups
        self.settings = settings
        # The caller sets these three before each step.
        self.lr = settings.lr
        self.grad_scale = 1.0
        self.steps = 0
        self._offsets = offsets or {}
        self._piece_size = HOST_PIECE_SIZE if settings.state_on_host else PIECE_SIZE

        shards = [shard for group in param_groups for shard in group["params"]]
        self.state: dict[Tensor, dict[str, Tensor]] = {shard: {} for shard in shards}
        for name, type_name in settings.state_types.items():
            tensors: Sequence[Tensor] = shards
            if name != "param" or not shards_are_masters:
                tensors = self._allocate(shards, DTYPES[type_name], disk_folder)
            for shard, tensor in zip(shards, tensors, strict=True):
                self.state[shard][name] = tensor
        for shard, span in self._pieces(shards):
            encode("param", shard.detach()[span].float(), self.state[shard]["param"][span])

        self._noise: RoundingNoise | None = None
        has_16_bit_state = set(settings.state_types.values()) != {"fp32"}
        if shards and has_16_bit_state:
            self._noise = RoundingNoise(shards[0].device)

        self._streams = []
        if settings.state_on_host and shards and shards[0].is_cuda:
            num_streams = NUM_STREAMS if settings.overlap_cpu_optimizer_d2h_h2d else 1
            self._streams = [torch.cuda.Stream() for _ in range(num_streams)]

    def _allocate(
        self, shards: list[Tensor], dtype: torch.dtype, disk_folder: Path | None
    ) -> Sequence[Tensor]:
        """Return a tensor of zeros for each shard, where the settings say that state is kept."""
        sizes = [len(shard) for shard in shards]
        if not self.settings.state_on_host or not any(sizes):
            return [shard.new_zeros(len(shard), dtype=dtype) for shard in shards]
        if disk_folder and self.settings.stream_optimizer_state_to_disk:
            return host_memory.file_backed_zeros(sum(sizes), dtype, disk_folder).split(sizes)
        if self.settings.optimizer_pinning == "allocate":
            return host_memory.zeros_in_blocks(sizes, dtype, pinned=shards[0].is_cuda)
        if shards[0].is_cuda:
            return host_memory.registered_zeros(sum(sizes), dtype).split(sizes)
        return torch.zeros(sum(sizes), dtype=dtype).split(sizes)

    def _pieces(self, shards: Iterable[Tensor]) -> list[Piece]:
        pieces = []
        for shard in shards:
            for start in range(0, len(shard), self._piece_size):
                pieces.append(Piece(shard, slice(start, start + self._piece_size)))
        return pieces

    @torch.no_grad()
    def step(self) -> None:
        for stream in self._streams:
            stream.wait_stream(torch.cuda.current_stream())
        streams = cycle(self._streams)
        for group in self.param_groups:
            weight_decay = self.settings.weight_decay * group["wd_mult"]
            pieces = self._pieces(group["params"])
            sized_pieces = ((piece, len(piece.shard[piece.span])) for piece in pieces)
            for bucket in in_buckets(sized_pieces, self._piece_size):
                with torch.cuda.stream(next(streams)) if self._streams else nullcontext():
                    self._update(bucket, weight_decay)
        for stream in self._streams:
            stream.synchronize()

    @torch.no_grad()
    def restore_weights(self) -> None:
        """Rebuild the shards from their master weights."""
        for shard, span in self._pieces(self.state):
            master = self.state[shard]["param"][span].to(shard.device, non_blocking=True)
            shard.data[span] = decode("param", master)

    def _update(self, pieces: list[Piece], weight_decay: float) -> None:
        """Update some pieces with one call of the fused kernel."""
        grads = [shard.decoupled_grad[span].float() for shard, span in pieces]  # type: ignore[attr-defined]
        if self.grad_scale != 1:
            torch._foreach_mul_(grads, self.grad_scale)
        device = grads[0].device

        # Three forms of each state. For fp32 state on the GPU, they are the same tensors.
        stored = {}
        on_device = {}
        for name in STATE_NAMES:
            stored[name] = [self.state[shard][name][span] for shard, span in pieces]
            on_device[name] = [tensor.to(device, non_blocking=True) for tensor in stored[name]]
        decoded = {}
        for name in STATE_NAMES:
            decoded[name] = [decode(name, tensor) for tensor in on_device[name]]

        steps = torch.full((len(pieces),), float(self.steps), device=device)
        adamw(
            params=decoded["param"],
            grads=grads,
            exp_avgs=decoded["exp_avg"],
            exp_avg_sqs=decoded["exp_avg_sq"],
            max_exp_avg_sqs=[],
            state_steps=list(steps.unbind()),
            fused=True,
            amsgrad=False,
            maximize=False,
            lr=self.lr,
            weight_decay=weight_decay,
            beta1=self.settings.adam_beta1,
            beta2=self.settings.adam_beta2,
            eps=self.settings.adam_eps,
        )

        for name in STATE_NAMES:
            for index, piece in enumerate(pieces):
                tensor = on_device[name][index]
                encode(name, decoded[name][index], tensor, self._noise_for(name, piece, tensor))
                if stored[name][index] is not tensor:
                    stored[name][index].copy_(tensor, non_blocking=True)

        masters = decoded["param"]
        if self.settings.main_params_dtype != "fp32":
            # Use the rounded values, so that the weights can be rebuilt from the master weights.
            masters = [decode("param", tensor) for tensor in on_device["param"]]
        weights = [shard.data[span] for shard, span in pieces]
        _copy_all(weights, masters)

    def _noise_for(self, name: str, piece: Piece, stored: Tensor) -> Tensor | None:
        if self._noise is None or stored.dtype == torch.float32:
            return None
        start = self._offsets.get(piece.shard, 0) + piece.span.start
        return self._noise.draw(self.steps, name, start, len(stored))


def _copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    # Up to torch 2.10, one call writes only one type.
    for dtype in {target.dtype for target in targets}:
        indices = [index for index, target in enumerate(targets) if target.dtype == dtype]
        torch._foreach_copy_(
            [targets[index] for index in indices], [sources[index] for index in indices]
        )
