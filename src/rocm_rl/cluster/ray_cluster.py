"""Start a private Ray cluster on free loopback ports, or join one and leave it as it was.

Ray is imported inside the functions, because it must be configured before its first import.
"""

import logging
import shutil
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rocm_rl.cluster.compat import ray_private
from rocm_rl.config.errors import RunError
from rocm_rl.config.log_filter import copy_without_secrets
from rocm_rl.plan.model import Placement, Run

# It holds samples and, on a CPU, weight buckets. Ray's default is a third of the host's memory.
OBJECT_STORE_BYTES = 1 << 30
QUIET_LOGGING: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.WARNING}


@contextmanager
def ray_cluster(run: Run, scratch: Path, logs: Path) -> Iterator[Any]:
    """Start or join the cluster, and yield the job's placement group.

    Leaving a joined cluster frees that group and our actors, and nothing else.
    """
    address = run.settings.resources.ray_address
    try:
        with _keeping_sigterm_handler():
            if address:
                _join_cluster(address)
            else:
                _start_private_cluster(run.placement, scratch)
        yield _reserve_nodes(run)
    finally:
        import ray

        with _keeping_sigterm_handler():
            ray.shutdown()
        _copy_ray_logs(scratch, logs / "ray")


@contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """Put our handler back after a call in which Ray replaces it."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, handler)
    except SystemExit:
        # Ray's handler has answered a SIGTERM, which our handler must get too.
        signal.raise_signal(signal.SIGTERM)
        raise


def _start_private_cluster(placement: Placement, scratch: Path) -> None:
    ray_private.install()
    import ray

    free_shared_memory = shutil.disk_usage("/dev/shm").free
    ray.init(
        address="local",
        num_cpus=placement.slots,
        num_gpus=len(placement.gpus),
        object_store_memory=min(OBJECT_STORE_BYTES, free_shared_memory // 2),
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        _temp_dir=str(scratch),
        **QUIET_LOGGING,
    )


def _join_cluster(address: str) -> None:
    ray_private.turn_off_probes()
    import ray

    try:
        ray.init(address=address, **QUIET_LOGGING)
    except (ConnectionError, ValueError) as error:
        raise RunError(f"Cannot join the Ray cluster at {address}: {error}") from None


def _can_hold(node: dict[str, Any], bundle: dict[str, int]) -> bool:
    resources = node["Resources"]
    has_enough = all(resources.get(name, 0) >= needed for name, needed in bundle.items())
    return node["Alive"] and has_enough


def _reserve_nodes(run: Run) -> Any:
    """Return a placement group with one bundle for each node.

    On a joined cluster a bundle takes all of a node's GPUs, because roles pick theirs by number.
    """
    import ray

    placement = run.placement
    bundle = {"CPU": min(placement.slots, placement.per_node)}
    if placement.devices:
        bundle["GPU"] = len(placement.gpus)

    usable_nodes = [node for node in ray.nodes() if _can_hold(node, bundle)]
    if len(usable_nodes) < placement.nodes:
        raise RunError(
            f"The job needs {placement.nodes} nodes with {bundle}, "
            f"and the Ray cluster has {len(usable_nodes)}."
        )

    group = ray.util.placement_group([bundle] * placement.nodes, strategy="STRICT_SPREAD")
    timeout = run.settings.resources.start_timeout
    deadline = time.monotonic() + timeout
    while not group.wait(1):  # a second at a time, because Ray handles no signal during a wait
        if time.monotonic() > deadline:
            raise RunError(f"Other jobs held the Ray cluster's nodes for {timeout:.0f} s.")
    return group


def _copy_ray_logs(scratch: Path, target: Path) -> None:
    for file in scratch.glob("session_latest/logs/*"):
        if file.stem in ("raylet", "gcs_server"):
            target.mkdir(exist_ok=True)
            copy_without_secrets(file, target / file.name)
