"""A rollout source gives the training loop the groups of each rollout."""

from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from rocm_rl.config.settings import Settings
from rocm_rl.rollout.generation import Generation, ProgressCallback
from rocm_rl.rollout.sample import Group, Metrics
from rocm_rl.rollout.snapshot import Snapshot
from rocm_rl.rollout.sources.prompt_groups import PromptGroups

T = TypeVar("T")


@dataclass(frozen=True)
class Rollout:
    """Holds the groups that one iteration of the loop trains on."""

    groups: list[Group]
    seconds: float  # that it took to make them
    metrics: Metrics = field(default_factory=dict)  # a plug-in's own


class RolloutSource(ABC):
    """The training loop calls these methods from its own thread. They may block."""

    @abstractmethod
    def take(self, rollout_id: int, version: int) -> Rollout:
        """Wait for a rollout's groups. `version` is that of the engines' weights."""

    def early_groups(self, rollout_id: int) -> Iterator[list[Group]]:
        """Start a rollout, and yield the groups that have finished while others still generate.

        `take` must follow, and returns these groups too. A source need not yield any.
        """
        return iter(())

    @abstractmethod
    def mark_trained(self, rollout_id: int) -> None:
        """Note that a checkpoint no longer needs this rollout."""

    @abstractmethod
    def pause(self) -> None:
        """Leave the engines idle until the next `take`."""

    def hold(self) -> None:
        """Send no new request until the next `take`. Those that are running may stay."""
        self.pause()

    @abstractmethod
    def snapshot(self) -> Snapshot:
        """Return what a checkpoint needs in order to continue after the last trained rollout."""


class Waiter(Protocol):
    """Blocks until work on the event loop is done. It raises if the run must end first."""

    def wait(self, future: "Future[T]") -> T: ...

    def run(self, work: Coroutine[Any, Any, T]) -> T: ...


class Display(Protocol):
    """Shows warnings and progress to the user."""

    def warn(self, message: str) -> None: ...

    def progress(
        self, label: str, total: int | None = None
    ) -> AbstractContextManager[ProgressCallback]: ...


@dataclass(frozen=True, kw_only=True)
class SourceContext:
    """Holds what every source is given."""

    settings: Settings
    generation: Generation
    prompts: PromptGroups
    waiter: Waiter
    display: Display
    first_rollout: int
    saved: Snapshot  # from the checkpoint that the run resumes, or else empty
