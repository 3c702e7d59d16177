"""The default source generates and grades each rollout with the engines."""

import asyncio
from collections.abc import Iterator

from rocm_rl.rollout.event_loop import cancel
from rocm_rl.rollout.filters import MAX_WAVES, TOO_FEW_PASSED, GroupFilter
from rocm_rl.rollout.generation import ProgressCallback
from rocm_rl.rollout.sample import Group, Metrics
from rocm_rl.rollout.snapshot import Cursor
from rocm_rl.rollout.sources.base import SourceContext
from rocm_rl.rollout.sources.batch import BatchSource
from rocm_rl.rollout.sources.start_order import LongestFirst


class GeneratedSource(BatchSource):
    """Generates one wave of groups, or with a filter as many waves as it takes."""

    def __init__(self, context: SourceContext, passes_filter: GroupFilter) -> None:
        super().__init__(context)
        self.passes_filter = passes_filter
        self.sampling = context.generation.sampler.training
        self._longest_first = LongestFirst()
        # The running rollout's groups in the order in which they finished, for `early_groups`.
        self._finished: list[Group] = []
        self._has_news = asyncio.Event()

    def early_groups(self, rollout_id: int) -> Iterator[list[Group]]:
        self._finished = []
        rollout = self._schedule(rollout_id)
        # A rollout that fails must end the wait too. `take` then raises its error.
        rollout.add_done_callback(lambda _: self.generation.loop.call_soon(self._has_news.set))
        yielded_count = 0
        while not rollout.done():
            finished = self.waiter.run(self._wait_for_news())
            if len(finished) == self.settings.rollout.rollout_batch_size:
                return
            if len(finished) > yielded_count:
                yield finished[yielded_count:]
                yielded_count = len(finished)

    async def _wait_for_news(self) -> list[Group]:
        """Wait until a group or a rollout has ended, and return all finished groups."""
        await self._has_news.wait()
        self._has_news.clear()
        return list(self._finished)

    def _announce(self, group: Group) -> None:
        """Note a finished group that is sure to be in the rollout."""
        if self.settings.loop.train_during_rollout:
            self._finished.append(group)
            self._has_news.set()

    async def make_rollout(
        self, rollout_id: int, cursor: Cursor, advance: ProgressCallback
    ) -> tuple[list[Group], Metrics]:
        if self.settings.rollout.dynamic_sampling_filter_path:
            groups = await self._filtered_groups(cursor, advance)
        else:
            groups = await self._whole_wave(cursor, advance)
        return groups, {}

    async def _whole_wave(self, cursor: Cursor, advance: ProgressCallback) -> list[Group]:
        """Generate a wave of groups, and return them in the order in which they were drawn."""
        wave = self._draw_wave(cursor)
        if not self.settings.balances_engines:
            return await self.generation.finish_groups(wave, self.sampling, advance, self._announce)

        rows = [self.prompts.row_at(group[0].group_index) for group in wave]
        order = self._longest_first.order(rows)
        started = [wave[position] for position in order]
        finished = await self.generation.finish_groups(
            started, self.sampling, advance, self._announce
        )
        for position, group in zip(order, finished, strict=True):
            wave[position] = group
            self._longest_first.remember(rows[position], group)
        return wave

    def _draw_wave(self, cursor: Cursor) -> list[Group]:
        return [self.prompts.group_at(cursor.draw()) for _ in range(self.settings.started_prompts)]

    async def _filtered_groups(self, cursor: Cursor, advance: ProgressCallback) -> list[Group]:
        groups: list[Group] = []
        missing = self.settings.rollout.rollout_batch_size
        for _ in range(MAX_WAVES):
            passed, rejected = await self._filtered_wave(cursor, missing, advance)
            groups += passed
            missing -= len(passed)
            if not missing:
                return groups
        self.display.warn(TOO_FEW_PASSED)
        return groups + rejected[:missing]

    async def _filtered_wave(
        self, cursor: Cursor, wanted: int, advance: ProgressCallback
    ) -> tuple[list[Group], list[Group]]:
        """Generate a wave of groups, and return those that passed and those that were rejected.

        Groups are taken in the order in which they were drawn. Taking the first to finish would
        favour short responses. Once `wanted` have passed, the other prompts go back to the cursor.
        """
        wave = self._draw_wave(cursor)
        indices = [group[0].group_index for group in wave]
        tasks = [
            asyncio.ensure_future(self.generation.finish_group(group, self.sampling))
            for group in wave
        ]

        passed: list[Group] = []
        rejected: list[Group] = []
        for task in tasks:
            group = await task
            if not self.passes_filter(group):
                rejected.append(group)
                continue
            passed.append(group)
            advance()
            self._announce(group)
            if len(passed) == wanted:
                break

        used = len(passed) + len(rejected)
        cursor.give_back(indices[used:])
        await cancel(tasks)
        await self.generation.drain()
        return passed, rejected
