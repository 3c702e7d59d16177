"""The environment of a job's processes, and the flags that all our SGLang servers share."""

from collections.abc import Mapping

from rocm_rl.config.errors import UsageError
from rocm_rl.config.flags import option
from rocm_rl.config.server_flags import ServerFlags
from rocm_rl.config.settings import Settings
from rocm_rl.models.shape import ModelShape
from rocm_rl.plan.model import Placement
from rocm_rl.rocm import shared_gpu
from rocm_rl.rocm.health import ALLOCATOR_VARIABLES, EXPANDABLE_SEGMENTS
from rocm_rl.rocm.host import Host
from rocm_rl.rocm.sglang_versions import PATCHED_SERVER_MODULE

CPU_TRAINER = "rocm_rl.trainer.compat.megatron_cpu"
CPU_ENGINE = "rocm_rl.engine.compat.cpu"
SMALL_POOL = 16384  # tokens in the KV pool of a miniature
MAX_THREADS = 16
CORES_PER_ENGINE_RANK = 3  # on a GPU, where an engine's ranks spin while they are idle

DETERMINISTIC_ENV = {
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "NCCL_ALGO": "Ring",
}
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "SGLANG_HOST_IP": "127.0.0.1",  # else SGLang finds its address by a route probe to a public one
}
# torch's rendezvous asks DNS for the name of 127.0.0.1, and waits for the answer. With no attempts,
# glibc does not ask.
NO_DNS = {"RES_OPTIONS": "attempts:0"}
CPU_ENV = {"SGLANG_USE_CPU_ENGINE": "1", "TORCHDYNAMO_DISABLE": "1"}
CPU_FLAGS = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "skip_server_warmup": True,
    "sleep_on_idle": True,  # else its scheduler spins on a core that the trainer needs
    "max_total_tokens": SMALL_POOL,
}
# The SGLang flags that a user cannot give, each with what sets it.
SET_AT_LAUNCH = dict.fromkeys(
    ("host", "port", "base_gpu_id", "api_key", "admin_api_key"), "the launcher"
)


def shared_env(settings: Settings, host: Host, placement: Placement) -> dict[str, str]:
    """Return the variables of every process of a job."""
    env: dict[str, str] = {}
    if not settings.resources.ray_address:  # on a cluster, each actor finds its node's interface
        env |= LOOPBACK
    env |= host.mask(placement.devices)
    if not placement.devices:
        return env | {"TORCHDYNAMO_DISABLE": "1"}

    # Each actor picks its GPU out of one mask. If Ray narrowed the mask, IPC and RCCL would no
    # longer see the other ranks' GPUs.
    env["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"
    # FLA tunes for minutes, so keep the result beside the compiled kernels.
    env["TRITON_CACHE_AUTOTUNING"] = "1"
    if placement.shares_gpu:
        env |= shared_gpu.ENV
    return env


def thread_env(
    settings: Settings, host: Host, placement: Placement, processes: int
) -> dict[str, str]:
    """Share the host's cores among the `processes` of one role.

    With one thread too many, every parallel loop waits for a time slice.
    """
    if settings.loop.asynchronous:  # both roles work at once
        processes = placement.slots
    processes_per_node = max(1, min(placement.per_node, processes))

    cores = host.cores
    if placement.devices:
        engine_ranks = sum(len(slots) for slots in placement.engines)
        cores -= CORES_PER_ENGINE_RANK * min(placement.per_node, engine_ranks)
    threads = min(MAX_THREADS, cores // processes_per_node)
    return {"OMP_NUM_THREADS": str(max(1, threads))}


def ipc_allocator_env(inherited: Mapping[str, str]) -> dict[str, str]:
    """Turn off the allocator's expandable segments, since IPC cannot export memory in them."""
    env = {}
    for name in ALLOCATOR_VARIABLES:
        if EXPANDABLE_SEGMENTS in inherited.get(name, ""):
            env[name] = inherited[name].replace(EXPANDABLE_SEGMENTS, "expandable_segments:False")
    return env


def trainer_env(
    settings: Settings, host: Host, placement: Placement, inherited: Mapping[str, str]
) -> dict[str, str]:
    """Return the further variables of the trainer's ranks. Those of --train-env-vars win."""
    env = NO_DNS | thread_env(settings, host, placement, len(placement.trainer))
    if placement.devices:
        if not settings.uses_fsdp:  # FSDP's gathers need connections of their own to overlap
            # Megatron relies on this for the order of its overlapped collectives.
            env["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
        if placement.transfer == "ipc":
            env |= ipc_allocator_env(inherited)
        if placement.transfer == "broadcast" or placement.eval_engines:
            # The members of the broadcast group must agree on this, and 0 is SGLang's default.
            env["NCCL_CUMEM_ENABLE"] = inherited.get("NCCL_CUMEM_ENABLE", "0")
    if settings.layers.deterministic_mode:
        env |= DETERMINISTIC_ENV
    return env | settings.layers.trainer_env


def refuse_owned(server: ServerFlags, owners: dict[str, str]) -> None:
    """Refuse an SGLang flag that we set. `owners` names what sets each of them."""
    owned = sorted(server.keys() & owners.keys())
    if owned:
        name = owned[0]
        raise UsageError(
            f"{option('sglang_' + name)} cannot be passed through: {owners[name]} sets it."
        )


def as_words(flags: Mapping[str, object]) -> dict[str, list[str]]:
    """Return each of SGLang's flags with the words that follow it. One that is False is dropped."""
    words: dict[str, list[str]] = {}
    for name, value in flags.items():
        if value is True:
            words[name] = []
        elif value is not False:
            words[name] = [str(value)]
    return words


def small_server(host: Host) -> tuple[str, dict[str, list[str]], dict[str, str]]:
    """Return the module, flags and environment that serve a miniature on one GPU, or on the CPU."""
    env = LOOPBACK | NO_DNS | host.mask(list(host.free_gpus[:1]))
    if host.gpu:
        return PATCHED_SERVER_MODULE, as_words({"max_total_tokens": SMALL_POOL}), env
    flags = CPU_FLAGS | {"dtype": "float32", "max_running_requests": 64}
    return CPU_ENGINE, as_words(flags), env | CPU_ENV


def lora_flags(rank: int, shape: ModelShape, on_gpu: bool) -> dict[str, object]:
    """Return the flags under which SGLang can load one adapter of this rank."""
    flags: dict[str, object] = {
        "enable_lora": True,
        "max_lora_rank": rank,
        "max_loras_per_batch": 1,
        "lora_backend": "triton" if on_gpu else "torch_native",
        "lora_strict_loading": True,
    }
    if shape.experts:
        # A shared expert that is fused into the routed ones would lose its adapter.
        flags["disable_shared_experts_fusion"] = True
        if on_gpu:
            flags["moe_runner_backend"] = "triton"
    return flags
