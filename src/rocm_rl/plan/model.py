"""The `Plan`: everything that was decided before a GPU is touched. Saved as plan.json."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from rocm_rl.config.settings import Settings
from rocm_rl.config.shape import ModelShape
from rocm_rl.rocm.catalogue import FoundFault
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


class Memory(BaseModel, frozen=True):
    """Bytes on the fullest GPU of each role, by use."""

    capacity: int | None  # none on a CPU
    trainer: dict[str, int] = {}
    engine: dict[str, int] = {}
    peak: int  # of any GPU, with each process's runtime
    fits: bool
    mem_fraction_static: float | None = None
    max_running_requests: int | None = None
    requests_that_fit: int | None = None  # at full length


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
    memory: Memory


class ModelSummary(BaseModel, frozen=True):
    name: str
    family: str
    parameters: int


class Findings(BaseModel, frozen=True):
    """What every plan says."""

    version: int = 1
    command: list[str]  # as it was given, before workarounds and shrinking
    scale: Scale = "full"
    host: Host
    model: ModelSummary
    faults: list[FoundFault]
    warnings: list[str]
    notes: list[str]
    dropped: list[str] = Field(default=[], description="what a rehearsal leaves out or shrinks")

    @property
    def blocking(self) -> list[FoundFault]:
        return [fault for fault in self.faults if fault.action == "blocking"]


class Plan(Findings, frozen=True):
    """Of a training job of ours."""

    runs: list[Run]
    self_test: Run | None
    avoided: dict[str, str]  # fault whose condition the job meets -> how our design avoids it
    without_effect: dict[str, str]  # flag -> why


class Command(BaseModel, frozen=True):
    argv: list[str]
    env: dict[str, str]
    unset: list[str]
    roles: dict[str, str]
    memory: Memory


class CommandPlan(Findings, frozen=True):
    """Of an SGLang server, or of another framework's job."""

    runs: list[Command]
