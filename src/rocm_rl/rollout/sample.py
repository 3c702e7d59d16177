"""What travels between engines, rewards and the trainer."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

Messages = list[dict[str, Any]]
Metrics = dict[str, float]
Scores = list[tuple[np.ndarray, np.ndarray]]  # of each sample: its log-probs and its entropy


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    top_p: float
    top_k: int
    stop_token_ids: tuple[int, ...]


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    log_probs: list[float]  # of the logits divided by the temperature
    truncated: bool
    weight_version: int  # rounds of training in the weights that wrote it
    verify_passes: int = 0  # speculative decoding
    drafts_proposed: int = 0
    drafts_accepted: int = 0
    experts: np.ndarray | None = None  # that the engine chose: for each token but the last, by layer, flattened


@dataclass
class Sample:
    """One response. A user's reward function gets it with `prompt`, `response`, `label` and `metadata` set."""

    prompt: Messages | str
    label: str
    response: str
    prompt_tokens: list[int]
    completion: Completion
    metadata: dict[str, Any] = field(default_factory=dict)
    reward: float = 0.0
    advantage: float = 0.0
    # One value for each response token:
    log_probs: np.ndarray | None = None  # the trainer's, before this rollout's updates
    ref_log_probs: np.ndarray | None = None
    entropy: np.ndarray | None = None
    token_weight: float = 0.0  # of each of its tokens in an optimizer step's loss

    @property
    def tokens(self) -> list[int]:
        return self.prompt_tokens + self.completion.tokens

    @property
    def response_length(self) -> int:
        return len(self.completion.tokens)

    @property
    def rollout_log_probs(self) -> np.ndarray:
        return np.asarray(self.completion.log_probs, dtype=np.float32)


@dataclass(frozen=True)
class Gradients:
    """Of one backward pass, gathered from all ranks."""

    by_name: dict[str, np.ndarray]  # under Hugging Face's names
    norm: float  # as clipping would take it
    counts: dict[str, float]  # by Megatron's key: how many times that norm counts the parameter


Group = list[Sample]
