"""Plan the command line and the environment of a training job's engines."""

from collections.abc import Mapping

from rocm_rl.config.errors import UsageError
from rocm_rl.config.server_flags import FP32_NAMES, ServerFlags
from rocm_rl.config.settings import Settings
from rocm_rl.config.settings.engine import has_fp8_rollouts
from rocm_rl.models.blocks import ModelBlocks
from rocm_rl.plan import images, processes
from rocm_rl.plan.fp8_rollouts import fp8_server_flags, require_fp8_support, rollout_format
from rocm_rl.plan.layout import Layout, LayoutEvaluation
from rocm_rl.plan.memory import STATE_SLOTS
from rocm_rl.plan.model import EnginePlan, Placement
from rocm_rl.plan.trainer_memory import longest_sample
from rocm_rl.rocm import shared_gpu
from rocm_rl.rocm.sglang_versions import (
    FP8_VARIABLE,
    HOOKED_RELEASES,
    PATCHED_SERVER_MODULE,
    PATCHES_VARIABLE,
    TOKENS_VARIABLE,
    is_release,
    lora_supports_speculation,
    rename_flags_for_version,
    tokenizer_workers_check_api_key,
)

FAST_ENGINE = "rocm_rl.engine.fast_server"
WEEK_SECONDS = 7 * 24 * 3600
OWNED_FLAGS = processes.SET_AT_LAUNCH | {
    "model_path": "--hf-checkpoint",
    "tp_size": "--rollout-num-gpus-per-engine",
    "nnodes": "--rollout-num-gpus-per-engine",
    "node_rank": "the launcher",
    "dist_init_addr": "the launcher",
}


def plan_engines(
    layout: Layout, evaluation: LayoutEvaluation, inherited: Mapping[str, str], patches: list[str]
) -> EnginePlan:
    """Plan the engines. `patches` names the patches to SGLang's source that they must apply."""
    settings = layout.settings
    placement = evaluation.placement
    if placement.devices:
        _check_dtype_on_gpu(settings)
    _check_passthrough(settings)

    common_env = _common_env(layout, inherited, patches)
    env = [common_env | _engine_env(layout, placement, slots) for slots in placement.engines]
    if settings.engine.engine == "transformers":
        if placement.nodes_per_engine > 1:
            raise UsageError(
                "Only SGLang's engines can span nodes. Lower --rollout-num-gpus-per-engine."
            )
        version = layout.host.stack["transformers"]
        return EnginePlan(kind="transformers", version=version, module="", args=[], env=env)

    version = layout.host.stack["sglang"]
    _check_sglang_version(settings, version)
    planned_sizes = evaluation.memory.model_dump(
        include={"mem_fraction_static", "max_running_requests"}, exclude_none=True
    )
    flags = processes.as_words(_default_flags(layout, evaluation))
    if settings.images.use_images:
        flags |= processes.as_words(images.sglang_flags(version))
    flags |= settings.engine.passthrough
    flags |= processes.as_words(planned_sizes)
    fp8 = rollout_format(settings, layout.config)
    if fp8:
        require_fp8_support(layout.host, version)
        flags = fp8_server_flags(flags, fp8, version)
    return EnginePlan(
        kind="sglang",
        version=version,
        module=_server_module(layout, version, placement),
        args=ServerFlags(rename_flags_for_version(flags, version)).argv(),
        env=env,
        fp8=fp8,
    )


def _sglang_dtype(settings: Settings) -> str:
    return "bfloat16" if settings.model.dtype == "bf16" else "float32"


def _check_dtype_on_gpu(settings: Settings) -> None:
    """Refuse fp32 on a GPU. SGLang's RMSNorm kernels, FlashInfer's and AITER's, take 16 bits."""
    if not settings.has_engines or settings.engine.engine != "sglang":
        return
    dtype = ServerFlags.of_job(settings).text("dtype") or _sglang_dtype(settings)
    if dtype in FP32_NAMES:
        raise UsageError(
            "SGLang cannot run in fp32 on a GPU, since its kernels take 16-bit types. "
            "Use --dtype bf16, or --engine transformers."
        )


def _check_passthrough(settings: Settings) -> None:
    processes.refuse_owned(ServerFlags(settings.engine.passthrough), OWNED_FLAGS)
    server = ServerFlags.of_job(settings)
    if server.gpus != server.tp:
        raise UsageError(
            "An engine is one copy of the model, so SGLang's --dp-size and --pp-size "
            "cannot be passed through. --rollout-num-gpus sets the number of engines."
        )


def _check_sglang_version(settings: Settings, version: str) -> None:
    server = ServerFlags.of_job(settings)
    has_draft = "speculative_algorithm" in server
    if settings.sends_adapter and has_draft and not lora_supports_speculation(version):
        raise UsageError(
            f"SGLang {version} cannot run LoRA with a draft. Drop --sglang-speculative-*."
        )
    tokenizer_workers = server.number("tokenizer_worker_num", 1)
    if tokenizer_workers > 1 and not tokenizer_workers_check_api_key(version):
        raise UsageError(
            f"SGLang {version} checks no API key with several tokenizer workers. "
            "Drop --sglang-tokenizer-worker-num: engines take token ids."
        )


def _default_flags(layout: Layout, evaluation: LayoutEvaluation) -> dict[str, object]:
    """Return the SGLang flags that we choose. The user's --sglang-* flags override them."""
    settings = layout.settings
    placement = evaluation.placement
    on_gpu = bool(placement.devices)
    has_recurrent_state = ModelBlocks(layout.shape).has_recurrent_state
    flags: dict[str, object] = {
        "tp_size": settings.resources.rollout_num_gpus_per_engine,
        "dtype": _sglang_dtype(settings),
        "skip_tokenizer_init": True,  # engines take and return token ids
        "enable_return_routed_experts": settings.algorithm.use_rollout_routing_replay,
    }
    if placement.nodes_per_engine > 1:
        flags["nnodes"] = placement.nodes_per_engine
    if on_gpu:
        flags["enable_memory_saver"] = placement.offload_engines
        # Each group's first request goes first, and the others reuse its prompt.
        flags["schedule_policy"] = "lpm"
    else:
        flags |= processes.CPU_FLAGS
        flags["max_running_requests"] = 32
        flags["disable_radix_cache"] = has_recurrent_state
        # SGLang's plain attention does not read the smaller pool of a sliding window's layers.
        flags["disable_hybrid_swa_memory"] = settings.uses_fsdp
        if settings.uses_fsdp and layout.shape.experts:
            # Where triton_kernels is installed, SGLang would give gpt-oss those even on a CPU.
            flags["moe_runner_backend"] = "triton"

    if on_gpu and layout.is_rehearsal:
        flags["max_total_tokens"] = processes.SMALL_POOL
        if has_recurrent_state:  # else the recurrent states take half of the GPU
            requests = evaluation.memory.max_running_requests or 1
            flags["max_mamba_cache_size"] = STATE_SLOTS * requests

    if settings.sends_adapter and settings.has_trainer:
        flags |= processes.lora_flags(settings.lora.lora_rank, layout.shape, on_gpu)
        if on_gpu and placement.offload_engines:
            # A weight update sends only the adapter, so it would not bring the model back.
            flags["enable_weights_cpu_backup"] = True

    if settings.loop.freezes_requests:
        # SGLang takes a paused batch for a hang. Our own watchdog still sees real ones.
        flags["watchdog_timeout"] = WEEK_SECONDS
    if placement.shares_gpu:
        flags["disable_custom_all_reduce"] = True  # its ranks would spin on each other's flags
        flags["sleep_on_idle"] = True  # a host with one GPU has no core to spare for each rank
    return flags


def _common_env(layout: Layout, inherited: Mapping[str, str], patches: list[str]) -> dict[str, str]:
    """Return the variables that all engines have in common."""
    settings = layout.settings
    env: dict[str, str] = {}
    may_name_hub_id = any(name.endswith("_path") for name in settings.engine.passthrough)
    if not may_name_hub_id:
        env |= processes.NO_DNS
    # Each engine numbers its GPUs from 0, so pinning would put them all on the same cores.
    if "SGLANG_SET_CPU_AFFINITY" in {**layout.host.presets, **inherited}:
        env["SGLANG_SET_CPU_AFFINITY"] = "0"
    env |= processes.ipc_allocator_env(inherited)

    if patches:
        env[PATCHES_VARIABLE] = ",".join(patches)
    if has_fp8_rollouts(settings):
        env[FP8_VARIABLE] = "1"
        if "SGLANG_FP8_IGNORED_LAYERS" in inherited:  # the trainer would still send those in FP8
            env["SGLANG_FP8_IGNORED_LAYERS"] = ""
    if settings.images.use_images:
        env |= images.SGLANG_ENV
    if settings.engine.fast_engine:
        env[TOKENS_VARIABLE] = str(longest_sample(settings, layout.shape))
    # The log-probs must be those at the sampling temperature.
    if "SGLANG_RETURN_ORIGINAL_LOGPROB" in inherited:
        env["SGLANG_RETURN_ORIGINAL_LOGPROB"] = "0"
    return env


def _engine_env(layout: Layout, placement: Placement, slots: list[int]) -> dict[str, str]:
    """Return the further variables of the engine on these slots. Its nodes all get the same."""
    settings = layout.settings
    if not placement.devices:
        ranks = len(placement.engines) * len(slots)
        env = processes.thread_env(settings, layout.host, placement, ranks)
        if len(slots) > 1:  # else SGLang demands a NUMA node for each rank
            all_cores = f"0-{layout.host.cores - 1}"
            env["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join([all_cores] * len(slots))
        return env | processes.CPU_ENV | {"SGLANG_MAMBA_CONV_DTYPE": _sglang_dtype(settings)}

    env = {
        "SGLANG_FORCE_STREAM_INTERVAL": "128",  # we read only whole responses
        "OMP_NUM_THREADS": "1",  # the scheduler's small host tensors lose time to a thread pool
    }
    if placement.shares_gpu:
        env |= shared_gpu.ENGINE_ENV
    if layout.is_rehearsal and layout.host.platform == "rocm":
        # The catalogue has seen only the real model. A miniature's vocabulary is too small for
        # AITER's greedy sampler, which even SGLang's warm-up calls.
        env["SGLANG_DISABLE_AITER_GREEDY_SAMPLE"] = "1"
    # The engine's own GPUs come first. The others must be visible too, because an IPC handle names
    # its device by the exporter's number.
    own = [slot % placement.per_node for slot in placement.by_node(slots)[0]]
    others = [index for index in range(placement.per_node) if index not in own]
    return env | layout.host.mask([placement.devices[index] for index in own + others])


def _server_module(layout: Layout, version: str, placement: Placement) -> str:
    settings = layout.settings
    if not placement.devices:
        return processes.CPU_ENGINE
    if not settings.engine.fast_engine:
        return PATCHED_SERVER_MODULE
    if not is_release(version, *HOOKED_RELEASES):
        raise UsageError(
            f"--fast-engine needs SGLang {' or '.join(HOOKED_RELEASES)}, and this is {version}."
        )
    if settings.engine.is_deterministic:
        raise UsageError(
            "--fast-engine picks a kernel by the batch's size, so it cannot go with "
            "--sglang-enable-deterministic-inference, which --sglang-rl-on-policy-target implies."
        )
    return FAST_ENGINE
