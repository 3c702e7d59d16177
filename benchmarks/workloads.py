"""The workloads. Every side gets the same model, prompts, lengths and hyperparameters.

A step is 16 prompts x 8 samples, one optimizer step and a weight update. Weights are bf16 with fp32
masters, and there is no KL term.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

PROMPTS = 16
GROUP_SIZE = 8
SAMPLES = PROMPTS * GROUP_SIZE


@dataclass(frozen=True)
class Workload:
    """What a side must do. Without a target reward, the weights and the rewards are random."""

    name: str
    summary: str
    shape: str | None  # a name that scripts/random_model.py knows, or None for real weights
    max_response_tokens: int
    warm_up_steps: int
    timed_steps: int  # with a target reward, the run stops earlier if it reaches the target
    max_prompt_tokens: int = 128
    forced_lengths: Sequence[int] = ()  # of each of a step's responses, in order
    stop_token_ids: Sequence[int] = ()
    target_reward: float | None = None
    seeds: Sequence[int] = (1,)
    lr: float = 1e-6
    adam_beta2: float = 0.999
    eps_clip_high: float = 0.2

    @property
    def steps(self) -> int:
        return self.warm_up_steps + self.timed_steps

    @property
    def max_tokens(self) -> int:
        return self.max_prompt_tokens + self.max_response_tokens

    @property
    def learns(self) -> bool:
        return self.target_reward is not None

    def is_reached_by(self, reward: float) -> bool:
        """Say whether a step with this mean reward ends the run."""
        return self.target_reward is not None and reward >= self.target_reward

    def response_limit(self, sample_index: int) -> int:
        """Return the token limit of a response. `sample_index` counts the run's samples."""
        if self.forced_lengths:
            return self.forced_lengths[sample_index % SAMPLES]
        return self.max_response_tokens


LONG = Workload(
    name="long",
    summary="Qwen3-1.7B's shape. Responses have fixed lengths: 1,533 on average, and up to 8,192",
    shape="Qwen/Qwen3-1.7B",
    max_response_tokens=8192,
    forced_lengths=json.loads(Path(__file__).with_name("long_lengths.json").read_text()),
    warm_up_steps=1,
    timed_steps=1,
)
# Random weights sample nearly uniformly, so one token in 1,500 is a stop token.
LONG_RANDOM = replace(
    LONG,
    name="long-random",
    summary="The same, but responses end at random, so that a streaming loop cannot know when",
    forced_lengths=(),
    stop_token_ids=list(range(1000, 1101)),
    warm_up_steps=2,
    timed_steps=4,
)
LEARNING = Workload(
    name="learning",
    summary="The time until SmolLM2-135M-Instruct has a reward of 0.65 on GSM8K's questions",
    shape=None,
    max_prompt_tokens=512,
    max_response_tokens=1024,
    warm_up_steps=0,
    timed_steps=60,
    target_reward=0.65,
    seeds=(1, 2, 3),
    lr=2e-5,
    adam_beta2=0.98,
    eps_clip_high=0.28,
)
SHORT = Workload(
    name="short",
    summary="Qwen3-0.6B's shape. Every response has 256 tokens",
    shape="Qwen/Qwen3-0.6B",
    max_response_tokens=256,
    warm_up_steps=2,
    timed_steps=7,
)
LARGE = replace(
    SHORT,
    name="9b",
    summary="The short step with Qwen3.5-9B's shape",
    shape="Qwen/Qwen3.5-9B",
    timed_steps=3,
)
MOE = replace(
    SHORT,
    name="moe",
    summary="The short step with four of Qwen3-30B-A3B's layers",
    shape="Qwen/Qwen3-30B-A3B-4-layers",
)
WORKLOADS = {
    workload.name: workload for workload in (LONG, LONG_RANDOM, LEARNING, SHORT, LARGE, MOE)
}
