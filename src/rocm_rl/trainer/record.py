"""A training record is what the trainer gets of a sample: arrays, and no text."""

from dataclasses import dataclass

import numpy as np

from rocm_rl.models.vision.image import PlacedImages
from rocm_rl.rollout.columns import Destination
from rocm_rl.rollout.sample import COLUMNS, Sample

# For each record: its log-probs and its entropy, with 0 where a token is masked.
Scores = list[tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class TrainingRecord:
    """Holds a sample's tokens, and the columns of its response."""

    tokens: np.ndarray
    loss_mask: np.ndarray  # covers the last tokens, which are the response
    columns: dict[str, np.ndarray]  # `advantage`, and the sample's own. Each is as long as the mask
    routed_experts: np.ndarray | None
    forward_only: bool = False
    images: PlacedImages = ()

    @classmethod
    def of(cls, sample: Sample) -> "TrainingRecord":
        length = sample.response_length
        columns = {}
        for name, values in sample.columns(Destination.TRAINER).items():
            shape = (length, *np.shape(values)[1:])
            columns[name] = np.full(shape, values, COLUMNS[name].dtype)
        advantage = sample.advantage * sample.advantage_weights
        columns["advantage"] = np.full(length, advantage, np.float32)
        return cls(
            tokens=np.asarray(sample.tokens, np.int32),
            loss_mask=sample.loss_mask,
            columns=columns,
            routed_experts=sample.routed_experts,
            forward_only=sample.forward_only,
            images=sample.images,
        )

    @property
    def response_length(self) -> int:
        return len(self.loss_mask)

    @property
    def prompt_length(self) -> int:
        return len(self.tokens) - self.response_length


MicroBatches = list[list[TrainingRecord]]


def records_of(samples: list[Sample], indices: list[list[int]]) -> MicroBatches:
    """Return the records of each micro-batch, given the indices of its samples."""
    micro_batches = []
    for batch_indices in indices:
        micro_batches.append([TrainingRecord.of(samples[index]) for index in batch_indices])
    return micro_batches
