"""Warn of a log-prob gap that is high for the kind of model, or that grows. It stops no run."""

from statistics import mean

from rocm_rl.plan.model import Run

# Rounding alone gives a dense model in bf16 about 0.01. With experts it also changes some tokens' routes.
FP32_LIMIT = 1e-3
DENSE_LIMIT = 0.03
EXPERTS_LIMIT = 0.08
STALE_ALLOWANCE = 0.03  # for what training has changed since an older sample was written
WINDOW = 5  # rollouts
GROWTH = 2
ADVICE = "`rocm-rl parity`, given this job's flags, finds which side is off."
STALE_ADVICE = (
    "These tokens were sampled from older weights, so the gap includes what training has changed since. "
    "A lower --lr or --max-staleness shrinks that part, and --use-tis corrects for it. "
    "`rocm-rl parity`, given this job's flags, tells whether the two also differ on the same weights."
)


class GapWatch:
    def __init__(self, run: Run) -> None:
        self.kind = "a dense model in bf16"
        self.limit = DENSE_LIMIT
        if run.settings.model.dtype == "fp32":
            self.kind = "a model in fp32"
            self.limit = FP32_LIMIT
        elif run.shape.experts:
            self.kind = "a model with experts in bf16"
            self.limit = EXPERTS_LIMIT
        self._gaps: dict[bool, list[float]] = {False: [], True: []}  # by whether the samples were stale
        self._warned: set[tuple[str, bool]] = set()

    def _once(self, name: str, stale: bool, text: str) -> list[str]:
        if (name, stale) in self._warned:
            return []
        self._warned.add((name, stale))
        return [f"The log-prob gap between trainer and engine {text}. {STALE_ADVICE if stale else ADVICE}"]

    def warnings(self, gap: float, stale: bool) -> list[str]:
        """Take the next rollout's gap."""
        gaps = self._gaps[stale]
        gaps.append(gap)
        limit = self.limit + STALE_ALLOWANCE if stale else self.limit
        found = []
        if not gap <= limit:
            found += self._once("high", stale, f"is {gap:.3g}, where {self.kind} stays below {limit:g}")
        first, latest = mean(gaps[:WINDOW]), mean(gaps[-WINDOW:])
        if len(gaps) >= 2 * WINDOW and latest > max(GROWTH * first, limit / 3):
            found += self._once("growing", stale, f"has grown from {first:.3g} to {latest:.3g}")
        return found
