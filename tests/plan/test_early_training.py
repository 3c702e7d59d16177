"""Which jobs train during the rollout by default, which may, and which are refused."""

import pytest

from rocm_rl.config.errors import UsageError
from tests import jobs

FLAG = "--train-during-rollout"
USERS_CODE = """
import rocm_rl

class OwnLoss(rocm_rl.GRPO):
    def loss(self, tokens):
        return super().loss(tokens)

class OwnAdvantages(rocm_rl.GRPO):
    def advantages(self, group):
        return super().advantages(group)

class OwnWeights(rocm_rl.GRPO):
    def token_weights(self, samples):
        return super().token_weights(samples)

def function(*args, **kwargs):
    pass
"""
MIS = "--use-tis --custom-tis-function-path mis.compute_mis_weights_with_cp"
REFUSED = {
    "--async": "synchronous loop",
    "--fully-async": "synchronous loop",
    "--partial-rollout": "synchronous loop",
    "--debug-rollout-only": "both generate and train",
    "--load-debug-rollout-data d/{rollout_id}.pt": "both generate and train",
    "--rollout-function-path OWN:function": "returns a rollout whole",
    "--use-opd --opd-type sglang --rm-url http://127.0.0.1:1/generate": "served teacher",
    "--colocate --offload-train": "offloaded",
    "--colocate --offload-rollout": "offloaded",
    "--global-batch-size 8": "several optimizer steps",
    "--normalize-advantages": "mean and variance",
    f"{MIS} --tis-batch-normalize": "mean weight",
    "--custom-reward-post-process-path OWN:function": "sees the whole rollout",
    "--hidden-dropout 0.1": "dropout",
    "--deterministic-mode": "deterministic",
    "--sglang-enable-deterministic-inference": "deterministic",
    "--custom-algorithm-path OWN:OwnAdvantages": "`advantages`",
    "--custom-algorithm-path OWN:OwnWeights": "`token_weights`",
}
ONLY_IF_ASKED = (
    "--colocate",
    "--colocate --actor-num-gpus-per-node 8 --no-offload-train --no-offload-rollout",
    "--engine transformers",
    "--custom-algorithm-path OWN:OwnLoss",
    "--use-tis --custom-tis-function-path OWN:function",
)


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    file = tmp_path_factory.mktemp("code") / "early_code.py"
    file.write_text(USERS_CODE)

    def plan(flags, target="mi300x:8"):
        return jobs.plan(flags.replace("OWN", str(file)), target).runs[0]

    return plan


@pytest.mark.parametrize(
    "flags", ["", "--kl-coef 0.1", "--dynamic-sampling-filter-path check_reward_nonzero_std"]
)
def test_a_trainer_with_its_own_gpus_does_by_default(planned, flags):
    assert planned(flags).settings.loop.train_during_rollout
    assert not planned(f"{flags} --no-train-during-rollout").settings.loop.train_during_rollout
    assert not planned(flags, "cpu").settings.loop.train_during_rollout


@pytest.mark.parametrize("flags", ONLY_IF_ASKED)
def test_other_jobs_do_only_if_asked_and_keep_both_roles_resident(planned, flags):
    assert not planned(flags).settings.loop.train_during_rollout
    run = planned(f"{flags} {FLAG}")
    assert run.settings.loop.train_during_rollout
    assert not run.placement.offload_trainer
    assert not run.placement.offload_engines


@pytest.mark.parametrize("flags", REFUSED)
def test_it_is_off_or_refused_where_the_step_would_change(planned, flags):
    assert not planned(flags).settings.loop.train_during_rollout
    with pytest.raises(UsageError, match=f"{FLAG} cannot be used: .*{REFUSED[flags]}"):
        planned(f"{flags} {FLAG}")
