"""The `Plan`: everything that is decided before a GPU is touched. It is saved as plan.json."""

from itertools import groupby
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field

from rocm_rl.config import secrets
from rocm_rl.config.settings import Settings
from rocm_rl.models.fp8 import Fp8Format
from rocm_rl.models.shape import ModelShape
from rocm_rl.rocm.catalogue import ApplicableFault
from rocm_rl.rocm.host import Host, Platform

Scale = Literal["full", "rehearsal"]
Range = tuple[float, float]  # low and high

EVAL_ENGINE = "eval engine"

AnyPlan = TypeVar("AnyPlan", bound="PlanBase")


class Placement(BaseModel, frozen=True):
    """The slots on which the trainer's ranks and the engines run.

    Slots are numbered across nodes, `per_node` to a node. A node's slot i is its GPU `devices[i]`.
    On a CPU there are no devices, and a slot is one process.
    """

    devices: list[str]
    per_node: int
    trainer: list[int]  # the slot of each rank
    engines: list[list[int]]  # the slots of each engine
    transfer: Literal["ipc", "broadcast"]  # how weights reach the engines
    offload_trainer: bool
    offload_engines: bool
    shares_gpu: bool = False  # a rehearsal with every slot on one GPU
    eval_engines: list[list[int]] = []  # the slots of each engine of --eval-num-gpus
    engine_role: str = Field(default="engine", exclude=True)  # what `engines` are called

    def for_eval_engines(self) -> "Placement":
        """Return the placement of a job whose only engines are those for evaluation."""
        changes = {
            "engines": self.eval_engines,
            "eval_engines": [],
            "engine_role": EVAL_ENGINE,
            "transfer": "broadcast",
            "offload_trainer": False,
            "offload_engines": False,
        }
        return self.model_copy(update=changes)

    @property
    def gpus(self) -> list[str]:
        """Return the distinct GPUs of one node."""
        return list(dict.fromkeys(self.devices))

    @property
    def slots(self) -> int:
        """Return the number of slots up to the last one in use."""
        last_engine_slots = [slots[-1] for slots in self.engines + self.eval_engines]
        return 1 + max(self.trainer + last_engine_slots)

    @property
    def nodes(self) -> int:
        return self.node_of(self.slots - 1) + 1

    @property
    def gpus_in_use(self) -> int:
        return len(set(self.trainer).union(*self.engines))

    def node_of(self, slot: int) -> int:
        return slot // self.per_node

    def by_node(self, slots: list[int]) -> list[list[int]]:
        """Split a role's slots into those of each node."""
        return [list(node_slots) for _, node_slots in groupby(slots, self.node_of)]

    @property
    def trainer_nodes(self) -> int:
        """Return how many nodes the trainer has. They are the first ones."""
        return len(self.by_node(self.trainer))

    @property
    def nodes_per_engine(self) -> int:
        return len(self.by_node(self.engines[0])) if self.engines else 0

    def describe(self) -> dict[str, str]:
        """Return where each role runs, as in {"trainer": "GPU 0,1", "engine 0": "GPU 2"}."""
        roles = {"trainer": self.trainer}
        for number, slots in enumerate(self.engines):
            roles[f"{self.engine_role} {number}"] = slots
        for number, slots in enumerate(self.eval_engines):
            roles[f"{EVAL_ENGINE} {number}"] = slots

        spans_nodes = self.nodes > 1
        descriptions = {}
        for role, slots in roles.items():
            parts = [
                self._describe_slots(list(node_slots), node if spans_nodes else None)
                for node, node_slots in groupby(slots, self.node_of)
            ]
            if parts:
                descriptions[role] = "; ".join(parts)
        return descriptions

    def _describe_slots(self, slots: list[int], node: int | None) -> str:
        if self.shares_gpu:
            return f"{len(slots)} x GPU {self.devices[0]}, shared"
        prefix = "" if node is None else f"node {node} "
        if not self.devices:
            return f"{prefix}{len(slots)} x CPU"
        gpus = [self.devices[slot % self.per_node] for slot in slots]
        return f"{prefix}GPU {','.join(gpus)}"


class EnginePlan(BaseModel, frozen=True):
    """How the engines are started."""

    kind: Literal["sglang", "transformers"]
    version: str
    module: str  # run with `python -m`
    args: list[str]  # all but the model's folder, the port and the key, which exist only at launch
    env: list[dict[str, str]]  # for each engine
    fp8: Fp8Format | None = None  # set if the trainer's weights are quantised for the engines

    @property
    def drafts(self) -> bool:
        """Say whether the engines use speculative decoding."""
        return "--speculative-algorithm" in self.args

    @property
    def fp8_cache(self) -> str | None:
        """The value of --kv-cache-dtype, if that is a kind of FP8."""
        if "--kv-cache-dtype" not in self.args:
            return None
        cache_type = self.args[self.args.index("--kv-cache-dtype") + 1]
        return cache_type if cache_type.startswith("fp8") else None

    @property
    def fp8_error(self) -> int:
        """The engines' rounding error in FP8, as a multiple of e4m3's. It is 0 without FP8."""
        if self.fp8_cache == "fp8_e5m2":
            return 2
        return 1 if self.fp8 or self.fp8_cache else 0


class Memory(BaseModel, frozen=True):
    """The bytes on the fullest GPU of each role, by what they hold."""

    capacity: int | None  # None on a CPU
    trainer: dict[str, int] = {}
    engine: dict[str, int] = {}
    peak: int  # on any GPU, with each process's runtime
    fits: bool
    mem_fraction_static: float | None = None
    max_running_requests: int | None = None
    requests_that_fit: int | None = None  # at full length


class EvalEnginePlan(BaseModel, frozen=True):
    """How the engines of --eval-num-gpus are started, and the memory on their GPUs."""

    engine: EnginePlan
    memory: Memory


class Forecast(BaseModel, frozen=True):
    """How long a run will take. A step is one rollout, with its training and weight update."""

    step_seconds: Range
    expected_seconds: float  # less than the sum of the parts, if the loop overlaps them
    parts: dict[str, float]  # the expected seconds of each phase
    part_ranges: dict[str, Range]
    gpu_hours: Range | None  # of the whole job. None under --num-epoch
    bound: str  # what takes most of a step
    basis: list[str]  # sentences on what is assumed, and what is left out


class Alternative(BaseModel, frozen=True):
    """A layout that fits too, and that the search passed over."""

    flags: list[str]
    relative_time: float  # its step, as a multiple of the chosen layout's
    faults: list[str]  # the known faults that it meets, and the chosen layout does not
    avoids: list[str] = []  # the faults of the chosen layout that it does not meet


class Run(BaseModel, frozen=True):
    """One launch of the cluster."""

    name: str = ""  # set where a plan has several runs
    argv: list[str]
    env: dict[str, str]  # for every process
    trainer_env: dict[str, str]
    scale: Scale
    platform: Platform
    peak_tflops: float | None
    placement: Placement
    engine: EnginePlan
    shims: list[str]  # the modules that let the trainer and the engines run on a CPU
    settings: Settings
    shape: ModelShape
    miniature: dict[str, Any] | None  # the miniature's config.json
    memory: Memory
    forecast: Forecast | None = None  # None in a rehearsal, and for a job that cannot run
    # Megatron conversions that must equal the model's weights, by the flag that named each.
    converted_copies: dict[str, str] = {}
    alternatives: list[Alternative] = []  # the next best layouts
    eval_engines: EvalEnginePlan | None = None

    def for_eval_engines(self) -> "Run":
        """Return this run as if its only engines were those for evaluation.

        The code that starts, updates and replaces the rollout's engines can then serve these too.
        """
        assert self.eval_engines
        changes = {
            "placement": self.placement.for_eval_engines(),
            "engine": self.eval_engines.engine,
            "memory": self.eval_engines.memory,
            "eval_engines": None,
        }
        return self.model_copy(update=changes)


class ModelSummary(BaseModel, frozen=True):
    name: str
    family: str
    parameters: int | None  # None if they cannot be counted from the config


class Needs(BaseModel, frozen=True):
    """The disk and memory that a job takes on its host, at the peak."""

    disk_bytes: int = 0  # checkpoints, and the models that are still to be downloaded
    host_bytes: int = 0  # memory on the fullest node
    download_bytes: int = 0  # the models' share of `disk_bytes`


class PlanBase(BaseModel, frozen=True):
    """The fields that both kinds of plan have."""

    version: int = 1
    command: list[str]  # as it was given, before workarounds and shrinking
    scale: Scale = "full"
    host: Host
    model: ModelSummary
    needs: Needs = Needs()
    faults: list[ApplicableFault]
    warnings: list[str]
    notes: list[str]
    dropped: list[str] = Field(default=[], description="what a rehearsal leaves out or shrinks")

    def shown(self: AnyPlan) -> AnyPlan:
        """Return the plan with its secrets hidden."""
        data = self.model_dump(mode="json", by_alias=True)
        return self.model_validate(secrets.redact_data(data))

    def as_json(self) -> str:
        return self.shown().model_dump_json(indent=1, by_alias=True)

    @property
    def blocking(self) -> list[ApplicableFault]:
        """Return the faults that keep the job from starting."""
        return [fault for fault in self.faults if fault.action == "blocking"]


class Plan(PlanBase, frozen=True):
    """The plan of a rocm-rl training job."""

    runs: list[Run]
    self_test: Run | None
    avoided: dict[
        str, str
    ]  # each fault whose condition the job meets, and how our design avoids it
    without_effect: dict[str, str]  # each flag that has no effect, and why
    # The flags from which the same plan can be made again. They go to config.yaml.
    job_flags: dict[str, Any] = Field(default={}, exclude=True, repr=False)

    def with_launch_options(self, **options: str | None) -> "Plan":
        """Return the plan, with the options that it was made under among its `job_flags`."""
        given = {name: value for name, value in options.items() if value}
        return self.model_copy(update={"job_flags": self.job_flags | given})


class Command(BaseModel, frozen=True):
    """Another program's command, with the workarounds applied."""

    argv: list[str]
    env: dict[str, str]
    unset: list[str]
    roles: dict[str, str]
    memory: Memory


class CommandPlan(PlanBase, frozen=True):
    """The plan of an SGLang server, or of another framework's job."""

    runs: list[Command]
