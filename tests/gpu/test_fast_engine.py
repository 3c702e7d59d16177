"""The fused decode step and bursts of steps, in graphs and under both of SGLang's schedulers."""

import pytest

from tests import jobs
from tests.gpu.running import run

# So hot that lengths are very uneven, and responses stop within bursts.
JOB = (
    f"--hf-checkpoint {jobs.QWEN3} --colocate --rollout-temperature 3 "
    "--custom-rm-path rocm_rl.qualify.self_test.job.reward"
)
SCHEDULERS = {"overlap": "", "no-overlap": "--sglang-disable-overlap-schedule"}


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_the_trainer_agrees_with_the_sampled_log_probs(scheduler):
    job = run("train", f"fast-engine-{scheduler}", f"{JOB} {SCHEDULERS[scheduler]}")
    assert max(job.series("train/train_rollout_logprob_abs_diff")) < 0.02
    assert "The fused decode step" not in (job.folder / "logs/engine-0.log").read_text()
