"""The plan of a job with a critic: its flags, its memory and its forecast."""

import json

import pytest

from rocm_rl.config.errors import UsageError
from rocm_rl.models.parameters import text_parameters
from rocm_rl.plan.build import make_plan
from rocm_rl.plan.needs import checkpoint_bytes
from rocm_rl.rocm.host import target_host
from tests import jobs

PPO = "--advantage-estimator ppo"
ONE_GPU = "--colocate --actor-num-gpus-per-node 1"


def run_of(flags, model=jobs.QWEN3):
    return jobs.plan(f"{ONE_GPU} {flags}", "mi355x:1", model).runs[0]


def test_miles_ppo_recipes_plan_unchanged(monkeypatch):
    folder = jobs.public_data("recipes")
    monkeypatch.chdir(folder)
    recipes = map(json.loads, (folder / "recipes.jsonl").read_text().splitlines())
    commands = [recipe["argv"] for recipe in recipes if "ppo" in recipe["argv"]]
    assert len(commands) == 2
    for argv in commands:
        plan = make_plan(argv, target_host("mi355x:8"), env={})
        assert not plan.blocking
        assert plan.runs[0].settings.of_critic().optimizer.lr == 1e-5


@pytest.mark.parametrize("model", [jobs.QWEN3, jobs.MIMO])
def test_the_critic_is_the_model_without_its_output_layer(model):
    grpo = run_of("", model)
    ppo = run_of(PPO, model)
    shape = ppo.shape
    output_layer = 0 if shape.tied else shape.vocab * shape.hidden
    parameters = text_parameters(shape) - output_layer
    added = {
        part: size - grpo.memory.trainer.get(part, 0) for part, size in ppo.memory.trainer.items()
    }
    assert added["critic"] == pytest.approx(2 * parameters, rel=1e-4)
    assert added["optimizer"] == pytest.approx(12 * parameters, rel=1e-4)
    assert added["gradients"] >= added["critic"]
    assert checkpoint_bytes(ppo) - checkpoint_bytes(grpo) == pytest.approx(14 * parameters, 1e-4)


def test_a_critic_with_adapters_shares_the_frozen_weights():
    trainer = run_of(f"{PPO} --lora-rank 32").memory.trainer
    assert 0 < trainer["critic"] < 0.02 * trainer["weights"]


def test_the_forecast_has_the_critics_two_passes():
    parts = run_of(f"{PPO} --score-first").forecast.parts
    assert parts["training"] < parts["critic"] < parts["training"] + parts["log_probs"]
    assert "critic" not in run_of("").forecast.parts


def test_the_critics_schedule_is_its_own():
    flags = f"{PPO} --lr 1e-6 --lr-warmup-fraction 0.5 --num-critic-only-steps 1"
    settings = jobs.plan(f"{flags} --critic-lr-warmup-iters 2").runs[0].settings
    critics = settings.of_critic()
    assert (settings.total_steps, critics.total_steps) == (3, 4)
    assert critics.optimizer.lr == 1e-6
    assert (critics.optimizer.lr_warmup_iters, critics.optimizer.lr_warmup_fraction) == (2, 0)


@pytest.mark.parametrize("flag", ["--lambd 0.9", "--critic-lr 1e-5", "--num-critic-only-steps 1"])
def test_a_critics_flag_without_a_critic_is_refused(flag):
    with pytest.raises(UsageError, match="needs --advantage-estimator ppo"):
        jobs.plan(flag)


def test_an_algorithm_of_ones_own_cannot_have_a_critic():
    with pytest.raises(UsageError, match="cannot have a critic"):
        jobs.plan(f"{PPO} --custom-algorithm-path rocm_rl.algorithms.grpo.GRPO")


def test_ppo_does_not_train_during_the_rollout():
    assert jobs.plan("", "mi355x:8").runs[0].settings.loop.train_during_rollout
    assert not jobs.plan(PPO, "mi355x:8").runs[0].settings.loop.train_during_rollout
    with pytest.raises(UsageError, match="critic"):
        jobs.plan(f"{PPO} --train-during-rollout")


def test_one_sample_a_prompt_is_fine_but_an_actor_that_never_trains_is_warned_of():
    assert "advantage is 0" not in " ".join(jobs.plan(f"{PPO} --n-samples-per-prompt 1").warnings)
    assert "never trains" in " ".join(jobs.plan(f"{PPO} --num-critic-only-steps 4").warnings)


def test_a_rehearsal_and_the_self_test_train_both_models():
    flags = f"{PPO} --num-critic-only-steps 50 --num-rollout 100 --critic-load big --self-test"
    plan = jobs.plan(f"{flags} --rehearse --rehearsal-rollouts 2")
    for run in (plan.runs[0], plan.self_test):
        assert run.settings.critic.num_critic_only_steps == 1
        assert run.settings.critic.critic_load is None


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--critic-lr 0.1", "will wreck the critic"),
        ("--critic-lr 0", "the critic never learns"),
        ("--rollout-top-k 1", "never tries another response"),
        (
            "--n-samples-per-prompt 1 --dynamic-sampling-filter-path check_reward_nonzero_std",
            "rejects every group",
        ),
    ],
)
def test_flags_under_which_ppo_cannot_learn_are_warned_of(flags, warning):
    assert warning in " ".join(jobs.plan(f"{PPO} {flags}").warnings)
