"""An MTP draft changes its length with the batch, and its samples stay those of the policy."""

import pytest

from tests.gpu.running import MIMO, planned, run

# A rollout has 32 samples. So hot that their lengths are uneven, and the batch shrinks slowly.
JOB = (
    f"{MIMO} --sglang-speculative-algorithm EAGLE --enable-mtp-training --colocate --self-test "
    "--global-batch-size 8 --num-rollout 3 --rollout-temperature 3 "
    "--custom-rm-path rocm_rl.qualify.self_test.job.reward "
    "--sglang-max-running-requests 40 --sglang-cuda-graph-bs 1 16 40"
)
ENGINES = {
    "one-rank": "",
    "two-ranks": "--actor-num-gpus-per-node 2 --rollout-num-gpus-per-engine 2",
}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("engine", ENGINES)
def test_the_draft_shortens_in_a_full_batch_and_grows_in_the_tail(engine):
    job = run("train", f"draft-lengths-{engine}", f"{JOB} {ENGINES[engine]}")
    assert "--speculative-adaptive" in planned(job)["engine"]["args"]

    log = "".join(file.read_text() for file in job.folder.glob("logs/engine*.log"))
    assert "steps 3 -> 1" in log
    assert "steps 1 -> 3" in log
    assert min(job.series("rollout/spec_accept_length")) > 1
    for name in ("push_verified", "draft_updated", "log_prob_gap_after_push"):
        assert job.checks[name]["status"] == "passed"
    assert job.checks["self_test/decode_after_push"]["status"] == "passed"
