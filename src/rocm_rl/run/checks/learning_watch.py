"""Warn of a run that cannot learn, or has stopped learning. This never stops a run.

Each `_..._warning` function looks at the statistics of the rollouts so far, and returns a warning's
text or None. `LearningWatch` collects the statistics, and shows each warning once.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean, median, pvariance, variance

from rocm_rl.plan.model import Run
from rocm_rl.rollout.rewards import answers
from rocm_rl.rollout.rewards.rules import graded_text
from rocm_rl.rollout.sample import Group, Metrics, Sample, flatten, graded, one_per_episode

# Problems of the set-up are judged after the first rollouts, or sooner if there are enough groups.
EARLY_ROLLOUTS = 5
ENOUGH_GROUPS = 32

WINDOW = 3  # the rollouts over which entropy and reward are averaged
REWARD_HISTORY = 30  # the rollouts before that window, which show the usual reward
SOLVED_PASS_RATE = 0.8
COLLAPSED_ENTROPY = 0.05  # nats
COLLAPSED_FRACTION = 0.05  # of the entropy at the start

GRAD_NORM_SPIKE = 20  # times the median
MIN_GRAD_NORMS = 5
GRAD_NORM_HISTORY = 100  # steps

ANSWER_FORMATS = {  # by --rm-type
    "math": r"a \boxed{}",
    "deepscaler": r"a \boxed{} after </think>",
    "dapo": "a last line `Answer: ...`",
    "gsm8k": "`#### ...`",
}
LIMIT_FLAGS = {"turn_limit": "--max-turns", "token_limit": "--rollout-max-context-len"}
SHOWN_CHARS = 200  # of a response


@dataclass(frozen=True)
class _RolloutStats:
    num_groups: int
    entropy: float | None
    mean_reward: float
    squared_error: float  # the squared standard error of that mean
    max_reward: float
    mixed: float  # the fraction of groups whose rewards differ
    # Fractions of the samples:
    truncated: float
    unanswered: float
    passed: float  # with a reward of 1 or more, as pass@k counts them
    truncated_and_passed: float


def _rollout_stats(groups: list[Group], metrics: Metrics, num_unanswered: int) -> _RolloutStats:
    samples = flatten(groups)
    rewards = [sample.reward for sample in samples]
    group_means = []
    for group in groups:
        group_means.append(fmean(sample.reward for sample in group))
    error_between_groups = pvariance(group_means) / len(groups)
    error_between_samples = pvariance(rewards) / len(samples)

    passed = [sample for sample in samples if sample.reward >= 1]
    truncated_and_passed = [sample for sample in passed if sample.status == "truncated"]
    return _RolloutStats(
        num_groups=len(groups),
        entropy=metrics.get("rollout/entropy"),
        mean_reward=metrics["rollout/raw_reward"],
        squared_error=max(error_between_groups, error_between_samples),
        max_reward=max(rewards),
        mixed=metrics["rollout/mixed_groups"],
        truncated=metrics["rollout/truncated_ratio"],
        unanswered=num_unanswered / len(samples),
        passed=len(passed) / len(samples),
        truncated_and_passed=len(truncated_and_passed) / len(samples),
    )


def _tied_rewards_warning(history: list[_RolloutStats], samples: list[Sample]) -> str | None:
    if any(stats.mixed for stats in history):
        return None
    rewards = {sample.reward for sample in samples}
    if len(rewards) > 1:
        cause = (
            "The reward may not read the response, or each prompt is either too easy or too hard."
        )
    elif min(rewards) > 0:
        cause = "The prompts may be too easy, or the reward accepts anything."
    else:
        cause = (
            "The prompts may be too hard, the labels wrong, "
            "or the answers not where the reward looks."
        )
    return (
        "Every group's rewards have been equal so far, "
        f"so every advantage is 0 and nothing is learned. {cause}"
    )


def _limiting_flag(truncated: list[Sample]) -> str:
    """Return the flag that has truncated most of these samples."""
    endings = Counter(sample.episode.ended_by if sample.episode else "done" for sample in truncated)
    [(commonest_ending, _)] = endings.most_common(1)
    return LIMIT_FLAGS.get(commonest_ending, "--rollout-max-response-len")


def _truncation_warning(history: list[_RolloutStats], truncated: list[Sample]) -> str | None:
    fraction = fmean(stats.truncated for stats in history)
    passed_anyway = fmean(stats.truncated_and_passed for stats in history)
    mixed = fmean(stats.mixed for stats in history)
    # If most groups have mixed rewards all the same, the model can learn to be shorter.
    can_learn = mixed >= 0.5

    most_pass = passed_anyway > 0.5 * fraction and mixed > 0
    if most_pass or (can_learn and passed_anyway > 0):
        return None  # the answer comes before the cut
    tolerated_fraction = 0.97 if can_learn else 0.5
    if fraction <= tolerated_fraction:
        return None
    return (
        f"Most responses are cut off ({fraction:.0%} are truncated), and so may have no answer. "
        f"Raise {_limiting_flag(truncated)}."
    )


def _lacks_answer(sample: Sample, rule: str) -> bool:
    return rule in ANSWER_FORMATS and not answers.stated_answer(rule, graded_text(sample))


def _format_advice(unanswered: list[Sample]) -> str:
    for rule in ANSWER_FORMATS:
        missing = fmean(_lacks_answer(sample, rule) for sample in unanswered)
        if missing < 0.5:
            return f"They have the form of --rm-type {rule}."
    return "Ask for that form in the prompt."


def _answer_format_warning(
    history: list[_RolloutStats], unanswered: list[Sample], rule: str
) -> str | None:
    fraction = fmean(stats.unanswered for stats in history)
    if fraction <= 0.9:
        return None
    return (
        f"{fraction:.0%} of the responses have no answer in the form that --rm-type {rule} reads: "
        f"{ANSWER_FORMATS[rule]}. {_format_advice(unanswered)}"
    )


def _is_solved(history: list[_RolloutStats]) -> bool:
    pass_rates = [stats.passed for stats in history]
    if fmean(pass_rates[-WINDOW:]) < SOLVED_PASS_RATE:
        return False
    # Where rewards go above 1, even a poor response may pass, so the pass rate must have risen.
    has_risen = fmean(pass_rates[:WINDOW]) < SOLVED_PASS_RATE
    return has_risen or max(stats.max_reward for stats in history) <= 1


def _entropy_warning(history: list[_RolloutStats]) -> str | None:
    entropies = [stats.entropy for stats in history if stats.entropy is not None]
    if len(entropies) < 2 * WINDOW:
        return None
    if _is_solved(history):
        return None  # the model has learned the task, and need not explore
    first = fmean(entropies[:WINDOW])
    latest = fmean(entropies[-WINDOW:])
    if latest < min(COLLAPSED_FRACTION * first, COLLAPSED_ENTROPY):
        return (
            f"The entropy has collapsed from {first:.3g} to {latest:.3g}, so the model no longer "
            "explores. Unless the task is solved, lower --lr, or raise --eps-clip-high or "
            "--entropy-coef."
        )
    return None


def _noise_of_difference(usual: list[_RolloutStats], latest: list[_RolloutStats]) -> float:
    """Return the standard error of the difference between two windows' mean rewards."""
    # A rollout's own error misses how much prompts differ when it has only a few of them.
    between_rollouts = variance(stats.mean_reward for stats in usual)
    total = 0.0
    for window in (usual, latest):
        within_rollouts = fmean(stats.squared_error for stats in window)
        total += max(between_rollouts, within_rollouts) / len(window)
    return math.sqrt(total)


def _falling_reward_warning(history: list[_RolloutStats], min_reward: float) -> str | None:
    """Warn if the reward has lost half of its lead over the lowest one, and not by chance."""
    if len(history) < 2 * WINDOW:
        return None
    usual = history[:-WINDOW][-REWARD_HISTORY:]
    latest = history[-WINDOW:]
    usual_reward = fmean(stats.mean_reward for stats in usual)
    latest_reward = fmean(stats.mean_reward for stats in latest)
    lead = usual_reward - min_reward
    tolerated_fall = max(4 * _noise_of_difference(usual, latest), 0.5 * lead)
    if usual_reward - latest_reward > tolerated_fall:
        return (
            f"The reward has fallen from {usual_reward:.3g} to {latest_reward:.3g}, far below its "
            "usual range. The learning rate may be too high, or the reward or the data has changed."
        )
    return None


def _grad_norm_warning(earlier_norms: list[float], norm: float, step: float) -> str | None:
    if len(earlier_norms) < MIN_GRAD_NORMS:
        return None
    usual = median(earlier_norms[-GRAD_NORM_HISTORY:])
    if norm > GRAD_NORM_SPIKE * usual:
        return (
            f"The gradient norm is {norm:.3g} at step {step}, far above its usual {usual:.3g}. "
            "The learning rate may be too high, the samples too stale, or trainer and engine may "
            "disagree."
        )
    return None


def _describe_sample(sample: Sample, rollout_id: int) -> str:
    text = graded_text(sample)
    response = repr(text[-SHOWN_CHARS:])
    if len(text) > SHOWN_CHARS:
        response = f"...{response}"
    return (
        f"Look at this sample of rollout {rollout_id}: "
        f"label {sample.label!r:.80}, reward {sample.reward:g}, response {response}"
    )


class LearningWatch:
    """Follows a run's rollouts and steps. Each warning comes once, with a sample to look at."""

    def __init__(self, run: Run, first_rollout: int, warn: Callable[[str], None]) -> None:
        self._settings = run.settings
        self._warn = warn
        self._is_rehearsal = run.scale == "rehearsal"
        self._num_early_rollouts = min(EARLY_ROLLOUTS, run.settings.num_rollouts - first_rollout)

        self._history: list[_RolloutStats] = []
        self._grad_norms: list[float] = []
        self._min_reward = math.inf
        self._rollout_id = first_rollout
        self._worst_sample: Sample | None = None  # of the latest rollout
        self._reported_topics: set[str] = set()

    def rollout(self, rollout_id: int, groups: list[Group], metrics: Metrics) -> None:
        """Take a graded rollout and its metrics."""
        groups = [one_per_episode(graded(group)) for group in groups if graded(group)]
        samples = flatten(groups)
        self._rollout_id = rollout_id
        self._worst_sample = min(samples, key=lambda sample: sample.reward)
        self._min_reward = min(self._min_reward, self._worst_sample.reward)

        is_early = len(self._history) < self._num_early_rollouts
        unanswered = self._unanswered(samples) if is_early else []
        stats = _rollout_stats(groups, metrics, len(unanswered))
        if not self._settings.algorithm.has_group_baseline:  # then the rollout is one group
            rewards_differ = stats.max_reward > self._worst_sample.reward
            stats = replace(stats, mixed=float(rewards_differ))
        self._history.append(stats)
        if is_early and self._can_judge_setup():
            self._judge_setup(samples, unanswered)
        self._warn_once("entropy", _entropy_warning(self._history))
        self._warn_once("reward", _falling_reward_warning(self._history, self._min_reward))

    def step(self, metrics: Metrics) -> None:
        """Take the metrics of an optimizer step."""
        norm = metrics["train/grad_norm"]
        warning = _grad_norm_warning(self._grad_norms, norm, metrics["train/step"])
        self._warn_once("gradient norm", warning)
        if norm > 0:
            self._grad_norms.append(norm)

    def _rule_of(self, sample: Sample) -> str:
        """Return the sample's --rm-type, or "" if the job's reward expects no known format."""
        reward = self._settings.reward
        if not reward.reads_label or reward.rm_type not in ANSWER_FORMATS:
            return ""
        metadata = sample.metadata if isinstance(sample.metadata, dict) else {}
        return metadata.get("rm_type") or reward.rm_type

    def _unanswered(self, samples: list[Sample]) -> list[Sample]:
        return [sample for sample in samples if _lacks_answer(sample, self._rule_of(sample))]

    def _can_judge_setup(self) -> bool:
        if self._settings.trains_mtp_only or self._settings.reward.rm_type == "zero":
            return False  # the job does not mean to learn from rewards
        num_groups = sum(stats.num_groups for stats in self._history)
        return num_groups >= ENOUGH_GROUPS or len(self._history) == self._num_early_rollouts

    def _judge_setup(self, samples: list[Sample], unanswered: list[Sample]) -> None:
        has_groups = self._settings.rollout.n_samples_per_prompt > 1
        if has_groups and self._settings.algorithm.has_group_baseline:
            self._warn_once("ties", _tied_rewards_warning(self._history, samples))

        truncated = [sample for sample in samples if sample.status == "truncated"]
        if truncated:
            warning = _truncation_warning(self._history, truncated)
            self._warn_once("truncation", warning, example=truncated[0])
        if unanswered:
            rule = self._rule_of(unanswered[0])
            warning = _answer_format_warning(self._history, unanswered, rule)
            self._warn_once("answer format", warning, example=unanswered[0])

    def _warn_once(self, topic: str, warning: str | None, example: Sample | None = None) -> None:
        example = example or self._worst_sample
        if not warning or not example or topic in self._reported_topics:
            return
        self._reported_topics.add(topic)
        if self._is_rehearsal:
            warning += " This is a rehearsal, so it may hold only for the miniature."
        self._warn(f"{warning} {_describe_sample(example, self._rollout_id)}")
