"""A sample: one token sequence, with all that is known about it."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np

from rocm_rl.rollout.completion import Completion

Metrics = dict[str, float]
Status = Literal["pending", "completed", "truncated", "failed"]


@dataclass(kw_only=True, eq=False)
class Sample:
    """One token sequence. Its response is everything after the prompt.

    To try a reward function by itself, make one: `Sample(prompt="2 + 2?", response="4", label="4")`.
    """

    prompt: list[dict[str, Any]] | str = ""  # messages under --apply-chat-template
    label: str = ""
    response: str = ""  # decoded, without the stop token
    metadata: dict[str, Any] = field(default_factory=dict)  # the row's field of that name
    row: dict[str, Any] = field(default_factory=dict)  # all fields of the data's row
    group_index: int = 0  # the place of its prompt in the run's order of prompts
    status: Status = "pending"  # failed: it has no reward, and is left out of training
    reward: float = 0.0
    reward_fields: dict[str, Any] = field(default_factory=dict)  # where the reward came as a dictionary

    tokens: list[int] = field(default_factory=list)  # the prompt's, then the response's
    # One value for each token of the response:
    loss_mask: np.ndarray = field(default_factory=partial(np.zeros, 0, np.int8))  # 1 where it is trained on
    rollout_log_probs: np.ndarray = field(default_factory=partial(np.zeros, 0, np.float32))  # the engine's
    weight_versions: np.ndarray = field(default_factory=partial(np.zeros, 0, np.int32))  # of those that wrote it
    # The same, filled in during training:
    log_probs: np.ndarray | None = None  # the trainer's, before this rollout's updates
    ref_log_probs: np.ndarray | None = None
    entropy: np.ndarray | None = None
    advantage: float | np.ndarray = 0.0  # one number stands for every token
    token_weights: np.ndarray | None = None  # in its optimizer step's loss

    routed_experts: np.ndarray | None = None  # the engine's choice: [tokens but the last, layers, top-k]
    verify_passes: int = 0  # speculative decoding
    drafts_proposed: int = 0
    drafts_accepted: int = 0

    @property
    def response_length(self) -> int:
        return len(self.loss_mask)

    @property
    def trained_length(self) -> int:
        return int(self.loss_mask.sum())

    @property
    def prompt_tokens(self) -> list[int]:
        return self.tokens[: len(self.tokens) - self.response_length]

    @property
    def response_tokens(self) -> list[int]:
        return self.tokens[len(self.tokens) - self.response_length :]

    @property
    def completion(self) -> Completion:
        """The whole response as one completion, which released reward functions may read."""
        oldest = min(self.weight_versions.tolist(), default=0)
        return Completion(self.response_tokens, self.rollout_log_probs.tolist(), self.status == "truncated", oldest)

    def trained(self, values: float | np.ndarray) -> np.ndarray:
        """Of one value for each response token, those that the loss mask keeps."""
        return np.broadcast_to(values, self.response_length)[self.loss_mask > 0]

    def append(self, tokens: list[int], log_probs: list[float], weight_version: int, trained: bool = True) -> None:
        """Add tokens to the response."""
        self.tokens = self.tokens + tokens
        self.loss_mask = np.append(self.loss_mask, np.full(len(tokens), trained, np.int8))
        self.rollout_log_probs = np.append(self.rollout_log_probs, np.asarray(log_probs, np.float32))
        self.weight_versions = np.append(self.weight_versions, np.full(len(tokens), weight_version, np.int32))

    def leave_out(self) -> None:
        """Mark it as failed, so that it enters no advantage, loss or mean."""
        self.status = "failed"
        self.reward = 0.0
        self.loss_mask = np.zeros_like(self.loss_mask)


Group = list[Sample]


def flatten(groups: list[Group]) -> list[Sample]:
    return [sample for group in groups for sample in group]


def graded(samples: list[Sample]) -> list[Sample]:
    """Those that have a reward."""
    return [sample for sample in samples if sample.status != "failed"]


def mean_weights(samples: list[Sample], per_token: bool) -> list[np.ndarray]:
    """A weight for each response token, which makes a sum the mean over tokens, or over each sample's own mean.

    The weights sum to 1 under any split over ranks and micro-batches. A masked token's is 0.
    """
    lengths = [sample.trained_length for sample in samples]
    if per_token:
        denominators = [sum(lengths)] * len(samples)
    else:
        counted = sum(length > 0 for length in lengths)
        denominators = [length * counted for length in lengths]
    return [sample.loss_mask / max(1, denominator) for sample, denominator in zip(samples, denominators, strict=True)]
