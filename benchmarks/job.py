"""A job is one run of one side. Its folder is how the side's processes talk to the benchmark.

job.json        what to run
steps.jsonl     a peer's steps. Ours are in the run's own metrics.jsonl
requests.jsonl  when each response of a forced length ended
"""

import json
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Step:
    """One rollout, with its training and its weight update."""

    seconds: float
    response_tokens: float
    reward: float  # the mean over its samples
    phases: dict[str, float] = field(default_factory=dict)  # the seconds of each


@dataclass(frozen=True)
class RequestEnd:
    step: int  # from 0
    tokens: int
    time: float


@dataclass(frozen=True)
class Job:
    folder: Path
    workload: Workload
    side: str
    seed: int
    model: Path
    prompts: Path  # JSONL, with "prompt" and "label". Every side reads it in order

    def save(self) -> None:
        (self.folder / "job.json").write_text(json.dumps(asdict(self), default=str))

    @classmethod
    def load(cls, folder: str | Path) -> "Job":
        fields = json.loads(Path(folder, "job.json").read_text())
        for name in ("folder", "model", "prompts"):
            fields[name] = Path(fields[name])
        fields["workload"] = Workload(**fields["workload"])
        return cls(**fields)

    def record_step(self, step: Step) -> None:
        _append_row(self.folder / "steps.jsonl", asdict(step))

    def recorded_steps(self) -> list[Step]:
        return [Step(**row) for row in read_rows(self.folder / "steps.jsonl")]

    def record_request_end(self, step: int, tokens: int) -> None:
        end = RequestEnd(step, tokens, time.monotonic())
        _append_row(self.folder / "requests.jsonl", asdict(end))

    def request_ends(self) -> list[RequestEnd]:
        return [RequestEnd(**row) for row in read_rows(self.folder / "requests.jsonl")]


def _append_row(path: Path, row: dict[str, Any]) -> None:
    with path.open("a") as file:
        file.write(json.dumps(row) + "\n")  # in one write, since several processes may append


def read_rows(path: Path) -> list[dict[str, Any]]:
    """Return the complete lines of a JSONL file, which another process may still be writing."""
    if not path.exists():
        return []
    *complete_lines, _ = path.read_text().split("\n")
    return [json.loads(line) for line in complete_lines]
