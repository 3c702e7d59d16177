"""Our decode kernels serve FP8 weights and an FP8 KV cache, in SGLang's graphs."""

import re

import pytest

from tests import jobs
from tests.gpu.running import run

# Graphs of 1 and 64 requests take a small and a large tiling of `fp8_projections.py`.
JOB = (
    f"--hf-checkpoint {jobs.QWEN3} --colocate --self-test --num-rollout 1 "
    "--sglang-cuda-graph-bs 1 64 --sglang-max-running-requests 64"
)
FORMATS = {
    "both": "--sglang-quantization fp8 --sglang-kv-cache-dtype fp8_e4m3",
    "e5m2": "--sglang-kv-cache-dtype fp8_e5m2",
}


@pytest.mark.parametrize("name", FORMATS)
def test_the_kernels_pass_their_trials_and_the_self_test(name):
    job = run("train", f"fp8-decode-{name}", f"{JOB} {FORMATS[name]}")
    assert job.checks["self_test/decode_after_push"]["status"] == "passed"
    log = (job.folder / "logs/engine-0.log").read_text()
    trials = "\n".join(re.findall(r".*(?:Trial of the|stays off).*", log))
    print(trials)
    assert "Trial of the decode attention on a batch of 1:" in trials
    assert "Trial of the fused decode step on a batch of 1:" in trials
    assert "Trial of the fused decode step on a batch of 64:" in trials
    # A kernel may be no faster on a miniature, or on a GPU that other jobs use.
    assert "stays off: it raised" not in trials
    assert "stays off: its results differ" not in trials
