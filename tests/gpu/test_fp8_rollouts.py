"""After a weight update, an FP8 engine holds the bytes of a fresh load.

`weight_update_equal` compares what the engine loaded, which torch quantised, with an update over
scrambled weights, which the Triton kernel quantised.
"""

import pytest

from tests import jobs
from tests.gpu.running import EAGLE, GLM47, run

FP8 = "--sglang-quantization fp8 --self-test --check-weight-update-equal"
OFFLOADED = "--colocate --offload-train --offload-rollout"
JOBS = {
    "ipc": f"--hf-checkpoint {jobs.QWEN3} {OFFLOADED} --rollout-fp8-block-size 64",
    "broadcast": f"{GLM47} {EAGLE} --rollout-num-gpus-per-engine 2",
    "experts": f"--hf-checkpoint {jobs.QWEN3_MOE} --colocate",
}


@pytest.mark.parametrize("name", JOBS)
def test_an_update_equals_a_fresh_load(name):
    job = run("train", f"fp8-{name}", f"{JOBS[name]} {FP8}")
    for check in (
        "weight_update_equal",
        "push_verified",
        "log_prob_gap_after_push",
        "self_test/decode_after_push",
    ):
        assert job.checks[check]["status"] == "passed"
