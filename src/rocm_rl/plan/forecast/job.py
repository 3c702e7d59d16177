"""What a forecast knows of a job."""

from dataclasses import dataclass
from functools import cached_property

from rocm_rl.config.settings import Settings
from rocm_rl.models.shape import ModelShape
from rocm_rl.plan.forecast.lengths import Lengths
from rocm_rl.plan.forecast.model_work import ModelWork, work_of
from rocm_rl.plan.model import Memory, Placement, Run


@dataclass(frozen=True)
class Job:
    """A job in one layout, with the lengths of its samples."""

    settings: Settings
    shape: ModelShape
    placement: Placement
    memory: Memory
    lengths: Lengths

    @classmethod
    def of_run(cls, run: Run, lengths: Lengths) -> "Job":
        return cls(run.settings, run.shape, run.placement, run.memory, lengths)

    @cached_property
    def work(self) -> ModelWork:
        return work_of(self.shape)

    @property
    def trainer_gpus_per_node(self) -> int:
        return len(self.placement.trainer) // self.placement.trainer_nodes
