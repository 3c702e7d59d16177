"""A GRPO step on one GPU: `rocm-rl train`, tuned and untuned, and TRL's GRPOTrainer. Writes JSON.

Qwen3-0.6B's shape with random weights, bf16 with fp32 masters; 16 prompts x 8 samples of 128 + 256 tokens; one
optimizer step a rollout; no KL; random rewards. Further flags go to `rocm-rl train`.

Apart from that workload, `skewed` and `over-sampled` let responses end at random, and `9b` has Qwen3.5-9B's shape.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from rocm_rl.report.charts import stacked_bars

HERE = Path(__file__).parent
SMALL, LARGE = "Qwen/Qwen3-0.6B", "Qwen/Qwen3.5-9B"
WARM_UP = 2  # steps
JOB = """
    --rollout-batch-size 16 --n-samples-per-prompt 8 --rollout-max-prompt-len 128 --rollout-max-response-len 256
    --num-rollout 9 --lr 1e-6 --colocate --no-offload-train --no-offload-rollout --skip-self-test
    --sglang-mem-fraction-static 0.5 --use-dynamic-batch-size
"""
TUNED = """
    --fast-engine --sglang-disable-radix-cache --recompute-granularity full --max-tokens-per-gpu 49152
    --update-weight-buffer-size 2147483648
"""
# Steps vary with their longest response, so there are more of them. Each still fits in one micro-batch.
SKEWED = "--rollout-max-response-len 2048 --num-rollout 32 --max-tokens-per-gpu 65536"
STOPS = list(range(1000, 1600))  # with these, responses end after 250 tokens on average, the longest after some 1,300
SIDES = {
    "tuned": TUNED,
    "untuned": "--no-fused-kernels --score-first --max-tokens-per-gpu 6144",
    "skewed": f"{TUNED} {SKEWED}",
    "over-sampled": f"{TUNED} {SKEWED} --over-sampling-batch-size 24",
    "9b": f"""{TUNED} --num-rollout 2 --max-tokens-per-gpu 6144 --sglang-max-total-tokens 70000
        --sglang-max-running-requests 129 --optimizer-cpu-offload --overlap-cpu-optimizer-d2h-h2d
        --use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16
        --offload-train --offload-rollout --rematerialize-param-from-master-weight""",
}
PARTS = {"generation": "rollout", "log-probs": "log_probs", "training": "actor_train", "push": "update_weights"}


def reward(args: object, sample: object) -> float:
    return random.random()


def random_model(name: str, folder: Path) -> Path:
    if not ((model := folder / Path(name).name) / "config.json").exists():
        subprocess.run([sys.executable, HERE / "random_model.py", name, model], check=True)
    return model


def figures(run_dir: Path) -> dict[str, Any]:
    """Medians over the steps after the warm-up. Of a shorter run, the last step."""
    rows = [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]

    def series(name: str) -> list[float]:
        values = [row[name] for row in rows if name in row]
        return values[WARM_UP:] or values[-1:] or [0]

    steps, length = series("perf/step_time"), median(series("rollout/response_lengths"))
    seconds = {name: median(series(f"perf/{metric}_time")) for name, metric in PARTS.items()}
    return {
        "step": median(steps),
        "steps": steps,
        "seconds": seconds | {"other": max(0, median(steps) - sum(seconds.values()))},
        "response_length": length,
        "generation_tokens_per_s": 128 * length / seconds["generation"],
        "trainer_tflops": median(series("perf/actor_train_tflops")),
        "peak_gib": max(series("perf/trainer_peak_bytes")) / 2**30,
        "log_prob_gap": median(series("train/train_rollout_logprob_abs_diff")),
    }


def ours(side: str, folder: Path, run_dir: Path, flags: list[str]) -> dict[str, Any]:
    model = random_model(LARGE if side == "9b" else SMALL, folder)
    (stops := model / "generation_config.json").write_text(
        json.dumps({"eos_token_id": STOPS} if SKEWED in SIDES[side] else {})
    )
    inputs = ["--hf-checkpoint", model, "--prompt-data", model / "prompts.jsonl", "--run-dir", run_dir]
    inputs += ["--custom-rm-path", f"{HERE / 'benchmark.py'}:reward"]
    try:
        command = [sys.executable, "-m", "rocm_rl", "train", *inputs, *JOB.split(), *SIDES[side].split(), *flags]
        if subprocess.run(command, stdout=sys.stderr).returncode:
            sys.exit(f"The side {side!r} failed, for the reason above.")
    finally:
        stops.unlink()
    return figures(run_dir)


def chart(results: dict[str, Any]) -> str:
    bars = {side: results[side]["seconds"] for side in SIDES if side in results}
    return stacked_bars(f"Where a step's time goes, on one {results['gpu']}", "seconds", bars)


def trl(model: Path, scratch: Path) -> dict[str, Any]:
    """Its fastest mode that runs without vLLM: transformers' generation, with cuDNN attention off."""
    import torch
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    class Clock(TrainerCallback):
        def on_step_end(self, *args: object, **kwargs: object) -> None:
            torch.cuda.synchronize()
            ends.append(time.perf_counter())
            print(f"TRL: step {len(ends)}", file=sys.stderr)

    ends: list[float] = []
    torch.backends.cuda.enable_cudnn_sdp(False)
    prompts = [json.loads(line)["prompt"] for line in (model / "prompts.jsonl").read_text().splitlines()]
    settings = GRPOConfig(
        output_dir=str(scratch),
        **{"num_generations": 8, "max_completion_length": 256, "beta": 0.0, "max_steps": 6},
        **{"per_device_train_batch_size": 32, "gradient_accumulation_steps": 4, "gradient_checkpointing": False},
        **{"bf16": True, "model_init_kwargs": {"dtype": "float32"}},
        **{"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 100},
    )
    GRPOTrainer(
        model=str(model),
        processing_class=AutoTokenizer.from_pretrained(model, eos_token="<|end|>"),
        reward_funcs=lambda completions, **unused: [random.random() for _ in completions],
        args=settings,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        callbacks=[Clock()],
    ).train()
    steps = [later - earlier for earlier, later in pairwise(ends)]
    return {"step": median(steps), "steps": steps, "peak_gib": torch.cuda.max_memory_allocated() / 2**30}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--sides", nargs="+", choices=[*SIDES, "trl"], default=["tuned", "untuned", "trl"])
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"), help="gets the JSON, a chart and the runs")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "rocm-rl-random"))
    options, flags = parser.parse_known_args()
    results: dict[str, Any] = {"flags": flags}

    def note(**more: object) -> None:
        results.update(more)
        (options.out / "benchmark.json").write_text(json.dumps(results, indent=1))

    options.out.mkdir(parents=True, exist_ok=True)
    for side in (side for side in options.sides if side != "trl"):
        note(**{side: ours(side, options.folder, options.out / side, flags)})

    import torch  # only now does this process take a part of the GPU
    from benchmark_trainer import matmul_tflops

    note(gpu=torch.cuda.get_device_name(), matmul_tflops=matmul_tflops())
    if results.keys() & SIDES.keys():
        (options.out / "benchmark.svg").write_text(chart(results))
    if "trl" in options.sides:
        note(trl=trl(random_model(SMALL, options.folder), options.out / "trl"))
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
