"""The rewards and the rollout function that `rocm-rl train` loads on our sides."""

import random
from functools import cache
from typing import TYPE_CHECKING

from benchmarks import gsm8k
from benchmarks.job import Job
from benchmarks.workloads import SAMPLES

if TYPE_CHECKING:
    from rocm_rl import Context, Sample

_load_job = cache(Job.load)


def random_reward(args: object, sample: object) -> float:
    return random.random()


def gsm8k_reward(sample: "Sample") -> float:
    return gsm8k.score(sample.response, sample.label)


async def forced_length(sample: "Sample", context: "Context") -> "Sample":
    """Generate one turn up to the sample's own limit. The random model has no stop token."""
    job = _load_job(context.args.benchmark_folder)
    limit = job.workload.response_limit(sample.index)
    turn = await context.generate(sample, max_new_tokens=limit)
    job.record_request_end(step=sample.index // SAMPLES, tokens=len(turn.tokens))
    return sample
