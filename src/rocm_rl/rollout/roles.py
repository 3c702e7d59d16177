"""What the loop asks of the cluster and of the screen."""

from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from typing import Protocol

from rocm_rl.rollout.sample import Completion, Group, Metrics, Sample, Sampling, Scores


class Engines(Protocol):
    def generate(
        self, requests: list[tuple[list[int], Sampling]], count: int
    ) -> Generator[tuple[int, list[Completion]], None, None]:
        """`count` completions of each prompt, with the request's index, as they finish. Closing it aborts the rest."""


class Roles(Protocol):
    @property
    def engines(self) -> Engines: ...

    def hand_to_trainer(self) -> None:
        """Colocated, move the GPUs' memory from the engines to the trainer. `push` moves it back."""

    def score(self, samples: list[Sample], reference: bool = False) -> Scores:
        """Log-probs and entropy of each response."""

    def step(self, samples: list[Sample]) -> tuple[Metrics, Scores]:
        """Samples that have no log-probs yet take the step's own for the old ones."""

    def push(self, version: int) -> list[int]:
        """Replace any dead engine, send the weights, and return the version that each engine then reports."""

    def abandon_engines(self) -> None:
        """End them in mid-rollout, and wake the trainer."""

    def save(self, iteration: int, prompts_used: int) -> None: ...


class Recorder(Protocol):
    def log(self, metrics: Metrics) -> None: ...

    def keep(self, rollout_id: int, group: Group) -> None:
        """Store a few of its responses, for the report."""

    def warn(self, message: str) -> None: ...

    def progress(self, label: str, total: int | None = None) -> AbstractContextManager[Callable[[], None]]: ...
