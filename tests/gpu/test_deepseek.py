"""DeepSeek-V3 passes the self-test on a GPU. Its keys are wider than its values."""

import pytest

from tests import jobs
from tests.gpu.running import run

JOB = "--self-test --colocate --num-rollout 1 --use-rollout-routing-replay"


@pytest.mark.parametrize("weights", ["bf16", "fp8"])
def test_the_self_test_passes(weights, tmp_path, monkeypatch):
    # On NVIDIA, this takes SGLang's Triton router for groups of experts, and not flashinfer's.
    monkeypatch.setenv("SGLANG_OPT_USE_JIT_KERNEL_GROUPED_TOPK", "1")
    model = jobs.DEEPSEEK if weights == "fp8" else jobs.config_folder("deepseek_v3", tmp_path)
    job = run("train", f"deepseek-{weights}", f"--hf-checkpoint {model} {JOB}")
    for name in ("gradient", "decode_after_push", "push_verified"):
        assert job.checks[f"self_test/{name}"]["status"] == "passed"
