"""Evaluate one way to run a job: where its processes go, its memory, and its problems.

`evaluate` is pure. A search makes variants with `Layout.with_flags`, and compares their results.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

from rocm_rl.config.flags import Flags, to_settings
from rocm_rl.config.settings import EpisodeSettings, PluginSettings, Settings
from rocm_rl.models.shape import Config, ModelShape, shape_of
from rocm_rl.plan import blockers
from rocm_rl.plan.forecast.hardware import Hardware
from rocm_rl.plan.forecast.job import Job
from rocm_rl.plan.forecast.job_lengths import lengths_of
from rocm_rl.plan.forecast.step import StepForecast, forecast_step
from rocm_rl.plan.memory import job_memory
from rocm_rl.plan.model import Memory, Placement
from rocm_rl.plan.placement import SHARED_ROLES, place, place_on_one_gpu
from rocm_rl.plan.rules import job_problems
from rocm_rl.rocm.host import Host

MEMORY_FRACTION = "sglang_mem_fraction_static"


@dataclass(frozen=True)
class Layout:
    """A job's flags, with the model and the host that they are meant for."""

    flags: Flags
    config: Config  # the model's config.json
    host: Host
    # Unless it is kept, --sglang-mem-fraction-static is only a ceiling.
    keeps_memory_fraction: bool = False
    is_native: bool = True  # False for a job of Miles, slime or Relax
    is_rehearsal: bool = False
    on_one_gpu: bool = False  # a rehearsal with all of its ranks on one GPU

    @cached_property
    def settings(self) -> Settings:
        return to_settings(self.flags)

    @cached_property
    def shape(self) -> ModelShape:
        return shape_of(self.config)

    def with_flags(self, change: Flags) -> "Layout":
        """Return a variant of this layout."""
        keeps_fraction = self.keeps_memory_fraction or MEMORY_FRACTION in change
        return replace(self, flags=self.flags | change, keeps_memory_fraction=keeps_fraction)


@dataclass(frozen=True)
class LayoutEvaluation:
    """What a layout takes, and what keeps it from running."""

    placement: Placement
    gpus_per_node: int
    memory: Memory
    layout: Layout = field(repr=False)

    @cached_property
    def problems(self) -> list[str]:
        """All that keeps it from running, but a lack of memory, which `memory.fits` shows."""
        return _find_problems(self.layout, self.gpus_per_node, self.placement.nodes)

    @property
    def can_run(self) -> bool:
        return self.memory.fits and not self.problems

    @property
    def forecast_job(self) -> Job:
        layout = self.layout
        return Job(
            settings=layout.settings,
            shape=layout.shape,
            placement=self.placement,
            memory=self.memory,
            lengths=lengths_of(layout.settings, layout.shape),
        )

    @cached_property
    def forecast(self) -> StepForecast:
        """The seconds of a step. They mean something only if the layout can run."""
        return forecast_step(self.forecast_job, Hardware.of_host(self.layout.host))


def evaluate(layout: Layout) -> LayoutEvaluation:
    """Evaluate a layout. Raise `UsageError` if its processes cannot even be placed."""
    placement = _place(layout)
    gpus_per_node = placement.per_node
    if not layout.is_native:
        gpus_per_node += _gpus_of_relax_roles(layout.settings)
    if layout.on_one_gpu:
        gpus_per_node = 1

    memory = job_memory(
        _settings_for_memory(layout),
        layout.config,
        layout.host,
        placement,
        layout.keeps_memory_fraction,
        native=layout.is_native,
    )
    return LayoutEvaluation(placement, gpus_per_node, memory, layout)


def _place(layout: Layout) -> Placement:
    settings = layout.settings
    if layout.on_one_gpu:
        return place_on_one_gpu(settings, layout.host)
    may_colocate = layout.is_rehearsal and not settings.resources.ray_address
    return place(settings, layout.host, may_colocate)


def _gpus_of_relax_roles(settings: Settings) -> int:
    """Return the GPUs of the roles that share the trainer's here, but have their own in Relax."""
    if settings.resources.colocate:
        return 0
    total = 0
    for role in SHARED_ROLES:
        replicas, gpus = settings.resources.resource.get(role, (0, 0))
        total += replicas * gpus
    return total


def _settings_for_memory(layout: Layout) -> Settings:
    settings = layout.settings
    if layout.is_native or settings.rollout.rollout_max_context_len:
        return settings
    # Another framework's episodes have no default limit to plan with, so plan for single turns.
    return settings.model_copy(update={"episodes": EpisodeSettings(), "plugins": PluginSettings()})


def _find_problems(layout: Layout, gpus_per_node: int, nodes: int) -> list[str]:
    faults = blockers.job_tp_faults(layout.settings, layout.shape, is_native=layout.is_native)
    problems = []
    if layout.is_native and not faults:  # the rules assume that TP divides the heads
        problems = job_problems(layout.settings, layout.shape)
    faults += blockers.too_few_gpus(layout.host, gpus_per_node)
    faults += blockers.too_few_nodes(layout.host, nodes)
    return problems + [fault.cause for fault in faults]
