"""Compare each parameter's gradient on a fixed batch with transformers' in one fp32 process."""

import math
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rocm_rl.algorithms.choice import algorithm_of
from rocm_rl.config.settings import Settings
from rocm_rl.models.miniature.shrink import SPECIAL_TOKENS, VOCAB
from rocm_rl.qualify.self_test.changed_adapter import ChangedAdapter
from rocm_rl.qualify.self_test.gradient_reference import GradientReference
from rocm_rl.rollout.sample import Sample
from rocm_rl.run.checks.record import CheckRecord
from rocm_rl.trainer.protocol import Gradients

# A gradient's distance is a share of the reference's norm. docs/suites.md has the measurements.
FP32_BOUND = 1e-3
BF16_MARGIN = 3  # times the reference model's own distance when it runs in bf16
BF16_FLOOR = 0.03
# The errors of a tensor with few values, such as one for each head, do not average out.
SMALL_TENSOR_SIZE = 64
SMALL_TENSOR_BF16_FLOOR = 0.15
NORM_BOUNDS = {"fp32": 1e-3, "bf16": 0.05}
COUNT_BOUND = 0.01


def fixed_batch(folder: Path, settings: Settings, dp_size: int) -> list[Sample]:
    """Return samples of random tokens, whose uneven lengths cross the kernels' blocks."""
    rng = random.Random(0)

    def random_tokens(count: int) -> list[int]:
        return [rng.randrange(len(SPECIAL_TOKENS), VOCAB) for _ in range(count)]

    samples = []
    for _ in range(math.lcm(8, dp_size * settings.batching.micro_batch_size)):
        response = random_tokens(rng.randint(8, 150))
        prompt = random_tokens(rng.randint(2, 9))
        advantage = rng.gauss(0.5, 1)  # not centred, so that the advantages do not cancel
        sample = Sample(tokens=prompt, advantage=advantage)
        unknown_log_probs = [math.nan] * len(response)  # so that every importance weight is 1
        sample.append(response, unknown_log_probs, weight_version=0)
        sample.ref_log_probs = np.full(len(response), -math.log(VOCAB), np.float32)
        samples.append(sample)

    token_weights = algorithm_of(settings.algorithm).token_weights(samples)
    reference = GradientReference(folder, torch.float32, settings)
    for sample, weights in zip(samples, token_weights, strict=True):
        sample.token_weights = weights
        reference.record_routes(sample)
    return samples


def _distances(
    gradients: dict[str, Any], expected: dict[str, Tensor], min_norm: float
) -> dict[str, float]:
    """Return each relative error. `min_norm` keeps a gradient near 0 from failing by rounding."""
    distances = {}
    for name, expected_gradient in expected.items():
        error = torch.as_tensor(gradients[name]) - expected_gradient
        size = max(float(expected_gradient.norm()), min_norm)
        distance = float(error.norm()) / size
        distances[name] = math.inf if math.isnan(distance) else distance
    return distances


def _bf16_bounds(expected: dict[str, Tensor], noise: dict[str, float]) -> dict[str, float]:
    bounds = {}
    for name, gradient in expected.items():
        is_small = gradient.numel() < SMALL_TENSOR_SIZE
        floor = SMALL_TENSOR_BF16_FLOOR if is_small else BF16_FLOOR
        bounds[name] = BF16_MARGIN * noise[name] + floor
    return bounds


def _check_counted_once(checks: CheckRecord, counts: dict[str, float], check_name: str) -> None:
    """Check that a weight on several ranks enters the norm once. Otherwise clipping is early."""
    errors = {name: abs(count - 1) for name, count in counts.items()}
    worst = max(errors, key=lambda name: errors[name])
    miscounted = [name for name, error in errors.items() if error >= COUNT_BOUND]
    meaning = "how often the gradient norm counts each parameter"
    if miscounted:
        message = (
            f"The trainer's gradient norm counts {worst} {counts[worst]:.2g} times. "
            f"{len(miscounted)} are miscounted."
        )
        checks.fail(check_name, message, meaning)
    checks.below(check_name, errors[worst], COUNT_BOUND, f"the error in {meaning}")


def judge(
    checks: CheckRecord,
    measured: Gradients,
    folder: Path,
    samples: list[Sample],
    settings: Settings,
    adapter: ChangedAdapter | None = None,
    reference: type[GradientReference] = GradientReference,
    prefix: str = "",
) -> None:
    """Check the trainer's gradients. Under LoRA, `folder` has `adapter` merged into the model.

    The critic has a `reference` of its own, and a `prefix` for the names of its checks.
    """

    def reference_gradients(dtype: torch.dtype) -> tuple[dict[str, Tensor], float]:
        all_gradients = reference(folder, dtype, settings).gradients(samples)
        adapted, adapters_norm = adapter.gradients(all_gradients) if adapter else ({}, 0.0)
        whole = {name: all_gradients[name] for name in measured.by_name if name not in adapted}
        norms = [float(gradient.norm()) for gradient in whole.values()]
        return adapted | whole, math.hypot(adapters_norm, *norms)

    expected, expected_norm = reference_gradients(torch.float32)
    min_norm = 1e-4 * expected_norm
    distances = _distances(measured.by_name, expected, min_norm)
    bounds = dict.fromkeys(expected, FP32_BOUND)
    if settings.model.dtype == "bf16":
        rounded, _ = reference_gradients(torch.bfloat16)
        bounds = _bf16_bounds(expected, noise=_distances(rounded, expected, min_norm))

    worst = max(distances, key=lambda name: distances[name] / bounds[name])
    meaning = f"the distance of {worst}'s gradient from transformers'"
    checks.below(f"{prefix}gradient", distances[worst], bounds[worst], meaning)

    _check_counted_once(checks, measured.counts, f"{prefix}gradient_counted_once")

    norm_error = abs(measured.norm / expected_norm - 1)
    norm_bound = NORM_BOUNDS[settings.model.dtype]
    meaning = "the gradient norm's distance from transformers'"
    checks.below(f"{prefix}gradient_norm_vs_referee", norm_error, norm_bound, meaning)
