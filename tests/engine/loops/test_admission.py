"""Admitted episodes find their prefixes in a real SGLang whose KV pool cannot hold them all."""

import asyncio
from dataclasses import replace

import pytest

from rocm_rl.rollout.agents.context import Context
from rocm_rl.rollout.agents.episode_runner import EpisodeRunner
from rocm_rl.rollout.completion import Affinity
from rocm_rl.rollout.failures import ErrorLog
from rocm_rl.rollout.request_batch import RequestBatch
from rocm_rl.rollout.sample import Sample
from tests import jobs
from tests.engine.loops.real_engine import running_engine
from tests.engine.test_pool import simulation

POOL, EPISODES, TURNS = 700, 12, 5
PROMPT, RESPONSE, OBSERVATION = 100, 2, 4
# Each token is prefilled once. A turn's last token is not cached, since it was only sampled.
LEAST_PREFILL = EPISODES * (PROMPT + (TURNS - 1) * (OBSERVATION + 1))
NEVER_STOP = ((11, 50.0),)
FLAGS = (
    f"--tools {jobs.ROOT}/examples/agents/calculator.py:calculator --sglang-max-total-tokens {POOL}"
)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with running_engine(FLAGS, tmp_path_factory.mktemp("engine")) as engine:
        yield engine


async def take_turns(sample, context):
    for _ in range(TURNS):
        await context.generate(sample)
        last_turn = replace(sample)
        sample.append([10] * OBSERVATION, [0.0] * OBSERVATION, weight_version=0, trained=False)
    return last_turn


async def prefilled_tokens(engine, kv_pools, first_token):
    pool = simulation.SimulatedPool(engine.run, [engine])
    sampler = simulation.sampler_of(engine.run, pool)
    sampler.kv_pools = kv_pools
    sampling = replace(sampler.training, max_new_tokens=RESPONSE, logit_bias=NEVER_STOP)
    runner = EpisodeRunner(engine.run.settings, sampler, ErrorLog(pytest.fail))

    async def run_episode(token):
        context = Context(RequestBatch(sampler, sampling, Affinity()), None, None)
        [sample] = await runner.run(take_turns, Sample(tokens=[token] * PROMPT), context)
        assert sample.loss_mask.sum() == TURNS * RESPONSE

    await asyncio.gather(*map(run_episode, range(first_token, first_token + EPISODES)))
    return pool.prefilled_tokens


def test_admission_saves_most_of_the_repeated_prefills(engine):
    assert engine.kv_pool_tokens() == POOL

    async def compare():
        return await prefilled_tokens(engine, [], 20), await prefilled_tokens(engine, [POOL], 40)

    without, admitted = asyncio.run(compare())
    print(f"prefilled: {LEAST_PREFILL} at least, {admitted} with admission, {without} without")
    assert without > 3 * LEAST_PREFILL
    assert LEAST_PREFILL <= admitted < 1.5 * LEAST_PREFILL
