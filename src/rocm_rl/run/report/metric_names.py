"""What the names in metrics.jsonl say about their metrics."""

from collections.abc import Collection

# Each has its own SECTION/step.
SECTIONS = ("train", "critic", "rollout", "perf", "eval", "weights")


def score_metrics(names: Collection[str]) -> list[str]:
    """Return the metric that holds each evaluation set's score. In SFT, that is its loss."""
    suffix = "-truncated_ratio"  # every set that is generated has this metric beside its score
    scores = [name.removesuffix(suffix) for name in names if name.endswith(suffix)]
    return scores or [name for name in names if name.endswith("/loss")]
