"""The `Plan`: everything that was decided before a GPU is touched. Saved as plan.json."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from rocm_rl.config.settings import Settings
from rocm_rl.config.shape import ModelShape
from rocm_rl.rocm.catalogue import Action
from rocm_rl.rocm.host import Host, Platform

Scale = Literal["full", "rehearsal"]


class Placement(BaseModel, frozen=True):
    """Roles on slots. On a GPU host slot i is the GPU `devices[i]`; on a CPU it only counts processes."""

    devices: list[str]
    trainer: list[int]
    engines: list[list[int]]
    transfer: Literal["ipc", "broadcast"]
    offload_trainer: bool
    offload_engines: bool

    @property
    def slots(self) -> int:
        return 1 + max(self.trainer[-1], self.engines[-1][-1])

    def describe(self) -> dict[str, str]:
        def where(slots: list[int]) -> str:
            return "GPU " + ",".join(self.devices[slot] for slot in slots) if self.devices else f"{len(slots)} x CPU"

        return {"trainer": where(self.trainer)} | {f"engine {i}": where(s) for i, s in enumerate(self.engines)}


class EnginePlan(BaseModel, frozen=True):
    kind: Literal["sglang", "transformers"]
    version: str
    module: str  # run with `python -m`
    args: list[str]  # all but the model's folder, the port and the key, which exist only at launch
    env: list[dict[str, str]]  # for each engine

    @property
    def drafts(self) -> bool:
        return "--speculative-algorithm" in self.args


class Run(BaseModel, frozen=True):
    """One launch of the cluster."""

    name: str = ""  # where a plan has several
    argv: list[str]
    env: dict[str, str]  # for every process
    trainer_env: dict[str, str]
    scale: Scale
    platform: Platform
    peak_tflops: float | None
    placement: Placement
    engine: EnginePlan
    shims: list[str]  # modules of rocm_rl.compat that stand in for a GPU
    settings: Settings
    shape: ModelShape
    miniature: dict[str, Any] | None  # its config.json
    memory: dict[str, Any] | None = None


class FoundFault(BaseModel, frozen=True):
    id: str
    action: Action
    cause: str
    fix: str
    source: str


class ModelSummary(BaseModel, frozen=True):
    name: str
    family: str
    parameters: int


class Plan(BaseModel, frozen=True):
    version: int = 1
    command: list[str]  # the job as it was given, before workarounds and shrinking
    scale: Scale
    host: Host
    model: ModelSummary
    runs: list[Run]
    self_test: Run | None
    faults: list[FoundFault]
    warnings: list[str]
    notes: list[str]
    without_effect: dict[str, str]  # flag -> why
    dropped: list[str] = Field(description="what a rehearsal leaves out or shrinks")

    @property
    def blocking(self) -> list[FoundFault]:
        return [fault for fault in self.faults if fault.action == "blocking"]
