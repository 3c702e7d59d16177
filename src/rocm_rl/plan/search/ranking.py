"""Find the best layouts without rating them all.

A large job has thousands, and a rating takes milliseconds. So the trainer's splits are first
compared alone, which is quick, and only a shortlist of them is rated with each width of an engine.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from rocm_rl.config.errors import UsageError
from rocm_rl.config.flags import Flags
from rocm_rl.plan import blockers, tuning
from rocm_rl.plan.attention_kernels import check_named_attention
from rocm_rl.plan.layout import Layout, evaluate
from rocm_rl.plan.rules import layout_problems
from rocm_rl.plan.search import space
from rocm_rl.plan.search.draft import Draft
from rocm_rl.plan.search.rating import (
    Rating,
    complexity_penalty,
    fits_host_memory,
    has_gpu_margin,
    rate,
)
from rocm_rl.plan.search.space import Gpus

OFFLOAD: Flags = {"optimizer_cpu_offload": True}
FASTEST_TRAINERS = 2  # on the shortlist of each set of GPUs
# Beside engines, a slower trainer is on it too if it leaves them this much more of a GPU.
WORTHWHILE_SHARE = 0.05


@dataclass(frozen=True)
class _Trainer:
    """One split of the trainer, judged without the engines."""

    flags: Flags
    fits: bool
    fits_host: bool  # its offloaded state, in the host's memory
    has_margin: bool
    least_bytes: int  # on its fullest GPU, with the smallest micro-batch
    optimizer_bytes: int
    recomputes: bool
    seconds: float
    penalty: float  # for its complexity

    @property
    def cost(self) -> float:
        return self.seconds * self.penalty


def _judge_trainer(trainer_only: Layout, flags: Flags) -> _Trainer:
    layout = trainer_only.with_flags(flags)
    smallest = evaluate(layout.with_flags(tuning.smallest_micro_batch(layout)))
    memory = smallest.memory
    tuned = smallest
    if memory.fits:
        tuned = evaluate(layout.with_flags(tuning.micro_batch_flags(layout)))
    fits_host = fits_host_memory(smallest)
    return _Trainer(
        flags=flags,
        fits=memory.fits,
        fits_host=fits_host,
        has_margin=fits_host and has_gpu_margin(smallest),
        least_bytes=memory.peak,
        optimizer_bytes=memory.trainer["optimizer"],
        recomputes=tuned.layout.settings.layers.recompute_granularity == "full",
        seconds=tuned.forecast.seconds,
        penalty=complexity_penalty(tuned),
    )


def _is_valid(layout: Layout) -> bool:
    settings, shape = layout.settings, layout.shape
    try:
        check_named_attention(settings, shape)
        if blockers.trainer_tp_faults(settings, shape):
            return False
        return not any(layout_problems(settings, shape))
    except UsageError:
        return False


def _shares_gpus(job: Layout) -> bool:
    return job.settings.resources.colocate and job.settings.has_engines


def _may_gain_from_offloading(job: Layout, trainer: _Trainer) -> bool:
    """Say whether this trainer is worth trying with its optimizer's state on the host."""
    if "optimizer_cpu_offload" in job.flags or not (trainer.optimizer_bytes and job.host.gpu):
        return False
    frees_much = trainer.optimizer_bytes > WORTHWHILE_SHARE * job.host.gpu.memory
    return not trainer.has_margin or (_shares_gpus(job) and frees_much)


def _judged_trainers(job: Layout, gpus: Gpus) -> list[_Trainer]:
    """Judge each valid split of the trainer over these GPUs."""
    trainer_only = job.with_flags({"debug_train_only": True, "rollout_num_gpus_per_engine": 1})
    trainers = []
    for flags in space.trainer_splits(job, gpus):
        if not _is_valid(trainer_only.with_flags(flags)):
            continue
        trainer = _judge_trainer(trainer_only, flags)
        trainers.append(trainer)
        if _may_gain_from_offloading(job, trainer):
            offloading = _judge_trainer(trainer_only, flags | OFFLOAD)
            if offloading.fits_host:
                trainers.append(offloading)
        # Tuning prefers recomputation to a smaller micro-batch. The search tries the smaller one
        # too, or it would split the model further only to avoid recomputation.
        if trainer.fits and trainer.recomputes and gpus.count > 1:
            smaller = tuning.micro_batch_without_recomputation(trainer_only.with_flags(flags))
            if smaller:
                trainers.append(_judge_trainer(trainer_only, flags | smaller))
    return trainers


def _shortlist(job: Layout, trainers: list[_Trainer]) -> list[_Trainer]:
    """Return the fastest trainers, the simplest, and those that leave the engines more room."""
    fitting = [trainer for trainer in trainers if trainer.fits]
    if not fitting:
        return [min(trainers, key=lambda trainer: trainer.least_bytes)]
    fitting.sort(key=lambda trainer: (not trainer.has_margin, trainer.cost))
    shortlist = fitting[:FASTEST_TRAINERS]
    # The penalty applies to the whole step, so the simplest trainer wins where the rollout is long.
    simplest = min(fitting, key=lambda trainer: (not trainer.has_margin, trainer.penalty))
    if simplest not in shortlist:
        shortlist.append(simplest)
    if not (_shares_gpus(job) and job.host.gpu):
        return shortlist

    smallest = min(fitting, key=lambda trainer: trainer.least_bytes)
    others = [trainer for trainer in fitting if trainer not in shortlist]
    for trainer in others:
        saved_bytes = min(listed.least_bytes for listed in shortlist) - trainer.least_bytes
        if saved_bytes > WORTHWHILE_SHARE * job.host.gpu.memory or trainer is smallest:
            shortlist.append(trainer)
    return shortlist


def _rate_all(job: Draft, trainers: list[Flags], engines: list[Flags]) -> Iterator[Rating]:
    for trainer_flags in trainers:
        for engine_flags in engines:
            rating = rate(job, trainer_flags | engine_flags)
            if rating:
                yield rating


def _shortlists(job: Layout) -> Iterator[tuple[Gpus, list[_Trainer], list[Flags]]]:
    """Yield each set of GPUs for the trainer, the largest first, with its trainers and engines."""
    available = space.available_gpus(job)
    for gpus in space.trainer_gpus(job, available):
        engines = list(space.engine_choices(job, available, gpus))
        trainers = _judged_trainers(job, gpus) if engines else []
        if not trainers:
            continue
        shortlist = _shortlist(job, trainers)
        yield gpus, shortlist, engines
        # If no split fits on a power of two, none fits on fewer GPUs. Other counts prove nothing,
        # since they may lack a good split.
        if not shortlist[0].fits and gpus.is_power_of_two:
            return


def _rate_engines_alone(job: Draft) -> Iterator[Rating]:
    available = space.available_gpus(job.layout)
    engines = space.engine_choices(job.layout, available, trainer=Gpus(nodes=0, per_node=0))
    return _rate_all(job, [{}], list(engines))


def _rate_shortlists(job: Draft) -> list[Rating]:
    """Rate trainers on ever fewer GPUs, until fewer still could not win."""
    settings = job.layout.settings
    # Beside separate engines, a smaller trainer frees GPUs for them. Otherwise it leaves GPUs idle.
    has_separate_engines = settings.has_engines and not settings.resources.colocate
    ratings: list[Rating] = []
    most_gpus = 0  # of a trainer that fits
    for gpus, trainers, engines in _shortlists(job.layout):
        ratings += _rate_all(job, [trainer.flags for trainer in trainers], engines)
        best = min(ratings, key=lambda rating: rating.rank, default=None)
        if not (best and best.fits):
            continue
        most_gpus = most_gpus or gpus.count
        if not gpus.is_power_of_two:  # it may be slow only because it has no good split
            continue

        # Fewer GPUs train slower still, so they cannot win if this trainer's time alone loses.
        seconds_to_beat = best.cost if best.has_serious_fault else best.seconds
        if has_separate_engines and best.has_margin and trainers[0].seconds > seconds_to_beat:
            break
        # Only a serious fault is a reason to leave over half of the GPUs idle.
        leaves_half_idle = not has_separate_engines and gpus.count <= most_gpus // 2
        if leaves_half_idle and not best.has_serious_fault:
            break
    return ratings


def ranked_layouts(job: Draft) -> list[Rating]:
    """Return the valid layouts that could be the best, the best first."""
    has_trainer = job.layout.settings.has_trainer
    ratings = _rate_shortlists(job) if has_trainer else _rate_engines_alone(job)
    return sorted(ratings, key=lambda rating: rating.rank)


def has_fitting_layout(job: Draft) -> bool:
    """Say whether the best of `ranked_layouts` fits. This stops at the first that does."""
    if not job.layout.settings.has_trainer:
        return any(rating.fits for rating in _rate_engines_alone(job))
    for _, trainers, engines in _shortlists(job.layout):
        smallest = min(trainers, key=lambda trainer: trainer.least_bytes)
        if not smallest.fits:
            continue
        widest_first = engines[::-1]
        if any(rating.fits for rating in _rate_all(job, [smallest.flags], widest_first)):
            return True
    return False
