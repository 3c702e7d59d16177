"""Measure the trainer alone on one GPU: its throughput, and its peak memory against the plan's.

    python scripts/benchmark_trainer.py --model Qwen/Qwen3-4B --lengths 4096 --samples 8 [FLAGS]

FLAGS are those of `rocm-rl train`. It prints a line of JSON for each length.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from random_model import write_model

from rocm_rl.models.parameters import training_flops
from rocm_rl.plan.build import make_plan
from rocm_rl.plan.model import Run
from rocm_rl.rocm.detect import detect_host
from rocm_rl.rocm.host import GIB
from rocm_rl.rollout.sample import Sample
from rocm_rl.trainer import distributed
from rocm_rl.trainer.batching import schedule
from rocm_rl.trainer.protocol import Trainer
from rocm_rl.trainer.record import MicroBatches, records_of

PROMPT = 128  # tokens


def matmul_tflops(size: int = 8192, count: int = 300) -> float:
    """Return the sustained rate of matrix products of random bf16 values."""
    x = torch.randn(size, size, device="cuda", dtype=torch.bfloat16)
    for _ in range(2):  # the first time warms up
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(count):
            x @ x
        torch.cuda.synchronize()
    return 2 * count * size**3 / (time.perf_counter() - started) / 1e12


def random_sample(length: int, vocab: int) -> Sample:
    tokens = random.choices(range(vocab), k=length)
    sample = Sample(tokens=tokens[:PROMPT], advantage=random.gauss(0, 1))
    sample.append(tokens[PROMPT:], [-1.0] * (length - PROMPT), weight_version=0)
    sample.token_weights = sample.loss_mask / length
    sample.ref_log_probs = sample.rollout_log_probs
    return sample


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    """Return this script's own options, and the flags that are left for the job."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="Qwen/Qwen3-0.6B")
    parser.add_argument("--lengths", type=int, nargs="+", default=[384], help="tokens of a sample")
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument(
        "--folder", type=Path, default=Path(tempfile.gettempdir(), "rocm-rl-shapes")
    )
    parser.add_argument(
        "--profile", action="store_true", help="print one more step's slowest kernels"
    )
    return parser.parse_known_args()


def random_batches(run: Run, length: int, count: int) -> MicroBatches:
    samples = [random_sample(length, run.shape.vocab) for _ in range(count)]
    batching = run.settings.batching
    [indices] = schedule([length] * count, 1, batching, batching.max_tokens_per_gpu)
    return records_of(samples, indices)


def step_seconds(trainer: Trainer, batches: MicroBatches, steps: int) -> float:
    """Return the median time of a step, after one that warms up."""
    seconds = []
    for _ in range(1 + steps):
        started = time.perf_counter()
        trainer.step(batches)
        seconds.append(time.perf_counter() - started)
    return median(seconds[1:])


def print_profile(trainer: Trainer, batches: MicroBatches) -> None:
    with torch.profiler.profile() as profile:
        trainer.step(batches)
    kernels = profile.key_averages()
    print(kernels.table(sort_by="self_device_time_total", row_limit=45, max_name_column_width=60))


def main() -> None:
    options, job_flags = parse_arguments()
    host = detect_host()
    folder = write_model(options.model, options.folder / Path(options.model).name)
    flags = ["--hf-checkpoint", str(folder)]
    flags += ["--prompt-data", "-", "--rm-type", "math", "--num-rollout", "1", "--colocate"]
    flags += ["--no-layout-search", *job_flags]
    flags += ["--rollout-batch-size", str(options.samples), "--rollout-max-prompt-len", str(PROMPT)]
    runs = [
        make_plan([*flags, "--rollout-max-response-len", str(length - PROMPT)], host).runs[0]
        for length in options.lengths
    ]

    device = distributed.join(runs[0], 0, torch.distributed.HashStore())
    from rocm_rl.trainer.trainer import MegatronTrainer  # only after `join`

    trainer = MegatronTrainer(runs[0].settings, runs[0].shape, folder, device)
    peak_tflops = matmul_tflops()
    for length, run in zip(options.lengths, runs, strict=True):
        batches = random_batches(run, length, options.samples)
        torch.cuda.reset_peak_memory_stats()
        seconds = step_seconds(trainer, batches, options.steps)
        flops = training_flops(run.shape, [(length, length - PROMPT)] * options.samples)
        tflops = flops / seconds / 1e12
        figures = {
            "seconds": seconds,
            "tflops": tflops,
            "matmul_tflops": peak_tflops,
            "share": tflops / peak_tflops,
            "peak_gib": torch.cuda.max_memory_allocated() / GIB,
            "planned_gib": sum(run.memory.trainer.values()) / GIB,
        }
        rounded = {name: round(value, 3) for name, value in figures.items()}
        print(json.dumps({"model": options.model, "length": length, **rounded}), flush=True)
    if options.profile:
        print_profile(trainer, batches)


if __name__ == "__main__":
    main()
