"""Run a job in verl, with FSDP2 and vLLM, on a private Ray cluster."""

import os
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.job import Job

# It is loaded as a file, since verl's environment need not have rocm-rl's dependencies.
RAY_PRIVATE = Path(__file__).parents[2] / "src/rocm_rl/cluster/compat/ray_private.py"
MIN_RAY_CPUS = 16  # verl's actors reserve a dozen, and would wait for them for ever


@contextmanager
def _private_cluster() -> Iterator[None]:
    import ray
    from verl.trainer.constants_ppo import get_ppo_ray_runtime_env

    # The cluster inherits this environment. verl's own would compile vLLM's model at each launch.
    os.environ.setdefault("VLLM_DISABLE_COMPILE_CACHE", "0")
    os.environ.update(get_ppo_ray_runtime_env()["env_vars"], TRANSFER_QUEUE_ENABLE="1")
    ray.init(
        address="local",
        num_cpus=max(MIN_RAY_CPUS, os.cpu_count() or 0),
        num_gpus=1,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
    )
    try:
        yield
    finally:
        # vLLM's processes can outlive their actor, and would keep their part of the GPU.
        descendants = psutil.Process().children(recursive=True)
        ray.shutdown()
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=10)


def main() -> None:
    runpy.run_path(str(RAY_PRIVATE))["install"]()  # before verl imports Ray
    from benchmarks.peers import verl_trainer

    job = Job.load(sys.argv[1])
    config = verl_trainer.make_config(job, overrides=sys.argv[2:])
    with _private_cluster():
        verl_trainer.train(job, config)


if __name__ == "__main__":
    main()
