"""--train-during-rollout beside a real engine, against the plain loop on the same samples."""

import pytest

from tests import jobs
from tests.gpu.running import FOLDER, run

# So hot that lengths are very uneven, and so few requests at once that groups finish in turn.
JOB = (
    f"--hf-checkpoint {jobs.QWEN3} --rollout-temperature 3 --calculate-per-token-loss "
    "--custom-rm-path rocm_rl.qualify.self_test.job.reward --sglang-max-running-requests 4 "
    "--no-use-tis"  # which the plan would choose for the replay
)
LAYOUTS = {"colocated": "--colocate", "dp2": "--actor-num-gpus-per-node 2"}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_steps_are_the_plain_loops(layout):
    flags = f"{JOB} {LAYOUTS[layout]}"
    dumps = f"{FOLDER}/early-{layout}-dumps/{{rollout_id}}.pt"
    early_flags = f"{flags} --train-during-rollout --save-debug-rollout-data {dumps}"
    early = run("train", f"early-{layout}", early_flags)
    plain = run("train", f"plain-{layout}", f"{flags} --load-debug-rollout-data {dumps}")

    assert len(early.series("perf/early_train_time")) == 2
    assert early.checks["log_prob_gap_after_push"]["status"] == "passed"
    for name in ("train/grad_norm", "train/loss", "train/entropy_loss", "rollout/log_probs"):
        assert early.series(name) == pytest.approx(plain.series(name), rel=0.03, abs=1e-4), name
