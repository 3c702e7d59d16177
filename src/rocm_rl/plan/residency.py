"""Keep a colocated job's trainer and engines both in GPU memory, where they fit.

Offloading costs time in every step. What it buys is a larger KV pool, which a rollout may not need.
"""

import math

from rocm_rl.config.flags import Flags
from rocm_rl.plan.layout import MEMORY_FRACTION, Layout, LayoutEvaluation, evaluate
from rocm_rl.plan.memory import RUNTIME_BYTES, admits_by_length
from rocm_rl.plan.model import Memory
from rocm_rl.plan.trainer_memory import longest_sample, prompt_tokens

RESIDENT: Flags = {"offload_train": False, "offload_rollout": False}
# If the user gives one of these flags, the plan leaves offloading as it is.
OFFLOAD_FLAGS = (*RESIDENT, "offload_train_target", "rematerialize_param_from_master_weight")
MARGIN = 0.05  # the share of a GPU that stays free, for what the estimate misses
# Responses end at different times, so a rollout's KV cache peaks well below its limit. If lengths
# are spread evenly up to the limit, the peak is a quarter of it.
PEAK_SHARE = 0.4
# SGLang starts a request only if this share of its next tokens fits, counting at most so many.
RESERVED_SHARE = 0.7
MOST_RESERVED_TOKENS = 4096


def stays_resident(flags: Flags) -> bool:
    """Say whether these flags keep both roles in GPU memory."""
    return RESIDENT.items() <= flags.items()


def requests_needed(layout: Layout, evaluation: LayoutEvaluation) -> float:
    """Return the KV pool that one engine needs for its part of a rollout.

    The unit is a request of full length, as in `Memory.requests_that_fit`.
    """
    settings = layout.settings
    requests = settings.rollout_samples / len(evaluation.placement.engines)
    requests = min(requests, evaluation.memory.max_running_requests or requests)
    if not admits_by_length(settings, layout.shape):
        return requests

    full_length = longest_sample(settings, layout.shape)
    prompt = min(prompt_tokens(settings), full_length)
    peak = PEAK_SHARE * (full_length - prompt)
    reserved = RESERVED_SHARE * min(settings.rollout.rollout_max_response_len, MOST_RESERVED_TOKENS)
    return requests * min(1, (prompt + max(peak, reserved)) / full_length)


def _fraction_with_margin(memory: Memory, capacity: int) -> Flags:
    """Return a lower memory fraction for the engines, if theirs leaves no margin."""
    missing_share = memory.peak / capacity + MARGIN - 1
    if missing_share <= 0:
        return {}
    percent = math.floor(100 * ((memory.mem_fraction_static or 0) - missing_share))
    return {MEMORY_FRACTION: [str(max(1, percent) / 100)]}


def margin_flags(layout: Layout) -> Flags:
    """Return a lower memory fraction for a searched job whose engines would fill the GPU."""
    gpu = layout.host.gpu
    if not gpu or layout.keeps_memory_fraction or not layout.settings.resources.layout_search:
        return {}
    memory = evaluate(layout).memory
    if not (memory.engine and memory.fits):
        return {}
    flags = _fraction_with_margin(memory, gpu.memory)
    lowered = evaluate(layout.with_flags(flags)).memory
    return flags if lowered.fits and lowered.peak < memory.peak else {}


def engine_can_restart(memory: Memory, capacity: int) -> bool:
    """Say whether an engine that has died could start again beside a resident trainer.

    SGLang applies its memory fraction to what is free at its start, not to the whole GPU.
    """
    free = capacity - RUNTIME_BYTES - sum(memory.trainer.values())
    one_request = memory.engine["kv_pool"] / max(1, memory.requests_that_fit or 0)
    return (memory.mem_fraction_static or 0) * free >= memory.engine["weights"] + one_request


def resident_flags(layout: Layout) -> Flags:
    """Return the flags that keep both roles resident, or none if the job should offload.

    The layout's micro-batch stays as it is, so training is no slower than with offloading.
    """
    settings = layout.settings
    gpu = layout.host.gpu
    shares_gpus = settings.resources.colocate and settings.has_trainer and settings.has_engines
    if not (gpu and shares_gpus) or any(name in layout.flags for name in OFFLOAD_FLAGS):
        return {}
    offloading = evaluate(layout)

    flags = dict(RESIDENT)
    memory = evaluate(layout.with_flags(flags)).memory
    if not layout.keeps_memory_fraction:
        flags |= _fraction_with_margin(memory, gpu.memory)
        memory = evaluate(layout.with_flags(flags)).memory
    has_margin = memory.fits and memory.peak <= (1 - MARGIN) * gpu.memory
    if not (has_margin and engine_can_restart(memory, gpu.memory)):
        return {}

    # If the pool is too small either way, staying resident must not make it smaller still.
    wanted = min(requests_needed(layout, offloading), offloading.memory.requests_that_fit or 0)
    return flags if (memory.requests_that_fit or 0) >= wanted else {}
