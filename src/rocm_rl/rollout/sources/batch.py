"""The base class of the sources that make one complete rollout at a time.

Each rollout is made under one version of the weights. With --async, the next rollouts are made
while the trainer works. The synchronous loop is the case in which generation leads by zero.
"""

import asyncio
import time
from abc import abstractmethod
from concurrent.futures import Future
from typing import Any

from rocm_rl.rollout.event_loop import cancel
from rocm_rl.rollout.generation import ProgressCallback
from rocm_rl.rollout.sample import Group, Metrics
from rocm_rl.rollout.snapshot import Cursor, Snapshot
from rocm_rl.rollout.sources.base import Rollout, RolloutSource, SourceContext


class BatchSource(RolloutSource):
    """Schedules rollouts and tracks the position in the data. A subclass writes `make_rollout`."""

    def __init__(self, context: SourceContext) -> None:
        self.settings = context.settings
        self.generation = context.generation
        self.prompts = context.prompts
        self.waiter = context.waiter
        self.display = context.display
        self._next_to_train = context.first_rollout
        # These three are by rollout id.
        self._cursor_before = {context.first_rollout: context.saved.as_prompts().cursor}
        self._scheduled: dict[int, Future[Rollout]] = {}
        self._not_started: dict[int, Any] = {}  # the tasks that wait for the lock
        self._one_at_a_time = asyncio.Lock()

    @abstractmethod
    async def make_rollout(
        self, rollout_id: int, cursor: Cursor, advance: ProgressCallback
    ) -> tuple[list[Group], Metrics]:
        """Return a rollout's graded groups, and any metrics of the source's own.

        Draw the prompts' indices from `cursor`. `advance` counts one group on the progress bar.
        """

    def take(self, rollout_id: int, version: int) -> Rollout:
        furthest = rollout_id + self.settings.loop.max_rollouts_ahead
        end = min(furthest + 1, self.settings.num_rollouts)
        for upcoming in range(rollout_id, end):
            self._schedule(upcoming)
        rollout = self.waiter.wait(self._scheduled[rollout_id])
        del self._scheduled[rollout_id]
        return rollout

    def _schedule(self, rollout_id: int) -> "Future[Rollout]":
        if rollout_id not in self._scheduled:
            self._scheduled[rollout_id] = self.generation.loop.submit(self._produce(rollout_id))
        return self._scheduled[rollout_id]

    def mark_trained(self, rollout_id: int) -> None:
        self._next_to_train = rollout_id + 1
        del self._cursor_before[rollout_id]

    def pause(self) -> None:
        """Let the running rollout finish. Later ones are postponed, to start on newer weights."""
        if not self._scheduled:
            return
        self.waiter.run(self._cancel_later_rollouts())
        for future in list(self._scheduled.values()):
            self.waiter.wait(future)

    def snapshot(self) -> Snapshot:
        return Snapshot(self._cursor_before[self._next_to_train])

    async def _cancel_later_rollouts(self) -> None:
        tasks = []
        for rollout_id in list(self._not_started):
            if rollout_id > self._next_to_train:
                del self._scheduled[rollout_id]
                tasks.append(self._not_started.pop(rollout_id))
        await cancel(tasks)

    async def _produce(self, rollout_id: int) -> Rollout:
        self._not_started[rollout_id] = asyncio.current_task()
        async with self._one_at_a_time:
            del self._not_started[rollout_id]
            start_time = time.monotonic()
            cursor = self._cursor_before[rollout_id].copy()
            batch_size = self.settings.rollout.rollout_batch_size
            with self.display.progress(f"rollout {rollout_id}", batch_size) as advance:
                groups, metrics = await self.make_rollout(rollout_id, cursor, advance)
            self._cursor_before[rollout_id + 1] = cursor
            return Rollout(groups, seconds=time.monotonic() - start_time, metrics=metrics)
