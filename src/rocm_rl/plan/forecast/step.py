"""Forecast a step: one rollout, the training on it, and the weight update."""

from dataclasses import dataclass

from rocm_rl.algorithms.choice import needs_reference, scores_first
from rocm_rl.plan.forecast.hardware import Hardware
from rocm_rl.plan.forecast.job import Job
from rocm_rl.plan.forecast.rollout import rollout_time
from rocm_rl.plan.forecast.training import TrainerTimes
from rocm_rl.plan.forecast.transfers import offload_seconds, weight_update_seconds

TRAINER_PHASES = ("log_probs", "reference", "teacher", "critic", "training")


@dataclass(frozen=True)
class StepForecast:
    """The central estimate of a step."""

    seconds: float  # less than the sum of the parts, if the loop overlaps them
    parts: dict[str, float]  # the seconds of each phase that the job has
    bound: str  # the longest phase, and for a rollout what takes most of it


def _trainer_parts(job: Job, hardware: Hardware) -> dict[str, float]:
    settings = job.settings
    trainer = TrainerTimes(job, hardware)
    forward_passes = {
        "log_probs": scores_first(settings),
        "reference": needs_reference(settings),
        "teacher": settings.algorithm.teacher == "megatron",  # taken to be of the actor's size
    }
    parts = {phase: trainer.forward() for phase, is_run in forward_passes.items() if is_run}
    if settings.algorithm.has_critic:
        critic = TrainerTimes(job, hardware, with_head=False)
        parts["critic"] = critic.forward() + critic.forward_backward() + critic.optimizer()
    parts["training"] = trainer.forward_backward() + trainer.optimizer()
    return parts


def _trained_during_tail(job: Job, rollout_seconds: float, trainer_seconds: float) -> float:
    """Return the trainer's seconds between the end of a typical group and that of the last."""
    settings, lengths = job.settings, job.lengths
    typical_group = lengths.longest_of(settings.rollout.n_samples_per_prompt)
    tail_share = 1 - typical_group / lengths.longest_of(settings.rollout_samples)
    all_but_last_group = 1 - 1 / settings.rollout.rollout_batch_size
    return min(tail_share * rollout_seconds, all_but_last_group * trainer_seconds)


def _overlapped_seconds(job: Job, parts: dict[str, float]) -> float:
    """Return the seconds in which the engines and the trainer both work."""
    loop = job.settings.loop
    rollout_seconds = parts.get("rollout", 0)
    trainer_seconds = sum(parts.get(phase, 0) for phase in TRAINER_PHASES)
    if loop.asynchronous and loop.max_staleness != 0:
        return min(rollout_seconds, trainer_seconds)
    if loop.train_during_rollout and job.placement.transfer == "broadcast":  # on GPUs of its own
        return _trained_during_tail(job, rollout_seconds, trainer_seconds)
    return 0


def forecast_step(job: Job, hardware: Hardware) -> StepForecast:
    """Return the seconds of the job's step on this hardware."""
    placement = job.placement
    parts: dict[str, float] = {}
    causes = {}
    if placement.engines:
        rollout = rollout_time(job, hardware)
        parts["rollout"] = rollout.seconds
        causes["rollout"] = f"rollout: {rollout.bound}"
    if placement.trainer:
        parts |= _trainer_parts(job, hardware)
    if placement.engines and placement.trainer:
        interval = job.settings.loop.update_weights_interval
        parts["weight_update"] = weight_update_seconds(job, hardware) / interval
    if placement.offload_engines or placement.offload_trainer:
        parts["offload"] = offload_seconds(job, hardware)

    longest_phase = max(parts, key=parts.__getitem__)
    return StepForecast(
        seconds=sum(parts.values()) - _overlapped_seconds(job, parts),
        parts=parts,
        bound=causes.get(longest_phase, longest_phase),
    )
