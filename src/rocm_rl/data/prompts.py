"""Prompts: rows turned into tokens, and the order in which they are used."""

import contextlib
import hashlib
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import compress, islice
from pathlib import Path
from typing import Any, Literal

from rocm_rl.config.settings import Data
from rocm_rl.data.chat import CannotRender, ChatTemplate, Messages, Tools
from rocm_rl.data.conversations import Conversations
from rocm_rl.data.fields import (
    conversation_of,
    is_blank,
    label_of,
    messages_of,
    metadata_of,
    prompt_keys,
    stored_label,
    tools_of,
)
from rocm_rl.data.lengths import LengthCheck
from rocm_rl.data.rows import Row, read_rows, reread_row
from rocm_rl.errors import UsageError

BATCH = 1024  # rows that are checked together


@dataclass(frozen=True)
class Prompt:
    prompt: Messages | str
    label: Any
    metadata: dict[str, Any]
    tokens: list[int]
    row: dict[str, Any] = field(compare=False)  # as the file has it
    tools: Tools = field(default_factory=list)
    stored_label: Any = field(default=None, compare=False)  # a number stays a number
    loss_mask: list[int] | None = None  # of a conversation's tokens


@dataclass(frozen=True)
class Reading:
    """What a job asks of its rows."""

    needs_label: bool = True  # a built-in rule reads it
    # Who else may make the prompt's tokens: a plug-in from the messages, or an environment from any fields.
    opened_by: Literal["plug-in", "env"] | None = None
    prefix: str = ""
    tools: Tools = field(default_factory=list)  # the job's, which every prompt shows in place of its row's
    metadata: dict[str, Any] = field(default_factory=dict)  # it wins over the row's
    conversations: bool = False  # the rows hold the assistant's turns too, or else their labels are its answers
    stops: tuple[int, ...] = ()  # the tokens that end those turns

    def header_keys(self, data: Data) -> tuple[str, ...]:
        """The columns by which a table's header is known."""
        return () if self.opened_by == "env" and not data.input_key else prompt_keys(data.input_key)


def split_slice(name: str) -> tuple[str, slice]:
    """`FILE@[a:b]` names rows as a Python slice does."""
    match = re.fullmatch(r"(.+)@\[\s*(-?\d*)\s*:\s*(-?\d*)\s*\]", name)
    if not match:
        return name, slice(None)
    return match[1], slice(*(int(end) if end.strip("-") else None for end in match.groups()[1:]))


class Prompts:
    """Every row is checked at the start, and tokenised when it is used.

    Rows whose prompt is over `max_tokens`, or whose label a rule needs and is blank, are left out and counted.
    """

    def __init__(
        self,
        path: Path,
        data: Data,
        tokenizer: Any,
        max_tokens: int,
        reading: Reading | None = None,
        rows: slice = slice(None),
    ) -> None:
        self.path = path
        self.data = data
        self.template = ChatTemplate(tokenizer, data)
        self.reading = reading or Reading()
        self.conversations = Conversations(self.template, self.reading.stops)
        if data.apply_chat_template and not self.template.source:
            raise UsageError("--apply-chat-template: the model's tokenizer has no chat template.")
        self.too_long = 0
        self._digests = {"prompts": hashlib.sha256(), "labels": hashlib.sha256()}
        by_blankness: dict[bool, list[Row | tuple[int, int]]] = {False: [], True: []}
        lengths = LengthCheck(self.template, max_tokens)
        every = read_rows(path, self.reading.header_keys(data), rows)
        while batch := list(islice(every, BATCH)):
            for row in self._short_enough(batch, lengths):
                label = label_of(row, data.label_key, self.reading.needs_label)
                self._digests["labels"].update(ascii(label).encode())
                by_blankness[is_blank(label) and self.reading.needs_label].append(self._kept_form(row))
        self._rows = by_blankness[False] or by_blankness[True]  # if all are blank, a warning says so
        self.without_label = len(by_blankness[True]) if by_blankness[False] else 0
        if not self._rows:
            raise UsageError(f"All {self.too_long} prompts of {path} have more than {max_tokens} tokens.")
        self._get = lru_cache(data.streaming_buffer_size)(self._prompt)

    def _kept_form(self, row: Row) -> Row | tuple[int, int]:
        """Only plain JSONL can be read again from the middle."""
        if self.data.use_streaming_dataset and row.offset is not None and isinstance(row.place, int):
            return row.offset, row.place
        return row

    def row(self, index: int) -> Row:
        kept = self._rows[index]
        return kept if isinstance(kept, Row) else reread_row(self.path, *kept)

    @property
    def digests(self) -> dict[str, str]:
        """Of the prompts and of the labels, whatever the file's name and format."""
        return {name: digest.hexdigest() for name, digest in self._digests.items()}

    def _tools(self, row: Row) -> Tools:
        return self.reading.tools or tools_of(row, self.data.tool_key)

    def _content(self, row: Row) -> tuple[Messages | str, bool]:
        """The prompt as a reward function sees it, and whether we make its tokens, and not the user's code."""
        if self.reading.opened_by == "env":
            with contextlib.suppress(UsageError):
                return messages_of(row, self.data.input_key), False
            return [], False
        messages = messages_of(row, self.data.input_key)
        if not messages[-1]["content"].startswith(self.reading.prefix):
            messages[-1]["content"] = self.reading.prefix + messages[-1]["content"]
        if self.reading.conversations:
            return conversation_of(row, messages, self.data.label_key), True
        if self.data.apply_chat_template:
            return messages, True
        if self.reading.opened_by and not isinstance(row.get(*prompt_keys(self.data.input_key)), str):
            return messages, False
        if len(messages) > 1:
            raise row.error("a prompt of several messages needs --apply-chat-template")
        return messages[0]["content"], True

    def _short_enough(self, batch: list[Row], lengths: LengthCheck) -> Iterator[Row]:
        contents = list(map(self._content, batch))
        doubtful = {}
        for place, (row, (prompt, is_ours)) in enumerate(zip(batch, contents, strict=True)):
            try:
                if is_ours and (text := lengths.text_to_count(prompt, self._tools(row))):
                    doubtful[place] = text
            except CannotRender as error:
                raise row.error(str(error)) from None
        prompts = [(contents[place][0], self._tools(batch[place])) for place in doubtful]
        verdicts = lengths.too_long(prompts, list(doubtful.values()), not self.data.apply_chat_template)
        too_long = set(compress(doubtful, verdicts))
        self.too_long += len(too_long)
        for place, (row, (prompt, _)) in enumerate(zip(batch, contents, strict=True)):
            if place not in too_long:
                content = row.fields if self.reading.opened_by == "env" else prompt
                self._digests["prompts"].update(ascii(content).encode())
                yield row

    def _tokens(self, prompt: Messages | str, row: Row) -> list[int]:
        if isinstance(prompt, str):
            return self.template.encode(prompt, add_special_tokens=True)
        try:
            return self.template.encode(self.template.opening(prompt, self._tools(row)))
        except CannotRender as error:
            raise row.error(str(error)) from None

    def _prompt(self, index: int) -> Prompt:
        row = self.row(index)
        prompt, is_ours = self._content(row)
        mask = None
        if self.reading.conversations and not isinstance(prompt, str):
            tokens, mask = self.conversations.encode(prompt, self._tools(row))
        else:
            tokens = self._tokens(prompt, row) if is_ours else []
        metadata = metadata_of(row, self.data.metadata_key)
        if self.reading.metadata:
            metadata = (metadata if isinstance(metadata, dict) else {}) | self.reading.metadata
        label = label_of(row, self.data.label_key, self.reading.needs_label)
        stored = stored_label(row, self.data.label_key)
        return Prompt(prompt, label, metadata, tokens, row.fields, self._tools(row), stored, mask)

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, start: int, count: int, seed: int | None = None) -> list[Prompt]:
        """Positions count on across epochs, so one number is the whole state of a run's data."""
        places = (divmod(position, len(self)) for position in range(start, start + count))
        return [self._get(index if seed is None else _order(len(self), seed, epoch)[index]) for epoch, index in places]


@lru_cache(2)
def _order(size: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed}/{epoch}").sample(range(size), size)
