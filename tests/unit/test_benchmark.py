import json
import runpy
from itertools import pairwise

import pytest

from tests import jobs

SCRIPT = runpy.run_path(str(jobs.ROOT / "scripts/benchmark.py"))
PEER = runpy.run_path(str(jobs.ROOT / "scripts/benchmark_trl.py"))


def _figures(folder, generation_seconds):
    rows = []
    for seconds in generation_seconds:
        times = {"rollout": seconds, "actor_train": 0.5, "update_weights": 0.125, "step": seconds + 0.75}
        rows += [{"rollout/response_lengths": 256}, {f"perf/{name}_time": value for name, value in times.items()}]
    (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return SCRIPT["figures"](folder)


def test_figures_are_medians_after_the_warm_up(tmp_path):
    figures = _figures(tmp_path, [50, 40, 1, 9, 2])
    assert (figures["step"], figures["generation_tokens_per_s"]) == (2.75, 128 * 256 / 2)
    assert figures["seconds"] == {"generation": 2, "log-probs": 0, "training": 0.5, "push": 0.125, "other": 0.125}
    assert _figures(tmp_path, [50, 4])["step"] == 4.75


def test_both_sides_count_trained_tokens_over_the_same_steps(tmp_path):
    ours = _figures(tmp_path, [50, 40, 1, 9, 2])
    peers = PEER["figures"]([50.75, 91.5, 93.25, 103.0, 105.75], [128 * 256] * 5)
    assert peers["steps"] == [1.75, 9.75, 2.75]
    assert peers["trained_tokens_per_s"] == 3 * 128 * 256 / 14.25
    assert peers == {name: ours[name] for name in peers}


@pytest.mark.parametrize(("side", "peer_side"), [("default", "trl"), ("partial", "trl-skewed")])
def test_the_peer_gets_the_same_workload(side, peer_side):
    words = f"{SCRIPT['JOB']} {SCRIPT['SIDES'][side]}".split()
    ours = dict(pairwise(words))
    theirs = PEER["settings"](SCRIPT["PEER_SIDES"][peer_side][1:])
    samples = int(ours["--rollout-batch-size"]) * int(ours["--n-samples-per-prompt"])
    assert theirs["per_device_train_batch_size"] * theirs["gradient_accumulation_steps"] == samples
    assert theirs["num_generations"] == int(ours["--n-samples-per-prompt"])
    assert theirs["max_completion_length"] == int(ours["--rollout-max-response-len"])


@pytest.mark.parametrize("side", SCRIPT["SIDES"])
def test_each_sides_flags_make_a_plan(side):
    model = "--hf-checkpoint Qwen/Qwen3.5-9B" if side.startswith("9b") else "--hf-checkpoint Qwen/Qwen3-4B"
    stack = {"sglang": "0.5.17", "torch_memory_saver": "0.0.10"}
    plan = jobs.plan(f"{model} {SCRIPT['JOB']} {SCRIPT['SIDES'][side]}", "h100:1", stack=stack)
    assert (plan.runs[0].engine.module == "rocm_rl.engine.fast_server") == ("--fast-engine" in SCRIPT["SIDES"][side])
    if side.startswith("9b"):
        assert plan.runs[0].memory.fits
        assert not plan.warnings
