"""Build a layer with random weights and time it, for any of the trainer's trials."""

import math
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from torch import Tensor, nn

from rocm_rl.cluster.candidate_processes import Measurement
from rocm_rl.plan.model import Run
from rocm_rl.trainer.family import Family
from rocm_rl.trainer.kernels.plain_attention import TOLERANCE
from rocm_rl.trainer.model.gpt import LanguageModel, build_model

ROUNDS = 7
# Passes follow each other for this long, so that the host runs ahead as it does in a step.
ROUND_SECONDS = 0.1
MAX_TIMING_SECONDS = 3  # at long contexts one pass is a round, and fewer rounds are enough


def build_layer(run: Run) -> tuple[LanguageModel, Any]:
    """Return a model of `run.shape`, and the same in the wrapper that collects its gradients."""
    settings = run.settings
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(1, force_reset_rng=True)
    # YaRN would change the softmax's scale, which the plain version does not know of.
    shape = run.shape.model_copy(update={"rope": {"rope_type": "default"}})
    model = build_model(settings, Family(shape, stored=()), trained=True)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            nn.init.ones_(parameter)
        else:
            nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
    if settings.lora.lora_rank:  # the adapters cost the same with every candidate
        return model, model.requires_grad_(False)
    reduction = DistributedDataParallelConfig(
        grad_reduce_in_fp32=settings.layers.accumulate_allreduce_grads_in_fp32
    )
    return model, DistributedDataParallel(model.config, reduction, model)


def _seconds(work: Callable[[], object], passes: int, device: torch.device) -> float:
    """Return the mean time of a pass."""
    synchronize = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    synchronize()
    started = time.perf_counter()
    for _ in range(passes):
        work()
    synchronize()
    return (time.perf_counter() - started) / passes


def _peak_bytes(work: Callable[[], object], device: torch.device) -> int | None:
    """Return the most memory that a pass adds to what is held before it."""
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def is_repeatable(results: Callable[[], list[Tensor]]) -> bool:
    """Return whether two passes agree bit for bit."""
    return all(map(torch.equal, results(), results()))


def wrong_result(error: float, repeatable: bool) -> Measurement | None:
    """Return the measurement of a candidate that failed its check, or None if it passed."""
    if error >= TOLERANCE:
        shown = error if math.isfinite(error) else None
        return Measurement(status="wrong", detail=f"{error:.1%} off the plain version", error=shown)
    if not repeatable:
        return Measurement(
            status="wrong", detail="two passes differ, under --deterministic-mode", error=error
        )
    return None


def timed(work: Callable[[], object], error: float, device: torch.device) -> Measurement:
    """Return the measurement of a correct candidate. `work` is one forward and backward pass."""
    work()  # it compiles
    peak_bytes = _peak_bytes(work, device)
    once = _seconds(work, 1, device)
    passes = math.ceil(ROUND_SECONDS / once)
    rounds = min(ROUNDS, math.ceil(MAX_TIMING_SECONDS / once))
    seconds = median(_seconds(work, passes, device) for _ in range(rounds))
    return Measurement(status="correct", seconds=seconds, error=error, peak_bytes=peak_bytes)
