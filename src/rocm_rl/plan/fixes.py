"""Search for the smallest change of flags that makes a job or a server fit in GPU memory.

Our own jobs take only the fixes of `memory_flag_fixes` from here, since search/ finds their layout.
"""

import shlex
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, combinations, product

from rocm_rl.config.errors import UsageError
from rocm_rl.config.flags import Flags, render
from rocm_rl.config.server_flags import ServerFlags
from rocm_rl.config.settings import Settings
from rocm_rl.plan.layout import MEMORY_FRACTION, Layout, evaluate
from rocm_rl.plan.model import Memory
from rocm_rl.plan.placement import gpu_counts
from rocm_rl.rocm.catalogue import ApplicableFault, describe_fault
from rocm_rl.rocm.host import GIB

Fix = list[Flags]  # the variants of one kind of change, the mildest first
FACTORS = (2, 4, 8)
CONTEXT_LIMITS = (65536, 32768, 16384, 8192, 4096)
COARSE_STEP = 4  # combined with other fixes, a longer fix tries only every fourth variant


def _other_memory_fractions(memory: Memory) -> Fix:
    current = memory.mem_fraction_static or 0
    fractions = [percent / 100 for percent in range(95, 5, -5)]
    fractions.sort(key=lambda fraction: abs(fraction - current))
    return [{MEMORY_FRACTION: [str(fraction)]} for fraction in fractions]


def server_fixes(server: ServerFlags, memory: Memory) -> list[Fix]:
    """Return the candidate fixes of an SGLang server."""
    return [
        _other_memory_fractions(memory),
        [{"sglang_max_running_requests": [str(count)]} for count in (256, 64, 16)],
        [{"sglang_tp_size": [str(server.tp * factor)]} for factor in FACTORS],
    ]


def _smaller_micro_batches(settings: Settings) -> Fix:
    if not settings.batching.use_dynamic_batch_size:
        return [{"micro_batch_size": 1}]
    tokens = settings.batching.max_tokens_per_gpu or 0
    return [{"max_tokens_per_gpu": max(1, tokens // factor)} for factor in FACTORS]


def shorter_samples(settings: Settings) -> Fix:
    if settings.multi_turn or settings.algorithm.is_supervised:
        return [{"rollout_max_context_len": tokens} for tokens in CONTEXT_LIMITS]
    tokens = settings.rollout.rollout_max_response_len
    return [{"rollout_max_response_len": max(1, tokens // factor)} for factor in (2, 4)]


def memory_flag_fixes(settings: Settings, memory: Memory) -> list[Fix]:
    """Return the candidate fixes that leave a job's layout and its training as they are."""
    recompute = {
        "recompute_granularity": "full",
        "recompute_method": "uniform",
        "recompute_num_layers": 1,
    }
    return [
        _other_memory_fractions(memory),
        [{"sglang_max_running_requests": ["16"]}],
        [recompute],
        _smaller_micro_batches(settings),
    ]


def _foreign_job_fixes(settings: Settings, memory: Memory) -> list[Fix]:
    """Return all candidate fixes, from those that cost speed to those that change training."""
    tp = settings.parallel.tensor_model_parallel_size
    engine_tp = settings.resources.rollout_num_gpus_per_engine
    trainer_gpus, _ = gpu_counts(settings)
    return [
        *memory_flag_fixes(settings, memory),
        [
            {"tensor_model_parallel_size": tp * factor, "sequence_parallel": True}
            for factor in FACTORS
        ],
        [{"optimizer_cpu_offload": True, "use_precision_aware_optimizer": True}],
        [{"rollout_num_gpus_per_engine": engine_tp * factor} for factor in FACTORS],
        [{"actor_num_gpus_per_node": trainer_gpus * factor} for factor in FACTORS],
        shorter_samples(settings),
    ]


def _candidate_changes(fixes: list[Fix]) -> Iterator[Flags]:
    """Yield each fix alone, then pairs, then triples. Within each, earlier fixes come first."""
    coarse = [fix[::COARSE_STEP] if len(fix) > COARSE_STEP else fix for fix in fixes]
    singles = combinations(fixes, 1)
    pairs = combinations(coarse, 2)
    triples = combinations(coarse[2:], 3)  # without the fraction and the limit on requests
    for combined_fixes in chain(singles, pairs, triples):
        for variants in product(*combined_fixes):
            change: Flags = {}
            for variant in variants:
                change |= variant
            yield change


def _smallest_change(fixes: list[Fix], can_run_with: Callable[[Flags], bool]) -> Flags | None:
    for change in _candidate_changes(fixes):
        try:
            if can_run_with(change):
                return change
        except UsageError:  # such a job would be refused
            continue
    return None


def _job_can_run_with(layout: Layout, change: Flags) -> bool:
    return evaluate(layout.with_flags(change)).can_run


def smallest_job_change(layout: Layout, fixes: list[Fix]) -> Flags | None:
    return _smallest_change(fixes, partial(_job_can_run_with, layout))


def does_not_fit(memory: Memory, fix: str) -> ApplicableFault:
    """Return the fault of a job or a server whose `memory` does not fit."""
    capacity = memory.capacity or 0
    if memory.peak > capacity:
        cause = f"The job needs {memory.peak / GIB:.0f} GiB on a GPU that has {capacity / GIB:.0f}."
    else:
        cause = (
            f"A memory fraction of {memory.mem_fraction_static} "
            "does not hold the engine's weights and one request."
        )
    return describe_fault("does-not-fit", "blocking", cause=cause, fix=fix)


def memory_faults(
    memory: Memory,
    fixes: list[Fix],
    can_run_with: Callable[[Flags], bool],
    sglang_prefix: str = "--sglang-",
) -> list[ApplicableFault]:
    """Return a fault if `memory` does not fit, with the smallest change that would make it fit.

    `sglang_prefix` is how the user's command spells SGLang's flags.
    """
    if memory.fits or not memory.capacity:
        return []
    change = _smallest_change(fixes, can_run_with)
    if change:
        words = [word.replace("--sglang-", sglang_prefix) for word in render(change)]
        fix = f"It fits with {shlex.join(words)}."
    else:
        fix = "No small change makes it fit. It needs more GPUs, or larger ones."
    return [does_not_fit(memory, fix)]


def foreign_job_memory_faults(layout: Layout, memory: Memory) -> list[ApplicableFault]:
    """Return a fault if another framework's job does not fit. `memory` is that of `layout`."""
    fixes = _foreign_job_fixes(layout.settings, memory)
    return memory_faults(memory, fixes, partial(_job_can_run_with, layout))
