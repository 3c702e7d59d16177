"""Our sides: the flags of `rocm-rl train`, and its steps as metrics.jsonl has them."""

import json
from pathlib import Path
from statistics import mean, median

from benchmarks.job import Job, Step, read_rows
from benchmarks.workloads import GROUP_SIZE, PROMPTS, SAMPLES

HOOKS = Path(__file__).with_name("hooks.py")
EVERY_SIDE = "--colocate --no-save --skip-self-test"
NO_OFFLOAD = "--no-offload-train --no-offload-rollout"
# The workarounds of a plan for an MI300X that change which of the trainer's kernels run.
MI300X_WORKAROUNDS = """--disable-jit-fuser --train-env-vars {"TORCHDYNAMO_DISABLE":"1"}"""
FP8 = "--sglang-quantization fp8"
FP8_CACHE = "--sglang-kv-cache-dtype fp8_e4m3"
# The 9B sides are tuned to fit 80 GB.
ENGINE_9B = """
    --sglang-max-total-tokens 70000 --sglang-max-running-requests 129 --sglang-disable-radix-cache
"""
ALL_WEIGHTS_9B = """
    --transformer-impl local --fast-engine --recompute-granularity full
    --use-dynamic-batch-size --max-tokens-per-gpu 6144 --update-weight-buffer-size 2130706432
    --sglang-mem-fraction-static 0.5 --sglang-chunked-prefill-size 8192
    --optimizer-cpu-offload --overlap-cpu-optimizer-d2h-h2d
    --use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16
    --offload-train --offload-rollout --rematerialize-param-from-master-weight
"""
LORA_9B = """
    --lora-rank 32 --lora-alpha 32 --sglang-mem-fraction-static 0.43
    --use-dynamic-batch-size --max-tokens-per-gpu 12288
    --recompute-granularity full --recompute-method block --recompute-num-layers 26
"""
# For each workload, the flags that each side adds to the workload's own. The first is the default.
SIDES = {
    "long": {"ours": "", "fp8": f"{FP8} {FP8_CACHE}", "fsdp": "--train-backend fsdp"},
    "long-random": {"streaming": "--partial-rollout", "ours": ""},
    "learning": {
        "ours": "",
        "streaming": "--partial-rollout",
        "streaming-fp8": f"--partial-rollout {FP8}",
    },
    "short": {"ours": f"{NO_OFFLOAD} {MI300X_WORKAROUNDS} --sglang-mem-fraction-static 0.5"},
    "9b": {
        "ours": f"{ENGINE_9B} {ALL_WEIGHTS_9B}",
        "lora": f"{ENGINE_9B} {LORA_9B} {NO_OFFLOAD}",
    },
    # It shares no prompts, so that every counted FLOP is done.
    "moe": {
        "ours": f"""{NO_OFFLOAD} {MI300X_WORKAROUNDS} --sglang-mem-fraction-static 0.1
            --no-share-prompts"""
    },
}
PHASE_METRICS = {
    "generation": "perf/rollout_time",
    "log-probs": "perf/log_probs_time",
    "training": "perf/actor_train_time",
    "weight update": "perf/update_weights_time",
}
# The figures that only our sides have: their metric, and how to combine its values.
DETAILS = {
    "mean_staleness": ("rollout/staleness_mean", mean),
    "max_staleness": ("rollout/staleness", max),
    "trainer_tflops": ("perf/actor_train_tflops", median),
    "trainer_peak_bytes": ("perf/trainer_peak_bytes", max),
    "log_prob_gap": ("train/train_rollout_logprob_abs_diff", median),
}


def _workload_flags(job: Job) -> list[object]:
    workload = job.workload
    values = {
        "--prompt-data": job.prompts,
        "--num-rollout": workload.steps,
        "--rollout-batch-size": PROMPTS,
        "--n-samples-per-prompt": GROUP_SIZE,
        "--rollout-max-prompt-len": workload.max_prompt_tokens,
        "--rollout-max-response-len": workload.max_response_tokens,
        "--lr": workload.lr,
        "--adam-beta2": workload.adam_beta2,
        "--eps-clip-high": workload.eps_clip_high,
        "--rollout-seed": job.seed,
    }
    flags: list[object] = [word for pair in values.items() for word in pair]
    if workload.learns:
        flags += ["--apply-chat-template", "--custom-rm-path", f"{HOOKS}:gsm8k_reward"]
    else:
        flags += ["--custom-rm-path", f"{HOOKS}:random_reward"]
    if workload.stop_token_ids:
        flags += ["--rollout-stop-token-ids", *workload.stop_token_ids]
    if workload.forced_lengths:
        flags += ["--custom-rollout-path", f"{HOOKS}:forced_length"]
        flags += ["--custom-args", json.dumps({"benchmark_folder": str(job.folder)})]
        # Without these, the plan would leave room for more turns.
        flags += ["--max-turns", 1, "--rollout-max-context-len", workload.max_tokens]
    return flags


def train_flags(job: Job) -> list[str]:
    """Return the job's flags, but for the model and the run's folder."""
    side_flags = SIDES[job.workload.name][job.side]
    return [*map(str, _workload_flags(job)), *EVERY_SIDE.split(), *side_flags.split()]


def run_folder(job: Job) -> Path:
    return job.folder / "run"


def _metric_rows(job: Job) -> list[dict[str, float]]:
    return read_rows(run_folder(job) / "metrics.jsonl")


def read_steps(job: Job) -> list[Step]:
    """Return the steps that have ended so far."""
    rows = _metric_rows(job)
    rollouts = {row["rollout/step"]: row for row in rows if "rollout/step" in row}
    steps = []
    for row in rows:
        if "perf/step_time" not in row:
            continue
        rollout = rollouts[row["perf/step"]]
        phases = {name: row[metric] for name, metric in PHASE_METRICS.items() if metric in row}
        step = Step(
            seconds=row["perf/step_time"],
            response_tokens=SAMPLES * rollout["rollout/response_lengths"],
            reward=rollout["rollout/raw_reward"],
            phases=phases,
        )
        steps.append(step)
    return steps


def details(job: Job) -> dict[str, float]:
    """Return the `DETAILS` of the steps after the warm-up."""
    rows = _metric_rows(job)
    figures = {}
    for name, (metric, combine) in DETAILS.items():
        values = [row[metric] for row in rows if metric in row]
        timed_values = values[job.workload.warm_up_steps :]
        if timed_values:
            figures[name] = combine(timed_values)
    return figures
