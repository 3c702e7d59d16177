"""Run five workloads on one GPU, and print how well each was forecast.

None of them may be given to `fit_forecast.py --fit`: they are the forecast's test. The models have
random weights. Further flags go to `rocm-rl train`.
"""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from fit_forecast import Observation, table

HERE = Path(__file__).parent
EVERY_JOB = """
    --colocate --no-save --skip-self-test --rm-type random --num-rollout 3
    --n-samples-per-prompt 8 --rollout-max-prompt-len 128
"""
# Random weights sample nearly uniformly, so one token in 1,000 is one of these.
STOP_TOKENS = " ".join(map(str, range(1000, 1152)))
WORKLOADS = {  # name: (shape, flags)
    "dense": ("Qwen/Qwen2.5-1.5B", "--rollout-batch-size 12 --rollout-max-response-len 768"),
    "moe": (
        "Qwen/Qwen3-30B-A3B-4-layers",
        "--rollout-batch-size 8 --rollout-max-response-len 1024",
    ),
    "lora": (
        "Qwen/Qwen3-1.7B",
        "--rollout-batch-size 8 --rollout-max-response-len 512 --lora-rank 16",
    ),
    "short": ("Qwen/Qwen3-1.7B", "--rollout-batch-size 32 --rollout-max-response-len 96"),
    "long": (
        "Qwen/Qwen3-0.6B",
        "--rollout-batch-size 12 --rollout-max-response-len 4096 "
        f"--rollout-stop-token-ids {STOP_TOKENS}",
    ),
}


def job_flags(workload: str, model: Path) -> list[str]:
    _, flags = WORKLOADS[workload]
    inputs = ["--hf-checkpoint", str(model), "--prompt-data", str(model / "prompts.jsonl")]
    return inputs + EVERY_JOB.split() + flags.split()


def run_workload(workload: str, models: Path, run_dir: Path, flags: list[str]) -> bool:
    """Run it, and return whether it passed."""
    shape, _ = WORKLOADS[workload]
    model = models / Path(shape).name
    if not (model / "config.json").exists():
        subprocess.run([sys.executable, HERE / "random_model.py", shape, model], check=True)
    command = [sys.executable, "-m", "rocm_rl", "train", "--run-dir", str(run_dir)]
    command += job_flags(workload, model) + flags
    return subprocess.run(command, stdout=sys.stderr).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--out", type=Path, default=Path("runs/forecast"), help="gets the runs")
    default_models = Path(tempfile.gettempdir(), "rocm-rl-shapes")
    parser.add_argument("--models", type=Path, default=default_models, help="gets the models")
    options, flags = parser.parse_known_args()

    observations = []
    failed = []
    for workload in options.workloads:
        run_dir = options.out / workload
        if run_workload(workload, options.models, run_dir, flags):
            observations.append(replace(Observation.of_folder(run_dir), name=workload))
        else:
            failed.append(workload)
    print(table(observations))
    if failed:
        sys.exit(f"These workloads failed, for the reasons above: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
