"""Compare the log-probs after prompts with images against those of transformers' whole model."""

from pathlib import Path

import numpy as np
import torch

from rocm_rl.config.settings import Settings
from rocm_rl.engine.transformers_engine import load_plain_model
from rocm_rl.models.vision.processor import ImageProcessor
from rocm_rl.rollout.sample import Sample
from rocm_rl.run.checks.record import CheckRecord

FP32_BOUND = 1e-3
BF16_MARGIN = 3  # times the reference model's own distance when it runs in bf16


@torch.no_grad()
def _reference_log_probs(
    folder: Path, dtype: torch.dtype, samples: list[Sample], temperature: float
) -> np.ndarray:
    """Return the log-probs of all responses. The model counts the positions by itself."""
    model = load_plain_model(folder, dtype)
    processor = ImageProcessor(folder)
    log_probs = []
    for sample in samples:
        input_ids = torch.tensor([sample.tokens[:-1]])
        inputs = processor.model_inputs(input_ids, sample.images)
        logits = model(input_ids, **inputs, use_cache=False).logits[0, -sample.response_length :]
        targets = torch.tensor(sample.response_tokens)[:, None]
        log_probs.append((logits.float() / temperature).log_softmax(-1).gather(1, targets)[:, 0])
    return torch.cat(log_probs).numpy()


def check_images(
    checks: CheckRecord, samples: list[Sample], weights: Path, settings: Settings, moment: str
) -> None:
    """Record a check for the engine and one for the trainer. `moment` ends their names."""
    if not samples:
        return
    temperature = settings.rollout.rollout_temperature
    expected = _reference_log_probs(weights, torch.float32, samples, temperature)
    bound = FP32_BOUND
    if settings.model.dtype == "bf16":
        rounded = _reference_log_probs(weights, torch.bfloat16, samples, temperature)
        bound += BF16_MARGIN * float(np.abs(rounded - expected).mean())

    for side, column in (("engine", "rollout_log_probs"), ("trainer", "log_probs")):
        log_probs = np.concatenate([getattr(sample, column) for sample in samples])
        gap = float(np.abs(log_probs - expected).mean())
        meaning = f"after images, the mean distance of the {side}'s log-probs from transformers'"
        checks.below(f"{side}_images_{moment}", gap, bound, meaning)
