"""Adapters in a real SGLang.

The self-test compares the engine and the trainer with transformers, under a large adapter.
"""

import pytest

from tests import jobs

pytestmark = pytest.mark.slow  # in CI, the suite qwen35-9b-lora runs an adapter in SGLang
SMALL = "--rehearse --self-test --num-rollout 1 --lora-rank 4 --lora-alpha 8"
JOBS = {
    "qwen3_5_moe": (
        "--target-modules all-linear,in_proj,out_proj --experts-shared-outer-loras --colocate"
    ),
    "qwen3_moe": (
        "--lora-type canonical_lora --target-modules v_proj,up_proj --check-lora-weight-equal"
    ),
    "glm4_moe": "--fully-async --engine sglang",
    "glm4_moe_lite": "",
    "deepseek_v3": "",
    "kimi_k2": "--use-rollout-routing-replay",
    "glm4": "--partial-rollout --colocate",
    "qwen3": "--engine transformers",
}


@pytest.mark.parametrize("family", JOBS)
def test_the_engine_applies_what_the_trainer_trains(tmp_path, family):
    run = jobs.train(
        tmp_path / "run", f"{SMALL} {JOBS[family]}", jobs.config_folder(family, tmp_path)
    )
    for name in (
        "adapter_applied",
        "self_test/gradient",
        "self_test/decode_after_push",
        "log_prob_gap_after_push",
    ):
        assert run.checks[name]["status"] == "passed"
    assert run.checks["self_test/decode_before_push"]["value"] < 1e-3
    model = jobs.miniature(family) / "model.safetensors"
    assert 0 < run.series("weights/adapter_bytes")[0] < model.stat().st_size / 5


def test_a_missing_adapter_fails_the_run(tmp_path):
    run = jobs.train(tmp_path, "--rehearse --lora-rank 4 --plant-fault missing-adapter", status=1)
    assert run.checks["adapter_applied"]["status"] == "failed"
    assert not run.series("train/step")
