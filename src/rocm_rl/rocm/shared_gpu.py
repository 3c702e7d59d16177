"""Several ranks on one GPU. NCCL and RCCL refuse that within a host, so each process poses as a host of its own."""

import os

VARIABLE = "ROCM_RL_SHARED_GPU"
ENV = {
    VARIABLE: "1",
    # Such hosts talk over sockets on loopback.
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MIN_NCHANNELS": "1",
    "NCCL_MAX_NCHANNELS": "1",
    "NCCL_RAS_ENABLE": "0",
}
ENGINE_ENV = {
    "SGLANG_ONE_VISIBLE_DEVICE_PER_PROCESS": "1",
    "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",  # each rank sees the others allocate
}
REFUSAL = "shared_gpu_refusal"  # the fact of a host on which ranks were found unable to share: why


def is_shared() -> bool:
    return os.environ.get(VARIABLE) == "1"


def pose_as_own_host() -> None:
    """Call it before the process forms its first group."""
    os.environ["NCCL_HOSTID"] = f"process-{os.getpid()}"
