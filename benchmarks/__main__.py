"""Time GRPO on one GPU, in rocm-rl and in its peers.

The figures are added to those that benchmark.json already has, so sides can run in separate
commands. Further flags go to `rocm-rl train`.
"""

import argparse
import json
import platform
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks import gsm8k, ours, peers, results, runner
from benchmarks.chart import write_chart
from benchmarks.job import Job
from benchmarks.workloads import WORKLOADS
from rocm_rl.rocm.detect import detect_host


def _sides_of(workload: str) -> list[str]:
    return [*ours.SIDES[workload], *peers.SIDES.get(workload, [])]


def _parser() -> argparse.ArgumentParser:
    listing = [
        f"  {name:12} {workload.summary}.\n  {'':12} Sides: {', '.join(_sides_of(name))}"
        for name, workload in WORKLOADS.items()
    ]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["workloads:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("workload", choices=WORKLOADS)
    add("--sides", nargs="+", help="default: the first, and each peer that has a Python")
    add("--trl-python", help="the command of a Python that has trl, vllm and liger-kernel")
    add("--verl-python", help="the same with verl and TransferQueue, and without trl")
    add(
        "--peer-settings",
        nargs="+",
        default=[],
        metavar="NAME=VALUE",
        help="further arguments of TRL's GRPOConfig, or Hydra overrides for verl",
    )
    add("--steps", type=int, help="steps after the warm-up (default: the workload's)")
    add("--seeds", type=int, nargs="+", help="default: 1 2 3 for learning, else 1")
    add("--model", type=Path, help="for learning: the folder of SmolLM2-135M-Instruct")
    add("--gsm8k", type=Path, help="for learning: GSM8K's train.jsonl")
    add("--out", type=Path, default="runs/benchmark", help="gets the JSON, the chart and the runs")
    add(
        "--folder",
        type=Path,
        default=Path(tempfile.gettempdir(), "rocm-rl-shapes"),
        help="keeps the models with random weights",
    )
    return parser


def _parse() -> tuple[argparse.Namespace, list[str]]:
    parser = _parser()
    options, train_flags = parser.parse_known_args()
    workload = WORKLOADS[options.workload]
    known_sides = _sides_of(options.workload)
    options.pythons = {"trl": options.trl_python, "verl": options.verl_python}
    runnable_peers = [side for side in known_sides if options.pythons.get(side)]
    options.sides = options.sides or [known_sides[0], *runnable_peers]
    options.seeds = options.seeds or workload.seeds
    options.out = options.out.resolve()
    if options.steps is None:
        options.steps = workload.timed_steps

    if options.steps < 1:
        parser.error("--steps must be at least 1.")
    for side in options.sides:
        if side not in known_sides:
            parser.error(f"{options.workload} has the sides {', '.join(known_sides)}, not {side}.")
        peer = peers.peer_of(side)
        if peer and not options.pythons[peer]:
            parser.error(f"The side {side} needs --{peer}-python.")
    frameworks = set(map(peers.peer_of, options.sides))
    if train_flags and None not in frameworks:
        parser.error(f"{train_flags[0]} would go to rocm-rl train, which none of these sides runs.")
    if options.peer_settings and len(frameworks - {None}) != 1:
        parser.error("--peer-settings needs the sides of exactly one peer.")
    if workload.learns:
        has_model = options.model and options.model.is_dir()
        has_data = options.gsm8k and options.gsm8k.is_file()
        if not (has_model and has_data):
            parser.error("learning needs a model's folder as --model, and a file as --gsm8k.")
    elif options.model or options.gsm8k:
        parser.error("--model and --gsm8k are only for learning.")
    return options, train_flags


def _model_and_prompts(options: argparse.Namespace) -> tuple[Path, Path]:
    shape = WORKLOADS[options.workload].shape
    if shape:
        model = runner.random_model(shape, options.folder.resolve())
        return model, model / "prompts.jsonl"
    prompts = options.out / "gsm8k-prompts.jsonl"
    gsm8k.write_prompts(options.gsm8k, prompts)
    return options.model.resolve(), prompts


def _machine() -> dict[str, str]:
    gpu = detect_host().gpu
    return {"host": platform.node(), "gpu": gpu.name if gpu else "CPU"}


def main() -> None:
    options, train_flags = _parse()
    options.out.mkdir(parents=True, exist_ok=True)
    results_file = options.out / "benchmark.json"
    model, prompts = _model_and_prompts(options)
    workload = replace(WORKLOADS[options.workload], timed_steps=options.steps)
    machine = _machine()

    for side in options.sides:
        for seed in options.seeds:
            job = Job(
                folder=options.out / f"{options.workload}-{side}-{seed}",
                workload=workload,
                side=side,
                seed=seed,
                model=model,
                prompts=prompts,
            )
            peer = peers.peer_of(side)
            if peer:
                extra_flags = options.peer_settings
                figures = runner.run_peer(job, options.pythons[peer], extra_flags)
            else:
                extra_flags = train_flags
                figures = runner.run_ours(job, extra_flags)
            results.add_run(results_file, job, machine | {"extra_flags": extra_flags}, figures)

    all_results = results.load(results_file)
    write_chart(all_results, options.out / "benchmark.svg")
    print(json.dumps(all_results[options.workload], indent=1))


if __name__ == "__main__":
    main()
