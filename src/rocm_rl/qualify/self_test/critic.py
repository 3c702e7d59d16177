"""Compare the values and the gradients of PPO's critic with those of transformers' trunk."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rocm_rl.algorithms.ppo import value_loss
from rocm_rl.config.settings import Settings
from rocm_rl.qualify.self_test import gradients
from rocm_rl.qualify.self_test.changed_adapter import ChangedAdapter
from rocm_rl.qualify.self_test.gradient_reference import GradientReference
from rocm_rl.rollout.sample import Sample
from rocm_rl.run.checks.record import CheckRecord
from rocm_rl.trainer import value_head
from rocm_rl.trainer.protocol import Gradients

SHARE_WITH_GRADIENT = 0.75  # of the tokens. The others' value loss is clipped


class CriticReference(GradientReference):
    """transformers' trunk with a new value head, under the value loss."""

    def __init__(self, folder: Path, dtype: torch.dtype, settings: Settings) -> None:
        super().__init__(folder, dtype, settings.of_critic())
        trained_dtype = torch.bfloat16 if settings.model.dtype == "bf16" else torch.float32
        self.head = value_head.ValueHead(self.shape.hidden, trained_dtype, settings.layers.seed)
        self.model.add_module(value_head.NAME, self.head.to(dtype))

    def values(self, sample: Sample) -> Tensor:
        inputs = torch.tensor([sample.tokens[:-1]])
        hidden = self.trunk(inputs, use_cache=False).last_hidden_state
        return self.head(hidden[0, -sample.response_length :])

    def loss(self, sample: Sample) -> Tensor:
        old_values = torch.as_tensor(sample.critic_values)
        returns = torch.as_tensor(sample.returns)
        clip = self.settings.critic.value_clip
        losses = value_loss(self.values(sample), old_values, returns, clip)["value_loss"]
        return losses @ torch.as_tensor(sample.token_weights, dtype=torch.float32)


@torch.no_grad()
def _reference_values(
    folder: Path, dtype: torch.dtype, settings: Settings, samples: list[Sample]
) -> list[np.ndarray]:
    reference = CriticReference(folder, dtype, settings)
    return [reference.values(sample).numpy() for sample in samples]


def fixed_batch(folder: Path, settings: Settings, dp_size: int) -> list[Sample]:
    """Return the actor's fixed batch, with old values and returns.

    Both lie so far from the true values that rounding never decides which tokens are clipped.
    """
    samples = gradients.fixed_batch(folder, settings.of_critic(), dp_size)
    rng = np.random.default_rng(0)
    true_values = _reference_values(folder, torch.float32, settings, samples)
    for sample, values in zip(samples, true_values, strict=True):
        has_gradient = rng.random(len(values)) < SHARE_WITH_GRADIENT
        sample.critic_values = values + np.float32(settings.critic.value_clip + 1)
        sample.returns = values + np.where(has_gradient, 2, -2).astype(np.float32)
    return samples


def _distance(values: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """Return the mean error, as a share of the mean size."""
    errors = np.concatenate(values) - np.concatenate(expected)
    return float(np.abs(errors).mean() / np.abs(np.concatenate(expected)).mean())


def judge(
    checks: CheckRecord,
    values: list[np.ndarray],
    measured: Gradients,
    folder: Path,
    samples: list[Sample],
    settings: Settings,
    adapter: ChangedAdapter | None = None,
) -> None:
    """Check the critic's values and gradients, as `gradients.judge` checks the actor's."""
    expected = _reference_values(folder, torch.float32, settings, samples)
    bound = gradients.FP32_BOUND
    if settings.model.dtype == "bf16":
        rounded = _reference_values(folder, torch.bfloat16, settings, samples)
        bound = gradients.BF16_MARGIN * _distance(rounded, expected) + gradients.BF16_FLOOR
    meaning = "the distance of the critic's values from transformers'"
    checks.below("critic_values", _distance(values, expected), bound, meaning)

    gradients.judge(
        checks, measured, folder, samples, settings, adapter, CriticReference, prefix="critic_"
    )
