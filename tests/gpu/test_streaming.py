"""Both streaming loops with EAGLE: responses go on across a weight update, as does the draft."""

import json

import pytest

from tests.gpu.running import EAGLE, MIMO, run

BOUND = 2
# So hot that lengths are very uneven, and so few requests at once that pushes interrupt them.
JOB = (
    f"{MIMO} {EAGLE} --rollout-temperature 3 "
    f"--custom-rm-path rocm_rl.qualify.self_test.job.reward --save-samples "
    f"--num-rollout 8 --max-staleness {BOUND} --sglang-max-running-requests 4"
)
LOOPS = {"partial": "--partial-rollout --colocate", "fully-async": "--fully-async"}


def test_a_partial_rollout_stays_in_place_through_training_and_a_push():
    job = run(
        "train",
        "in-place",
        f"{JOB} {LOOPS['partial']} --no-offload-rollout --pause-generation-mode in_place",
    )
    assert 1 <= max(job.series("rollout/staleness")) <= BOUND
    assert not any(job.series("rollout/continued_ratio"))
    for name in ("push_verified", "draft_updated", "log_prob_gap_after_push"):
        assert job.checks[name]["status"] == "passed"


@pytest.mark.parametrize("loop", LOOPS)
def test_responses_go_on_across_a_push(loop):
    job = run("train", f"streaming-{loop}", f"{JOB} {LOOPS[loop]} --pause-generation-mode abort")
    lines = [
        line
        for file in job.folder.glob("samples/*.jsonl")
        for line in file.read_text().splitlines()
    ]
    assert any(len(set(json.loads(line)["weight_versions"])) > 1 for line in lines)
    assert 1 <= max(job.series("rollout/staleness")) <= BOUND
    assert min(job.series("rollout/spec_accept_length")) > 1
    for name in ("push_verified", "draft_updated", "log_prob_gap_after_push"):
        assert job.checks[name]["status"] == "passed"
