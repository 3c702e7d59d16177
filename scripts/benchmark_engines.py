"""What --balance-engines gains on eight engines, in a simulation.

The product's pool and sampler run against `simulated_engines.py`. No GPU is needed.
"""

import argparse
import json
import math
import random
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean

import simulated_engines as simulation
from random_model import config_of

from rocm_rl.plan.build import make_plan
from rocm_rl.plan.model import Run
from rocm_rl.rocm.host import target_host
from rocm_rl.rollout.sources.start_order import LongestFirst

ENGINES = 8
GROUP_SIZE = 8
# Qwen3-1.7B's shape on an H200, with SGLang's Triton attention. The decode step is fitted to one
# measured rollout: 34.0 s, of which 16 s were not attention, and 4.3 ms a step at its end.
# The prefill's costs are assumed: 280 TFLOP/s, where training reached 480.
H200 = simulation.StepTimes(
    fixed=1.95e-3,
    per_cached_token=37e-9,
    per_token_of_longest=0.33e-6,
    prefill_pass=0.03,
    per_prefilled_token=10e-6,
)


@dataclass(frozen=True)
class Scenario:
    """Lengths are log-normal. A part of their spread is the prompt's, and stays across epochs."""

    prompts: int = 32
    prompt_tokens: int = 128
    mean_length: int = 4000
    max_length: int = 16384
    spread_between_prompts: float = 0.7
    spread_within_a_group: float = 0.35
    kv_tokens: int = 1_000_000  # of one engine
    caches_prefixes: bool = True

    def draw_epoch(self, difficulties: list[float], rng: random.Random) -> list[list[int]]:
        variance = self.spread_between_prompts**2 + self.spread_within_a_group**2
        median = self.mean_length / math.exp(variance / 2)

        def draw_length(difficulty: float) -> int:
            length = median * rng.lognormvariate(difficulty, self.spread_within_a_group)
            return min(self.max_length, math.ceil(length))

        return [[draw_length(each) for _ in range(GROUP_SIZE)] for each in difficulties]


DEFAULT = Scenario()
SCENARIOS = {
    "32 prompts": DEFAULT,
    "128 prompts": replace(DEFAULT, prompts=128),
    "128 prompts, a KV pool of 200,000 tokens": replace(DEFAULT, prompts=128, kv_tokens=200_000),
    "lengths independent of the prompt": replace(
        DEFAULT, spread_between_prompts=0, spread_within_a_group=0.8
    ),
    "no prefix cache": replace(DEFAULT, caches_prefixes=False),
    "prompts of 16,000 tokens, responses of 500": replace(
        DEFAULT, prompt_tokens=16_000, mean_length=500
    ),
}


def planned_run(engines: int, flags: str) -> Run:
    """Plan a rollout of Qwen3-1.7B, on engines of one GPU each."""
    common_flags = f"""
        --prompt-data prompts.jsonl --rm-type math --num-rollout 1 --debug-rollout-only
        --no-layout-search --rollout-num-gpus {engines}
    """
    with tempfile.TemporaryDirectory() as model:
        Path(model, "config.json").write_text(json.dumps(config_of("Qwen/Qwen3-1.7B")))
        argv = ["--hf-checkpoint", model, *common_flags.split(), *flags.split()]
        return make_plan(argv, target_host(f"mi300x:{ENGINES}"), env={}).runs[0]


async def rollout_seconds(
    run: Run, scenario: Scenario, lengths: list[list[int]], start_order: LongestFirst
) -> float:
    workload = simulation.Workload(lengths, scenario.prompt_tokens)
    engines = [
        simulation.SimulatedEngine(workload, H200, scenario.kv_tokens, scenario.caches_prefixes)
        for _ in range(ENGINES)
    ]
    sampler = simulation.sampler_of(run, simulation.SimulatedPool(run, engines))
    order = start_order.order(list(range(scenario.prompts)))
    seconds = await simulation.generate_groups(sampler, [workload.groups[row] for row in order])
    for row, group in enumerate(workload.groups):
        start_order.remember(row, group)
    return seconds


def measure(pinned: Run, balanced: Run, scenario: Scenario, seed: int) -> dict[str, float]:
    """Return the seconds of one rollout, with the same lengths on each side."""
    rng = random.Random(seed)
    difficulties = [rng.gauss(0, scenario.spread_between_prompts) for _ in range(scenario.prompts)]
    last_epoch = scenario.draw_epoch(difficulties, rng)
    lengths = scenario.draw_epoch(difficulties, rng)

    experienced = LongestFirst()
    simulation.simulate(rollout_seconds(balanced, scenario, last_epoch, experienced))
    sides = {
        "off": (pinned, LongestFirst()),
        "first epoch": (balanced, LongestFirst()),
        "later epochs": (balanced, experienced),
    }
    return {
        side: simulation.simulate(rollout_seconds(run, scenario, lengths, start_order))
        for side, (run, start_order) in sides.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5, help="each time is a mean over so many")
    args = parser.parse_args()

    for name, scenario in SCENARIOS.items():
        flags = f"""
            --rollout-batch-size {scenario.prompts} --n-samples-per-prompt {GROUP_SIZE}
            --rollout-max-response-len {scenario.max_length}
        """
        pinned = planned_run(ENGINES, f"{flags} --no-balance-engines")
        balanced = planned_run(ENGINES, f"{flags} --balance-engines")
        results = [measure(pinned, balanced, scenario, seed) for seed in range(args.seeds)]
        seconds = {side: mean(result[side] for result in results) for side in results[0]}
        figures = ", ".join(f"{side} {value:.1f} s" for side, value in seconds.items())
        print(f"{name}: {figures}", flush=True)


if __name__ == "__main__":
    main()
