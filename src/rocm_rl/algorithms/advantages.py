"""GRPO: a response's advantage is its reward, standardised within its prompt's group."""

import numpy as np

from rocm_rl.config.settings import Algorithm
from rocm_rl.rollout.sample import Group, Sample


def group_advantages(rewards: list[float]) -> np.ndarray:
    values = np.asarray(rewards, dtype=np.float64)
    if values.min() == values.max():  # exactly zero, also for a group of one
        return np.zeros_like(values)
    return (values - values.mean()) / (values.std(ddof=1) + 1e-6)


def penalised_reward(sample: Sample, kl_coef: float) -> float:
    if not kl_coef or sample.log_probs is None or sample.ref_log_probs is None:
        return sample.reward
    return sample.reward - kl_coef * float((sample.log_probs - sample.ref_log_probs).sum())


def set_advantages(groups: list[Group], algorithm: Algorithm) -> None:
    for group in groups:
        advantages = group_advantages([penalised_reward(sample, algorithm.kl_coef) for sample in group])
        for sample, advantage in zip(group, advantages, strict=True):
            sample.advantage = float(advantage)


def token_weights(samples: list[Sample], per_token: bool) -> list[float]:
    """The weight of each token of each sample. They sum to 1, so a mean is a plain sum under any split."""
    if per_token:
        return [1 / sum(sample.response_length for sample in samples)] * len(samples)
    return [1 / (sample.response_length * len(samples)) for sample in samples]
