"""Warn of a log-prob gap that rounding does not explain, or that grows. This never stops a run."""

from collections import defaultdict
from collections.abc import Callable
from statistics import mean

from rocm_rl.plan.model import Run

# Gaps below these are normal for any model, so its own rounding error need not be measured.
FP32_LIMIT = 1e-3
DENSE_LIMIT = 0.03
MOE_LIMIT = 0.08  # rounding also changes some tokens' experts
# FP8 in e4m3, for weights or the KV cache, moves a trained model's log-probs about four times as
# far as bf16 does.
FP8_FACTOR = 4

ROUNDING_MARGIN = 2  # a healthy gap stays within so many times the model's own rounding error
FP8_ROUNDING_MARGIN = 12  # that error is in bf16. With random weights, FP8's is nine times as large
STALE_ALLOWANCE = 0.03  # for what training has changed since an older sample was generated
WINDOW = 5  # rollouts
GROWTH_FACTOR = 2

ADVICE = "`rocm-rl parity`, given this job's flags, finds which of the two is wrong."
STALE_ADVICE = (
    "These tokens were sampled from older weights, so the gap includes what training has changed "
    "since. A lower --lr or --max-staleness shrinks that part. `rocm-rl parity`, given this job's "
    "flags, tells whether the two also differ on the same weights."
)


def _usual_limit(run: Run) -> tuple[float, str]:
    """Return the largest normal gap, and the kind of model for which it is normal."""
    if run.engine.fp8_error:
        bf16_limit = MOE_LIMIT if run.shape.experts else DENSE_LIMIT
        return FP8_FACTOR * run.engine.fp8_error * bf16_limit, "a model with FP8 rollouts"
    if run.settings.model.dtype == "fp32":
        return FP32_LIMIT, "a model in fp32"
    if run.shape.experts:
        return MOE_LIMIT, "a model with experts in bf16"
    return DENSE_LIMIT, "a dense model in bf16"


class GapWatch:
    """Follows the gap from rollout to rollout. Stale and on-policy gaps are followed separately."""

    def __init__(self, run: Run) -> None:
        self._limit, self._model_kind = _usual_limit(run)
        self._can_measure_rounding = run.settings.model.dtype != "fp32"
        self._rounding_margin = ROUNDING_MARGIN
        if run.engine.fp8_error:
            self._rounding_margin = FP8_ROUNDING_MARGIN * run.engine.fp8_error
        self._gaps: dict[bool, list[float]] = defaultdict(list)  # by whether they are stale
        self._reported: set[tuple[str, bool]] = set()

    def warnings(self, gap: float, stale: bool, measure_rounding: Callable[[], float]) -> list[str]:
        """Take the next rollout's gap, and return the warnings that were not given before.

        `measure_rounding` is called at most once, when a gap first exceeds the usual limit.
        """
        gaps = self._gaps[stale]
        gaps.append(gap)
        allowance = STALE_ALLOWANCE if stale else 0
        if self._can_measure_rounding and gap > self._limit + allowance:
            self._allow_for_rounding(measure_rounding())
        limit = self._limit + allowance

        warnings = []
        is_normal = gap <= limit  # false for NaN
        if not is_normal:
            problem = f"is {gap:.3g}, where {self._model_kind} stays below {limit:.2g}"
            warnings += self._warn_once("high", stale, problem)

        first = mean(gaps[:WINDOW])
        latest = mean(gaps[-WINDOW:])
        if len(gaps) >= 2 * WINDOW and latest > max(GROWTH_FACTOR * first, limit / 3):
            problem = f"has grown from {first:.3g} to {latest:.3g}"
            warnings += self._warn_once("growing", stale, problem)
        return warnings

    def _allow_for_rounding(self, rounding_gap: float) -> None:
        self._can_measure_rounding = False
        self._limit = max(self._limit, self._rounding_margin * rounding_gap)
        self._model_kind = f"this model, whose own rounding error is {rounding_gap:.2g},"

    def _warn_once(self, topic: str, stale: bool, problem: str) -> list[str]:
        if (topic, stale) in self._reported:
            return []
        self._reported.add((topic, stale))
        advice = STALE_ADVICE if stale else ADVICE
        return [f"The log-prob gap between trainer and engine {problem}. {advice}"]
