"""The rollout's integral, against the real pool and sampler on simulated engines."""

import math
import random
from statistics import fmean

import pytest

from rocm_rl.plan.forecast.decode import StepTimes
from rocm_rl.plan.forecast.lengths import Lengths, log_normal
from rocm_rl.plan.forecast.rollout import Engines, whole_rollout
from tests import jobs
from tests.plan.forecast import scripts

simulation = scripts.load("simulated_engines")

PROMPT = 32
LIMIT = 1000
GROUP = 8
TIMES = StepTimes(
    fixed=1e-3,
    per_cached_token=3e-7,
    per_token_of_longest=1e-7,
    prefill_pass=0.03,
    per_prefilled_token=1e-5,
    dense_weights=5e-4,
    expert_weights=2e-3,
    expert_share=1 / 16,
)


def simulated_seconds(engines, lengths, prompts):
    """Return the mean over a few draws of the responses."""
    flags = f"--debug-rollout-only --rollout-num-gpus {engines.count}"
    [run] = jobs.plan(f"{flags} --rollout-max-response-len {LIMIT}", "mi300x:8").runs
    rng = random.Random(0)
    seconds = []
    for _ in range(5):
        groups = [map(math.ceil, rng.choices(lengths.responses, k=GROUP)) for _ in range(prompts)]
        workload = simulation.Workload(groups, PROMPT)
        simulated = [
            simulation.SimulatedEngine(workload, TIMES, engines.kv_tokens, caches_prefixes=True)
            for _ in range(engines.count)
        ]
        sampler = simulation.sampler_of(run, simulation.SimulatedPool(run, simulated))
        seconds.append(simulation.simulate(simulation.generate_groups(sampler, workload.groups)))
    return fmean(seconds)


@pytest.mark.parametrize(
    ("count", "prompts", "mean", "kv_tokens", "tolerance"),
    [
        (1, 16, 200, math.inf, 0.1),
        (4, 16, 200, math.inf, 0.1),
        (8, 8, 500, math.inf, 0.1),
        (1, 16, LIMIT, math.inf, 0.01),
        # Without the pool's limit, these three would be 30% or more too low.
        (1, 16, 200, 5000, 0.2),
        (2, 32, 200, 5000, 0.2),
        (1, 8, 700, 10_000, 0.2),
    ],
)
def test_a_rollout_takes_as_long_as_its_simulation(count, prompts, mean, kv_tokens, tolerance):
    engines = Engines(count, TIMES, kv_tokens)
    lengths = log_normal(mean, LIMIT, PROMPT)
    forecast = whole_rollout(engines, lengths, samples=prompts * GROUP, prefilled_prompts=prompts)
    simulated = simulated_seconds(engines, lengths, prompts)
    assert forecast.seconds == pytest.approx(simulated, rel=tolerance)


def test_a_limit_on_requests_makes_them_run_in_turns():
    def seconds(samples, max_requests):
        engines = Engines(1, TIMES, max_requests=max_requests)
        return whole_rollout(engines, Lengths([LIMIT], PROMPT), samples, 1).seconds

    assert seconds(64, max_requests=16) == pytest.approx(4 * seconds(16, math.inf), rel=0.01)


@pytest.mark.parametrize(
    ("samples", "kv_tokens", "bound"),
    [
        (8, math.inf, "the longest response"),
        (1024, math.inf, "reading the KV cache"),
        (1024, 3000, "requests that wait for room in an engine"),
    ],
)
def test_it_names_what_takes_most_of_the_time(samples, kv_tokens, bound):
    lengths = log_normal(200, LIMIT, PROMPT)
    assert whole_rollout(Engines(1, TIMES, kv_tokens), lengths, samples, 1).bound == bound


@pytest.mark.parametrize("samples", [1, 8, 128])
def test_the_longest_response_is_that_of_random_draws(samples):
    lengths = log_normal(500, 100_000, PROMPT)
    rng = random.Random(0)
    drawn = fmean(max(rng.choices(lengths.responses, k=samples)) for _ in range(2000))
    assert lengths.longest_of(samples) == pytest.approx(drawn, rel=0.08)


@pytest.mark.parametrize("mean", [1, 200, 950, LIMIT])
def test_cut_lengths_keep_their_mean(mean):
    responses = log_normal(mean, LIMIT, PROMPT).responses
    assert fmean(responses) == pytest.approx(mean, rel=1e-4)
    assert max(responses) <= LIMIT
