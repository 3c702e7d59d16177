"""Prompts: rows turned into tokens, and the order in which they are used."""

import contextlib
import json
import random
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from rocm_rl.config.settings import Data
from rocm_rl.data.chat import CannotRender, ChatTemplate, Messages, Tools, text_of
from rocm_rl.data.rows import Row, read_rows, reread_row
from rocm_rl.errors import UsageError

ROLES = ("system", "developer", "user", "assistant", "tool", "observation")
VERL_LABEL = "reward_model.ground_truth"


@dataclass(frozen=True)
class Prompt:
    prompt: Messages | str
    label: Any
    metadata: dict[str, Any]
    tokens: list[int]
    row: dict[str, Any] = field(compare=False)  # as the file has it
    tools: Tools = field(default_factory=list)
    stored_label: Any = field(default=None, compare=False)  # a number stays a number


@dataclass(frozen=True)
class Reading:
    """What a job asks of its rows."""

    needs_label: bool = True  # a built-in rule reads it
    # Who else may make the prompt's tokens: a plug-in from the messages, or an environment from any fields.
    opened_by: Literal["plug-in", "env"] | None = None
    prefix: str = ""
    tools: Tools = field(default_factory=list)  # the job's, which every prompt shows in place of its row's
    metadata: dict[str, Any] = field(default_factory=dict)  # it wins over the row's

    def header_keys(self, data: Data) -> tuple[str, ...]:
        """The columns by which a table's header is known."""
        return () if self.opened_by == "env" and not data.input_key else prompt_keys(data.input_key)


def prompt_keys(input_key: str | None) -> tuple[str, ...]:
    return (input_key,) if input_key else ("input", "prompt")


def _from_json_text(value: Any) -> Any:
    """A table's cell holds text."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def messages_of(row: Row, input_key: str | None) -> Messages:
    value = row.get(*prompt_keys(input_key))
    if isinstance(value, str) and re.match(r'\s*\[\s*\{\s*"(?i:role|content)"\s*:', value):
        value = _from_json_text(value)
    messages = [{"role": "user", "content": value}] if isinstance(value, str) else value
    if not isinstance(messages, list) or not messages or not all(isinstance(one, dict) for one in messages):
        raise row.error("the prompt must be text, or a list of messages")
    messages = [{key.lower(): item for key, item in message.items()} for message in messages]
    for message in messages:
        if isinstance(message.get("content"), list) or message.get("tool_calls"):
            with contextlib.suppress(CannotRender):
                message["content"] = text_of(message.get("content"))
    if not all(isinstance(message.get(key), str) for message in messages for key in ("role", "content")):
        raise row.error("each message needs a `role` and a `content`, both text")
    if not any(message["content"].strip() for message in messages):
        raise row.error("the prompt is empty")
    roles = [message.pop("role").strip().lower() for message in messages]
    if unknown := [role for role in roles if role not in ROLES]:  # a chat template may drop such a message silently
        raise row.error(f"the role {unknown[0]!r} is none of {', '.join(ROLES)}")
    return [{"role": role, **message} for role, message in zip(roles, messages, strict=True)]


def stored_label(row: Row, label_key: str | None) -> Any:
    return row.get(label_key or "label") if label_key or row.find("label") else None


def label_of(row: Row, label_key: str | None, required: bool = True) -> Any:
    """A number becomes text. A built-in rule, for which it is `required`, takes text or a list of right answers."""
    key = label_key or "label"
    verl = row.fields.get("reward_model")
    if required and not (label_key or row.find(key)) and isinstance(verl, dict) and "ground_truth" in verl:
        raise row.error(f"no field 'label'. The labels seem to be under --label-key {VERL_LABEL}")
    value = row.get(key) if required else stored_label(row, label_key)
    if not required and (value is None or isinstance(value, list | dict | bool)):
        return "" if value is None else value
    if isinstance(value, list) and value:
        for item in value:
            row.as_text(item, f"each item of {key!r}")
        return value
    label = row.text(key)
    if required and not label.strip():
        raise row.error("the label is empty")
    return label


def metadata_of(row: Row, key: str) -> Any:
    name = row.find(key)
    value = row.fields[name] if name else None
    parsed = _from_json_text(value)
    return (parsed if isinstance(parsed, dict) else value) or {}


def tools_of(row: Row, key: str) -> Tools:
    name = row.find(key)
    tools = _from_json_text(row.fields[name]) if name else None
    if isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools):
        return tools
    if tools and key != "tools":  # a field that only happens to have the default name is left alone
        raise row.error(f"{key!r} must be a list of tools' schemas")
    return []


def split_slice(name: str) -> tuple[str, slice]:
    """`FILE@[a:b]` names rows as a Python slice does."""
    match = re.fullmatch(r"(.+)@\[\s*(-?\d*)\s*:\s*(-?\d*)\s*\]", name)
    if not match:
        return name, slice(None)
    return match[1], slice(*(int(end) if end.strip("-") else None for end in match.groups()[1:]))


class Prompts:
    """Every row is checked at the start. Prompts over `max_tokens` are left out and counted."""

    def __init__(
        self,
        path: Path,
        data: Data,
        tokenizer: Any,
        max_tokens: int,
        reading: Reading | None = None,
        rows: slice = slice(None),
    ) -> None:
        self.data = data
        self.template = ChatTemplate(tokenizer, data)
        self.reading = reading or Reading()
        if data.apply_chat_template and not self.template.source:
            raise UsageError("--apply-chat-template: the model's tokenizer has no chat template.")
        self.too_long = 0
        self._places: list[tuple[int, int]] = []
        kept: list[Prompt] = []
        streams = data.use_streaming_dataset
        for row in read_rows(path, self.reading.header_keys(data), rows):
            streams = streams and row.offset is not None  # only plain JSONL can be read again from the middle
            prompt = self._prompt(row)
            if len(prompt.tokens) > max_tokens:
                self.too_long += 1
                continue
            self._places.append((row.offset or 0, row.line))
            if not streams:
                kept.append(prompt)
        if not self._places:
            raise UsageError(f"All {self.too_long} prompts of {path} have more than {max_tokens} tokens.")

        @lru_cache(data.streaming_buffer_size)
        def reread(index: int) -> Prompt:
            return self._prompt(reread_row(path, *self._places[index]))

        self._get: Callable[[int], Prompt] = reread if streams else kept.__getitem__

    def _rendered(self, row: Row, tools: Tools) -> tuple[Messages | str, list[int]]:
        """The prompt as a reward function sees it, and its tokens."""
        if self.reading.opened_by == "env":
            with contextlib.suppress(UsageError):
                return messages_of(row, self.data.input_key), []
            return [], []
        messages = messages_of(row, self.data.input_key)
        if not messages[-1]["content"].startswith(self.reading.prefix):
            messages[-1]["content"] = self.reading.prefix + messages[-1]["content"]
        if self.data.apply_chat_template:
            try:
                return messages, self.template.encode(self.template.opening(messages, tools))
            except CannotRender as error:
                raise row.error(str(error)) from None
        if self.reading.opened_by and not isinstance(row.get(*prompt_keys(self.data.input_key)), str):
            return messages, []
        if len(messages) > 1:
            raise row.error("a prompt of several messages needs --apply-chat-template")
        return messages[0]["content"], self.template.tokenizer(messages[0]["content"])["input_ids"]

    def _prompt(self, row: Row) -> Prompt:
        tools = self.reading.tools or tools_of(row, self.data.tool_key)
        prompt, tokens = self._rendered(row, tools)
        metadata = metadata_of(row, self.data.metadata_key)
        if self.reading.metadata:
            metadata = (metadata if isinstance(metadata, dict) else {}) | self.reading.metadata
        label = label_of(row, self.data.label_key, self.reading.needs_label)
        return Prompt(prompt, label, metadata, tokens, row.fields, tools, stored_label(row, self.data.label_key))

    def __len__(self) -> int:
        return len(self._places)

    def take(self, start: int, count: int, seed: int | None = None) -> list[Prompt]:
        """Positions count on across epochs, so one number is the whole state of a run's data."""
        places = (divmod(position, len(self)) for position in range(start, start + count))
        return [self._get(index if seed is None else _order(len(self), seed, epoch)[index]) for epoch, index in places]


@lru_cache(2)
def _order(size: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed}/{epoch}").sample(range(size), size)
