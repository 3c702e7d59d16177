"""A GRPO step on one GPU: `rocm-rl train`, tuned and untuned, and TRL's GRPOTrainer. Writes JSON.

Qwen3-0.6B's shape with random weights, bf16 with fp32 masters; 16 prompts x 8 samples of 128 + 256 tokens; one
optimizer step a rollout; no KL; random rewards. Further flags go to `rocm-rl train`.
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

HERE = Path(__file__).parent
WARM_UP, STEPS = 2, 7
JOB = f"""
    --custom-rm-path {HERE / "benchmark.py"}:reward --rollout-batch-size 16 --n-samples-per-prompt 8
    --rollout-max-prompt-len 128 --rollout-max-response-len 256 --num-rollout {WARM_UP + STEPS} --lr 1e-6
    --colocate --no-offload-train --no-offload-rollout --skip-self-test --sglang-mem-fraction-static 0.3
    --use-dynamic-batch-size
"""
SIDES = {
    "untuned": "--no-fused-kernels --score-first --max-tokens-per-gpu 6144",
    "tuned": "--recompute-granularity full --max-tokens-per-gpu 49152 --update-weight-buffer-size 2147483648 "
    "--sglang-triton-attention-num-kv-splits 1",
}
# Responses end after 250 tokens on average, and the longest of a rollout after some 1,300.
SKEWED = "--rollout-max-response-len 2048 --num-rollout 6"
SIDES |= {
    "skewed": f"{SIDES['tuned']} {SKEWED}",
    "over-sampled": f"{SIDES['tuned']} {SKEWED} --over-sampling-batch-size 24",
}
PARTS = {
    "step": "step",
    "generation": "rollout",
    "log_probs": "log_probs",
    "training": "actor_train",
    "push": "update_weights",
}


def reward(args: object, sample: object) -> float:
    return random.random()


def ours(side: str, model: Path, run_dir: Path, flags: list[str]) -> dict[str, float]:
    stops = model / "generation_config.json"
    stops.write_text(json.dumps({"eos_token_id": list(range(1000, 1600))} if SKEWED in SIDES[side] else {}))
    inputs = ["--hf-checkpoint", model, "--prompt-data", model / "prompts.jsonl", "--run-dir", run_dir]
    command = [sys.executable, "-m", "rocm_rl", "train", *inputs, *JOB.split(), *SIDES[side].split(), *flags]
    subprocess.run(command, check=True, stdout=sys.stderr)
    stops.unlink()
    rows = [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]

    def typical(name: str) -> float:
        return median([row[name] for row in rows if name in row][WARM_UP:] or [0])

    seconds = {name: typical(f"perf/{metric}_time") for name, metric in PARTS.items()}
    return seconds | {
        "share_in_neither": 1 - (seconds["generation"] + seconds["log_probs"] + seconds["training"]) / seconds["step"],
        "response_length": typical("rollout/response_lengths"),
        "generation_tokens_per_s": 128 * typical("rollout/response_lengths") / seconds["generation"],
        "trainer_tflops": typical("perf/actor_train_tflops"),
        "trainer_peak_gib": typical("perf/trainer_peak_bytes") / 2**30,
        "log_prob_gap": typical("train/train_rollout_logprob_abs_diff"),
    }


def trl(model: Path, scratch: Path) -> dict[str, float]:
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
    return {"step": median(b - a for a, b in pairwise(ends)), "peak_gib": torch.cuda.max_memory_allocated() / 2**30}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--sides", nargs="+", choices=[*SIDES, "trl"], default=["tuned", "untuned", "trl"])
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"), help="gets benchmark.json and the runs")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "rocm-rl-random"))
    options, flags = parser.parse_known_args()
    model = options.folder / "Qwen3-0.6B"
    subprocess.run([sys.executable, HERE / "random_model.py", "Qwen/Qwen3-0.6B", model], check=True)
    options.out.mkdir(parents=True, exist_ok=True)
    results = {side: ours(side, model, options.out / side, flags) for side in options.sides if side != "trl"}
    (options.out / "benchmark.json").write_text(json.dumps(results, indent=1))

    import torch  # only now does this process take a part of the GPU
    from benchmark_trainer import matmul_tflops

    results |= {"trl": trl(model, options.out / "trl")} if "trl" in options.sides else {}
    machine = {"gpu": torch.cuda.get_device_name(), "matmul_tflops": matmul_tflops(), "flags": flags}
    (options.out / "benchmark.json").write_text(text := json.dumps(machine | results, indent=1))
    print(text)


if __name__ == "__main__":
    main()
