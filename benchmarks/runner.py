"""Run one job in a process of its own, and return its figures."""

import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import ours
from benchmarks.figures import figures
from benchmarks.job import Job, Step
from benchmarks.peers import peer_of

ROOT = Path(__file__).resolve().parent.parent
POLL_SECONDS = 0.1
# Without these, vLLM probes a public address to learn its own, and reports its use.
PEERS_ON_LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def random_model(shape: str, cache: Path) -> Path:
    """Return the folder of a model with random weights, and write it if it is not there."""
    model = cache / Path(shape).name
    if not (model / "config.json").exists():
        subprocess.run([sys.executable, ROOT / "scripts/random_model.py", shape, model], check=True)
    return model


def _environment(job: Job) -> dict[str, str]:
    """Return the environment of a side's processes, in which they can import this package."""
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    if peer_of(job.side):
        environment |= PEERS_ON_LOOPBACK
    return environment


def run_command(
    job: Job,
    command: list[Any],
    read_steps: Callable[[], list[Step]],
    stop_at_target: bool = False,
) -> dict[str, Any]:
    """Run the command to its end. With `stop_at_target`, the target reward ends it too."""
    shutil.rmtree(job.folder, ignore_errors=True)
    job.folder.mkdir(parents=True)
    job.save()

    launched_at = time.monotonic()
    launch_to_first_step = None
    was_stopped = False
    with subprocess.Popen(command, stdout=sys.stderr, env=_environment(job)) as process:
        while process.poll() is None:
            time.sleep(POLL_SECONDS)
            steps = read_steps()
            if steps and launch_to_first_step is None:
                launch_to_first_step = time.monotonic() - launched_at
            has_reached = any(job.workload.is_reached_by(step.reward) for step in steps)
            if stop_at_target and has_reached and not was_stopped:
                print("The reward is reached, so the benchmark stops the job.", file=sys.stderr)
                process.terminate()
                was_stopped = True
    if process.returncode and not was_stopped:
        sys.exit(f"The side {job.side!r} failed, for the reason above.")

    result = figures(job.workload, read_steps(), job.request_ends())
    return result | {"launch_to_first_step": launch_to_first_step}


def run_ours(job: Job, extra_flags: list[str]) -> dict[str, Any]:
    command = [sys.executable, "-m", "rocm_rl", "train"]
    command += ["--hf-checkpoint", job.model, "--run-dir", ours.run_folder(job)]
    command += [*ours.train_flags(job), *extra_flags]
    result = run_command(job, command, partial(ours.read_steps, job), stop_at_target=True)
    return result | ours.details(job)


def run_peer(job: Job, python: str, overrides: list[str]) -> dict[str, Any]:
    """Run a module of `peers/`. It records its steps, and stops by itself at the target reward."""
    module = f"benchmarks.peers.{peer_of(job.side)}_side"
    command = [*shlex.split(python), "-m", module, job.folder, *overrides]
    return run_command(job, command, job.recorded_steps)
