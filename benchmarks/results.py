"""benchmark.json collects the runs of any number of commands: by workload, side and seed."""

import json
import math
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.job import Job

Results = dict[str, dict[str, dict[str, Any]]]
HEADLINE_FIGURES = ("step", "trained_tokens_per_s", "tail_decode_ms", "time_to_reward")


def load(path: Path) -> Results:
    return json.loads(path.read_text()) if path.exists() else {}


def _median_over_seeds(values: list[float | None]) -> float | None:
    """None stands for a run that never reached the target reward, which is slower than any."""
    middle = median(math.inf if value is None else value for value in values)
    return None if middle == math.inf else middle


def add_run(path: Path, job: Job, setup: dict[str, Any], figures: dict[str, Any]) -> None:
    """Store a run's figures. The side's earlier seeds stay only if they had the same setup."""
    results = load(path)
    sides = results.setdefault(job.workload.name, {})
    earlier = sides.get(job.side, {})
    runs = earlier["seeds"] if earlier.get("setup") == setup else {}
    runs[str(job.seed)] = figures

    medians = {
        name: _median_over_seeds([run[name] for run in runs.values()])
        for name in HEADLINE_FIGURES
        if name in figures
    }
    sides[job.side] = medians | {"setup": setup, "seeds": runs}
    path.write_text(json.dumps(results, indent=1))
