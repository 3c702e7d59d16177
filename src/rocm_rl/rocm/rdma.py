"""Find out whether RCCL would use RDMA between nodes. It falls back to TCP in silence."""

import ctypes
from collections.abc import Mapping
from pathlib import Path

from rocm_rl.rocm.health import read_text

VERBS_DEVICES = "dev/infiniband/uverbs*"
PORT_STATES = "sys/class/infiniband/*/ports/*/state"
# Slingshot has a plug-in of its own, which does not go through the verbs library.
OTHER_DEVICES = "dev/cxi*"


def count_verbs_devices() -> int | None:
    """Return how many devices the verbs library finds, as RCCL asks it. None if it is missing."""
    try:
        verbs = ctypes.CDLL("libibverbs.so.1")
    except OSError:
        return None
    count = ctypes.c_int(0)
    verbs.ibv_get_device_list.restype = ctypes.c_void_p
    devices = verbs.ibv_get_device_list(ctypes.byref(count))
    if devices:
        verbs.ibv_free_device_list(ctypes.c_void_p(devices))
    return count.value


def why_tcp(root: Path, env: Mapping[str, str]) -> str | None:
    """Return why a process with this environment would use TCP on this node, if it would."""
    if env.get("NCCL_NET", "").lower() == "socket":
        return "NCCL_NET is Socket. Unset it."
    if any(root.glob(OTHER_DEVICES)):
        return None
    if env.get("NCCL_IB_DISABLE", "0") not in ("", "0"):
        return "NCCL_IB_DISABLE is set. Unset it."
    if not any(root.glob(VERBS_DEVICES)):
        return (
            "/dev/infiniband has no device. Start the container with "
            "--device /dev/infiniband --network host --ulimit memlock=-1."
        )

    port_states = [read_text(file) for file in root.glob(PORT_STATES)]
    if port_states and not any("ACTIVE" in state for state in port_states):
        return "no RDMA port is active. Check the links with `ibv_devinfo`."
    devices = count_verbs_devices()
    if devices is None:
        return "libibverbs is missing. Install it, with the driver of your network cards."
    if not devices:
        return "libibverbs finds no device. Install the user-space driver of your network cards."
    return None
