"""GAE and the value loss, against values that can be worked out by hand."""

from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

from rocm_rl.algorithms.ppo import apply_gae, value_loss
from rocm_rl.config.errors import StepRefused
from rocm_rl.rollout.sample import Episode, Sample
from rocm_rl.rollout.sources.base import Rollout
from rocm_rl.run.early_training import Accumulated
from rocm_rl.run.policy_update import PolicyUpdate
from rocm_rl.run.report.timings import Timings
from rocm_rl.run.state import LoopState
from tests import jobs


def scored(values, reward, mask=None, **fields):
    """Return a sample as GAE gets it: with its values, and with its reward as its advantage."""
    sample = Sample(tokens=[1], advantage=reward, **fields)
    sample.append([2] * len(values), [0.0] * len(values), weight_version=0)
    sample.critic_values = np.array(values, np.float32)
    if mask:
        sample.loss_mask = np.array(mask, np.int8)
    return sample


def gae(samples, flags=""):
    return apply_gae(samples, jobs.plan(f"--advantage-estimator ppo {flags}").runs[0].settings)


def test_without_discounts_every_return_is_the_reward():
    sample = scored([0.25, -1, 3], reward=2.0)
    gae([sample])
    assert sample.returns.tolist() == [2, 2, 2]
    assert sample.advantage.tolist() == [1.75, 3, -1]


def test_a_lambda_of_zero_looks_one_token_ahead():
    sample = scored([1, 2, 4], reward=8.0)
    gae([sample], "--gamma 0.5 --lambd 0")
    assert sample.returns.tolist() == [1, 2, 8]


def test_tool_output_adds_no_decay_and_takes_no_reward():
    sample = scored([0, 9, 9, 0, 9], reward=1.0, mask=[1, 0, 0, 1, 0])
    gae([sample], "--gamma 0.5")
    assert sample.advantage.tolist() == [0.5, 0, 0, 1, 0]


def test_an_episodes_samples_are_one_trajectory():
    episode = Episode()
    first = scored([1, 2], reward=8.0, episode=episode)
    second = scored([4], reward=8.0, episode=episode)
    wholly_masked = scored([9], reward=8.0, mask=[0], episode=episode)
    joined = scored([1, 2, 4], reward=8.0)
    gae([first, second, wholly_masked, joined], "--gamma 0.5 --lambd 0.5")
    assert [*first.advantage, *second.advantage] == joined.advantage.tolist() == [0.25, 1, 4]


def test_a_rejected_token_is_a_trajectory_by_itself():
    episode = Episode()
    rejected = scored([3], reward=8.0, episode=episode, is_rejected_token=True)
    reply = scored([0, 0], reward=8.0, episode=episode)
    gae([rejected, reply], "--gamma 0.5")
    assert rejected.advantage.tolist() == [5]
    assert reply.advantage.tolist() == [4, 8]


def test_the_kl_penalty_is_a_reward_on_each_token():
    sample = scored([0, 0, 0], reward=1.0, mask=[1, 0, 1])
    sample.log_probs = np.array([-1, -7, -1], np.float32)
    sample.ref_log_probs = np.array([-2, -1, -3], np.float32)
    metrics = gae([sample], "--kl-coef 0.25")
    assert sample.trained(sample.returns).tolist() == [0.25, 0.5]
    assert metrics["rollout/rewards"] == 1


@pytest.mark.parametrize(("values", "expected"), [((0, 1), 1), ((5, 5), 0), ((1, 0), -3)])
def test_explained_variance(values, expected):
    samples = [scored([value], float(reward)) for reward, value in enumerate(values)]
    assert gae(samples)["rollout/explained_variance"] == expected


def test_equal_returns_have_no_explained_variance():
    samples = [scored([0.1, 0.7], reward=0.3), scored([-0.2], reward=0.3)]
    assert "rollout/explained_variance" not in gae(samples)


def test_a_value_that_has_moved_too_far_towards_its_return_has_no_gradient():
    values = torch.tensor([0.25, 0.75, -1.0], requires_grad=True)
    terms = value_loss(values, old_values=torch.zeros(3), returns=torch.ones(3), clip=0.5)
    terms["value_loss"].sum().backward()
    assert terms["value_loss"].tolist() == [0.75**2, 0.5**2, 2**2]
    assert terms["value_clipfrac"].tolist() == [0, 1, 1]
    assert values.grad.tolist() == [-1.5, 0, -4]


def test_earlier_rollouts_can_be_saved_after_the_actor_refuses_its_first_step():
    run = jobs.plan("--advantage-estimator ppo").runs[0]
    roles = MagicMock(run=run)
    roles.trainers.sample_multiple = 1
    roles.trainers.values.return_value = [np.zeros(2, np.float32)]
    roles.step.side_effect = StepRefused("The loss is nan.")
    state = LoopState.starting_at(3)
    update = PolicyUpdate(
        roles=roles,
        state=state,
        checkers=MagicMock(),
        learning_watch=None,
        recorder=MagicMock(),
        timings=Timings(run),
    )
    with pytest.raises(StepRefused):
        update.train(3, Rollout([[scored([0, 0], reward=1.0)]], seconds=0), Accumulated())
    roles.trainers.step_critic.assert_called_once()
    assert not state.is_mid_rollout
