"""What --admit-episodes gains, in a simulation.

The product's admission, pool and sampler run against `simulated_engines.py`. No GPU is needed.
"""

import argparse
import asyncio
import random
from dataclasses import dataclass, replace
from statistics import mean

import simulated_engines as simulation
from benchmark_engines import H200, planned_run

from rocm_rl.plan.model import Run
from rocm_rl.rollout.agents.admission import Admission
from rocm_rl.rollout.completion import Affinity
from rocm_rl.rollout.sample import Sample
from rocm_rl.rollout.sampler import Sampler

PROMPT_TOKENS = 1000
TURN_TOKENS = 200  # on average, as is the next
OBSERVATION_TOKENS = 800
MOST_TURNS = 24  # the fewest are a third of that
ENDLESS = 10**9
# Qwen3-8B, scaled from Qwen3-1.7B by its weights and its KV cache.
H200_8B = replace(H200, fixed=5.5e-3, per_cached_token=48e-9, per_prefilled_token=48e-6)


@dataclass(frozen=True)
class Scenario:
    episodes: int = 128
    engines: int = 1
    kv_tokens: int = 500_000  # of one engine
    tool_seconds: float = 2.0  # on average
    times: simulation.StepTimes = H200


@dataclass(frozen=True)
class Turn:
    tokens: int
    tool_seconds: float
    observation_tokens: int


SCENARIOS = {
    "128 episodes": Scenario(),
    "512 episodes on four engines": Scenario(episodes=512, engines=4),
    "tools of 0.2 s": Scenario(tool_seconds=0.2),
    "tools of 10 s": Scenario(tool_seconds=10),
    "tools of 10 s, 8B": Scenario(tool_seconds=10, times=H200_8B),
    "tools of 60 s": Scenario(tool_seconds=60),
    "48 episodes, which nearly fit": Scenario(episodes=48),
    "24 episodes, which fit": Scenario(episodes=24),
}


def draw_episode(scenario: Scenario, rng: random.Random) -> list[Turn]:
    return [
        Turn(
            tokens=rng.randint(1, 2 * TURN_TOKENS),
            tool_seconds=rng.expovariate(1 / scenario.tool_seconds),
            observation_tokens=rng.randint(1, 2 * OBSERVATION_TOKENS),
        )
        for _ in range(rng.randint(MOST_TURNS // 3, MOST_TURNS))
    ]


async def run_episode(
    number: int, turns: list[Turn], sampler: Sampler, admission: Admission
) -> None:
    tokens = [-number] * PROMPT_TOKENS
    affinity = Affinity()
    with admission.episode(affinity):
        for turn in turns:
            sample = Sample(tokens=tokens)
            sampling = replace(sampler.training, max_new_tokens=turn.tokens)
            async with admission.turn(sample, affinity):
                await sampler.write([sample], sampling, affinity)
            await asyncio.sleep(turn.tool_seconds)
            tokens = sample.tokens + [number] * turn.observation_tokens


async def measure(run: Run, scenario: Scenario, admits: bool, seed: int) -> tuple[float, int]:
    """Return a rollout's seconds, and the tokens that it prefilled."""
    rng = random.Random(seed)
    loop = asyncio.get_running_loop()
    admission = Admission([scenario.kv_tokens] * scenario.engines if admits else [])
    workload = simulation.Workload([[ENDLESS]] * scenario.episodes, PROMPT_TOKENS)
    engines = [
        simulation.EvictingEngine(
            workload, scenario.times, scenario.kv_tokens, caches_prefixes=True
        )
        for _ in range(scenario.engines)
    ]
    sampler = simulation.sampler_of(run, simulation.SimulatedPool(run, engines))
    episodes = [
        run_episode(number, draw_episode(scenario, rng), sampler, admission)
        for number in range(1, scenario.episodes + 1)
    ]
    started = loop.time()
    await asyncio.gather(*episodes)
    return loop.time() - started, sum(engine.prefilled_tokens for engine in engines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="each figure is a mean over so many")
    args = parser.parse_args()

    for name, scenario in SCENARIOS.items():
        run = planned_run(scenario.engines, f"--rollout-batch-size {scenario.episodes}")
        print(name)
        for side, admits in {"off": False, "on": True}.items():
            results = [
                simulation.simulate(measure(run, scenario, admits, seed))
                for seed in range(args.seeds)
            ]
            seconds, prefilled = map(mean, zip(*results, strict=True))
            print(f"  {side}: {seconds:.0f} s, {prefilled / 1e6:.1f} M tokens prefilled")


if __name__ == "__main__":
    main()
