"""A Ray cluster of our own, on loopback, with every port chosen free."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rocm_rl.compat import ray_private
from rocm_rl.plan.model import Placement

OBJECT_STORE = 1 << 30  # samples and, on a CPU, weight buckets; Ray's default is a third of the host


@contextmanager
def private_ray(placement: Placement, scratch: Path, logs: Path) -> Iterator[Any]:
    """Yields a placement group with one bundle for each slot."""
    ray_private.install()
    import ray

    try:
        ray.init(
            address="local",
            num_cpus=placement.slots,
            num_gpus=len(placement.devices),
            object_store_memory=min(OBJECT_STORE, shutil.disk_usage("/dev/shm").free // 2),
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.WARNING,
            _node_ip_address="127.0.0.1",
            _temp_dir=str(scratch),
        )
        bundle = {"CPU": 1, "GPU": 1} if placement.devices else {"CPU": 1}
        group = ray.util.placement_group([bundle] * placement.slots, strategy="PACK")
        group.wait(60)
        yield group
    finally:
        ray.shutdown()
        (logs / "ray").mkdir(exist_ok=True)
        for name in ("raylet.out", "raylet.err", "gcs_server.out", "gcs_server.err"):
            for file in scratch.glob(f"session_latest/logs/{name}"):
                shutil.copyfile(file, logs / "ray" / name)
