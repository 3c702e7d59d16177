"""Put a forecast into words: for the plan, and beside a run's measurements."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from rocm_rl.plan.model import Forecast, Range
from rocm_rl.run.report.figures import Table

# The metrics perf/NAME_time of the trainer's phases, by the forecast's names for them.
TRAINER_TIMERS = {
    "log_probs": "log_probs",
    "reference": "ref_log_probs",
    "teacher": "teacher_log_probs",
    "critic": "critic",
    "training": "actor_train",
}
LABELS = {"log_probs": "log-probs", "weight_update": "weight update", "offload": "offloading"}


def format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.3g} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def _rough(value: float) -> str:
    """Format a number with the two digits that a forecast can claim."""
    rounded = float(f"{value:.2g}")
    return f"{rounded:,.0f}" if rounded >= 10 else f"{rounded:g}"


def _span(ends: Range) -> str:
    low, high = ends
    return f"{_rough(low)} to {_rough(high)}"


def _estimate(seconds: float, ends: Range) -> str:
    return f"{_rough(seconds)} s ({_span(ends)})"


def summary(forecast: Forecast) -> str:
    text = f"a step takes about {_estimate(forecast.expected_seconds, forecast.step_seconds)}"
    if forecast.gpu_hours:
        text += f", and the job {_span(forecast.gpu_hours)} GPU hours"
    return text


def forecast_lines(forecast: Forecast) -> list[str]:
    """Return the forecast's section of `rocm-rl plan`."""
    lines = [summary(forecast)]
    for phase, seconds in forecast.parts.items():
        estimate = _estimate(seconds, forecast.part_ranges[phase])
        lines.append(f"  {LABELS.get(phase, phase)}: {estimate}")
    overlap = sum(forecast.parts.values()) - forecast.expected_seconds
    if overlap > 0.02 * forecast.expected_seconds:
        lines.append(f"  of these, {_rough(overlap)} s of training run during the rollout")
    lines.append(f"bound by {LABELS.get(forecast.bound, forecast.bound)}")
    return lines + forecast.basis


def measured_seconds(timers: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """Return the mean seconds of a run's phases and of its `step`, by the forecast's names.

    `timers` has the values of each metric perf/NAME_time, by NAME. Offloading has no timer, and
    counts as part of the weight update.
    """
    steps = len(timers.get("step", []))
    if not steps:
        return {}

    def mean(name: str) -> float:
        values = timers.get(name, [])
        if len(values) < steps:  # the phase is not part of every step
            return sum(values) / steps
        return fmean(values[1:] or values)  # the first step also compiles kernels

    seconds = {"rollout": mean("rollout")}
    seconds |= {phase: mean(name) for phase, name in TRAINER_TIMERS.items()}
    before_training = mean("train") - sum(seconds[phase] for phase in TRAINER_TIMERS)
    seconds["weight_update"] = mean("update_weights") + max(0, before_training)
    seconds["step"] = mean("step") - mean("save") - mean("eval")
    return seconds


def comparison_table(forecast: Forecast, measured: Mapping[str, float]) -> Table:
    """Return each phase's forecast beside its measurement."""
    seconds = forecast.parts | {"step": forecast.expected_seconds}
    ranges = forecast.part_ranges | {"step": forecast.step_seconds}
    labels = LABELS | {"step": "whole step"}
    if "offload" in seconds and "weight_update" in seconds:
        seconds["weight_update"] += seconds.pop("offload")
        (update_low, update_high), (low, high) = ranges["weight_update"], ranges["offload"]
        ranges["weight_update"] = (update_low + low, update_high + high)
        labels["weight_update"] = "weight update and offloading"

    table = [["Seconds", "Forecast", "Its range", "Measured"]]
    for phase, expected in seconds.items():
        if phase in measured:
            label = labels.get(phase, phase)
            took = f"{float(f'{measured[phase]:.3g}'):,g}"
            table.append([label, _rough(expected), _span(ranges[phase]), took])
    return table
