"""Prompts: rows turned into tokens, and the order in which they are used."""

import contextlib
import json
import random
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from rocm_rl.config.settings import Data
from rocm_rl.data.rows import Row, read_rows, reread_row
from rocm_rl.errors import UsageError

Messages = list[dict[str, Any]]
ROLES = ("system", "developer", "user", "assistant", "tool", "observation")


@dataclass(frozen=True)
class Prompt:
    prompt: Messages | str
    label: str
    metadata: dict[str, Any]
    tokens: list[int]
    row: dict[str, Any] = field(compare=False)  # as the file has it


def prompt_keys(input_key: str | None) -> tuple[str, ...]:
    return (input_key,) if input_key else ("input", "prompt")


def messages_of(row: Row, input_key: str | None) -> Messages:
    value = row.get(*prompt_keys(input_key))
    if isinstance(value, str) and re.match(r'\s*\[\s*\{\s*"(?i:role|content)"\s*:', value):  # a table's cell holds text
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    messages = [{"role": "user", "content": value}] if isinstance(value, str) else value
    if not isinstance(messages, list) or not messages or not all(isinstance(one, dict) for one in messages):
        raise row.error("the prompt must be text, or a list of messages")
    messages = [{key.lower(): item for key, item in message.items()} for message in messages]
    if not all(isinstance(message.get(key), str) for message in messages for key in ("role", "content")):
        raise row.error("each message needs a `role` and a `content`, both text")
    if not any(message["content"].strip() for message in messages):
        raise row.error("the prompt is empty")
    roles = [message.pop("role").strip().lower() for message in messages]
    if unknown := [role for role in roles if role not in ROLES]:  # a chat template may drop such a message silently
        raise row.error(f"the role {unknown[0]!r} is none of {', '.join(ROLES)}")
    return [{"role": role, **message} for role, message in zip(roles, messages, strict=True)]


def label_of(row: Row, label_key: str | None, required: bool = True) -> str:
    if not (required or label_key or row.find("label")):
        return ""
    label = row.text(label_key or "label")
    if required and not label.strip():
        raise row.error("the label is empty")
    return label


class Prompts:
    """Every row is checked at the start. Prompts over `max_tokens` are left out and counted."""

    def __init__(
        self, path: Path, data: Data, tokenizer: Any, max_tokens: int, needs_label: bool = True, prefix: str = ""
    ) -> None:
        if data.apply_chat_template and not tokenizer.chat_template:
            raise UsageError("--apply-chat-template: the model's tokenizer has no chat template.")
        self.data, self.tokenizer, self.needs_label, self.prefix = data, tokenizer, needs_label, prefix
        self.too_long = 0
        self._places: list[tuple[int, int]] = []
        kept: list[Prompt] = []
        streams = data.use_streaming_dataset
        for row in read_rows(path, prompt_keys(data.input_key)):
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

    def _prompt(self, row: Row) -> Prompt:
        messages = messages_of(row, self.data.input_key)
        if not messages[-1]["content"].startswith(self.prefix):
            messages[-1]["content"] = self.prefix + messages[-1]["content"]
        if self.data.apply_chat_template:
            text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        elif len(messages) == 1:
            text = messages[0]["content"]
        else:
            raise row.error("a prompt of several messages needs --apply-chat-template")
        return Prompt(
            prompt=messages if self.data.apply_chat_template else text,
            label=label_of(row, self.data.label_key, self.needs_label),
            metadata=row.fields.get("metadata") or {},
            tokens=self.tokenizer(text, add_special_tokens=not self.data.apply_chat_template)["input_ids"],
            row=row.fields,
        )

    def __len__(self) -> int:
        return len(self._places)

    def take(self, start: int, count: int, seed: int | None = None) -> list[Prompt]:
        """Positions count on across epochs, so one number is the whole state of a run's data."""
        places = (divmod(position, len(self)) for position in range(start, start + count))
        return [self._get(index if seed is None else _order(len(self), seed, epoch)[index]) for epoch, index in places]


@lru_cache(2)
def _order(size: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed}/{epoch}").sample(range(size), size)
