"""Choose how --partial-rollout pauses, and how many groups it keeps running.

Neither choice favours short responses or loosens the staleness bound, which the buffer enforces.
"""

from rocm_rl.config.flags import Flags
from rocm_rl.config.settings import Settings
from rocm_rl.plan.layout import Layout, LayoutEvaluation, evaluate
from rocm_rl.plan.residency import requests_needed

# With long responses, most decode steps serve few requests, and their time goes into reading the
# weights. So the groups of three rollouts are generated at once, and not those of two. That saves
# 40% of the decode steps, and makes a token 0.8 rollouts staler on average. Under the default
# --max-staleness, a fourth rollout would save little more.
ROLLOUTS_AT_ONCE = 3
LONG_RESPONSE_TOKENS = 4096


def _can_freeze(settings: Settings, evaluation: LayoutEvaluation) -> bool:
    """Say whether `in_place` pausing can run in this job, and would save prefills."""
    if settings.engine.engine != "sglang" or evaluation.placement.offload_engines:
        return False
    if settings.sends_adapter or settings.loop.mask_offpolicy_in_partial_rollout:
        return False
    # SGLang's watchdog would end an engine that stays frozen for longer than the user's timeout.
    if "watchdog_timeout" in settings.engine.passthrough:
        return False
    # An episode's next turn is prefilled under the new weights in any case.
    return settings.loop.staleness > 0 and not settings.multi_turn


def _gains_from_more_groups(layout: Layout, evaluation: LayoutEvaluation) -> bool:
    """Say whether the job should generate `ROLLOUTS_AT_ONCE` rollouts, and has room for them."""
    settings = layout.settings
    if not settings.loop.freezes_requests:  # prefilling them again would cost half of the gain
        return False
    if settings.rollout.rollout_max_response_len < LONG_RESPONSE_TOKENS:
        return False
    if settings.loop.staleness < ROLLOUTS_AT_ONCE:  # the trainer would wait for the oldest groups
        return False
    most_requests = settings.engine.sglang_server_concurrency * len(evaluation.placement.engines)
    if ROLLOUTS_AT_ONCE * settings.rollout_samples > most_requests:
        return False
    return (evaluation.memory.requests_that_fit or 0) >= requests_needed(layout, evaluation)


def partial_rollout_flags(layout: Layout) -> Flags:
    """Return the pause mode and the number of groups, where the user has left them open."""
    settings = layout.settings
    is_partial = settings.loop.partial_rollout and not settings.loop.fully_async
    if not (is_partial and layout.host.gpu and settings.has_engines):
        return {}
    evaluation = evaluate(layout)

    flags: Flags = {}
    names_mode = "pause_generation_mode" in layout.flags
    asks_for_moves = layout.flags.get("balance_engines")  # a frozen request cannot move
    if not (names_mode or asks_for_moves) and _can_freeze(settings, evaluation):
        flags["pause_generation_mode"] = "in_place"

    names_groups = "over_sampling_batch_size" in layout.flags
    if not names_groups and _gains_from_more_groups(layout.with_flags(flags), evaluation):
        flags["over_sampling_batch_size"] = ROLLOUTS_AT_ONCE * settings.rollout.rollout_batch_size
    return flags
