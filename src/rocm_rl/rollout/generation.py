"""Generation as the training loop sees it: work is started on the event loop, and waited for under watch."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from rocm_rl.data.prompts import Prompt
from rocm_rl.errors import EngineDied
from rocm_rl.rollout.completion import Sampling
from rocm_rl.rollout.event_loop import EventLoop
from rocm_rl.rollout.sample import Group
from rocm_rl.rollout.sampler import Sampler, new_group
from rocm_rl.rollout.snapshot import Snapshot

T = TypeVar("T")
Advance = Callable[[], None]  # of a progress bar


@dataclass(frozen=True)
class Rollout:
    """The groups that one round trains on."""

    groups: list[Group]
    seconds: float  # that they took


class Rollouts(Protocol):
    """Where the loop gets its rollouts: `WholeRounds` or `Stream`."""

    def take(self, rollout_id: int, version: int, meanwhile: Callable[[], None]) -> Rollout:
        """Wait for this round's groups. `version` is that of the engines' weights."""

    def mark_trained(self, rollout_id: int) -> None: ...

    def pause(self) -> None:
        """Leave the engines idle until the next `take`."""

    def snapshot(self) -> Snapshot:
        """What a checkpoint needs to go on after the last round that was trained."""


class Generation:
    def __init__(self, loop: EventLoop, sampler: Sampler, watch_rewards: Callable[[], None]) -> None:
        self.loop = loop
        self.sampler = sampler
        self.replace_engines: Callable[[], None] | None = None  # for when the last one has died
        self._watch_rewards = watch_rewards

    def wait(self, future: "Future[T]", meanwhile: Callable[[], None] = lambda: None) -> T:
        def watch() -> None:
            meanwhile()
            self._watch_rewards()
            try:
                self.sampler.engines.require_progress()
            except EngineDied:
                if not self.replace_engines:
                    raise
                self.replace_engines()

        return self.loop.wait(future, watch)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return self.wait(self.loop.submit(work))

    async def finish_groups(self, groups: list[Group], sampling: Sampling, advance: Advance) -> list[Group]:
        """Each group is graded while the others are still being written."""

        async def finish(group: Group) -> Group:
            await self.sampler.finish_group(group, sampling)
            advance()
            return group

        return await asyncio.gather(*map(finish, groups))

    def sample(
        self, prompts: list[Prompt], size: int, sampling: Sampling, advance: Advance = lambda: None
    ) -> list[Group]:
        """A graded group for each prompt, outside the rollouts: for an evaluation or a check."""
        groups = [new_group(prompt, index, size) for index, prompt in enumerate(prompts)]
        return self.run(self.finish_groups(groups, sampling, advance))
