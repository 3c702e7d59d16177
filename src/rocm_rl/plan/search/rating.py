"""Judge one layout: whether it fits, with what margin, how fast it is and which faults it meets."""

import math
from dataclasses import dataclass

from rocm_rl.config.errors import UsageError
from rocm_rl.config.flags import Flags
from rocm_rl.plan import residency, tuning
from rocm_rl.plan.attention_kernels import check_named_attention
from rocm_rl.plan.layout import LayoutEvaluation, evaluate
from rocm_rl.plan.memory import RUNTIME_BYTES
from rocm_rl.plan.needs import host_bytes
from rocm_rl.plan.search.draft import Draft
from rocm_rl.plan.search.space import available_gpus
from rocm_rl.rocm.catalogue import ApplicableFault
from rocm_rl.rocm.host import TARGET_MEMORY

TRAINER_MARGIN = 0.1  # the share of a GPU that the trainer must leave, for what the estimate misses
# Layouts are compared by the seconds of a step, times these penalties. A fault does not rule a
# layout out, because on some stacks every layout that fits a large model meets one.
SERIOUS_FAULT_PENALTY = 3
LESSER_FAULT_PENALTY = 1.5
NO_RESTART_PENALTY = 1.25  # if a resident trainer leaves no room to start a dead engine again
# For offloading, and for each doubling of TP, PP, CP or expert TP. The forecast misses some of
# their costs, such as that of smaller matrix products.
COMPLEXITY_PENALTY = 1.03
# For each doubling of the experts on one rank. A near tie thus goes to EP within a node, as in the
# published runs on AMD. It also leaves the KV pool room for longer responses than were assumed.
EXPERTS_PENALTY = 1.02
IDLE_PENALTY = 0.2  # times the share of the GPUs that stay idle


@dataclass(frozen=True)
class Rating:
    """What the search knows of one valid layout."""

    flags: Flags
    fits: bool
    has_margin: bool
    peak: int  # the bytes on its fullest GPU
    seconds: float  # of a step
    faults: list[str]  # the ids of those that no workaround avoids
    has_serious_fault: bool
    idle_gpus: int
    cost: float  # the seconds, with the penalties

    @property
    def rank(self) -> tuple[int, float]:
        """The key that sorts the best layout first. If none fits, that is the closest one."""
        if not self.fits:
            return 2, self.peak
        return (0 if self.has_margin else 1), self.cost


def complexity_penalty(evaluation: LayoutEvaluation) -> float:
    """Return the factor that gives a near tie to the simpler layout."""
    settings = evaluation.layout.settings
    parallel = settings.parallel
    penalty = COMPLEXITY_PENALTY ** math.log2(parallel.model_ranks)
    experts = evaluation.layout.shape.experts
    if experts:
        node_gpus = evaluation.placement.per_node
        ep_within_node = min(parallel.expert_model_parallel_size, node_gpus)
        experts_on_rank = experts.n_routed_experts / ep_within_node
        penalty *= EXPERTS_PENALTY ** math.log2(experts_on_rank)
        penalty *= COMPLEXITY_PENALTY ** math.log2(parallel.expert_tp_size)
    if settings.optimizer.optimizer_cpu_offload:
        penalty *= COMPLEXITY_PENALTY
    return penalty


def _is_serious(fault: ApplicableFault) -> bool:
    # Graphs are captured as an engine starts, so a fault there loses no training.
    return fault.confirmed and fault.kind != "graph-capture"


def _fault_penalty(faults: list[ApplicableFault]) -> float:
    return math.prod(
        SERIOUS_FAULT_PENALTY if _is_serious(fault) else LESSER_FAULT_PENALTY for fault in faults
    )


def _restart_penalty(evaluation: LayoutEvaluation) -> float:
    placement, memory = evaluation.placement, evaluation.memory
    is_beside_trainer = placement.transfer == "ipc" and not placement.offload_trainer
    if is_beside_trainer and not residency.engine_can_restart(memory, memory.capacity or 0):
        return NO_RESTART_PENALTY
    return 1


def fits_host_memory(evaluation: LayoutEvaluation) -> bool:
    free = evaluation.layout.host.facts.get("memory_bytes") or TARGET_MEMORY
    return host_bytes(evaluation.forecast_job) <= free


def has_gpu_margin(evaluation: LayoutEvaluation) -> bool:
    """Say whether the GPUs keep a margin. That of the engines is smaller: their pools are fixed."""
    memory = evaluation.memory
    capacity = memory.capacity or 0
    trainer_bytes = RUNTIME_BYTES + sum(memory.trainer.values())
    if trainer_bytes > (1 - TRAINER_MARGIN) * capacity:
        return False
    return memory.peak <= (1 - residency.MARGIN) * capacity


def _evaluate_as_planned(job: Draft) -> tuple[LayoutEvaluation, list[ApplicableFault]]:
    """Evaluate a job with the workarounds and the tuning that its plan would have."""
    layout, workarounds = job.with_workarounds()
    tuned_flags = tuning.tuned_flags(layout)
    if residency.stays_resident(tuned_flags):  # the faults of offloading no longer apply
        layout, workarounds = job.with_flags(residency.RESIDENT).with_workarounds()
    check_named_attention(layout.settings, layout.shape)
    faults = [fault for fault in workarounds.faults if fault.action != "applied"]
    return evaluate(layout.with_flags(tuned_flags)), faults


def rate(job: Draft, flags: Flags) -> Rating | None:
    """Rate the job with these layout flags, or return None if it would be refused."""
    try:
        evaluation, faults = _evaluate_as_planned(job.with_flags(flags))
        if evaluation.problems:
            return None
    except UsageError:
        return None

    fits_host = fits_host_memory(evaluation)
    adds_offloading = "optimizer_cpu_offload" in flags
    if adds_offloading and not fits_host:
        return None
    seconds = evaluation.forecast.seconds
    penalty = _fault_penalty(faults) * complexity_penalty(evaluation)
    penalty *= _restart_penalty(evaluation)
    gpus = available_gpus(job.layout).count
    idle_gpus = gpus - evaluation.placement.gpus_in_use
    penalty *= 1 + IDLE_PENALTY * idle_gpus / gpus
    return Rating(
        flags=flags,
        fits=evaluation.memory.fits,
        has_margin=fits_host and has_gpu_margin(evaluation),
        peak=evaluation.memory.peak,
        seconds=seconds,
        faults=[fault.id for fault in faults],
        has_serious_fault=any(map(_is_serious, faults)),
        idle_gpus=idle_gpus,
        cost=seconds * penalty,
    )
