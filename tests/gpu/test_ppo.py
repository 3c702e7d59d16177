"""PPO's critic on Transformer Engine in bf16. The self-test compares it with transformers."""

import pytest

from tests import jobs
from tests.gpu.running import TP2, run

PPO = "--advantage-estimator ppo --kl-coef 0.01 --self-test --colocate --offload-train"
JOBS = {
    "whole": f"--hf-checkpoint {jobs.QWEN3} {TP2} --actor-num-gpus-per-node 2",
    "lora": f"--hf-checkpoint {jobs.QWEN3} --lora-rank 16",
}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", JOBS)
def test_the_critic_passes_the_self_test_and_trains_between_offloads(name):
    job = run("train", f"ppo-{name}", f"{JOBS[name]} {PPO}")
    for check in ("critic_values", "critic_gradient", "critic_gradient_counted_once"):
        assert job.checks[f"self_test/{check}"]["status"] == "passed"
    assert min(job.series("critic/grad_norm")) > 0
