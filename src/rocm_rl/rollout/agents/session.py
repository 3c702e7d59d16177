"""One episode of an agent that sends its whole history with each request.

The session keeps the tokens behind that history. A history that continues from a sample's last
reply extends that sample. One that continues from an earlier reply, or from none, starts another
sample of the episode. The turns that the two share are in its prompt, and are not trained again.
"""

import json
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from rocm_rl.models.vision.image import images_before
from rocm_rl.rollout.agents.chat import ChatReply, ChatRequest
from rocm_rl.rollout.agents.constrained import MAX_TRAINED_REJECTIONS
from rocm_rl.rollout.agents.context import THINK_END, Context
from rocm_rl.rollout.agents.endpoint import RequestRefused, RunningRequests
from rocm_rl.rollout.agents.grammar import Grammars
from rocm_rl.rollout.agents.reply import generate_reply
from rocm_rl.rollout.agents.tool_calls import ToolCallParser
from rocm_rl.rollout.data.image_parts import image_sources, is_data_url
from rocm_rl.rollout.data.messages import (
    CannotRender,
    Message,
    Messages,
    Tools,
    arguments_of,
    text_of,
)
from rocm_rl.rollout.sample import MAX_SAMPLES_PER_EPISODE, Sample

RECENT_HISTORIES = 8  # how many a request can continue without their messages being read again


@dataclass
class _ReplyEnd:
    """The position in a sample at which one of the model's replies ends."""

    sample: Sample
    length: int
    last_token: int  # a later turn may have replaced it in the sample
    is_continued: bool = False  # the sample has more tokens after it


@dataclass(frozen=True, eq=False)
class _History:
    """The messages of a request, with a hash of each of their prefixes."""

    messages: Messages
    hashes: list[int]  # `hashes[n]` covers the tools and the first n messages


def _extend_hash(history_hash: int, message: Message) -> int:
    """Return the hash of a history with one more message.

    Clients drop reasoning, ids and spaces, and reformat JSON, so the hash ignores all those.
    """
    text = text_of(message.get("content"))
    if message["role"] == "assistant":
        text = text.rpartition(THINK_END)[2]
    calls = []
    for call in message.get("tool_calls") or []:
        name = call.get("function", call).get("name")
        calls.append((name, arguments_of(call)))
    calls_text = json.dumps(calls, sort_keys=True)
    return hash((history_hash, message["role"], text.strip(), calls_text, *_data_urls([message])))


def _data_urls(messages: Messages) -> list[str]:
    """Return the messages' images. A request may not name a file of ours, or a remote URL."""
    sources = image_sources(messages)
    if not all(map(is_data_url, sources)):
        raise CannotRender("an image in a request must be a data URL")
    return sources


@contextmanager
def _refusing_unusable_messages() -> Iterator[None]:
    try:
        yield
    except CannotRender as error:
        raise RequestRefused(f"The messages cannot be used: {error}.") from None


class Session:
    """Maps the chat requests of one episode to samples, and generates the replies."""

    def __init__(
        self, initial: Sample, context: Context, parser: ToolCallParser, grammars: Grammars
    ) -> None:
        """Each sample of the session is a copy of `initial`, which has the data's fields."""
        self.requests = RunningRequests()
        self.stored_histories: dict[str, Messages] = {}  # for clients that send only an id
        self._initial = initial
        self._context = context
        self._parser = parser
        self._grammars = grammars
        self._requested_turns = 0
        self._started_samples = 0
        self._replied: list[Sample] = []  # the one with the latest reply is last
        # Each rejected token (see constrained.py), and the sample whose turn it interrupted.
        self._rejections: dict[Sample, Sample] = {}
        self._reply_ends: dict[int, _ReplyEnd] = {}  # by the hash of the history up to the reply
        self._histories: deque[_History] = deque(maxlen=RECENT_HISTORIES)  # the newest is first

    @property
    def samples(self) -> list[Sample]:
        """Return the episode's samples. The last one is graded."""
        rejections = [rejected for rejected in self._rejections if not self._is_too_old(rejected)]
        return rejections + self._replied

    def _is_too_old(self, rejected: Sample) -> bool:
        """Return whether the accepted tokens of its time are masked. It must share their fate."""
        if not self._context.masks_older_tokens:
            return False
        interrupted = self._rejections[rejected]
        newest_version = interrupted.trained(interrupted.weight_versions).max(initial=0)
        return bool(rejected.weight_versions[0] < newest_version)

    async def reply(self, request: ChatRequest) -> ChatReply:
        """Generate the model's next message after the request's history."""
        grammar = None
        if request.is_constrained:
            grammar = await self._grammars.for_request(request, self._context)
        if self._requested_turns == self._context.max_turns:
            raise self._end_at_turn_limit(
                f"The episode has had its {self._requested_turns} turns (--max-turns)."
            )
        with _refusing_unusable_messages():
            hashes = self._hash_prefixes(request.messages, request.tools)
            sample = self._sample_for(request.messages, request.tools, hashes)
        self._requested_turns += 1

        max_rejections = self._reserve_rejections() if grammar else 0
        reply, rejections = await generate_reply(
            sample, request, self._context, self._parser, grammar, max_rejections
        )
        self._started_samples -= max_rejections - len(rejections)
        for rejected in rejections:
            self._rejections[self._as_episode_sample(rejected, request)] = sample

        reply_end = _ReplyEnd(sample, length=len(sample.tokens), last_token=sample.tokens[-1])
        self._reply_ends[_extend_hash(hashes[-1], reply.message)] = reply_end
        if sample in self._replied:
            self._replied.remove(sample)
        self._replied.append(sample)
        return reply

    def count_tokens(self, request: ChatRequest) -> int:
        """Return the length of the request's history as a new prompt."""
        sample = Sample()
        with _refusing_unusable_messages():
            _data_urls(request.messages)  # only to check them
            self._context.start(sample, request.messages, request.tools)
        return len(sample.tokens)

    def _reserve_rejections(self) -> int:
        """Return how many rejected tokens a turn may train. Half the samples stay for histories."""
        if self._started_samples > MAX_SAMPLES_PER_EPISODE // 2:
            return 0
        self._started_samples += MAX_TRAINED_REJECTIONS
        return MAX_TRAINED_REJECTIONS

    def _as_episode_sample(self, rejected: Sample, request: ChatRequest) -> Sample:
        sample = replace(
            self._initial,
            tokens=rejected.prompt_tokens,
            images=rejected.images,
            prompt=request.messages,
            messages=request.messages,
            tools=request.tools,
            is_rejected_token=True,
        )
        sample.extend(rejected)
        return sample

    def count_seen(self, messages: list[Any]) -> int:
        """Return how many of the first messages an earlier request had. They need no new check."""
        history = self._earlier_history(messages)
        return len(history.messages) if history else 0

    def _earlier_history(self, messages: list[Any]) -> _History | None:
        """Return the latest of the recent requests that these messages start with."""
        for history in self._histories:
            if messages[: len(history.messages)] == history.messages:
                return history
        return None

    def _hash_prefixes(self, messages: Messages, tools: Tools) -> list[int]:
        """Return the hash of each prefix of the history. Only the new messages are read."""
        tools_hash = hash(json.dumps(tools, sort_keys=True))
        hashes = [tools_hash]
        history = self._earlier_history(messages)
        if history and history.hashes[0] == tools_hash:
            hashes = list(history.hashes)
            self._histories.remove(history)
        for message in messages[len(hashes) - 1 :]:
            hashes.append(_extend_hash(hashes[-1], message))
        self._histories.appendleft(_History(messages, hashes))
        return hashes

    def _sample_for(self, messages: Messages, tools: Tools, hashes: list[int]) -> Sample:
        """Return a sample whose tokens hold this history, ready for the model's next turn."""
        known_count = self._count_known(hashes)
        if not known_count:
            sample = self._new_sample()
            self._context.start(sample, messages, tools)
            if self._context.tokens_left(sample) <= 0:
                raise self._end_at_token_limit()
            return sample

        reply_end = self._reply_ends[hashes[known_count]]
        sample = reply_end.sample
        if reply_end.is_continued:  # so the history branches here
            sample = self._new_sample(
                tokens=[*sample.tokens[: reply_end.length - 1], reply_end.last_token],
                images=images_before(sample.images, reply_end.length),
                prompt=sample.prompt,
                messages=messages[:known_count],
                tools=tools,
            )
        new_messages = messages[known_count:]
        if not self._context.observe(sample, new_messages):
            if self._context.has_too_many_images(sample, new_messages):
                raise self._end_at_token_limit("--max-images-per-sample")
            raise self._end_at_token_limit()
        reply_end.is_continued = True
        return sample

    def _count_known(self, hashes: list[int]) -> int:
        """Return the number of messages up to the last of this session's replies in a history."""
        for count in reversed(range(len(hashes))):
            if hashes[count] in self._reply_ends:
                return count
        return 0

    def _new_sample(self, **fields: Any) -> Sample:
        if self._started_samples >= MAX_SAMPLES_PER_EPISODE:
            raise self._end_at_turn_limit(
                f"The history has diverged {MAX_SAMPLES_PER_EPISODE} times, which is the limit."
            )
        self._started_samples += 1
        return replace(self._initial, **fields)

    def _end_at_turn_limit(self, message: str) -> RequestRefused:
        self._context.episode.ended_by = "turn_limit"
        return RequestRefused(message, code="turn_limit")

    def _end_at_token_limit(self, flag: str = "--rollout-max-context-len") -> RequestRefused:
        self._context.episode.ended_by = "token_limit"
        message = f"The episode has reached {flag}."
        return RequestRefused(message, code="context_length_exceeded")
