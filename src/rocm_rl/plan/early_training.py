"""Decide whether a job can use --train-during-rollout, and whether it does by default.

run/early_training.py does the training.
"""

from collections.abc import Iterator

from rocm_rl.algorithms.base import Algorithm
from rocm_rl.algorithms.choice import algorithm_of
from rocm_rl.algorithms.grpo import has_built_in_advantages
from rocm_rl.config.settings import Settings
from rocm_rl.rocm.host import Host

FLAG = "--train-during-rollout"


def trains_early_by_default(settings: Settings, host: Host) -> bool:
    """Say whether the plan chooses the flag for a job that leaves it open."""
    if why_not_early(settings) or not _gains_from_early_training(settings, host):
        return False
    # With a seed, this engine can repeat a run bit for bit. Chunks would change the rounding.
    if settings.engine.engine == "transformers":
        return False
    # A user's loss may depend on which samples share a micro-batch.
    flags = settings.algorithm
    return not flags.custom_algorithm_path and flags.correction != "own"


def _gains_from_early_training(settings: Settings, host: Host) -> bool:
    """Say whether the trainer would otherwise be idle, on hardware that no engine needs.

    A colocated trainer competes with the longest response. That holds with several engines too,
    since every chunk runs on all the trainer's GPUs, including the one that has that response.
    """
    has_own_gpus = bool(host.gpu) and not settings.resources.colocate
    return has_own_gpus and settings.rollout.rollout_batch_size > 1


def early_training_problems(settings: Settings) -> Iterator[str]:
    if not settings.loop.train_during_rollout:
        return
    reason = why_not_early(settings)
    if reason:
        yield f"{FLAG} cannot be used: {reason}. Drop the flag."


def why_not_early(settings: Settings) -> str:
    """Return why the flag would not give the plain loop's step, or nothing if it would."""
    return _why_no_early_groups(settings) or _why_not_exact(settings)


def _why_no_early_groups(settings: Settings) -> str:
    """Return why the trainer cannot get at finished groups while the others are generated."""
    resources = settings.resources
    if not (settings.has_trainer and settings.has_engines):
        return "the job does not both generate and train"
    if settings.loop.asynchronous or settings.loop.streams:
        return "it is for the synchronous loop, not --async, --fully-async or --partial-rollout"
    if settings.plugins.rollout_function_path:
        return "--rollout-function-path returns a rollout whole"
    if settings.algorithm.teacher == "sglang":
        return "a served teacher scores a rollout only when it is whole"
    stays_resident = resources.offload_train is False and resources.offload_rollout is False
    if resources.colocate and not stays_resident:
        return "the trainer and the engines must both stay in GPU memory, and one is offloaded"
    return ""


def _why_not_exact(settings: Settings) -> str:
    """Return why a group's gradient depends on the other groups, or on when it finishes."""
    flags = settings.algorithm
    if settings.steps_per_rollout > 1:
        return "a rollout has several optimizer steps"
    if flags.has_critic:
        return "PPO's critic trains only on a whole rollout"
    if flags.normalize_advantages:
        return "--normalize-advantages needs the mean and variance of the whole rollout"
    if flags.tis_batch_normalize:
        return "--tis-batch-normalize needs the mean weight of the whole rollout"
    if settings.plugins.custom_reward_post_process_path:
        return "--custom-reward-post-process-path sees the whole rollout"
    if settings.has_dropout:
        return "dropout would draw its masks in the order in which the groups finish"
    if settings.layers.deterministic_mode or settings.engine.is_deterministic:
        return "a deterministic job's rounding must not depend on the order in which groups finish"

    algorithm = algorithm_of(flags)
    if type(algorithm).token_weights is not Algorithm.token_weights:
        return "your algorithm's `token_weights` sees the whole rollout"
    if not has_built_in_advantages(algorithm):
        return "your algorithm's `advantages` may carry state from one group to the next"
    return ""
