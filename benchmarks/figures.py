"""Compute a run's figures from its steps, in the same way for every side."""

from statistics import median
from typing import Any

from benchmarks.job import RequestEnd, Step
from benchmarks.workloads import SAMPLES, Workload


def _median_phases(steps: list[Step]) -> dict[str, float]:
    """Return the seconds of each phase. Phases that overlap may add up to more than the step."""
    names = dict.fromkeys(name for step in steps for name in step.phases)
    phases = {name: median(step.phases.get(name, 0) for step in steps) for name in names}
    unaccounted = median(step.seconds for step in steps) - sum(phases.values())
    return phases | {"other": max(0, unaccounted)}


def tail_decode_ms(ends: list[RequestEnd]) -> float:
    """Return the time of a decode step with one or two requests left, in one rollout.

    All requests start together. So once the third longest has ended, the longest has as many steps
    to go as it has more tokens.
    """
    *_, third_longest, _, longest = sorted(ends, key=lambda end: end.tokens)
    return 1000 * (longest.time - third_longest.time) / (longest.tokens - third_longest.tokens)


def _time_to_reward(workload: Workload, steps: list[Step]) -> dict[str, Any]:
    """Count from the start of the first step to the end of the first that reaches the target."""
    seconds = 0.0
    for number, step in enumerate(steps, start=1):
        seconds += step.seconds
        if workload.is_reached_by(step.reward):
            return {"time_to_reward": seconds, "steps_to_reward": number}
    return {"time_to_reward": None, "steps_to_reward": None}


def _checked_ends(workload: Workload, ends: list[RequestEnd], step: int) -> list[RequestEnd]:
    """Return the ends of a step's requests. Raise unless they have exactly the forced lengths."""
    step_ends = [end for end in ends if end.step == step]
    if sorted(end.tokens for end in step_ends) != sorted(workload.forced_lengths):
        raise ValueError(f"The responses of step {step} do not have the workload's lengths.")
    return step_ends


def figures(workload: Workload, steps: list[Step], ends: list[RequestEnd]) -> dict[str, Any]:
    """Return the figures of the steps after the warm-up. Times are medians, in seconds."""
    timed = steps[workload.warm_up_steps :]
    seconds = [step.seconds for step in timed]
    tokens = sum(step.response_tokens for step in timed)
    result = {
        "step": median(seconds),
        "phases": _median_phases(timed),
        "trained_tokens_per_s": tokens / sum(seconds),
        "response_length": tokens / len(timed) / SAMPLES,
        "steps": seconds,
        "warm_up_steps": [step.seconds for step in steps[: workload.warm_up_steps]],
    }
    if workload.forced_lengths:
        step_numbers = range(workload.warm_up_steps, len(steps))
        rollouts = [_checked_ends(workload, ends, step) for step in step_numbers]
        result["tail_decode_ms"] = median(map(tail_decode_ms, rollouts))
    if workload.learns:
        result |= _time_to_reward(workload, steps)
        result["rewards"] = [step.reward for step in steps]
    return result
