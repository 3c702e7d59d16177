"""A sample is one token sequence, with everything that is known about it."""

# `column` returns a `dataclasses.field`, so it is a safe default.
# ruff: noqa: RUF009

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from rocm_rl.models.vision.image import PlacedImages
from rocm_rl.rollout.columns import Destination, column, declared_columns

MAX_SAMPLES_PER_EPISODE = 1024
Metrics = dict[str, float]
Status = Literal["pending", "completed", "truncated", "failed"]
Ending = Literal["done", "turn_limit", "token_limit", "timeout", "error"]


@dataclass(eq=False)
class Episode:
    """An episode is one attempt at a prompt, over several turns.

    It has several samples if its history diverges. They all share this object.
    """

    ended_by: Ending = "done"
    turns: int = 0
    step_reward: float | None = None  # the sum of the rewards of an environment's steps
    tool_calls: int = 0
    tool_errors: int = 0  # malformed calls, exceptions and timeouts
    agent_errors: int = 0
    replaced_stops: int = 0  # turns that ended in another stop token than the template's
    forced_tokens: int = 0  # tokens that a grammar put in the place of the model's own
    unsampled_tokens: int = 0  # tokens that were meant to be trained, and have been masked

    @property
    def user_code_failed(self) -> bool:
        """Return whether the user's code raised or hung."""
        return self.ended_by in ("error", "timeout")


@dataclass(kw_only=True, eq=False)
class Sample:
    """A sample is one token sequence. Its response is everything after the prompt.

    To try a reward function by itself, make one:
    `Sample(prompt="2 + 2?", response="4", label="4")`.
    """

    # From the data.
    prompt: list[dict[str, Any]] | str = ""  # messages under --apply-chat-template
    label: Any = ""  # text, unless the row has a list, an object or a boolean
    stored_label: Any = None  # exactly as in the data: a number stays a number
    metadata: dict[str, Any] = field(default_factory=dict)  # the row's field of that name
    row: dict[str, Any] = field(default_factory=dict)  # all fields of the data's row
    tools: list[dict[str, Any]] = field(default_factory=list)  # the schemas in its prompt
    evaluation: bool = False
    group_index: int = 0  # the position of its prompt among the run's prompts
    index: int = 0  # its position among the run's samples

    # From generation.
    tokens: list[int] = field(default_factory=list)  # the prompt's, then the response's
    images: PlacedImages = ()  # those among `tokens`: the prompt's, then those of tool results
    response: str = ""  # decoded, without the stop token
    status: Status = "pending"  # a failed sample has no reward, and is not trained
    # The engine's routes, [tokens - 1, layers, top-k]. They cover the prompt, so this is no column.
    routed_experts: np.ndarray | None = None
    verify_passes: int = 0  # these three count speculative decoding
    drafts_proposed: int = 0
    drafts_accepted: int = 0
    episode: Episode | None = None  # None for a single turn
    messages: list[dict[str, Any]] = field(default_factory=list)  # an episode's whole conversation
    last_turn: str = ""  # the text of the model's last turn in that conversation
    is_rejected_token: bool = False  # its response is one token that a grammar did not accept
    miles_sample: Any = None  # the same sample as a Miles or slime plug-in returned it

    # From grading.
    reward: float = 0.0
    reward_fields: dict[str, Any] = field(default_factory=dict)  # if the reward was a dictionary
    rewarded: bool = False
    failure: str = ""  # why it failed

    # From the algorithm. In the first two, a single number stands for every response token.
    advantage: float | np.ndarray = 0.0
    advantage_weights: float | np.ndarray = 1.0  # applied in the loss, but not in the metrics
    forward_only: bool = False  # it has no gradient, and the step runs it only for the metrics

    # The columns (see columns.py) that generation fills.
    # 1 where the token is trained. A `TrainingRecord` holds it apart from its other columns.
    loss_mask: np.ndarray = column(np.int8, required=True, to=~Destination.TRAINER)
    # The engine's log-probs.
    rollout_log_probs: np.ndarray = column(np.float32, required=True)
    # The version of the weights that sampled the token.
    weight_versions: np.ndarray = column(np.int32, required=True, to=Destination.SAMPLE_FILES)
    # The temperature of the engine's log-prob. None or NaN stands for the job's temperature.
    temperatures: np.ndarray | None = column(np.float32, fill=np.nan, to=~Destination.SAMPLE_FILES)
    # For distillation: the engine's most likely tokens and their log-probs, [tokens, top-k].
    top_tokens: np.ndarray | None = column(np.int32, to=Destination.TRAINER)
    top_log_probs: np.ndarray | None = column(np.float32, to=Destination.NONE)

    # The columns that training fills.
    # The trainer's log-probs and entropy, before this rollout's optimizer steps.
    log_probs: np.ndarray | None = column(np.float32, to=Destination.TRAINING)
    entropy: np.ndarray | None = column(np.float32, to=Destination.NONE)
    # The reference model's log-probs.
    ref_log_probs: np.ndarray | None = column(np.float32, to=Destination.TRAINING)
    # The token's weight in the loss of its optimizer step.
    token_weights: np.ndarray | None = column(np.float32, to=Destination.TRAINING)
    # For PPO: the critic's values before this rollout's optimizer steps, and its targets.
    critic_values: np.ndarray | None = column(np.float32, to=Destination.TRAINING)
    returns: np.ndarray | None = column(np.float32, to=Destination.TRAINING)
    # For distillation, at temperature 1: the teacher's log-probs of the sampled token and of
    # `top_tokens`, and the trainer's log-probs if the engine sampled at another temperature.
    teacher_log_probs: np.ndarray | None = column(np.float32, to=Destination.NONE)
    teacher_top_log_probs: np.ndarray | None = column(np.float32, to=Destination.TRAINER)
    untempered_log_probs: np.ndarray | None = column(np.float32, to=Destination.NONE)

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

    def columns(self, destination: Destination | None = None) -> dict[str, np.ndarray]:
        """Return the columns that this sample has: all, or those that go to a destination."""
        names = COLUMNS if destination is None else column_names(destination)
        columns = {name: getattr(self, name) for name in names}
        return {name: values for name, values in columns.items() if values is not None}

    def trained(self, values: float | np.ndarray) -> np.ndarray:
        """Take one value for each response token, and return those of the trained tokens."""
        return np.full(self.response_length, values)[self.loss_mask > 0]

    @property
    def log_ratio_to_reference(self) -> np.ndarray:
        """Return each response token's estimate of the KL to the reference, or 0 if masked."""
        assert self.log_probs is not None
        assert self.ref_log_probs is not None
        log_ratio = np.where(self.loss_mask > 0, self.log_probs - self.ref_log_probs, 0)
        return log_ratio.astype(np.float64)

    def temperatures_or(self, default: float) -> np.ndarray:
        """Return each response token's temperature, with `default` where none was recorded."""
        if self.temperatures is None:
            return np.full(self.response_length, default, np.float32)
        is_missing = np.isnan(self.temperatures)
        return np.where(is_missing, default, self.temperatures).astype(np.float32)

    def append(
        self,
        tokens: list[int],
        log_probs: list[float],
        weight_version: int,
        trained: bool = True,
        temperature: float = np.nan,
        **columns: Any,
    ) -> None:
        """Add tokens to the response. Further keywords give their values in other columns."""
        count = len(tokens)
        columns["loss_mask"] = np.full(count, trained)
        columns["rollout_log_probs"] = log_probs
        columns["weight_versions"] = np.full(count, weight_version)
        if tokens and not np.isnan(temperature):
            columns["temperatures"] = np.full(count, temperature)
        self._extend_columns(columns, count)
        self.tokens = self.tokens + tokens

    def extend(self, turn: "Sample") -> None:
        """Add the response of a sample whose prompt is all of this sample."""
        self._extend_columns(turn.columns(), turn.response_length)
        self.tokens = turn.tokens
        self.routed_experts = turn.routed_experts
        self.verify_passes += turn.verify_passes
        self.drafts_proposed += turn.drafts_proposed
        self.drafts_accepted += turn.drafts_accepted

    def _extend_columns(self, added: Mapping[str, Any], count: int) -> None:
        unknown = added.keys() - COLUMNS.keys()
        if unknown:
            raise TypeError(f"A sample has no column {', '.join(sorted(unknown))}.")
        length = self.response_length
        for name, spec in COLUMNS.items():
            setattr(self, name, spec.join(getattr(self, name), length, added.get(name), count))

    def drop_last_token(self) -> None:
        self.tokens = self.tokens[:-1]
        for name, values in self.columns().items():
            setattr(self, name, values[:-1])

    def mark_failed(self, failure: str = "") -> None:
        """Mark the sample as failed, so that it enters no advantage, loss or mean."""
        self.status = "failed"
        self.failure = failure
        self.reward = 0.0
        self.loss_mask = np.zeros_like(self.loss_mask)


COLUMNS = declared_columns(Sample)
Group = list[Sample]  # the samples of one prompt
# Takes a user's function, and returns what converts a sample to the class that this function
# expects. That may be the `Sample` of Miles or slime.
SampleAdapter = Callable[[Any], Callable[[Sample], Any]]


def column_names(destination: Destination) -> list[str]:
    """Return the names of the columns that go to a destination."""
    return [name for name, spec in COLUMNS.items() if destination in spec.destinations]


def no_conversion(function: Any) -> Callable[[Sample], Any]:
    """Give the function our own samples. This is the default `SampleAdapter`."""
    return lambda sample: sample


def flatten(groups: list[Group]) -> list[Sample]:
    return [sample for group in groups for sample in group]


def graded(samples: list[Sample]) -> list[Sample]:
    """Return the samples that did not fail."""
    return [sample for sample in samples if sample.status != "failed"]


def by_episode(samples: list[Sample]) -> list[list[Sample]]:
    """Return the samples of each episode, in order. A single turn is an episode by itself."""
    episodes: dict[Episode | Sample, list[Sample]] = {}
    for sample in samples:
        episodes.setdefault(sample.episode or sample, []).append(sample)
    return list(episodes.values())


def one_per_episode(samples: list[Sample]) -> list[Sample]:
    """Return the last sample of each episode. All samples of an episode have its reward."""
    return [episode[-1] for episode in by_episode(samples)]


def count_trained_tokens(samples: list[Sample]) -> int:
    return sum(sample.trained_length for sample in samples)


def mean_weights(samples: list[Sample], per_token: bool) -> list[np.ndarray]:
    """Return a weight for each response token, which turns a weighted sum into a mean.

    That is the mean over all tokens, or else the mean of each episode's own mean. The weights sum
    to 1 under any split over ranks and micro-batches. A masked token has the weight 0.
    """
    episodes = by_episode(samples)
    lengths = [count_trained_tokens(episode) for episode in episodes]
    total_length = sum(lengths)
    trained_episodes = len(lengths) - lengths.count(0)

    weights = {}
    for episode, length in zip(episodes, lengths, strict=True):
        denominator = total_length if per_token else length * trained_episodes
        for sample in episode:
            weights[sample] = sample.loss_mask / max(1, denominator)
    return [weights[sample] for sample in samples]
