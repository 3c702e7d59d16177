"""The `Context` that a rollout function gets: it generates turns and joins them by the template."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rocm_rl.models.vision.image import Image, PlacedImages
from rocm_rl.rollout.agents.admission import Admission
from rocm_rl.rollout.agents.ledger import Ledger
from rocm_rl.rollout.completion import Affinity, Sampling
from rocm_rl.rollout.data.chat import ChatTemplate
from rocm_rl.rollout.data.image_parts import image_sources, replace_images
from rocm_rl.rollout.data.image_reader import load_images, with_data_urls
from rocm_rl.rollout.data.messages import Messages, Tools
from rocm_rl.rollout.request_batch import RequestBatch
from rocm_rl.rollout.sample import Episode, Sample
from rocm_rl.rollout.user_function import UserCodeFailed

# Text with more characters than this for each free token cannot fit, and is not encoded in full.
MAX_CHARS_PER_TOKEN = 256
THINK_START = "<think>"
THINK_END = "</think>"


@dataclass(frozen=True)
class Turn:
    """What the model wrote in one call of `Context.generate`."""

    text: str  # without the model's stop token
    tokens: list[int]
    truncated: bool  # a limit on tokens ended it
    reasoning: str  # the part of the text that is thinking
    content: str  # the rest of the text


def next_turn_of(sample: Sample) -> Sample:
    """Return a sample with no response yet, whose prompt is all of this sample."""
    return Sample(tokens=sample.tokens, images=sample.images, routed_experts=sample.routed_experts)


def opens_thinking(prompt_end: str) -> bool:
    return prompt_end.rstrip().endswith(THINK_START)


def split_reasoning(prompt_end: str, text: str) -> tuple[str, str]:
    """Return a turn's reasoning and its content. The prompt may have opened the reasoning."""
    if THINK_END in text:
        reasoning, _, content = text.partition(THINK_END)
        return _without_think_tag(reasoning), content.strip()
    if opens_thinking(prompt_end) or text.lstrip().startswith(THINK_START):
        return _without_think_tag(text), ""
    return "", text


def _without_think_tag(reasoning: str) -> str:
    return reasoning.strip().removeprefix(THINK_START).strip()


class EpisodeOver(Exception):
    """A turn was requested past a limit. The episode ends with this sample."""

    def __init__(self, sample: Sample) -> None:
        super().__init__("The episode has reached its limit on turns or tokens.")
        self.sample = sample


class StepTimer:
    """Measures how long the user's code has run since it last waited for the job."""

    def __init__(self) -> None:
        self._pauses = 0
        self._started_at = time.monotonic()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the timer while the job works for the user's code, and then restart it from 0."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            self._started_at = time.monotonic()

    def elapsed(self) -> float:
        if self._pauses:
            return 0.0
        return time.monotonic() - self._started_at


class Context:
    """Gives one episode access to the model. It hides weight updates and engine crashes."""

    def __init__(self, batch: RequestBatch, template: ChatTemplate | None, args: Any) -> None:
        self.args = args  # the job's flags
        self.tokenizer = batch.sampler.tokenizer
        self.sampling = batch.sampling
        self.gate = batch.gate
        self.masks_older_tokens = batch.sampler.masks_older_tokens
        self.episode = Episode()
        self.max_turns: int | None = None
        self.ledger = Ledger()
        self.step_timer = StepTimer()
        self._batch = batch
        self._sampler = batch.sampler
        self._template = template
        self._affinity = Affinity()  # an episode's turns prefer the engine that cached the last
        self._admission = Admission()

    @property
    def template(self) -> ChatTemplate:
        assert self._template, "A rollout function of several turns needs the chat template."
        return self._template

    @property
    def vocab_size(self) -> int:
        """Return the model's, which may be larger than the tokenizer's."""
        return self._sampler.shape.vocab

    def under_admission(self, admission: Admission) -> AbstractContextManager[None]:
        """Return a block in which the episode's turns wait for room in an engine's KV pool."""
        self._admission = admission
        return admission.episode(self._affinity)

    def decode(self, sample: Sample) -> str:
        return self._sampler.decode(sample)

    def tokens_left(self, sample: Sample) -> int:
        """Return how many tokens the sample may still grow by."""
        return self._sampler.context_limit - len(sample.tokens)

    async def complete(self, sample: Sample) -> None:
        """Generate a single-turn response, in one batch with the rest of the sample's group.

        This is only for `single_turn`: no user code touches those tokens, so they are not recorded
        for the audit.
        """
        await self._batch.complete(sample)

    async def write(self, turn: Sample, sampling: Sampling, text: str | None = None) -> None:
        """Generate the response of a sample that has only a prompt, and record it in the ledger.

        `text` is the prompt's text, if a plug-in sent that instead of tokens.
        """
        await self.write_unrecorded(turn, sampling)
        self.ledger.add(turn, text)
        if turn.response_length:
            self.episode.turns += 1

    async def write_unrecorded(self, turn: Sample, sampling: Sampling) -> None:
        """Generate like `write`. The audit masks these tokens unless they are put in the ledger."""
        with self.step_timer.paused():
            async with self._admission.turn(turn, self._affinity):
                await self._sampler.write([turn], sampling, self._affinity, self.gate)

    async def generate(
        self, sample: Sample, max_new_tokens: int | None = None, stop: Sequence[str] = ()
    ) -> Turn:
        """Append the model's next turn to the sample. The job's limit and stops apply too."""
        generated = next_turn_of(sample)
        await self.write(generated, self.next_sampling(sample, max_new_tokens, stop))
        return self.append_turn(sample, generated)

    def prompt_end(self, sample: Sample) -> str:
        return self.tokenizer.decode(sample.tokens[-8:])

    def append_turn(self, sample: Sample, generated: Sample) -> Turn:
        """Append a generated turn to the sample that was its prompt."""
        reasoning, content = split_reasoning(self.prompt_end(sample), generated.response)
        sample.extend(generated)
        sample.status = generated.status
        if generated.response_length:
            message = {"role": "assistant", "content": content}
            if reasoning:
                message["reasoning_content"] = reasoning
            sample.messages = [*sample.messages, message]
            sample.last_turn = generated.response

        is_truncated = generated.status == "truncated"
        if is_truncated and self.tokens_left(sample) <= 0:
            self.episode.ended_by = "token_limit"
        return Turn(
            text=generated.response,
            tokens=generated.response_tokens,
            truncated=is_truncated,
            reasoning=reasoning,
            content=content,
        )

    def _require_next_turn(self, sample: Sample) -> None:
        """Raise if the sample has no prompt, or if the episode has reached a limit."""
        if not sample.tokens:
            raise UserCodeFailed(
                "The sample has no prompt yet. Begin it with context.start(sample, messages)."
            )
        if self.tokens_left(sample) <= 0:
            self._end_at_token_limit(sample)
            raise EpisodeOver(sample)
        if self.max_turns and self.episode.turns >= self.max_turns:
            sample.status = "truncated"
            self.episode.ended_by = "turn_limit"
            raise EpisodeOver(sample)

    def next_sampling(
        self, sample: Sample, max_new_tokens: int | None, stop: Sequence[str]
    ) -> Sampling:
        """Return the sampling parameters of the sample's next turn. Raise if it may have none."""
        self._require_next_turn(sample)
        limit = self.sampling.max_new_tokens
        if max_new_tokens is not None:
            limit = min(limit, max_new_tokens)
        extra_stops = [stop] if isinstance(stop, str) else stop
        stops = (*self.sampling.stop, *filter(None, extra_stops))
        return replace(self.sampling, max_new_tokens=limit, stop=stops)

    def start(self, sample: Sample, messages: Messages, tools: Tools | None = None) -> None:
        """Make these messages the prompt of a sample that has no response yet."""
        if sample.response_length:
            raise UserCodeFailed(
                "context.start() is for a sample that has no response yet. Use context.observe()."
            )
        if tools is not None:
            sample.tools = tools
        text = self.template.render_prompt(messages, sample.tools)
        tokens = self._encode(text, self._sampler.context_limit)
        images = self._load_images(messages)
        sample.tokens, sample.images = self._place_images(tokens, images, offset=0)
        messages = with_data_urls(messages, images)
        sample.prompt = list(messages)
        sample.messages = list(messages)

    def add_text(self, sample: Sample, text: str) -> bool:
        """Append masked text, without the chat template.

        Returns False, and appends nothing, if the model would have no room left to continue.
        """
        tokens_left = self.tokens_left(sample)
        tokens = self._encode(text, tokens_left)
        if len(tokens) >= tokens_left:
            self._end_at_token_limit(sample)
            return False
        _append_masked(sample, tokens)
        return True

    def observe(self, sample: Sample, messages: Messages) -> bool:
        """Close the model's turn, append the messages, and open its next turn. All is masked.

        Returns False, and appends nothing, if the model would have no room left to continue.
        """
        tokens_left = self.tokens_left(sample)
        without_images = replace_images(messages, lambda part: {})
        characters = sum(len(str(message)) for message in without_images)
        is_too_long = characters > MAX_CHARS_PER_TOKEN * max(64, tokens_left)
        if is_too_long or self.has_too_many_images(sample, messages):
            self._end_at_token_limit(sample)
            return False

        # The template's text starts with the token that ends a turn. The model may have sampled it.
        text = self.template.between_turns(messages)
        stop_token_ids = self.sampling.stop_token_ids
        last_token_text = self.tokenizer.decode(sample.tokens[-1:])
        has_stopped = sample.tokens[-1] in stop_token_ids
        has_template_stop = has_stopped and text.lstrip().startswith(last_token_text)
        if has_template_stop:
            text = text.lstrip().removeprefix(last_token_text)

        tokens = self.template.encode_between_turns(text)

        # In GLM the token that ends a turn also says who speaks next, and the model may have
        # chosen another speaker.
        has_other_stop = has_stopped and not has_template_stop and sample.response_length > 0
        replaces_stop = has_other_stop and bool(tokens) and tokens[0] in stop_token_ids

        images = self._load_images(messages)
        offset = len(sample.tokens) - 1 if replaces_stop else len(sample.tokens)
        tokens, placed_images = self._place_images(tokens, images, offset)
        if len(tokens) >= tokens_left:
            self._end_at_token_limit(sample)
            return False

        if replaces_stop:
            sample.drop_last_token()
            self.episode.replaced_stops += 1
        _append_masked(sample, tokens)
        sample.images += placed_images
        sample.messages = [*sample.messages, *with_data_urls(messages, images)]
        return True

    def has_too_many_images(self, sample: Sample, messages: Messages) -> bool:
        reader = self.template.images
        count = len(sample.images) + len(image_sources(messages))
        return reader is not None and count > reader.settings.max_images_per_sample

    def _load_images(self, messages: Messages) -> list[Image]:
        reader = self.template.images
        return load_images(messages, reader.settings, Path()) if reader else []

    def _place_images(
        self, tokens: list[int], images: list[Image], offset: int
    ) -> tuple[list[int], PlacedImages]:
        reader = self.template.images
        if not reader or not images:
            return tokens, ()
        return reader.place(tokens, images, offset)

    def _encode(self, text: str, tokens_left: int) -> list[int]:
        max_characters = max(1, tokens_left) * MAX_CHARS_PER_TOKEN
        return self.template.encode(text[:max_characters])

    def _end_at_token_limit(self, sample: Sample) -> None:
        sample.status = "truncated"
        self.episode.ended_by = "token_limit"


def _append_masked(sample: Sample, tokens: list[int]) -> None:
    """Append tokens that are not trained. The audit sets their weight versions later."""
    sample.append(tokens, [0.0] * len(tokens), weight_version=0, trained=False)
