"""DeepSeek-V3 and Kimi-K2 rehearse from their published configs, which are FP8."""

import pytest

from tests import jobs

pytestmark = pytest.mark.slow
REHEARSAL = "--rehearse --self-test --num-rollout 1 --use-rollout-routing-replay"


def test_in_fp32_sglang_and_the_trainer_agree_with_transformers(tmp_path):
    model = jobs.config_folder("deepseek_v3", tmp_path)
    run = jobs.train(tmp_path / "run", f"{REHEARSAL} --enable-mtp-training", model)
    for path in ("decode", "prefill", "trainer"):
        assert run.checks[f"self_test/{path}_after_push"]["value"] < 1e-4


@pytest.mark.parametrize(
    ("model", "flags"),
    [(jobs.DEEPSEEK, "--enable-mtp-training"), (jobs.KIMI, "--sglang-kv-cache-dtype fp8_e4m3")],
    ids=["deepseek", "kimi"],
)
def test_the_published_config_rehearses_with_fp8_rollouts(tmp_path, model, flags):
    run = jobs.train(tmp_path, f"{REHEARSAL} {flags}", model)
    assert run.checks["self_test/push_verified"]["status"] == "passed"
    assert run.checks["self_test/trainer_after_push"]["value"] < 1e-4
    assert run.checks["self_test/decode_after_push"]["value"] > 1e-4  # so the engine is in FP8
