"""Compute rollout and evaluation metrics, under Miles' names.

A metric that the samples cannot supply is left out.
"""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import get_args

import numpy as np

from rocm_rl.rollout.sample import (
    Ending,
    Episode,
    Group,
    Metrics,
    Sample,
    flatten,
    graded,
    mean_weights,
    one_per_episode,
)

# Returns a sample's value for each response token, or one value for all, or None if it has none.
TokenValues = Callable[[Sample], float | np.ndarray | None]

# A response repeats itself if so many of its last characters compress by more than this factor.
REPETITION_WINDOW = 10_000
REPETITION_COMPRESSION = 10


def rollout_metrics(rollout_id: int, groups: list[Group], passrate: bool) -> Metrics:
    """Return the metrics of an RL rollout. At least one of its samples must have a reward."""
    samples = graded(flatten(groups))
    episode_groups = [one_per_episode(graded(group)) for group in groups if graded(group)]
    metrics: dict[str, float | None] = {
        "step": rollout_id,
        "raw_reward": _mean_reward(flatten(episode_groups)),
        **_outcome_metrics(flatten(groups)),
        "advantages": token_mean(samples, lambda sample: sample.advantage),
        "log_probs": token_mean(samples, lambda sample: sample.log_probs),
        "ref_log_probs": token_mean(samples, lambda sample: sample.ref_log_probs),
        "rollout_log_probs": token_mean(samples, lambda sample: sample.rollout_log_probs),
        "entropy": token_mean(samples, lambda sample: sample.entropy),
        "response_lengths": _mean([sample.response_length for sample in _responses(samples)]),
        "total_lengths": _mean([len(sample.tokens) for sample in _responses(samples)]),
        **_reward_spread_metrics(episode_groups),
        **_staleness_metrics(samples, rollout_id),
        **_response_metrics(samples),
    }
    result = _with_prefix("rollout/", metrics)
    if passrate:
        result |= _with_prefix("passrate/", pass_rates(episode_groups))
    return result


def conversation_metrics(rollout_id: int, samples: list[Sample]) -> Metrics:
    """Return the metrics of a supervised rollout, which has no engine and no reward."""
    return {
        "rollout/step": rollout_id,
        "rollout/response_lengths": _mean([sample.trained_length for sample in samples]),
        "rollout/total_lengths": _mean([len(sample.tokens) for sample in samples]),
    }


def eval_metrics(name: str, groups: list[Group], passrate: bool) -> Metrics:
    """Return one evaluation set's metrics.

    A failed sample counts, with the reward of a wrong answer that it has been given.
    """
    samples = flatten(groups)
    episodes = one_per_episode(samples)
    details = _outcome_metrics(samples)
    details |= _response_metrics(graded(samples) or samples)
    details |= _reward_field_metrics(episodes)
    details["samples"] = len(episodes)
    details["failed_samples"] = len(episodes) - len(graded(episodes))

    metrics = {f"eval/{name}": _mean_reward(episodes)}
    metrics[f"eval/{name}-truncated_ratio"] = details.pop("truncated_ratio")
    metrics |= _with_prefix(f"eval/{name}/", details)
    if passrate:
        rates = pass_rates([one_per_episode(group) for group in groups])
        metrics |= _with_prefix(f"eval/{name}-", rates)
    return metrics


def token_mean(
    samples: list[Sample], values_of: TokenValues, per_token: bool = False
) -> float | None:
    """Return the mean of each episode's mean over its trained tokens, as Miles does.

    With `per_token`, return the mean over all trained tokens.
    """
    samples = [sample for sample in samples if values_of(sample) is not None]
    if not any(sample.trained_length for sample in samples):
        return None
    weights = np.concatenate(mean_weights(samples, per_token))
    by_sample = [np.full(sample.response_length, values_of(sample)) for sample in samples]
    values = np.concatenate(by_sample)
    is_trained = weights > 0
    return float((weights[is_trained] * values[is_trained]).sum())


def log_prob_gap(samples: list[Sample], version: int | None = None) -> float | None:
    """Return the mean absolute difference between the trainer's and the engine's log-probs.

    Unlike a difference of means, it cannot cancel out. With `version`, only the tokens that those
    weights sampled count.
    """
    by_sample = [np.zeros(0)]
    for sample in samples:
        if sample.log_probs is None:
            continue
        sample_gaps = sample.trained(abs(sample.log_probs - sample.rollout_log_probs))
        if version is not None:
            sample_gaps = sample_gaps[sample.trained(sample.weight_versions) == version]
        by_sample.append(sample_gaps)
    gaps = np.concatenate(by_sample)
    return float(gaps.mean()) if len(gaps) else None


def ess_ratio(samples: list[Sample], log_probs: list[np.ndarray], from_engine: bool) -> float:
    """Return the effective share of each sample's tokens under PPO's ratio.

    `log_probs` are those of an optimizer step on these samples. The shares are averaged with the
    weights of the loss.
    """
    shares = []
    weights = []
    for sample, current in zip(samples, log_probs, strict=True):
        old = sample.rollout_log_probs if from_engine else sample.log_probs
        assert old is not None
        assert sample.token_weights is not None
        log_ratio = sample.trained(current - old).astype(np.float64)
        log_ratio = np.nan_to_num(log_ratio, nan=0, posinf=0, neginf=0)
        ratio = np.exp(log_ratio - log_ratio.max())  # the share does not depend on their scale
        shares.append(ratio.mean() ** 2 / np.square(ratio).mean())
        weights.append(np.abs(sample.token_weights).sum())
    if not any(weights):
        return 1.0
    return float(np.average(shares, weights=weights))


def pass_rates(groups: list[Group]) -> Metrics:
    """Return the unbiased pass@k, for k = 1, 2, 4... A sample passes with a reward of 1 or more."""
    largest_group = max(len(group) for group in groups)
    rates = {}
    k = 1
    while k <= largest_group:
        chances = [_chance_that_all_fail(group, k) for group in groups if len(group) >= k]
        rates[f"pass@{k}"] = 1 - _mean(chances)
        k *= 2
    return rates


def _chance_that_all_fail(group: Group, k: int) -> float:
    wrong = [sample for sample in group if sample.reward < 1]
    return math.comb(len(wrong), k) / math.comb(len(group), k)


def _mean(values: Sequence[float]) -> float:
    return float(np.mean(values))


def _mean_reward(samples: list[Sample]) -> float:
    return _mean([sample.reward for sample in samples])


def _with_prefix(prefix: str, metrics: Mapping[str, float | None]) -> Metrics:
    return {prefix + name: value for name, value in metrics.items() if value is not None}


def _reward_spread_metrics(groups: list[Group]) -> Metrics:
    """Count the groups whose rewards are all equal, which give no learning signal."""
    uniform_counts: Counter[float] = Counter()
    for group in groups:
        if len({sample.reward for sample in group}) == 1:
            uniform_counts[round(group[0].reward, 1)] += 1
    metrics = {"mixed_groups": 1 - uniform_counts.total() / len(groups)}
    for reward, count in uniform_counts.items():
        metrics[f"zero_std/count_{reward}"] = count
    return metrics


def _reward_field_metrics(samples: list[Sample]) -> Metrics:
    """Return the mean of each numeric field of the rewards, over the samples that have it."""
    values_by_name = defaultdict(list)
    for sample in samples:
        for name, value in sample.reward_fields.items():
            if isinstance(value, Real | np.bool_) and math.isfinite(value):
                values_by_name[name].append(float(value))
    return {f"reward/{name}": _mean(values) for name, values in values_by_name.items()}


def _outcome_metrics(samples: list[Sample]) -> Metrics:
    """Return how the episodes went, including the failed ones."""
    last_samples = one_per_episode(samples)
    failed = [sample for sample in last_samples if sample.status == "failed"]
    failed_in_episode = [
        sample for sample in failed if sample.episode and sample.episode.user_code_failed
    ]
    metrics: Metrics = {"reward_failures": len(failed) - len(failed_in_episode)}
    metrics |= _reward_field_metrics(graded(last_samples))

    episodes = [sample.episode for sample in last_samples if sample.episode]
    if episodes:
        metrics["episode_failures"] = len(failed_in_episode)
        metrics["turns"] = _mean([episode.turns for episode in episodes])
        metrics["samples_per_episode"] = len(samples) / len(last_samples)
        metrics |= _episode_counts(episodes)
    return metrics


def _episode_counts(episodes: list[Episode]) -> Metrics:
    counts: Metrics = {
        "tool_calls": sum(episode.tool_calls for episode in episodes),
        "tool_errors": sum(episode.tool_errors for episode in episodes),
        "agent_errors": sum(episode.agent_errors for episode in episodes),
        "replaced_stops": sum(episode.replaced_stops for episode in episodes),
        "forced_tokens": sum(episode.forced_tokens for episode in episodes),
        "unsampled_tokens": sum(episode.unsampled_tokens for episode in episodes),
    }
    endings = Counter(episode.ended_by for episode in episodes)
    for ending in get_args(Ending):
        counts[f"ended_by/{ending}"] = endings[ending]
    return counts


def _responses(samples: list[Sample]) -> list[Sample]:
    """Leave out the tokens that a grammar rejected. They are trained, but they are no responses."""
    return [sample for sample in samples if not sample.is_rejected_token]


def _response_metrics(samples: list[Sample]) -> Metrics:
    samples = _responses(samples)
    lengths = [_sampled_length(sample) for sample in samples]
    metrics = {
        "response_len/mean": _mean(lengths),
        "response_len/median": float(np.median(lengths)),
        "response_len/max": float(max(lengths)),
        "response_len/min": float(min(lengths)),
        "truncated_ratio": _mean([sample.status == "truncated" for sample in samples]),
        "repetition_frac": _mean([_is_repetitive(sample.response) for sample in samples]),
    }
    verify_passes = sum(sample.verify_passes for sample in samples)
    if verify_passes:
        metrics["spec_accept_length"] = sum(lengths) / verify_passes
    drafts_proposed = sum(sample.drafts_proposed for sample in samples)
    if drafts_proposed:
        drafts_accepted = sum(sample.drafts_accepted for sample in samples)
        metrics["spec_accept_rate"] = drafts_accepted / drafts_proposed
    return metrics


def _sampled_length(sample: Sample) -> int:
    """Count the model's own tokens. An episode's response also holds the replies of its tools."""
    return sample.trained_length if sample.episode else sample.response_length


def _is_repetitive(text: str) -> bool:
    if len(text) <= REPETITION_WINDOW:
        return False
    tail = text[-REPETITION_WINDOW:].encode(errors="replace")
    return len(tail) > REPETITION_COMPRESSION * len(zlib.compress(tail))


def _staleness_metrics(samples: list[Sample], rollout_id: int) -> Metrics:
    """Return by how many rollouts the weights that sampled the trained tokens were behind."""
    versions = np.concatenate([sample.trained(sample.weight_versions) for sample in samples])
    if not len(versions):
        return {}
    oldest = int(versions.min())
    return {
        "weight_version": oldest,
        "staleness": rollout_id - oldest,
        "staleness_mean": rollout_id - float(versions.mean()),
        "continued_ratio": _mean([_spans_a_weight_update(sample) for sample in samples]),
    }


def _spans_a_weight_update(sample: Sample) -> bool:
    first_version = sample.weight_versions[:1]  # empty for an empty response
    return bool((sample.weight_versions != first_version).any())
