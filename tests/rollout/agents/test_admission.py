"""Episodes are admitted by the room in the KV pools. The turns here only take simulated time."""

import asyncio
import random
from collections import Counter

import pytest

from rocm_rl.rollout.agents.admission import MAX_WAIT_SECONDS, Admission
from rocm_rl.rollout.completion import Affinity
from rocm_rl.rollout.sample import Sample
from tests import jobs
from tests.engine.test_pool import simulation

POOL = 1000


class Episodes:
    """Runs episodes, and records when each turn starts."""

    def __init__(self, pools=(POOL,)):
        self.admission = Admission(pools)
        self.starts = {}
        self.engines = {}

    async def run(self, name, contexts, turn_seconds=1.0, tool=lambda: asyncio.sleep(0.1)):
        affinity = Affinity()
        with self.admission.episode(affinity):
            for context in contexts:
                async with self.admission.turn(Sample(tokens=context), affinity):
                    self.starts.setdefault(name, []).append(asyncio.get_running_loop().time())
                    self.engines.setdefault(name, set()).add(affinity.engine)
                    await asyncio.sleep(turn_seconds)
                await tool()

    def started_at_once(self):
        return [name for name, starts in self.starts.items() if starts[0] == 0]


def together(episodes):
    async def run_all():
        await asyncio.wait_for(asyncio.gather(*episodes), 10_000)

    simulation.simulate(run_all())


def test_episodes_that_fit_never_wait():
    job = Episodes()
    together(job.run(name, [[name] * 100] * 3) for name in range(7))
    for starts in job.starts.values():
        assert starts == pytest.approx([0, 1.1, 2.2])


def test_an_episode_that_waits_for_its_tool_keeps_its_room():
    job = Episodes()
    generating = job.run(0, [[0] * 400], turn_seconds=20)
    in_a_tool = job.run(1, [[1] * 300], tool=lambda: asyncio.sleep(9))
    together([generating, in_a_tool, job.run(2, [[2] * 300])])
    assert job.starts[2] == pytest.approx([10], abs=0.1)


def test_a_shared_prompt_counts_once():
    job = Episodes()
    together(job.run(name, [[-1] * 500 + [name] * 50]) for name in range(8))
    assert job.started_at_once() == [0, 1, 2, 3, 4]  # 500 + 5 x 50 is three quarters of the pool


def test_the_youngest_episode_gives_way_when_the_others_grow():
    job = Episodes()
    lengths = [200, 400, 400, 400]
    together(
        job.run(name, [[name] * length for length in lengths], tool=no_tool) for name in range(3)
    )
    assert job.starts[0] == pytest.approx([0, 1, 2, 3])
    assert job.starts[1] == pytest.approx([0, 1, 2, 3])
    assert job.starts[2] == pytest.approx([0, 1, 4, 5], abs=0.1)


async def no_tool():
    pass


def test_engines_get_equal_shares_and_an_episode_stays_on_its_own():
    job = Episodes([POOL] * 4)
    together(job.run(name, [[name] * 240] * 3, tool=no_tool) for name in range(20))
    assert all(len(engines) == 1 for engines in job.engines.values())
    first_wave = Counter(min(job.engines[name]) for name in job.started_at_once())
    assert first_wave == {0: 3, 1: 3, 2: 3, 3: 3}


def test_episodes_larger_than_the_pool_that_wait_for_each_other_do_not_deadlock():
    job = Episodes()

    async def wait_for_all():
        while len(job.starts) < 4:
            await asyncio.sleep(0.1)

    together(job.run(name, [[name] * 2 * POOL], tool=wait_for_all) for name in range(4))
    assert [starts[0] for starts in job.starts.values()] == pytest.approx([0, 1, 2, 3], abs=0.2)


def test_no_turn_waits_until_an_agents_client_gives_up():
    job = Episodes()
    together([job.run(0, [[0] * 700], turn_seconds=700), job.run(1, [[1] * 700])])
    assert job.starts[1] == pytest.approx([MAX_WAIT_SECONDS])


@pytest.mark.parametrize("seed", range(5))
def test_cancelled_episodes_leave_their_room_to_the_others(seed):
    rng = random.Random(seed)
    job = Episodes([POOL] * rng.randint(1, 3))

    async def cancelled(name):
        contexts = [[name] * rng.randint(1, POOL) for _ in range(50)]
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(job.run(name, contexts), rng.uniform(0, 10))

    async def later(name):
        await asyncio.sleep(11)
        await job.run(name, [[name] * 240])

    together([*map(cancelled, range(20)), *map(later, (20, 21, 22))])
    assert [job.starts[name] for name in (20, 21, 22)] == [[11]] * 3


@pytest.mark.parametrize(
    ("flags", "is_admitted"),
    [
        ("", True),
        ("--sglang-disable-radix-cache", False),
        ("--sglang-enable-dp-attention --sglang-dp-size 2", False),
        ("--sglang-enable-hierarchical-cache", False),
    ],
)
def test_episodes_wait_only_where_an_engines_kv_pool_is_its_whole_cache(flags, is_admitted):
    tools = f"--tools {jobs.ROOT}/examples/agents/calculator.py:calculator"
    engine = "--rollout-num-gpus 2 --rollout-num-gpus-per-engine 2"
    plan = jobs.plan(f"{tools} {engine} --admit-episodes {flags}", "mi300x:8")
    assert plan.runs[0].settings.admits_episodes == is_admitted
    assert ("--admit-episodes" in plan.without_effect) != is_admitted
