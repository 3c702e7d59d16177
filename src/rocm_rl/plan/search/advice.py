"""Say what a job needs that does not fit in GPU memory. Each statement is checked by a search."""

import shlex
from collections.abc import Iterator
from dataclasses import replace

from rocm_rl.config.flags import Flags, option, render
from rocm_rl.plan import fixes
from rocm_rl.plan.layout import Layout
from rocm_rl.plan.model import Memory
from rocm_rl.plan.search.draft import Draft
from rocm_rl.plan.search.ranking import has_fitting_layout, ranked_layouts
from rocm_rl.plan.search.space import LAYOUT_FLAGS, Gpus, available_gpus
from rocm_rl.rocm.host import TARGET_GPUS

FIXED_BY_USER = (*LAYOUT_FLAGS, "resource", "num_gpus_per_node")
NODE_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
LORA: Flags = {"lora_rank": 32}


def _on_gpus(job: Draft, gpus: Gpus) -> Draft:
    free_gpus = tuple(str(index) for index in range(gpus.per_node))
    host = job.layout.host.model_copy(update={"free_gpus": free_gpus, "nodes": gpus.nodes})
    moved = replace(job, layout=replace(job.layout, host=host))
    return moved.with_flags({"ray_address": "auto"}) if gpus.nodes > 1 else moved


def _larger_machines(available: Gpus) -> list[Gpus]:
    per_node = max(available.per_node, TARGET_GPUS)
    machines = [Gpus(nodes=1, per_node=2), Gpus(nodes=1, per_node=4)]
    machines += [Gpus(nodes, per_node) for nodes in NODE_COUNTS]
    return [gpus for gpus in machines if gpus.count > available.count]


def _could_use_lora(job: Draft) -> bool:
    settings = job.layout.settings
    return settings.has_trainer and not settings.lora.lora_rank


def _smallest_that_fits(job: Draft, machines: list[Gpus]) -> str | None:
    """Describe the first of the machines on which the job fits."""
    for gpus in machines:
        if has_fitting_layout(_on_gpus(job, gpus)):
            nodes = f", as {gpus.nodes} nodes of {gpus.per_node}" if gpus.nodes > 1 else ""
            return f"{gpus.count} GPUs{nodes}"
    return None


def _gpus_that_would_do(job: Draft, available: Gpus) -> str:
    machines = _larger_machines(available)
    if not machines:
        return ""
    if job.layout.settings.has_engines:
        engines_alone = job.with_flags({"debug_rollout_only": True})
        one_node = Gpus(nodes=1, per_node=machines[-1].per_node)
        ratings = ranked_layouts(_on_gpus(engines_alone, one_node))
        if ratings and not ratings[0].fits:
            return "More GPUs would not help: one engine does not fit on a whole node."

    smallest = _smallest_that_fits(job, machines)
    if smallest:
        return f"It fits on {smallest}."

    sentence = f"It found none on up to {machines[-1].count} either."
    lora_job = job.with_flags(LORA)
    if _could_use_lora(job) and not has_fitting_layout(lora_job):
        smallest = _smallest_that_fits(lora_job, machines)
        if smallest:
            sentence += f" With {shlex.join(render(LORA))} it fits on {smallest}."
    return sentence


def _changes_that_would_do(job: Draft) -> Iterator[Flags]:
    """Yield the changes beyond the layout with which the job fits on its own GPUs."""
    settings = job.layout.settings
    changes = []
    has_both_roles = settings.has_trainer and settings.has_engines
    if has_both_roles and not settings.resources.colocate and not settings.loop.asynchronous:
        changes.append({"colocate": True})
    if _could_use_lora(job):
        changes.append(LORA)
    fitting = [change for change in changes if has_fitting_layout(job.with_flags(change))]
    yield from fitting
    if fitting:
        return
    for change in fixes.shorter_samples(settings):
        if has_fitting_layout(job.with_flags(change)):
            yield change
            return


def _other_layout(job: Draft, freed: Draft) -> str | None:
    """Return the best layout that does without the user's layout flags, if one fits."""
    ratings = ranked_layouts(freed)
    if not ratings or not ratings[0].fits:
        return None
    flags = ratings[0].flags
    sentence = f"It fits with {shlex.join(render(flags))}"
    own_flags = job.layout.flags
    leftovers = [option(name) for name in FIXED_BY_USER if name in own_flags and name not in flags]
    if leftovers:
        sentence += f", and without {' or '.join(leftovers)}"
    return sentence + "."


def what_would_fit(job: Draft, planned: Layout, memory: Memory, was_searched: bool) -> str:
    """Return the fix of a job that does not fit. `memory` is that of `planned`, its layout."""
    change = fixes.smallest_job_change(planned, fixes.memory_flag_fixes(planned.settings, memory))
    if change:
        return f"It fits with {shlex.join(render(change))}."

    available = available_gpus(job.layout)
    freed = _on_gpus(job.without_flags(FIXED_BY_USER), available)
    has_layout_flags = any(name in job.layout.flags for name in FIXED_BY_USER)
    if has_layout_flags or not was_searched:
        other_layout = _other_layout(job, freed)
        if other_layout:
            return other_layout

    gpus = "1 GPU" if available.count == 1 else f"{available.count} GPUs"
    sentences = [f"The plan found no layout that fits on {gpus}."]
    sentences.append(_gpus_that_would_do(freed, available))
    changes = [shlex.join(render(change)) for change in _changes_that_would_do(freed)]
    if changes:
        sentences.append(f"On {gpus} it fits with {', or with '.join(changes)}.")
    if has_layout_flags:
        sentences.append("That is without your layout flags.")
    return " ".join(filter(None, sentences))
