"""What the pool knows of one engine's work: the batches that it has, and how long it was idle."""

import asyncio
import time
from dataclasses import dataclass, field

from rocm_rl.rollout.completion import Request


def _loop_time() -> float:
    return asyncio.get_running_loop().time()


@dataclass(eq=False)
class SentBatch:
    """Requests that one engine got together. It replies when the last of them has ended."""

    engine: int
    requests: list[Request]
    sent_at: float = field(default_factory=_loop_time)
    is_interrupted: bool = False  # the pool aborts it, to give idle engines a share of the work

    @property
    def age(self) -> float:
        """Return the seconds since it was sent."""
        return _loop_time() - self.sent_at


class EngineLoad:
    """The batches that one engine has not answered yet."""

    def __init__(self) -> None:
        self.batches: set[SentBatch] = set()
        self.in_flight = 0  # their requests, of which some may have ended
        self.is_idle = asyncio.Event()
        self.is_idle.set()
        self._is_frozen = False
        self._earlier_idle_seconds = 0.0  # up to the latest change of its state
        self._changed_at = time.monotonic()

    def add(self, batch: SentBatch) -> None:
        self._count_idle_time()
        self.batches.add(batch)
        self.in_flight += len(batch.requests)
        self.is_idle.clear()

    def remove(self, batch: SentBatch) -> None:
        self._count_idle_time()
        self.batches.remove(batch)
        self.in_flight -= len(batch.requests)
        if not self.batches:
            self.is_idle.set()

    def set_frozen(self, is_frozen: bool) -> None:
        self._count_idle_time()
        self._is_frozen = is_frozen

    def idle_seconds(self) -> float:
        """Return the time so far in which the engine had no request, or was frozen."""
        if self.in_flight and not self._is_frozen:
            return self._earlier_idle_seconds
        return self._earlier_idle_seconds + time.monotonic() - self._changed_at

    def _count_idle_time(self) -> None:
        self._earlier_idle_seconds = self.idle_seconds()
        self._changed_at = time.monotonic()
