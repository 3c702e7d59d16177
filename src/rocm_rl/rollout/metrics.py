"""Rollout and evaluation metrics, under Miles' names. One that a batch cannot supply is left out."""

import zlib
from collections import Counter
from collections.abc import Callable
from math import comb
from typing import Any

import numpy as np

from rocm_rl.algorithms.advantages import token_weights
from rocm_rl.rollout.sample import Group, Metrics, Sample


def flatten(groups: list[Group]) -> list[Sample]:
    return [sample for group in groups for sample in group]


def token_mean(samples: list[Sample], values: Callable[[Sample], np.ndarray | None], per_token: bool) -> float | None:
    """Averaged as the loss is, over the samples that have such values."""
    pairs = [(sample, array.sum(dtype=np.float64)) for sample in samples if (array := values(sample)) is not None]
    if not pairs:
        return None
    having, sums = map(list, zip(*pairs, strict=True))
    return float(np.dot(token_weights(having, per_token), sums))


def log_prob_gap(samples: list[Sample]) -> float | None:
    """The mean absolute difference between trainer and engine. Unlike a difference of means, it cannot cancel."""
    return token_mean(samples, lambda s: None if s.log_probs is None else abs(s.log_probs - s.rollout_log_probs), True)


def _repeats(text: str) -> bool:
    tail = text[-10000:].encode(errors="replace")
    return len(text) > 10000 and len(tail) > 10 * len(zlib.compress(tail))


def _responses(samples: list[Sample]) -> Metrics:
    lengths = [sample.response_length for sample in samples]
    summaries: dict[str, Any] = {
        "mean": np.mean(lengths),
        "median": np.median(lengths),
        "max": max(lengths),
        "min": min(lengths),
    }
    metrics = {f"response_len/{name}": float(value) for name, value in summaries.items()}
    metrics["truncated_ratio"] = float(np.mean([sample.completion.truncated for sample in samples]))
    metrics["repetition_frac"] = float(np.mean([_repeats(sample.response) for sample in samples]))
    if passes := sum(sample.completion.verify_passes for sample in samples):
        metrics["spec_accept_length"] = sum(lengths) / passes
    if proposed := sum(sample.completion.drafts_proposed for sample in samples):
        metrics["spec_accept_rate"] = sum(sample.completion.drafts_accepted for sample in samples) / proposed
    return metrics


def pass_rates(groups: list[Group]) -> Metrics:
    """The unbiased pass@k, for k = 1, 2, 4... A sample passes with a reward of 1 or more."""
    size = len(groups[0])
    failures = [sum(sample.reward < 1 for sample in group) for group in groups]
    return {
        f"pass@{k}": float(np.mean([1 - comb(failed, k) / comb(size, k) for failed in failures]))
        for k in (1 << power for power in range(size.bit_length()))
    }


def rollout_metrics(groups: list[Group], per_token: bool, passrate: bool) -> Metrics:
    if not (samples := flatten(groups)):
        return {}
    advantage = token_mean(samples, lambda sample: np.full(sample.response_length, sample.advantage), per_token)
    uniform = Counter(round(group[0].reward, 1) for group in groups if len({sample.reward for sample in group}) == 1)
    metrics: dict[str, float | None] = {
        "raw_reward": float(np.mean([sample.reward for sample in samples])),
        "rewards": float(np.mean([sample.advantage for sample in samples])),
        "advantages": advantage,
        "returns": advantage,
        "log_probs": token_mean(samples, lambda sample: sample.log_probs, per_token),
        "ref_log_probs": token_mean(samples, lambda sample: sample.ref_log_probs, per_token),
        "rollout_log_probs": token_mean(samples, lambda sample: sample.rollout_log_probs, per_token),
        "entropy": token_mean(samples, lambda sample: sample.entropy, per_token),
        "response_lengths": float(np.mean([sample.response_length for sample in samples])),
        "weight_version": min(sample.completion.weight_version for sample in samples),
        "mixed_groups": 1 - sum(uniform.values()) / len(groups),
        **{f"zero_std/count_{reward}": count for reward, count in uniform.items()},
        **_responses(samples),
    }
    rates = {f"passrate/{name}": rate for name, rate in pass_rates(groups).items()} if passrate else {}
    return {f"rollout/{name}": value for name, value in metrics.items() if value is not None} | rates


def eval_metrics(name: str, groups: list[Group], passrate: bool) -> Metrics:
    samples = flatten(groups)
    responses = _responses(samples)
    return {
        f"eval/{name}": float(np.mean([sample.reward for sample in samples])),
        f"eval/{name}-truncated_ratio": responses.pop("truncated_ratio"),
        **{f"eval/{name}/{key}": value for key, value in responses.items()},
        **{f"eval/{name}-{key}": rate for key, rate in (pass_rates(groups) if passrate else {}).items()},
    }
