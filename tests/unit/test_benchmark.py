import json
import runpy

import pytest

from tests import jobs

SCRIPT = runpy.run_path(str(jobs.ROOT / "scripts/benchmark.py"))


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


@pytest.mark.parametrize("side", SCRIPT["SIDES"])
def test_each_sides_flags_make_a_plan(side):
    model = "--hf-checkpoint Qwen/Qwen3.5-9B" if side == "9b" else "--hf-checkpoint Qwen/Qwen3-4B"
    stack = {"sglang": "0.5.17", "torch_memory_saver": "0.0.10"}
    plan = jobs.plan(f"{model} {SCRIPT['JOB']} {SCRIPT['SIDES'][side]}", "h100:1", stack=stack)
    assert (plan.runs[0].engine.module == "rocm_rl.engine.fast_server") == (side != "untuned")
    assert side != "9b" or (plan.runs[0].memory.fits and not plan.warnings)
