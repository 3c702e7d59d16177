"""Run the job's rollout function on each sample of a group, and grade the results.

A rollout function is `async f(sample, context)`. It gets a sample with a prompt, and returns the
samples of one episode. `single_turn` is the default. Those for tools, environments and agents are
in `agents/`, and the one for Miles' generate plug-ins is in `miles/`.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol, TypeVar

from rocm_rl.rollout.agents.context import Context
from rocm_rl.rollout.completion import Affinity, Sampling
from rocm_rl.rollout.data.chat import ChatTemplate
from rocm_rl.rollout.data.prompts import Prompt
from rocm_rl.rollout.event_loop import EventLoop
from rocm_rl.rollout.request_batch import RequestBatch
from rocm_rl.rollout.sample import Group, Sample, flatten
from rocm_rl.rollout.sampler import Sampler, new_group

T = TypeVar("T")
ProgressCallback = Callable[[], None]  # advances a progress bar by one
RolloutFunction = Callable[[Sample, Context], Awaitable[list[Sample]]]


async def single_turn(sample: Sample, context: Context) -> list[Sample]:
    """Generate one response to the prompt. This is the default rollout function."""
    await context.complete(sample)
    return [sample]


class Rewards(Protocol):
    """What generation needs of the `Grader`."""

    async def grade(self, *episode: Sample) -> None:
        """Give an episode's samples their reward, or mark them as failed."""

    async def grade_group(self, group: Group) -> None:
        """Finish a group. Under --group-rm this computes the rewards, and `grade` does nothing."""

    def require_progress(self) -> None: ...


@dataclass(frozen=True)
class Generation:
    """Generates and grades groups. Its async methods run on `loop`."""

    loop: EventLoop
    sampler: Sampler
    rewards: Rewards
    _: KW_ONLY
    rollout_function: RolloutFunction = single_turn
    template: ChatTemplate | None = None  # joins the turns of an episode
    args: Any = None  # the job's flags, as the user's code sees them
    # Ends the requests that have outlived their episodes. Only a plug-in can leave such requests.
    end_stray_requests: Callable[[], Awaitable[None]] | None = None
    max_blocked_seconds: float = math.inf  # how long the user's code may block the event loop

    @property
    def is_multi_turn(self) -> bool:
        return self.rollout_function is not single_turn

    def require_progress(self) -> None:
        """Raise if a reward, the event loop or the engines are stuck. Poll this while waiting."""
        self.rewards.require_progress()
        self.loop.require_progress(self.max_blocked_seconds)
        self.sampler.engines.require_progress()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the event loop, and wait for it in this thread."""
        return self.loop.wait(self.loop.submit(work), self.require_progress)

    async def roll_out(
        self, sample: Sample, sampling: Sampling, affinity: Affinity, gate: asyncio.Event | None
    ) -> list[Sample]:
        """Run the rollout function on one sample, with requests of its own and without grading."""
        batch = RequestBatch(self.sampler, sampling, affinity, gate)
        return await self.rollout_function(sample, Context(batch, self.template, self.args))

    async def finish_group(
        self, group: Group, sampling: Sampling, gate: asyncio.Event | None = None
    ) -> Group:
        """Generate and grade a group. No request is sent while `gate` is closed."""
        batch = RequestBatch(self.sampler, sampling, Affinity(), gate)

        async def finish_episode(sample: Sample) -> list[Sample]:
            episode = await self.rollout_function(sample, Context(batch, self.template, self.args))
            await self.rewards.grade(*episode)
            return episode

        episodes = await asyncio.gather(*map(finish_episode, group))
        samples = flatten(episodes)
        await self.rewards.grade_group(samples)
        return samples

    async def finish_groups(
        self,
        groups: list[Group],
        sampling: Sampling,
        advance: ProgressCallback,
        on_finished: Callable[[Group], None] | None = None,
    ) -> list[Group]:
        """Generate and grade all groups. Each is graded while the others still generate."""

        async def finish(group: Group) -> Group:
            group = await self.finish_group(group, sampling)
            advance()
            if on_finished:
                on_finished(group)
            return group

        groups = await asyncio.gather(*map(finish, groups))
        if self.is_multi_turn:
            await self.drain()
        return groups

    async def drain(self) -> None:
        """Leave the engines idle. An episode may have failed or been cancelled during a turn."""
        if self.end_stray_requests:
            await self.end_stray_requests()
        await self.sampler.engines.abort_all()

    async def evaluate(
        self, prompts: list[Prompt], size: int, sampling: Sampling, advance: ProgressCallback
    ) -> list[Group]:
        """Generate and grade `size` evaluation samples for each prompt."""
        groups = [
            new_group(prompt, index, size, evaluation=True) for index, prompt in enumerate(prompts)
        ]
        return await self.finish_groups(groups, sampling, advance)

    async def sample(
        self, prompts: Sequence[Prompt | Sample], size: int, sampling: Sampling
    ) -> list[Sample]:
        """Generate `size` single turns after each one's tokens, without rewards, for a check."""
        groups = []
        for prompt in prompts:
            groups.append([Sample(tokens=prompt.tokens, images=prompt.images) for _ in range(size)])
        await asyncio.gather(*(self.sampler.write(group, sampling, Affinity()) for group in groups))
        return flatten(groups)
