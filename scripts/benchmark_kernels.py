"""Do the kernel trials pick well?

Run them, then time whole optimizer steps with each candidate forced.

    python scripts/benchmark_kernels.py --model Qwen/Qwen3-0.6B --lengths 384 8192 [FLAGS]

FLAGS are those of `rocm-rl train`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from rocm_rl.cluster.candidate_processes import Measurement, measure_all, serve
from rocm_rl.plan.build import make_plan
from rocm_rl.plan.kernel_trials import trials_of, with_kernels
from rocm_rl.plan.model import Plan, Run
from rocm_rl.rocm.detect import detect_host
from rocm_rl.rocm.host import GIB
from rocm_rl.run.report.run_folder import RunFolder
from rocm_rl.run.report.screen import Screen
from rocm_rl.run.trials.choice import with_chosen_kernels

SCRIPTS = Path(__file__).parent
PROMPT = 128
GROUP = 8
STEP_TOKENS = 49152  # or one group, if that has more
STEPS = 3


def plan_of(model: Path, length: int, flags: list[str]) -> Plan:
    groups = max(1, STEP_TOKENS // (GROUP * length))
    job = f"""--hf-checkpoint {model} --prompt-data - --rm-type math --num-rollout 1 --colocate
        --full --no-save --no-layout-search
        --rollout-batch-size {groups} --n-samples-per-prompt {GROUP}
        --rollout-max-prompt-len {PROMPT} --rollout-max-response-len {length - PROMPT}"""
    return make_plan([*job.split(), *flags], detect_host())


def prepare_steps(run: Run) -> Callable[[], Measurement]:
    """In a child process: return the work of timing whole steps."""
    import torch
    from benchmark_trainer import random_sample

    from rocm_rl.trainer import distributed
    from rocm_rl.trainer.batching import schedule
    from rocm_rl.trainer.record import records_of

    device = distributed.join(run, 0, torch.distributed.HashStore())
    from rocm_rl.trainer.trainer import MegatronTrainer  # only after `join`

    def time_steps() -> Measurement:
        settings = run.settings
        trainer = MegatronTrainer(settings, run.shape, Path(settings.model.hf_checkpoint), device)
        length = PROMPT + settings.rollout.rollout_max_response_len
        samples = [random_sample(length, run.shape.vocab) for _ in range(settings.step_samples)]
        for number, sample in enumerate(samples):
            sample.tokens[:PROMPT] = samples[number - number % GROUP].tokens[:PROMPT]
        [indices] = schedule(
            [length] * len(samples), 1, settings.batching, settings.batching.max_tokens_per_gpu
        )
        batches = records_of(samples, indices)
        trainer.step(batches)  # it compiles
        torch.cuda.reset_peak_memory_stats()
        seconds = []
        for _ in range(STEPS):
            started = time.perf_counter()
            trainer.step(batches)
            seconds.append(time.perf_counter() - started)
        return Measurement(
            status="correct", seconds=median(seconds), peak_bytes=torch.cuda.max_memory_allocated()
        )

    return time_steps


def forced_runs(plan: Plan, screen: Screen) -> dict[str, Run]:
    """Run the plan's trials.

    Return the winners' run, and one for each loser in its winner's place.
    """
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch, RunFolder.open(Path(scratch)) as folder:
        chosen = with_chosen_kernels(plan, folder, screen).runs[0]
    screen.say(f"The trials took {time.monotonic() - started:.2f} s.")
    runs = {"the trials' picks": chosen}
    for trial in trials_of(plan.runs[0]):
        for name, flags in trial.candidates.items():
            if with_kernels(chosen, flags) != chosen:
                runs[f"{trial.kind} on {name}"] = with_kernels(chosen, flags)
    return runs


def print_steps(runs: dict[str, Run]) -> None:
    first = next(iter(runs.values()))
    path = os.pathsep.join(filter(None, [str(SCRIPTS), os.environ.get("PYTHONPATH")]))
    env = first.env | first.trainer_env | {"PYTHONPATH": path}
    for name, steps in measure_all(Path(__file__).stem, runs, env, seconds=600).items():
        if steps.seconds and steps.peak_bytes:
            planned = sum(runs[name].memory.trainer.values())
            memory = f"{steps.peak_bytes / GIB:.2f} GiB, {planned / GIB:.2f} planned"
            print(f"{name}: {steps.seconds:.3f} s a step, {memory}", flush=True)
        else:
            print(f"{name}: {steps.status}, {steps.detail}\n{steps.output}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="Qwen/Qwen3-0.6B")
    parser.add_argument(
        "--lengths", type=int, nargs="+", default=[384, 8192], help="tokens of a sample"
    )
    parser.add_argument(
        "--folder", type=Path, default=Path(tempfile.gettempdir(), "rocm-rl-shapes")
    )
    options, flags = parser.parse_known_args()
    model = options.folder / Path(options.model).name
    subprocess.run([sys.executable, SCRIPTS / "random_model.py", options.model, model], check=True)
    screen = Screen(sys.stdout)
    runs = {}
    for length in options.lengths:
        screen.say(f"{options.model} at {length} tokens", "bold")
        forced = forced_runs(plan_of(model, length, flags), screen)
        runs |= {f"{length} tokens, {name}": run for name, run in forced.items()}
    print_steps(runs)


if __name__ == "__main__":
    is_child = len(sys.argv) == 2 and sys.argv[1].isdecimal()  # `measure_all` passes a descriptor
    if is_child:
        serve(prepare_steps)
    else:
        main()
