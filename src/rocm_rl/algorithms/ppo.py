"""PPO with a critic: generalised advantage estimation (GAE), and the clipped value loss.

A *trajectory* is the trained tokens of an episode, with its samples one after the other. So a
tool's output adds no decay, and the last token of one sample is followed by the first of the next.

    reward[t]    = -kl_coef * (log-prob - the reference's), plus the episode's reward at the last t
    delta[t]     = reward[t] + gamma * value[t + 1] - value[t], with a value of 0 after the last t
    advantage[t] = delta[t] + gamma * lambda * advantage[t + 1]
    return[t]    = advantage[t] + value[t], which the critic is trained on
"""

from typing import TYPE_CHECKING

import numpy as np

from rocm_rl.algorithms.base import Requirements
from rocm_rl.algorithms.grpo import GRPO
from rocm_rl.config.settings import Settings
from rocm_rl.rollout.metrics import token_mean
from rocm_rl.rollout.sample import Metrics, Sample, by_episode

if TYPE_CHECKING:
    from torch import Tensor

MIN_VARIANCE = 1e-10  # returns that vary less than this differ only by rounding


class PPO(GRPO):
    """Gives each episode its raw reward, which `apply_gae` then turns into advantages."""

    def requirements(self) -> Requirements:
        return Requirements(every_sample=True)

    def advantages(self, group: list[Sample]) -> list[float]:
        return [sample.reward for sample in group]

    def kl_penalties(self, episode: list[Sample]) -> list[float]:
        return [0.0] * len(episode)  # GAE has counted the penalty among the rewards


def generalised_advantages(
    rewards: np.ndarray, values: np.ndarray, gamma: float, lambd: float
) -> np.ndarray:
    """Return the advantage of each token of one trajectory."""
    next_values = np.append(values[1:], 0.0)
    deltas = rewards + gamma * next_values - values
    advantage = 0.0
    backwards = []
    for delta in reversed(deltas.tolist()):
        advantage = delta + gamma * lambd * advantage
        backwards.append(advantage)
    return np.array(backwards)[::-1]


def _trajectories(samples: list[Sample]) -> list[list[Sample]]:
    """Return the samples of each trajectory.

    Nothing follows a token that a grammar rejected, so that token is a trajectory by itself.
    """
    trajectories = [[sample] for sample in samples if sample.is_rejected_token]
    return trajectories + by_episode([sample for sample in samples if not sample.is_rejected_token])


def _trained_values(samples: list[Sample]) -> np.ndarray:
    values = []
    for sample in samples:
        assert sample.critic_values is not None
        values.append(sample.trained(sample.critic_values))
    return np.concatenate(values).astype(np.float64)


def _token_rewards(trajectory: list[Sample], kl_coef: float) -> np.ndarray:
    rewards = np.zeros(sum(sample.trained_length for sample in trajectory))
    if kl_coef:
        log_ratios = [sample.trained(sample.log_ratio_to_reference) for sample in trajectory]
        rewards -= kl_coef * np.concatenate(log_ratios)
    rewards[-1] += trajectory[-1].advantage
    return rewards


def _by_sample(trajectory: list[Sample], values: np.ndarray) -> list[np.ndarray]:
    """Turn a value for each trained token into a column for each sample, with 0 where masked."""
    columns = []
    start = 0
    for sample in trajectory:
        column = np.zeros(sample.response_length)
        column[sample.loss_mask > 0] = values[start : start + sample.trained_length]
        columns.append(column)
        start += sample.trained_length
    return columns


def apply_gae(samples: list[Sample], settings: Settings) -> Metrics:
    """Set the samples' advantages and returns, and return the metrics of that.

    On entry, each sample has the critic's values, and its episode's reward as its advantage.
    """
    samples = [sample for sample in samples if sample.trained_length]
    metrics = {"rewards": token_mean(samples, lambda sample: sample.advantage)}
    flags = settings.algorithm
    for trajectory in _trajectories(samples):
        values = _trained_values(trajectory)
        rewards = _token_rewards(trajectory, flags.kl_coef)
        advantages = generalised_advantages(rewards, values, flags.gamma, settings.critic.lambd)
        for sample, column in zip(trajectory, _by_sample(trajectory, advantages), strict=True):
            assert sample.critic_values is not None
            sample.advantage = column
            sample.returns = (column + sample.critic_values).astype(np.float32)

    metrics["returns"] = token_mean(samples, lambda sample: sample.returns)
    metrics["values"] = token_mean(samples, lambda sample: sample.critic_values)
    metrics["explained_variance"] = _explained_variance(samples)
    return {f"rollout/{name}": value for name, value in metrics.items() if value is not None}


def _explained_variance(samples: list[Sample]) -> float | None:
    """Return the share of the returns' variance that the values predict, if the returns vary."""
    errors = np.concatenate([sample.trained(sample.advantage) for sample in samples])
    variance = np.var(_trained_values(samples) + errors)
    if variance < MIN_VARIANCE:
        return None
    return float(1 - np.var(errors) / variance)


def value_loss(
    values: "Tensor", old_values: "Tensor", returns: "Tensor", clip: float
) -> "dict[str, Tensor]":
    """Return each token's `value_loss`, and whether its value has moved beyond the clip."""
    change = values - old_values
    clipped_values = old_values + change.clamp(-clip, clip)
    unclipped = (values - returns).square()
    clipped = (clipped_values - returns).square()
    return {
        "value_loss": unclipped.maximum(clipped),
        "value_clipfrac": (change.abs() > clip).float(),
    }


ALGORITHM = PPO
