"""The pool and the sampler on simulated engines, whose every response is known in advance."""

import asyncio
import random
import runpy
from types import SimpleNamespace

import pytest

from rocm_rl.config.errors import EngineDied, RunError
from rocm_rl.engine import load
from rocm_rl.engine.moves import MIN_AGE_SECONDS, payback_tokens
from rocm_rl.rollout.completion import Affinity, Request
from tests import jobs

simulation = SimpleNamespace(**runpy.run_path(str(jobs.ROOT / "scripts/simulated_engines.py")))

PROMPT = 10
LIMIT = 4000
TIMES = simulation.StepTimes(
    fixed=2e-3,
    per_cached_token=1e-6,
    per_token_of_longest=0,
    prefill_pass=0.01,
    per_prefilled_token=1e-5,
)


def planned(flags="", engines=2):
    flags = f"--rollout-num-gpus {engines} --rollout-max-response-len {LIMIT} {flags}"
    return jobs.plan(flags, target="mi300x:8").runs[0]


class Job:
    def __init__(self, run, lengths, kv_tokens=10**6):
        self.workload = simulation.Workload(lengths, PROMPT)
        self.engines = [
            simulation.SimulatedEngine(self.workload, TIMES, kv_tokens, caches_prefixes=True)
            for _ in run.placement.engines
        ]
        self.pool = simulation.SimulatedPool(run, self.engines)
        self.sampler = simulation.sampler_of(run, self.pool)

    def generate(self):
        """Return the simulated seconds of the rollout."""
        return simulation.simulate(simulation.generate_groups(self.sampler, self.workload.groups))

    @property
    def aborts(self):
        return sum(engine.abort_calls for engine in self.engines)

    def assert_responses_are_whole(self):
        expected = []
        for number, length in self.workload.length_of.items():
            tokens = [number] * (length - 1) + [simulation.STOP]
            expected.append((tokens[:LIMIT], "completed" if length <= LIMIT else "truncated"))
        samples = [sample for group in self.workload.groups for sample in group]
        generated = [(sample.response_tokens, sample.status) for sample in samples]
        assert sorted(generated) == sorted(expected)


def decode_seconds(responses, start, end):
    """The closed form for responses that grow together from one length to another."""
    mean_context = PROMPT + (start + end) / 2
    return (end - start) * (TIMES.fixed + TIMES.per_cached_token * responses * mean_context)


def test_without_balancing_a_group_takes_the_time_of_the_closed_form():
    job = Job(planned("--no-balance-engines"), [[3000] * 8])
    prefill = TIMES.prefill_pass + PROMPT * TIMES.per_prefilled_token
    assert job.generate() == pytest.approx(prefill + decode_seconds(8, 0, 3000))
    assert job.pool.served == [8, 0]


@pytest.mark.parametrize("engines", [2, 4])
def test_a_long_group_is_shared_evenly_with_the_idle_engines(engines):
    job = Job(planned(engines=engines), [[3000] * 8])
    seconds = job.generate()
    job.assert_responses_are_whole()
    assert job.pool.served == [8 // engines] * engines
    assert job.pool.moved == 8 - 8 // engines
    assert seconds < decode_seconds(8 // engines, 0, 3000) + MIN_AGE_SECONDS


def test_requests_that_wait_inside_an_engine_move_too():
    lengths = [[1500] * 8, [5] * 8]
    pinned = Job(planned("--no-balance-engines"), lengths, kv_tokens=2000)
    balanced = Job(planned(), lengths, kv_tokens=2000)
    assert balanced.generate() < 0.65 * pinned.generate()
    balanced.assert_responses_are_whole()


@pytest.mark.parametrize(
    "lengths",
    [
        pytest.param([[300] * 8], id="short"),
        pytest.param([[3000]], id="alone"),
        pytest.param([[3000] * 8] * 2, id="no idle engine"),
    ],
)
def test_no_engine_is_interrupted_where_nothing_can_be_gained(lengths):
    job = Job(planned(), lengths)
    job.generate()
    assert job.aborts == 0


def test_responses_near_their_limit_stay_and_are_interrupted_once_at_most():
    run = planned()
    other_group_ends = LIMIT - int(payback_tokens(run) / 2)
    job = Job(run, [[LIMIT + 1] * 8, [other_group_ends] * 8])
    job.generate()
    job.assert_responses_are_whole()
    assert job.pool.moved == 0
    assert [engine.interruptions for engine in job.engines] == [1, 0]


def test_the_payback_is_the_prefill_over_the_saving_in_a_step():
    """Qwen3-4B's 36 layers have 3.63B parameters, 32 heads of 128, and 144 KiB of KV a token."""
    prefill_flops_per_token = 2 * (3.63e9 + LIMIT * 36 * 32 * 128)
    expected = prefill_flops_per_token / (144 * 1024 * 150)
    assert payback_tokens(planned()) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "model"),
    [
        ("--engine transformers", jobs.QWEN3),
        ("--deterministic-mode", jobs.QWEN3),
        ("--sglang-enable-deterministic-inference", jobs.QWEN3),
        ("--fully-async --pause-generation-mode in_place", jobs.QWEN3),
        ("--use-rollout-routing-replay", jobs.QWEN3_MOE),
    ],
)
def test_jobs_that_a_move_would_disturb_are_not_balanced_and_the_plan_says_so(flags, model):
    plan = jobs.plan(f"{flags} --balance-engines --rollout-num-gpus 2", "mi300x:8", model)
    assert not plan.runs[0].settings.balances_engines
    assert "--balance-engines" in plan.without_effect


def test_an_episodes_next_turn_follows_its_response_to_the_new_engine():
    job = Job(planned(), [[3000], [3000]])
    affinities = [Affinity(engine=0), Affinity(engine=0)]

    async def first_turns():
        turns = zip(job.workload.groups, affinities, strict=True)
        sampling = job.sampler.training
        await asyncio.gather(*(job.sampler.write(turn, sampling, own) for turn, own in turns))

    simulation.simulate(first_turns())
    assert {affinity.engine for affinity in affinities} == {0, 1}


def test_a_dead_engine_does_not_count_as_idle():
    job = Job(planned(), [[3000] * 8])
    job.pool.dead[1] = EngineDied("engine 1")
    job.generate()
    assert job.aborts == 0


def test_an_abort_that_nobody_asked_for_is_still_an_error():
    job = Job(planned(), [[3000] * 8])

    async def abort_after_the_move():
        asyncio.get_running_loop().call_later(5, asyncio.ensure_future, job.engines[1].abort())
        await simulation.generate_groups(job.sampler, job.workload.groups)

    with pytest.raises(RunError, match="SGLang aborted a request"):
        simulation.simulate(abort_after_the_move())


def test_generation_does_not_return_before_a_slow_abort_has_landed():
    job = Job(planned(), [[500] * 8])
    abort = job.engines[0].abort

    async def slow_abort():
        await asyncio.sleep(5)
        await abort()

    job.engines[0].abort = slow_abort
    job.generate()
    assert job.aborts == 1


def test_nothing_moves_on_a_release_whose_aborts_we_do_not_patch():
    run = planned()
    run = run.model_copy(update={"engine": run.engine.model_copy(update={"version": "0.5.18"})})
    job = Job(run, [[3000] * 8])
    job.generate()
    assert job.aborts == 0


def test_an_abort_that_fails_is_reported():
    job = Job(planned(), [[3000] * 8])

    async def refuse():
        raise RunError("the abort was refused")

    job.engines[0].abort = refuse
    job.generate()
    with pytest.raises(RunError, match="the abort was refused"):
        job.pool.require_progress()


@pytest.mark.parametrize("seed", range(8))
def test_no_token_is_lost_or_repeated_across_moves_and_pauses(seed):
    rng = random.Random(seed)
    lengths = []
    for _ in range(rng.randint(1, 3)):
        longest = rng.choice([50, 3000, 5000])
        lengths.append([rng.randint(1, longest) for _ in range(6)])
    lengths.append([rng.randint(2000, 5000) for _ in range(6)])
    job = Job(planned(engines=4), lengths, kv_tokens=rng.choice([6000, 10**6]))

    async def generate_with_pauses():
        gate = asyncio.Event()
        gate.set()
        sampling = job.sampler.training
        writes = [
            job.sampler.write(group, sampling, Affinity(), gate) for group in job.workload.groups
        ]
        generation = asyncio.gather(*writes)
        while not generation.done():
            await asyncio.sleep(rng.uniform(MIN_AGE_SECONDS, 2 * MIN_AGE_SECONDS))
            gate.clear()
            await job.pool.abort_all()
            aborts = job.aborts
            await asyncio.sleep(1)  # a weight update
            assert job.aborts == aborts
            gate.set()
        await generation

    simulation.simulate(generate_with_pauses())
    job.assert_responses_are_whole()
    assert job.pool.moved > 0


def test_a_frozen_engine_is_idle_though_it_has_requests(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(load, "time", SimpleNamespace(monotonic=lambda: clock.now))
    job = Job(planned(), [[1]])
    pool = job.pool
    monkeypatch.setattr(pool, "run_on_living", lambda method: None)
    monkeypatch.setattr(pool._deadline, "restart", lambda: None)
    request = Request([0], job.sampler.training)
    pool._loads[0].add(load.SentBatch(0, [request], sent_at=0))

    clock.now = 10
    assert pool.idle_seconds() == 5  # one of the two engines has worked
    pool.freeze()
    clock.now = 100
    pool.freeze()  # the weight update does so again
    clock.now = 110
    pool.thaw()
    assert pool.idle_seconds() == 105
    clock.now = 120
    assert pool.idle_seconds() == 110
