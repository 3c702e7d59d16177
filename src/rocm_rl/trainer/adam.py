"""AdamW over the shards of Megatron's distributed optimizer, with its state on the GPU or on the host.

Megatron would pick one of three Adams by what is installed. Their states differ, the offloading one cannot be resumed
and ignores 16-bit moments, so this one serves everywhere. The arithmetic is torch's fused kernel.
"""

import os
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from rocm_rl.config.settings import Optimizer
from rocm_rl.trainer.model import DTYPES
from rocm_rl.trainer.shards import in_buckets

STATES = ("param", "exp_avg", "exp_avg_sq")  # `param` is the master weight
PIECE = 1 << 26  # elements updated at once, which bounds the temporaries
HOST_PIECE = 1 << 21  # these stay in the CPU's caches
# Clipped gradients are at most 1 and often 1e-7, so fp16 holds them scaled up, and the second moment by its root.
FP16_SCALES = {"param": 2.0**4, "exp_avg": 2.0**14, "exp_avg_sq": 2.0**14}
FP16_MAX = 65504
Piece = tuple[Tensor, slice]


def decode(name: str, stored: Tensor, room: Tensor | None = None) -> Tensor:
    """The stored tensor itself where it is fp32."""
    value = stored.float() if room is None or stored.dtype == torch.float32 else room.copy_(stored)
    if stored.dtype != torch.float16:
        return value
    value.div_(FP16_SCALES[name])
    return value.square_() if name == "exp_avg_sq" else value


def encode(name: str, value: Tensor, stored: Tensor) -> None:
    if stored.dtype == torch.float16:
        value = ((value.sqrt() if name == "exp_avg_sq" else value) * FP16_SCALES[name]).clamp_(-FP16_MAX, FP16_MAX)
    if value is not stored:
        stored.copy_(value)


def convert(name: str, source: Tensor, target: Tensor) -> None:
    """From one stored form to another."""
    if source.dtype == target.dtype:
        target.copy_(source)
    else:
        encode(name, decode(name, source), target)


def upload(master: Tensor, weight: Tensor) -> None:
    """From the host. Each piece is rounded while the one before it travels."""
    for source, target in zip(master.split(HOST_PIECE), weight.split(HOST_PIECE), strict=True):
        pinned = torch.empty(len(source), dtype=weight.dtype, pin_memory=True)
        target.copy_(pinned.copy_(source), non_blocking=True)


def _zeros(count: int, dtype: torch.dtype, device: torch.device, folder: Path | None) -> Tensor:
    """With `folder` they lie in a file, of which the kernel keeps as much in memory as it has room for."""
    if not (folder and count):
        return torch.zeros(count, dtype=dtype, device=device)
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        os.posix_fallocate(file.fileno(), 0, count * dtype.itemsize)  # a full disk is then an error, and no SIGBUS
        return torch.from_file(file.name, shared=True, size=count, dtype=dtype)


class Adam:
    """Each shard is a flat view of model weights; Megatron sets its `decoupled_grad` before a step."""

    def __init__(self, param_groups: list[dict[str, Any]], settings: Optimizer, folder: Path | None = None) -> None:
        self.param_groups, self.settings = param_groups, settings
        self.lr, self.grad_scale, self.steps = settings.lr, 1.0, 0  # set by the caller before each step
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        # On the host, each new temporary would be mapped and zeroed, which takes longer than the arithmetic.
        self._room = {name: torch.empty(HOST_PIECE) for name in STATES if settings.steps_on_host}
        for shard in (shard for group in param_groups for shard in group["params"]):
            device = torch.device("cpu") if settings.steps_on_host else shard.device
            self.state[shard] = {
                name: _zeros(
                    len(shard), DTYPES[kind], device, folder if settings.stream_optimizer_state_to_disk else None
                )
                for name, kind in settings.state_types.items()
            }
            encode("param", shard.detach().to(device, torch.float32), self.state[shard]["param"])

    @torch.no_grad()
    def step(self) -> None:
        size = HOST_PIECE if self.settings.steps_on_host else PIECE
        for group in self.param_groups:
            pieces = [(shard, slice(at, at + size)) for shard in group["params"] for at in range(0, len(shard), size)]
            batches = list(in_buckets((((shard, part), len(shard[part])) for shard, part in pieces), size))
            for batch, grads in zip(batches, self._gradients(batches), strict=True):
                self._update(batch, grads, self.settings.weight_decay * group["wd_mult"])

    def _gradients(self, batches: list[list[Piece]]) -> Iterator[list[Tensor]]:
        """Where the state is. With overlap, the next batch's copy is under way while the caller updates this one."""
        offload = self.settings.steps_on_host
        overlap = offload and self.settings.overlap_cpu_optimizer_d2h_h2d
        arriving = []
        for index, batch in enumerate(batches):
            grads = [shard.decoupled_grad[part].float() for shard, part in batch]  # type: ignore[attr-defined]
            if self.grad_scale != 1:
                torch._foreach_mul_(grads, self.grad_scale)
            grads = [grad.to("cpu", non_blocking=overlap) for grad in grads] if offload else grads
            arriving.append((grads, torch.cuda.current_stream().record_event()))
            while len(arriving) > (overlap and index + 1 < len(batches)):
                grads, copied = arriving.pop(0)
                if overlap:
                    copied.synchronize()
                yield grads

    def _update(self, batch: list[Piece], grads: list[Tensor], weight_decay: float) -> None:
        stored = {name: [self.state[shard][name][part] for shard, part in batch] for name in STATES}
        sizes = list(map(len, grads))
        rooms = {name: room[: sum(sizes)].split(sizes) for name, room in self._room.items()}
        values = {
            name: list(map(partial(decode, name), stored[name], rooms.get(name, repeat(None)))) for name in STATES
        }
        steps = list(torch.full((len(batch),), float(self.steps), device=grads[0].device).unbind())
        adamw(
            *(values["param"], grads, values["exp_avg"], values["exp_avg_sq"], [], steps),
            fused=True,
            amsgrad=False,
            maximize=False,
            lr=self.lr,
            weight_decay=weight_decay,
            beta1=self.settings.adam_beta1,
            beta2=self.settings.adam_beta2,
            eps=self.settings.adam_eps,
        )
        for name in STATES:
            for value, tensor in zip(values[name], stored[name], strict=True):
                encode(name, value, tensor)
        if self.settings.main_params_dtype != "fp32":  # so that the weights can be rebuilt from the masters
            values["param"] = list(map(partial(decode, "param"), stored["param"], values["param"]))
        weights = [shard.data[part] for shard, part in batch]
        if self.settings.steps_on_host and self.settings.overlap_cpu_optimizer_d2h_h2d:
            for weight, master in zip(weights, values["param"], strict=True):
                upload(master, weight)
        else:
            for dtype in {weight.dtype for weight in weights}:  # up to torch 2.10, one call writes only one type
                pairs = [pair for pair in zip(weights, values["param"], strict=True) if pair[0].dtype == dtype]
                torch._foreach_copy_([weight for weight, _ in pairs], [master for _, master in pairs])
