"""Choose a job's layout: that of its checkpoint, or else the best one on the free GPUs."""

import shlex
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from rocm_rl.config.errors import UsageError
from rocm_rl.config.flags import Flags, render, without
from rocm_rl.plan.layout import Layout
from rocm_rl.plan.model import Alternative
from rocm_rl.plan.placement import MAX_GPUS, gpu_counts
from rocm_rl.plan.search.draft import Draft
from rocm_rl.plan.search.ranking import ranked_layouts
from rocm_rl.plan.search.rating import Rating
from rocm_rl.plan.search.resumed import kept_layout
from rocm_rl.plan.search.space import ENGINE_FLAGS, available_gpus

ALTERNATIVES = 3
WORTH_LISTING = 0.95  # a layout is listed for its speed only below this share of the chosen's time


@dataclass(frozen=True)
class LayoutChoice:
    """The flags that the search adds to a job, and what the plan says about them."""

    flags: Flags = field(default_factory=dict)
    alternatives: list[Alternative] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _layout_key(layout: Layout) -> list[object]:
    """Return values that are equal for two spellings of one layout."""
    settings = layout.settings
    parallel = settings.parallel
    return [
        gpu_counts(settings),
        settings.resources.actor_num_nodes,
        settings.resources.rollout_num_gpus_per_engine,
        settings.optimizer.optimizer_cpu_offload,
        settings.batching,
        parallel.model_dump(exclude={"expert_tensor_parallel_size"}),
        parallel.expert_tp_size if layout.shape.experts else None,
    ]


def _changes_job(job: Layout, flags: Flags) -> bool:
    """Say whether these flags give the job another layout than it would have without them."""
    with suppress(UsageError):  # the job may have no valid layout of its own
        return _layout_key(job) != _layout_key(job.with_flags(flags))
    return True


def _alternatives(best: Rating, others: list[Rating]) -> list[Alternative]:
    """Return the next best layouts, with those that trade speed against known faults."""
    fitting = [rating for rating in others if rating.fits and rating.has_margin >= best.has_margin]
    # A user may weigh a fault differently, so these two are listed wherever they rank.
    fastest = min([best, *fitting], key=lambda rating: rating.seconds)
    if fastest.seconds > WORTH_LISTING * best.seconds:
        fastest = best
    safest = min([best, *fitting], key=lambda rating: len(rating.faults))
    extremes = [rating for rating in fitting if rating is fastest or rating is safest]
    next_best = [rating for rating in fitting if rating not in extremes]
    shown = next_best[: ALTERNATIVES - len(extremes)] + extremes
    return [
        Alternative(
            flags=render(rating.flags),
            relative_time=round(rating.seconds / best.seconds, 3),
            faults=[fault for fault in rating.faults if fault not in best.faults],
            avoids=[fault for fault in best.faults if fault not in rating.faults],
        )
        for rating in sorted(shown, key=lambda rating: rating.rank)
    ]


def _idle_gpu_notes(best: Rating, others: list[Rating]) -> list[str]:
    """Say why GPUs stay idle, if the search could have used them."""
    fitting = [rating for rating in [best, *others] if rating.fits]
    fullest = min(fitting, key=lambda rating: rating.idle_gpus)
    if fullest is best:
        return []
    faults = [fault for fault in fullest.faults if fault not in best.faults]
    reason = f"meet {' and '.join(faults)}" if faults else "gain little or nothing"
    return [f"The layout leaves {best.idle_gpus} of the GPUs idle. Using more would {reason}."]


def _choice_among(job: Draft, ratings: list[Rating], verb: str) -> LayoutChoice:
    """Take the first of the ranked layouts. Its note begins with "The plan", and then `verb`."""
    best, *others = ratings
    alternatives = _alternatives(best, others)
    if not _changes_job(job.layout, best.flags):
        return LayoutChoice(alternatives=alternatives)

    words = shlex.join(render(best.flags))
    if not best.fits:
        return LayoutChoice(best.flags, notes=[f"The layout that comes closest is {words}."])
    notes = [f"The plan {verb}: {words}. A flag of your own wins."]
    notes += _idle_gpu_notes(best, others)
    if not best.has_margin:
        notes.append("The fit is tight: no layout leaves a margin of GPU and host memory.")
    return LayoutChoice(best.flags, alternatives, notes)


def _with_kept(rating: Rating, kept: Flags) -> Rating:
    """Add the kept flags that the search does not restate, such as the optimizer's offloading."""
    switched_on = {name: value for name, value in kept.items() if value is not False}
    return replace(rating, flags=rating.flags | switched_on)


def choose_layout(job: Draft, run_dir: Path | None) -> LayoutChoice:
    """Choose what the job's flags leave open. `run_dir` is the run's folder, if it has a name.

    If no layout is valid, the job stays as it is, and its own problems are reported.
    """
    available = available_gpus(job.layout)
    has_such_nodes = 0 < available.per_node <= len(job.layout.host.free_gpus)
    if not has_such_nodes or available.count > MAX_GPUS:
        return LayoutChoice()

    kept = kept_layout(job.layout, run_dir)
    if kept:
        attempts = {
            "keeps the checkpoint's layout": kept,
            "keeps the layout of the checkpoint's trainer": without(kept, ENGINE_FLAGS),
        }
        for verb, flags in attempts.items():
            ratings = ranked_layouts(job.with_flags(flags))
            if ratings and ratings[0].fits:
                return _choice_among(job, [_with_kept(rating, flags) for rating in ratings], verb)

    ratings = ranked_layouts(job)
    if not ratings:
        return LayoutChoice()
    choice = _choice_among(job, ratings, "chose this layout")
    if not kept:
        return choice
    note = "The plan cannot keep the checkpoint's layout here."
    return replace(choice, notes=[note, *choice.notes])
