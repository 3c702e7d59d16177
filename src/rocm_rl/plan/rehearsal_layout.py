"""Fit a job's kernels and parallelism to the host that rehearses it."""

from dataclasses import dataclass, field
from math import gcd

from rocm_rl.config.flags import PASSTHROUGH, Flags
from rocm_rl.config.settings import Settings
from rocm_rl.plan.needs import GPU_RANK_BYTES
from rocm_rl.plan.placement import engines_span_nodes, gpu_counts, slots_needed
from rocm_rl.rocm import shared_gpu
from rocm_rl.rocm.host import GIB, Host

# The GPU memory of one process of a miniature. Its libraries take nearly all of it.
RANK_BYTES_ON_GPU = 2 * GIB
MAX_CPU_RANKS = 8
RANKS_PER_CORE = 2
# SGLang flags that start with one of these need GPU kernels or memory, and are dropped on a CPU.
GPU_ONLY_PREFIXES = (
    "speculative",
    "mem_fraction",
    "cuda_graph",
    "moe_a2a",
    "deepep",
    "ep_size",
    "kv_cache",  # but see `CPU_CACHE_TYPES`
    "attention_backend",
    "lora_backend",
    "moe_runner",
    "mamba",
    "dtype",
    "enable_dp",
    "dp_size",
    "enable_deterministic",
)
CPU_CACHE_TYPES = (["fp8_e4m3"], ["fp8_e5m2"])


@dataclass(frozen=True)
class FittedParallelism:
    """The parallelism that a rehearsal runs with."""

    flags: Flags
    on_one_gpu: bool = False  # all ranks share the host's first GPU
    notes: list[str] = field(default_factory=list)


def fit_platform(flags: Flags, host: Host) -> Flags:
    """Return the flags without what this host has no kernels for."""
    flags = dict(flags)
    if "te" not in host.stack or not host.gpu:
        flags["transformer_impl"] = "local"
    uses_te = flags["transformer_impl"] != "local"
    if not uses_te or "wgrad_extension" not in host.stack:
        flags["gradient_accumulation_fusion"] = False
    if uses_te and flags.get("attention_backend") == "flash" and "flash_attn" not in host.stack:
        flags["attention_backend"] = "auto"

    if "sglang" not in host.stack:
        flags["engine"] = "transformers"
        flags.pop("pause_generation_mode", None)
    if flags.get("moe_token_dispatcher_type") == "flex" and "deep_ep" not in host.stack:
        flags["moe_token_dispatcher_type"] = "alltoall"
        flags["moe_enable_deepep"] = False
    if not host.gpu:
        cache_type = flags.get("sglang_kv_cache_dtype")
        gpu_only = tuple(PASSTHROUGH + prefix for prefix in GPU_ONLY_PREFIXES)
        flags = {name: value for name, value in flags.items() if not name.startswith(gpu_only)}
        flags["dtype"] = "fp32"
        if cache_type in CPU_CACHE_TYPES:
            flags["sglang_kv_cache_dtype"] = cache_type
    return flags


def fit_parallelism(settings: Settings, host: Host) -> FittedParallelism:
    """Keep all of the job's ranks if the host's GPUs can hold them, and else use fewer."""
    if engines_span_nodes(settings, host):
        note = "The engines span nodes, so the rehearsal keeps all of the job's ranks."
        return FittedParallelism(
            {"expert_tensor_parallel_size": settings.parallel.expert_tp_size}, notes=[note]
        )
    if not host.gpu or settings.resources.ray_address:
        return FittedParallelism(_fewer_ranks(settings, host))
    gpus = slots_needed(settings)
    if gpus <= len(host.free_gpus):
        return FittedParallelism(_all_ranks(settings))

    reason = _why_ranks_cannot_share_gpu(settings, host)
    if reason:
        note = f"Ranks cannot share a GPU here, so parallelism is dropped: {reason}"
        return FittedParallelism(_fewer_ranks(settings, host), notes=[note])
    note = f"One GPU stands in for all of the job's {gpus} GPUs."
    return FittedParallelism(_all_ranks(settings), on_one_gpu=True, notes=[note])


def _why_ranks_cannot_share_gpu(settings: Settings, host: Host) -> str | None:
    ranks = sum(gpu_counts(settings)) + settings.evaluation.own_gpus
    gpu_bytes = ranks * RANK_BYTES_ON_GPU
    if host.gpu and gpu_bytes > host.gpu.memory:
        return f"{ranks} ranks need about {gpu_bytes / GIB:.0f} GiB of it"
    host_bytes = ranks * GPU_RANK_BYTES
    free_host_bytes = host.facts.get("memory_bytes")
    if free_host_bytes and host_bytes > free_host_bytes:
        return f"{ranks} ranks need about {host_bytes / GIB:.0f} GiB of the host's memory"
    return host.facts.get(shared_gpu.REFUSAL)


def _all_ranks(settings: Settings) -> Flags:
    """Return the flags that put all of the job's ranks on one node."""
    trainer_gpus, rollout_gpus = gpu_counts(settings)
    return {
        "expert_tensor_parallel_size": settings.parallel.expert_tp_size,
        "actor_num_nodes": 1,
        "actor_num_gpus_per_node": trainer_gpus,
        "rollout_num_gpus": rollout_gpus,
        "resource": {},
    }


def _largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, limit + 1) if number % divisor == 0)


def _fewer_ranks(settings: Settings, host: Host) -> Flags:
    """Return the flags that cut the parallelism to one trainer rank a GPU, or two a core."""
    parallel = settings.parallel
    trainer_gpus, rollout_gpus = gpu_counts(settings)
    room = len(host.free_gpus) if host.gpu else min(MAX_CPU_RANKS, RANKS_PER_CORE * host.cores)

    # These take their share in the order in which they are worth keeping.
    tp = _largest_divisor(parallel.tensor_model_parallel_size, limit=room)
    room //= tp
    pp = _largest_divisor(parallel.pipeline_model_parallel_size, limit=room)
    room //= pp
    cp = _largest_divisor(parallel.context_parallel_size, limit=room)
    room //= cp
    dp = min(trainer_gpus // parallel.model_ranks, room)

    stage_ranks = tp * cp * dp
    ranks = stage_ranks * pp
    expert_tp = gcd(parallel.expert_tp_size, tp)
    ep = gcd(parallel.expert_model_parallel_size, stage_ranks // expert_tp)

    # On a CPU an engine is three processes that each import all of SGLang.
    job_engine_tp = settings.resources.rollout_num_gpus_per_engine
    engine_tp = gcd(job_engine_tp, ranks) if host.gpu else 1
    max_engines = 2 if host.gpu or host.cores >= 4 else 1
    engines = min(rollout_gpus // job_engine_tp, ranks // engine_tp, max_engines)
    flags: Flags = {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "context_parallel_size": cp,
        "expert_tensor_parallel_size": expert_tp,
        "expert_model_parallel_size": ep,
        "actor_num_nodes": 1,
        "actor_num_gpus_per_node": ranks,
        "rollout_num_gpus": engines * engine_tp,
        "rollout_num_gpus_per_engine": engine_tp,
        "resource": {},
        **_fewer_eval_ranks(settings, host),
    }
    if settings.fsdp.dp_replicate_size > 1:
        flags["dp_replicate_size"] = gcd(settings.fsdp.dp_replicate_size, ranks)
    if pp == 1 and parallel.virtual_stages > 1:
        flags["num_virtual_stages_per_pipeline_rank"] = 1
    return flags


def _fewer_eval_ranks(settings: Settings, host: Host) -> Flags:
    """Return the flags that leave one rank of --eval-num-gpus, or none if no GPU is left for it."""
    if not settings.evaluation.own_gpus:
        return {}
    has_room = not host.gpu or settings.resources.ray_address
    return {"eval_num_gpus": 1 if has_room else 0, "eval_num_gpus_per_engine": 1}
