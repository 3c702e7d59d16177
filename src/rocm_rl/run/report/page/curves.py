"""Choose the page's charts, and say in figures how each curve has changed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean, variance
from typing import Any, Literal

from rocm_rl.run.report.page.charts import Chart, Points, format_number, line_chart
from rocm_rl.run.report.page.run_view import REWARD, RunView
from rocm_rl.run.report.run_folder import Result

Verdict = Literal["better", "worse", "unclear"]

LOSS = "train/loss"
TEACHER_KL = "rollout/opd_reverse_kl"
REWARD_FIELD_PREFIX = "rollout/reward/"
MAX_REWARD_FIELDS = 24
MAX_EVAL_SETS = 24
MIN_POINTS_FOR_TREND = 10
COMPARED_SHARE = 0.1  # of a noisy curve, at its start and at its end
# A smaller change may be noise. Training's bar is higher, since its variance is only estimated.
TRAINING_STANDARD_ERRORS = 3
EVAL_STANDARD_ERRORS = 2

DETAILS = {  # metric: its title, and how to read it
    "rollout/response_lengths": ("Response length", "Mean tokens in a response."),
    "rollout/entropy": ("Entropy", "Near zero, the model has stopped exploring."),
    "rollout/explained_variance": (
        "Explained variance",
        "At 1 the critic predicts every return. At 0 or below, it is no better than a constant.",
    ),
    "critic/value_loss": ("Value loss", "The critic's squared error. It should fall at first."),
    "rollout/mixed_groups": ("Groups with mixed rewards", "Equal rewards give no advantage."),
    "rollout/truncated_ratio": ("Truncated share", "Responses that hit the length limit."),
    "rollout/turns": ("Turns in an episode", "The mean number of the model's turns."),
    "rollout/tool_errors": ("Tool errors", "Malformed calls, exceptions and timeouts."),
    "rollout/episode_failures": ("Failed episodes", "Your code raised an error, or hung."),
    "train/grad_norm": ("Gradient norm", "Spikes that keep growing mean instability."),
    "train/train_rollout_logprob_abs_diff": (
        "Log-prob gap, trainer to engine",
        "It should stay small and level.",
    ),
    LOSS: ("Loss", "A policy loss stays near zero. It does not show progress."),
}
LOG_SCALE_METRICS = ("train/grad_norm", "train/train_rollout_logprob_abs_diff")


@dataclass(frozen=True)
class Change:
    """Says where one run's curve began and ended."""

    run: str
    first: float | None  # None if the curve has one point
    last: float
    verdict: Verdict
    remark: str


@dataclass(frozen=True)
class Card:
    """A chart with its title and figures."""

    title: str
    hint: str
    chart: Chart
    changes: list[Change] = field(default_factory=list)


def _verdict(gain: float, noise: float = 0) -> Verdict:
    if abs(gain) <= noise:
        return "unclear"
    return "better" if gain > 0 else "worse"


def _evaluation_noise(run: RunView, metric: str, first: float, last: float) -> float | None:
    """Return the change between two evaluations that chance explains, or None if it is unknown."""
    if run.is_supervised:  # a loss involves no sampling
        return 0
    num_samples = min(run.values(f"{metric}/samples"), default=0)
    if not num_samples or not (0 <= first <= 1 and 0 <= last <= 1):
        return None
    # Rewards between 0 and 1 vary the most if each is either 0 or 1.
    variances = first * (1 - first) + last * (1 - last)
    return EVAL_STANDARD_ERRORS * math.sqrt(variances / num_samples)


def _evaluation_change(run: RunView, metric: str, sign: int) -> Change:
    """`sign` is 1 if a higher value is better, and -1 if a lower one is."""
    points = run.points(metric)
    first = points[0][1]
    last = points[-1][1]
    if len(points) == 1:
        return Change(run.name, None, last, "unclear", "evaluated once")
    noise = _evaluation_noise(run, metric, first, last)
    verdict = "unclear" if noise is None else _verdict(sign * (last - first), noise)

    remarks = []
    if first == last:
        remarks.append("no change")
    elif noise and verdict == "unclear":
        remarks.append("within this set's sampling noise")
    best_x, best = max(points, key=lambda point: sign * point[1])
    if best != last:
        remarks.append(f"the best was {format_number(best)} (rollouts trained: {best_x:,.0f})")
    return Change(run.name, first, last, verdict, "; ".join(remarks) or "the latest is the best")


def _training_change(run: RunView, metric: str, sign: int) -> Change:
    """Compare the means of a noisy curve's two ends."""
    values = run.values(metric)
    if len(values) < MIN_POINTS_FOR_TREND:
        first = values[0] if len(values) > 1 else None
        return Change(run.name, first, values[-1], "unclear", "too early to tell")
    count = max(MIN_POINTS_FOR_TREND // 2, round(COMPARED_SHARE * len(values)))
    early = values[:count]
    late = values[-count:]
    standard_error = math.sqrt((variance(early) + variance(late)) / count)
    gain = sign * (fmean(late) - fmean(early))
    verdict = _verdict(gain, TRAINING_STANDARD_ERRORS * standard_error)
    remark = f"means of the first and last {count:,}"
    if verdict == "unclear":
        remark = f"no clear change in the {remark}"
    return Change(run.name, fmean(early), fmean(late), verdict, remark)


def _card(runs: list[RunView], metric: str, title: str, hint: str, sign: int = 0) -> list[Card]:
    """Return the metric's card, or none if no run has it. With a `sign`, it shows the change."""
    lines = {run.name: run.points(metric) for run in runs}
    if not any(lines.values()):
        return []
    is_evaluation = metric.startswith("eval/")
    counts_steps = metric.startswith("train/")
    x_label = "optimizer steps" if counts_steps else "rollouts trained"
    resumes = []
    if metric.startswith("critic/"):  # a resume does not record the critic's steps
        x_label = "the critic's steps"
    else:
        for run in runs:
            for resume in run.resumes:
                resumes.append(resume.optimizer_steps if counts_steps else resume.rollouts)
    chart = line_chart(
        lines,
        x_label,
        resumes=resumes,
        smooth=not is_evaluation,
        may_be_log=metric in LOG_SCALE_METRICS,
    )

    non_finite = sum(run.count_non_finite(metric) for run in runs)
    if non_finite:
        hint += f" Not drawn: {non_finite:,} NaN or infinite."
    describe = _evaluation_change if is_evaluation else _training_change
    changes = [describe(run, metric, sign) for run in runs if sign and lines[run.name]]
    return [Card(title, hint, chart, changes)]


def evaluation_cards(runs: list[RunView]) -> list[Card]:
    is_loss_by_metric: dict[str, bool] = {}
    for run in runs:
        is_loss_by_metric |= dict.fromkeys(run.score_metrics(), run.is_supervised)
    cards = []
    for metric, is_loss in list(is_loss_by_metric.items())[:MAX_EVAL_SETS]:
        name = metric.removeprefix("eval/")
        if is_loss:
            title = f"Held-out loss: {name.removesuffix('/loss')}"
            cards += _card(runs, metric, title, "On data that is not trained on.", sign=-1)
        else:
            cards += _card(runs, metric, f"Evaluation: {name}", "Mean reward on this set.", sign=1)
    return cards


def training_cards(runs: list[RunView]) -> list[Card]:
    """Return the curves that training itself optimizes."""
    cards = _card(runs, REWARD, "Training reward", "Mean reward of each rollout.", sign=1)
    cards += _card(runs, TEACHER_KL, "KL to the teacher", "Lower is closer.", sign=-1)
    if any(run.is_supervised for run in runs):
        cards += _card(runs, LOSS, "Training loss", "On each step's batch.", sign=-1)
    return cards


def detail_cards(runs: list[RunView]) -> list[Card]:
    """Return the curves that explain a run's progress, and the reward function's own fields."""
    details = dict(DETAILS)
    if any(run.is_supervised for run in runs):
        del details[LOSS]
    metrics = dict.fromkeys(metric for run in runs for metric in run.metrics)
    reward_fields = [metric for metric in metrics if metric.startswith(REWARD_FIELD_PREFIX)]
    for metric in reward_fields[:MAX_REWARD_FIELDS]:
        name = metric.removeprefix(REWARD_FIELD_PREFIX)
        details[metric] = (f"Reward field: {name[:60]}", "Its mean in each rollout.")

    cards = []
    for metric, (title, hint) in details.items():
        cards += _card(runs, metric, title, hint)
    return cards


def _throughput_lines(history: list[dict[str, Any]], key: str) -> dict[str, Points]:
    lines: dict[str, Points] = {}
    for number, entry in enumerate(history, start=1):
        for row in entry["rows"]:
            if row[key] is not None:
                case = "batch {batch_size}, {input_len} + {output_len}".format(**row)
                lines.setdefault(case, []).append((number, row[key]))
    return lines


def serving_cards(result: Result) -> Iterator[Card]:
    """Chart a serving run's measurements beside those of the server's earlier runs."""
    if result.gsm8k and result.history:
        accuracies = [entry["accuracy"] for entry in result.history]
        points: Points = list(enumerate(accuracies, start=1))
        threshold = result.gsm8k["threshold"]
        chart = line_chart({"accuracy": points}, "run", bound=threshold, smooth=False)
        yield Card("Accuracy over its history", "", chart)
    if result.bench:
        for label, key in (("Input", "input_throughput"), ("Output", "output_throughput")):
            lines = _throughput_lines(result.history, key)
            if lines:
                chart = line_chart(lines, "run", smooth=False)
                yield Card(f"{label} tokens/s over its history", "", chart)
