"""Read a run folder back, for report.html."""

import json
import shlex
from pathlib import Path
from typing import Any

from rocm_rl.config.errors import UsageError
from rocm_rl.plan.model import Forecast
from rocm_rl.rocm.host import GIB
from rocm_rl.run.report.figures import Table
from rocm_rl.run.report.forecast_text import comparison_table, measured_seconds
from rocm_rl.run.report.history import Row, whole_history
from rocm_rl.run.report.metric_names import SECTIONS, score_metrics
from rocm_rl.run.report.page.charts import Points
from rocm_rl.run.report.page.samples import answer_comparisons, training_comparisons
from rocm_rl.run.report.run_folder import Result, read_jsonl

SHOWN_ANSWERS = 6
MAX_DRAWN_VALUE = 1e100  # a chart's arithmetic would overflow on larger ones
REWARD = "rollout/raw_reward"
STEP_KEYS = [f"{section}/step" for section in SECTIONS]
TIMED_PHASES = {  # label: the NAME of its metric, perf/NAME_time
    "log-probs": "log_probs",
    "reference": "ref_log_probs",
    "critic": "critic",
    "training": "actor_train",
    "weight update": "update_weights",
    "saving": "save",
    "evaluation": "eval",
}


def _read_json(path: Path, default: Any) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else default


def _forecast_in(plan: dict[str, Any]) -> Forecast | None:
    stored = plan["runs"][0].get("forecast") if plan.get("runs") else None
    return Forecast.model_validate(stored) if stored else None


def _answers_to_show(folder: Path) -> list[dict[str, Any]]:
    """Return a few of GSM8K's answers, with the wrong ones first."""
    answers = list(read_jsonl(folder / "answers.jsonl"))
    answers.sort(key=lambda row: row.get("correct", False))
    return answers[:SHOWN_ANSWERS]


def _is_drawable(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < MAX_DRAWN_VALUE  # false for NaN


def _values_by_metric(rows: list[Row]) -> dict[str, dict[float, Any]]:
    """Return each metric's values by their x. If a step was repeated, its last value counts.

    The x of a rollout or an evaluation is the number of rollouts that had been trained before it.
    """
    values: dict[str, dict[float, Any]] = {}
    has_trained = False
    for index, row in enumerate(rows):
        step_key = next((name for name in STEP_KEYS if name in row), None)
        x = row[step_key] if step_key else index
        has_trained = has_trained or step_key == "rollout/step"
        # The evaluations before and after rollout 0 both have step 0.
        if step_key == "eval/step" and (has_trained or x > 0):
            x += 1
        for name, value in row.items():
            values.setdefault(name, {})[x] = value
    return values


def _in_gib(sizes: dict[str, float]) -> dict[str, float]:
    converted = {}
    for part, size in sizes.items():
        label = part.replace("_", " ")
        converted[label] = size / GIB
    return converted


class RunView:
    """The contents of a run folder. A run that was killed, or is still running, has no `result`."""

    def __init__(self, folder: Path, name: str) -> None:
        if not (folder / "metrics.jsonl").is_file():
            raise UsageError(f"{folder} is not a run folder: it has no metrics.jsonl.")
        self.name = name
        self.result: Result | None = None
        result_file = folder / "result.json"
        try:
            if result_file.exists():
                self.result = Result.model_validate_json(result_file.read_bytes())
            self.plan = dict(_read_json(folder / "plan.json", default={}))
            self.forecast = _forecast_in(self.plan)
            self.warnings = list(_read_json(folder / "warnings.json", default=[]))
        except (ValueError, TypeError) as error:
            reason = str(error).splitlines()[0]
            raise UsageError(
                f"{folder} holds a damaged result.json or plan.json: {reason}"
            ) from None
        if self.result:
            self.warnings = self.result.warnings

        history = whole_history(folder)
        self.resumes = history.resumes
        self.metrics = _values_by_metric(history.rows)
        self.is_supervised = "train/loss" in self.metrics and REWARD not in self.metrics
        self.comparisons = answer_comparisons(_answers_to_show(folder))
        self.comparisons += training_comparisons(history.groups, self.is_supervised)

    @property
    def command(self) -> str:
        return shlex.join(self.plan.get("command", []))

    def points(self, metric: str) -> Points:
        by_x = self.metrics.get(metric, {})
        return sorted((x, value) for x, value in by_x.items() if _is_drawable(value))

    def values(self, metric: str) -> list[float]:
        return [value for _, value in self.points(metric)]

    def count_non_finite(self, metric: str) -> int:
        return sum(not _is_drawable(value) for value in self.metrics.get(metric, {}).values())

    def count(self, section: str) -> int:
        """Count the rollouts or the optimizer steps, with those before a resume."""
        return int(max(self.values(f"{section}/step"), default=-1)) + 1

    def score_metrics(self) -> list[str]:
        return score_metrics([name for name in self.metrics if name.startswith("eval/")])

    def seconds_by_phase(self) -> dict[str, float]:
        """Split the mean iteration's time into phases.

        Generation that overlaps with training counts only for as long as it was waited for.
        """
        num_iterations = len(self.values("perf/step_time"))
        if not num_iterations:
            return {}

        def mean_seconds(name: str) -> float:
            return sum(self.values(f"perf/{name}_time")) / num_iterations

        phases = {label: mean_seconds(name) for label, name in TIMED_PHASES.items()}
        accounted_for = sum(phases.values())
        remainder = max(0.0, mean_seconds("step") - accounted_for)
        generation = min(remainder, mean_seconds("rollout"))
        return {"generation": generation, **phases, "other": remainder - generation}

    def measured_seconds(self) -> dict[str, float]:
        """Return the mean seconds of the step and its phases, by the forecast's names."""
        timers = {}
        for metric in self.metrics:
            if metric.startswith("perf/") and metric.endswith("_time"):
                timers[metric.removeprefix("perf/").removesuffix("_time")] = self.values(metric)
        return measured_seconds(timers)

    def forecast_table(self) -> Table:
        """Return the forecast beside the measurements, or nothing if either is missing."""
        measured = self.measured_seconds()
        return comparison_table(self.forecast, measured) if self.forecast and measured else []

    def seconds_left(self) -> float | None:
        """Return the latest estimate of a run that has not ended."""
        estimates = self.values("perf/seconds_left")
        return estimates[-1] if estimates and not self.result else None

    def memory_bars(self) -> dict[str, dict[str, float]]:
        """Return the planned and the measured memory of a GPU, in GiB by use."""
        planned = self.plan["runs"][0]["memory"] if self.plan else {}
        measured_peak = max(self.values("perf/trainer_peak_bytes"), default=0)
        bytes_by_label = {
            "trainer, planned": planned.get("trainer", {}),
            "trainer, measured": {"peak": measured_peak},
            "engine, planned": planned.get("engine", {}),
        }
        bars = {}
        for label, sizes in bytes_by_label.items():
            if any(sizes.values()):
                bars[label] = _in_gib(sizes)
        return bars
