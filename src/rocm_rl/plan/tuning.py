"""Choose the flags that only affect speed, where the user has left them open."""

import math
from collections.abc import Iterator

from rocm_rl.config.flags import Flags
from rocm_rl.config.settings import Settings
from rocm_rl.models.parameters import active_parameters
from rocm_rl.models.shape import ModelShape
from rocm_rl.plan.draft_lengths import draft_length_flags
from rocm_rl.plan.early_training import trains_early_by_default
from rocm_rl.plan.layout import Layout, evaluate
from rocm_rl.plan.model import Memory
from rocm_rl.plan.partial_rollouts import partial_rollout_flags
from rocm_rl.plan.placement import data_parallel_size, gpu_counts
from rocm_rl.plan.residency import margin_flags, resident_flags
from rocm_rl.plan.trainer_memory import longest_sample
from rocm_rl.rocm.host import GIB, Host
from rocm_rl.rocm.sglang_versions import HOOKED_RELEASES, is_release

# The host's time to launch one layer's kernels, forward and backward. Measured beside an H100.
LAYER_LAUNCH_SECONDS = 0.0065
ASSUMED_MFU = 0.4  # the share of a GPU's peak FLOPs that a step reaches
MOST_TOKENS = 49152  # hipBLASLt fails from 65,536 on: te-hipblaslt-error-6-workspace
TOKEN_MULTIPLE = 1024
MICRO_BATCHES_PER_STAGE = 4  # with fewer, pipeline stages mostly wait for each other
# Activations may take this share of a GPU. The rest is a margin for unexpectedly long prompts.
ACTIVATION_SHARE = 0.25
# A larger micro-batch must leave this share of the KV pool that the smallest would leave.
POOL_SHARE = 0.8
LARGE_BUFFER = 2 * GIB - (16 << 20)  # ROCm's dma-buf IPC has hung on buffers of 2 GiB or more
BUFFER_COPIES = 4  # in a weight update: gathered, converted, packed and received


def _tokens_to_keep_gpu_busy(settings: Settings, shape: ModelShape, peak_tflops: float) -> float:
    """Return the micro-batch on which the GPU works twice as long as the host launches kernels."""
    tp = settings.parallel.tensor_model_parallel_size
    layer_flops_per_token = 6 * active_parameters(shape) / shape.layers / tp
    layer_flops = 2 * LAYER_LAUNCH_SECONDS * ASSUMED_MFU * peak_tflops * 1e12
    return layer_flops / layer_flops_per_token


def _token_budgets(settings: Settings, shape: ModelShape, peak_tflops: float) -> Iterator[int]:
    """Yield values of --max-tokens-per-gpu, from the fastest down to one sample of full length."""
    pp = settings.parallel.pipeline_model_parallel_size
    trainer_gpus, _ = gpu_counts(settings)
    sample_tokens = longest_sample(settings, shape) / settings.parallel.context_parallel_size
    step_tokens = sample_tokens * settings.step_samples / data_parallel_size(settings, trainer_gpus)
    if pp > 1:
        step_tokens /= MICRO_BATCHES_PER_STAGE * pp

    busy_tokens = _tokens_to_keep_gpu_busy(settings, shape, peak_tflops)
    tokens = min(MOST_TOKENS, step_tokens, busy_tokens)
    while tokens > sample_tokens:
        yield math.ceil(tokens / TOKEN_MULTIPLE) * TOKEN_MULTIPLE
        tokens /= 2
    yield min(MOST_TOKENS, math.ceil(sample_tokens))


def _memory_with(layout: Layout, change: Flags) -> Memory:
    return evaluate(layout.with_flags(change)).memory


def _has_room(memory: Memory, smallest: Memory) -> bool:
    """Say whether a micro-batch fits with a margin. `smallest` is the smallest one's memory."""
    # Where trainer and engine share a GPU's memory, activations come out of the KV pool.
    best_pool = smallest.requests_that_fit or 0
    wanted_requests = min(smallest.max_running_requests or 0, POOL_SHARE * best_pool)
    if not memory.fits or (memory.requests_that_fit or 0) < wanted_requests:
        return False
    return memory.trainer["activations"] <= ACTIVATION_SHARE * (memory.capacity or 0)


def _unrecomputed_candidates(layout: Layout, candidates: list[Flags]) -> list[Flags]:
    """Return the largest micro-batch. FSDP's layers keep more, so it also tries smaller ones."""
    if not layout.settings.uses_fsdp or len(candidates) == 1:
        return candidates[:1]
    largest, second = (candidate["max_tokens_per_gpu"] for candidate in candidates[:2])
    budgets = range(largest, second - 1, -2 * TOKEN_MULTIPLE)
    return [candidates[0] | {"max_tokens_per_gpu": tokens} for tokens in budgets]


def _micro_batch_candidates(layout: Layout, peak_tflops: float) -> list[Flags]:
    """Return the flags of each micro-batch to try, from the fastest to the smallest."""
    candidates: list[Flags] = [
        {"use_dynamic_batch_size": True, "max_tokens_per_gpu": tokens}
        for tokens in _token_budgets(layout.settings, layout.shape, peak_tflops)
    ]
    if not _names_recomputation(layout.flags):
        recomputing = [candidate | {"recompute_granularity": "full"} for candidate in candidates]
        candidates = [*_unrecomputed_candidates(layout, candidates), *recomputing]
    return candidates


def _fastest_micro_batch(layout: Layout, peak_tflops: float) -> Flags:
    """Return the flags of the fastest micro-batch that has room, or else of the smallest."""
    candidates = _micro_batch_candidates(layout, peak_tflops)
    smallest = _memory_with(layout, candidates[-1])
    for candidate in candidates:
        if _has_room(_memory_with(layout, candidate), smallest):
            return candidate
    return candidates[-1]


def smallest_micro_batch(layout: Layout) -> Flags:
    """Return the flags of the micro-batch with the least memory that tuning could choose."""
    flags = layout.flags
    if _has_static_batches(flags) or "max_tokens_per_gpu" in flags:
        return micro_batch_flags(layout)
    return _micro_batch_candidates(layout, peak_tflops=0)[-1]


def micro_batch_without_recomputation(layout: Layout) -> Flags:
    """Return the flags of the largest micro-batch that has room unrecomputed, or else none."""
    flags = layout.flags
    has_decided = "max_tokens_per_gpu" in flags or _names_recomputation(flags)
    if has_decided or _has_static_batches(flags) or not layout.host.gpu:
        return {}
    for tokens in _token_budgets(layout.settings, layout.shape, layout.host.gpu.bf16_tflops or 0):
        candidate = {"use_dynamic_batch_size": True, "max_tokens_per_gpu": tokens}
        memory = _memory_with(layout, candidate)
        if _has_room(memory, smallest=memory):
            return candidate
    return {}


def _names_recomputation(flags: Flags) -> bool:
    return any(name.startswith("recompute_") for name in flags)


def _has_static_batches(flags: Flags) -> bool:
    asks_for_dynamic = flags.get("use_dynamic_batch_size")
    return asks_for_dynamic is False or (not asks_for_dynamic and "micro_batch_size" in flags)


def micro_batch_flags(layout: Layout) -> Flags:
    """Choose the micro-batch. A user who sizes it keeps the choice of recomputation too."""
    flags = layout.flags
    gpu = layout.host.gpu
    asks_for_dynamic = flags.get("use_dynamic_batch_size")
    if _has_static_batches(flags) or not layout.settings.has_trainer:
        return {}

    if "max_tokens_per_gpu" in flags:
        dynamic: Flags = {"use_dynamic_batch_size": True}
        if gpu and not asks_for_dynamic and _memory_with(layout, dynamic).fits:
            return dynamic
        return {}
    if gpu:
        return _fastest_micro_batch(layout, gpu.bf16_tflops or 0)
    if asks_for_dynamic:
        return {"max_tokens_per_gpu": longest_sample(layout.settings, layout.shape)}
    return {}


def _weight_update_flags(layout: Layout) -> Flags:
    """Choose large buckets for the weight update, if the GPUs have room for them."""
    if not layout.host.gpu:
        return {}
    memory = evaluate(layout).memory
    sends_whole_model = memory.trainer and memory.engine and not layout.settings.sends_adapter
    if "update_weight_buffer_size" in layout.flags or not sends_whole_model:
        return {}
    spare_bytes = (memory.capacity or 0) - memory.peak
    if spare_bytes < BUFFER_COPIES * LARGE_BUFFER:
        return {}
    return {"update_weight_buffer_size": LARGE_BUFFER}


def _early_training_flags(layout: Layout) -> Flags:
    is_open = "train_during_rollout" not in layout.flags
    if is_open and trains_early_by_default(layout.settings, layout.host):
        return {"train_during_rollout": True}
    return {}


def tuned_flags(layout: Layout, is_validated: bool = False) -> Flags:
    """Return the flags that make the job fast. Each choice sees those before it.

    A validated job, which is a suite's or a launcher's, keeps its offloading and its pausing.
    """
    flags = draft_length_flags(layout.settings, layout.shape, layout.host)
    flags |= micro_batch_flags(layout.with_flags(flags))
    if not is_validated:
        flags |= resident_flags(layout.with_flags(flags))
        flags |= margin_flags(layout.with_flags(flags))
        flags |= partial_rollout_flags(layout.with_flags(flags))
    flags |= _early_training_flags(layout.with_flags(flags))
    return flags | _weight_update_flags(layout.with_flags(flags))


def supports_fast_engine(settings: Settings, host: Host) -> bool:
    """Say whether nothing in the job or on the host would refuse --fast-engine."""
    if not (host.gpu and settings.has_engines and settings.engine.engine == "sglang"):
        return False
    if settings.engine.is_deterministic or settings.algorithm.opd_log_prob_top_k:
        return False
    return is_release(host.stack["sglang"], *HOOKED_RELEASES)
