"""Measure the log-prob gap once more after the last weight update.

A short run may never train on a sample that was generated after a weight update. Without this
probe, no check would then show that the engines really got the new weights.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

from rocm_rl.rollout.data.prompts import Prompt
from rocm_rl.rollout.metrics import log_prob_gap
from rocm_rl.rollout.sample import Sample
from rocm_rl.rollout.sources.base import Waiter
from rocm_rl.run.checks.checkers import Checkers
from rocm_rl.run.launch.services import Services
from rocm_rl.run.scoring import store_scores

MAX_PROBE_TOKENS = 128


def probe_last_weight_update(
    services: Services, waiter: Waiter, checkers: Checkers, episode_prompts: list[Sample]
) -> None:
    """Generate one step's worth of short responses, and compare with the trainer's log-probs.

    A job with several turns gives `episode_prompts`, the first prompts of its latest episodes.
    """
    roles = services.roles
    settings = roles.run.settings
    roles.engines.thaw()

    num_samples = settings.step_samples
    group_size = min(num_samples, settings.rollout.n_samples_per_prompt)
    num_groups = math.ceil(num_samples / group_size)
    prompts: Sequence[Prompt | Sample] = episode_prompts
    if not prompts:
        prompts = services.data.prompts.take(0, num_groups)
    if not all(prompt.tokens for prompt in prompts):
        return  # an environment makes the prompts, and this launch has run no rollout
    prompts = list(islice(cycle(prompts), num_groups))

    sampling = services.generation.sampler.training
    sampling = replace(sampling, max_new_tokens=min(MAX_PROBE_TOKENS, sampling.max_new_tokens))
    samples = waiter.run(services.generation.sample(prompts, group_size, sampling))
    samples = samples[:num_samples]

    roles.offload_engines_for_training()
    store_scores(samples, roles.trainers.score(samples))
    checkers.gap("log_prob_gap_after_push", log_prob_gap(samples))
