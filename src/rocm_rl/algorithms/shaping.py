"""What flags do to a whole rollout's rewards and advantages, under any algorithm."""

import numpy as np

from rocm_rl.algorithms.mis import weigh_by_mis
from rocm_rl.config.algorithm_settings import AlgorithmSettings
from rocm_rl.rollout.sample import Metrics, Sample, by_episode

PENALTY = "overlong_penalty"


def penalise_overlong(samples: list[Sample], flags: AlgorithmSettings, limit: int) -> None:
    """It grows from 0, where a response enters the buffer before the limit. A resumed sample may have it already."""
    buffer = flags.overlong_buffer_len
    for sample in samples:
        if buffer and PENALTY not in sample.reward_fields:
            excess = max(0, sample.response_length - (limit - buffer))
            penalty = -excess / buffer * flags.overlong_penalty_factor
            sample.reward_fields = sample.reward_fields | {PENALTY: penalty}
            sample.reward += penalty


def _kl_to_teacher(sample: Sample, flags: AlgorithmSettings) -> np.ndarray:
    """For each response token."""
    assert sample.teacher_log_probs is not None
    if not flags.opd_log_prob_top_k:
        student = sample.rollout_log_probs if flags.use_rollout_logprobs else sample.log_probs
        return np.where(sample.loss_mask > 0, student - sample.teacher_log_probs, 0)
    assert sample.top_log_probs is not None
    student, teacher = sample.top_log_probs, sample.teacher_log_probs
    logits = {"student_p": student, "teacher_p": teacher, "none": np.zeros_like(student)}[flags.opd_reward_weight_mode]
    weights = np.exp(logits - logits.max(1, keepdims=True))
    return (weights * (student - teacher)).sum(1) / weights.sum(1)


def _distil(samples: list[Sample], flags: AlgorithmSettings) -> Metrics:
    trained = []
    for sample in samples:
        kl = _kl_to_teacher(sample, flags)
        sample.advantage = sample.advantage - flags.opd_kl_coef * kl
        trained.append(sample.trained(kl))
    return {"opd_reverse_kl": float(np.concatenate(trained).mean())}


def _whiten(samples: list[Sample]) -> None:
    every = np.concatenate([sample.trained(sample.advantage) for sample in samples]).astype(np.float64)
    variance = every.var(ddof=1) if len(every) > 1 else 0.0
    mean, spread = float(every.mean()), float(np.sqrt(variance + 1e-8))
    for sample in samples:
        sample.advantage = (sample.advantage - mean) / spread


def _divide_by_constant(samples: list[Sample], divisor: float) -> None:
    """The token weights divide by an episode's length."""
    for episode in by_episode(samples):
        length = sum(sample.trained_length for sample in episode)
        for sample in episode:
            sample.advantage_weights = sample.advantage_weights * length / divisor


def shape_advantages(samples: list[Sample], flags: AlgorithmSettings) -> Metrics:
    """Returns figures to log under `rollout/`."""
    samples = [sample for sample in samples if sample.trained_length]
    metrics: Metrics = {}
    if not samples:
        return metrics
    if flags.use_opd:
        metrics |= _distil(samples, flags)
    if flags.normalize_advantages:
        _whiten(samples)
    if flags.pg_loss_divisor:
        _divide_by_constant(samples, flags.pg_loss_divisor)
    if flags.correction == "mis":
        metrics |= weigh_by_mis(samples, flags)
    return {f"rollout/{name}": value for name, value in metrics.items()}
