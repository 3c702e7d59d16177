"""What a training backend does on each rank. The driver and the weight sender call nothing else.

This module imports neither torch nor Megatron, so the driver can use its types.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np

from rocm_rl.config.settings import MomentType
from rocm_rl.rollout.sample import Metrics
from rocm_rl.trainer.record import MicroBatches, Scores, TrainingRecord

if TYPE_CHECKING:
    from torch import Tensor

RoleName = Literal["actor", "reference", "teacher"]
# Full tensors that are sent or written together, under Hugging Face's names.
Bucket = list[tuple[str, "Tensor"]]
# For each module: the positions of the tokens that it saw on this rank, and its output for them.
ModuleOutputs = dict[str, tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Gradients:
    """The gradients of one backward pass, gathered from all ranks."""

    by_name: dict[str, np.ndarray]  # under Hugging Face's names
    norm: float  # as clipping would compute it
    counts: dict[str, float]  # by Megatron's key: how many times that norm counts the parameter


class Trainer(Protocol):
    """One rank of a training backend. Every method is collective: all ranks call it together."""

    notes: list[str]  # for the user, about anything that runs differently from the plan

    @property
    def micro_batches_run(self) -> int:
        """The number of micro-batches so far. The watchdog reads it as a sign of progress."""

    @property
    def attention_backend(self) -> str | None:
        """The attention kernel that a library chose by itself, if one has."""

    @property
    def checkpointer(self) -> "Checkpointer": ...

    @property
    def inspector(self) -> "Inspector": ...

    @property
    def critic(self) -> "Critic | None":
        """PPO's value model, if the job has one. It is saved and offloaded with the actor."""

    def score(
        self, batches: MicroBatches, role: RoleName = "actor", before_step: bool = False
    ) -> Scores:
        """Return each response's log-probs and entropy under one of the job's models.

        One rank of each data-parallel replica returns them, and the others return an empty list.
        `before_step` promises that `step` or `accumulate` will get the same micro-batches.
        """

    def accumulate(self, batches: MicroBatches) -> Scores:
        """Add these micro-batches' gradients to the next step. Scores are returned as by `score`.

        No weight changes, and the gradients are not yet reduced over the ranks.
        """

    def step(self, batches: MicroBatches, accumulated_scale: float = 1.0) -> tuple[Metrics, Scores]:
        """Train the actor for one optimizer step. Return the metrics and the forward pass's scores.

        At least one rank returns the metrics. Scores are returned as by `score`.
        The gradients and metrics include what `accumulate` was given, with its token weights
        multiplied by `accumulated_scale`.
        """

    def weight_buckets(
        self, include_untrained: bool = False, checkpoint: Path | None = None
    ) -> Iterator[Bucket]:
        """Yield the actor's trained weights on every rank. In a LoRA job these are the adapter's.

        `include_untrained` adds the model's other tensors, such as a vision tower. With
        `checkpoint`, the trained weights are read from its files.
        """

    def weight_bytes(self) -> int:
        """Return the total size of the actor's trained weights."""

    def offload_optimizer(self) -> None:
        """Move all but the actor's weights off the GPU. A weight update still needs those."""

    def offload_weights(self) -> None:
        """Move the actor's weights off the GPU."""

    def reload(self) -> None:
        """Bring back all that was offloaded."""


class Critic(Protocol):
    """A second copy of the model, with the head of `value_head.py` and an optimizer of its own.

    A token's value is read at the position that predicts the token.
    """

    def values(self, batches: MicroBatches) -> list[np.ndarray]:
        """Return each response token's value, or 0 if it is masked. Ranks return as in `score`."""

    def step(self, batches: MicroBatches) -> Metrics:
        """Train on the records' returns for one optimizer step. At least one rank has metrics."""

    def start_from(self, checkpoint: Path) -> None:
        """Take the weights of another job's critic, and none of its optimizer's state."""

    def gradients(self, batches: MicroBatches, adapter: Path | None = None) -> Gradients | None:
        """As `Inspector.gradients`. In a LoRA job, first load this PEFT folder's adapter."""


class Checkpointer(Protocol):
    """Saves and loads the actor's weights, optimizer state and random state."""

    def save(
        self,
        folder: Path,
        manifest_fields: dict[str, Any],
        archive: bool = False,
        files: dict[str, bytes] | None = None,
    ) -> None:
        """Add a checkpoint to a checkpoint folder. Under --async-save this only starts the write.

        `manifest_fields` are those that only the driver knows, and `files` are the driver's own
        part of the checkpoint. With `archive`, checkpoints that the job does not continue move
        aside.
        """

    def wait(self) -> None:
        """Wait until the last save is on disk."""

    def load(self, checkpoint: Path) -> None:
        """Load one checkpoint, which may have been saved under another parallel layout."""

    def hashes(self, moments: dict[str, MomentType] | None = None) -> dict[str, str]:
        """Hash the state by layer, with the optimizer's in the types `moments`, or else its own."""


class Inspector(Protocol):
    """What `rocm-rl parity`, the self-test and the checks ask about the actor."""

    def perturb_rounding(self, enabled: bool) -> None:
        """Make forward passes round differently, or stop doing so."""

    def enforce_routing(self, enforced: bool) -> None:
        """Choose whether MoE layers follow the engine's routing, or are only compared with it."""

    def routing_mismatch(self) -> float:
        """Return the fraction of the last pass's routing that differed from the engine's."""

    def untrained_tensors(self) -> list[str]:
        """Return the names of the model's tensors that the trainer does not hold."""

    def changed_tensors(self) -> list[str]:
        """Return, on rank 0, the tensors that a weight update would not send as they are stored."""

    def load_weights(self, folder: Path) -> None:
        """Replace the actor's weights, or its adapters, and their master weights."""

    def gradients(self, batches: MicroBatches) -> Gradients | None:
        """Run a backward pass, and return its gradients on rank 0. No weight changes."""

    def outputs(self, record: TrainingRecord) -> ModuleOutputs:
        """Run a forward pass over one record, and return the outputs of this rank's modules."""
