"""A job's data set: which rows of a file it keeps, and the order in which they are used."""

import hashlib
import random
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import compress, islice
from pathlib import Path
from typing import Any, NamedTuple, get_args

from rocm_rl.config.errors import UsageError
from rocm_rl.config.settings import DataSettings, RuleName
from rocm_rl.models.vision.image import images_key
from rocm_rl.rollout.data import fields
from rocm_rl.rollout.data.chat import ChatTemplate
from rocm_rl.rollout.data.image_parts import replace_images
from rocm_rl.rollout.data.lengths import LengthCheck
from rocm_rl.rollout.data.prompts import (
    Prompt,
    PromptMaker,
    ReadOptions,
    RowContent,
    naming_row_in_errors,
)
from rocm_rl.rollout.data.rows import Row, read_rows, reread_row

CHECK_BATCH_SIZE = 1024  # rows whose lengths are checked together
MAX_CACHED_IMAGE_PROMPTS = 64  # each holds its images' files


class _RowAddress(NamedTuple):
    """Where a streamed row is in its file."""

    offset: int
    line_number: int


def split_slice(name: str) -> tuple[str, slice]:
    """Split `FILE@[a:b]` into the file and a Python slice of its rows."""
    match = re.fullmatch(r"(.+)@\[\s*(-?\d*)\s*:\s*(-?\d*)\s*\]", name)
    if not match:
        return name, slice(None)
    file, start, stop = match.groups()
    return file, slice(_slice_bound(start), _slice_bound(stop))


def _slice_bound(text: str) -> int | None:
    return int(text) if text.strip("-") else None


@lru_cache(2)
def row_order(size: int, seed: int, epoch: int) -> list[int]:
    """Return the rows of a shuffled epoch, in the order in which they are taken."""
    return random.Random(f"{seed}/{epoch}").sample(range(size), size)


class PromptDataset:
    """A data set. Every row is checked at the start, and tokenised when it is used.

    Rows are skipped and counted if the prompt has more than `max_tokens` tokens (`too_long`), or if
    a rule needs the label and it is blank (`without_label`).
    """

    def __init__(
        self,
        path: Path,
        data: DataSettings,
        tokenizer: Any,
        max_tokens: int,
        reading: ReadOptions | None = None,
        rows: slice = slice(None),
    ) -> None:
        self.path = path
        self.data = data
        self.reading = reading or ReadOptions()
        self.template = ChatTemplate(tokenizer, data, self.reading.images)
        if data.apply_chat_template and not self.template.source:
            raise UsageError("--apply-chat-template: the model's tokenizer has no chat template.")
        self._maker = PromptMaker(path.parent, data, self.template, self.reading)
        self._lengths = LengthCheck(self.template, max_tokens)

        self.too_long = 0
        self.without_label = 0
        self._turn_end_tokens: set[int] = set()
        self._prompt_digest = hashlib.sha256()
        self._label_digest = hashlib.sha256()
        self._rows = self._load(read_rows(path, self.reading.header_keys(data), rows))
        if not self._rows:
            raise UsageError(
                f"All {self.too_long} prompts of {path} have more than {max_tokens} tokens."
            )
        cache_size = data.streaming_buffer_size
        if self.reading.images:
            cache_size = min(cache_size, MAX_CACHED_IMAGE_PROMPTS)
        self._cached_prompt = lru_cache(cache_size)(self._make_prompt)

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, start: int, count: int, seed: int | None = None) -> list[Prompt]:
        """Return `count` prompts from position `start` on. A `seed` shuffles each epoch.

        Positions count on across epochs, so one number is the whole state of a run's data.
        """
        positions = range(start, start + count)
        return [self._cached_prompt(self.row_index(position, seed)) for position in positions]

    def _make_prompt(self, index: int) -> Prompt:
        return self._maker.prompt(self.row(index))

    def row_index(self, position: int, seed: int | None) -> int:
        """Return which row stands at a position. A `seed` shuffles each epoch."""
        epoch, index = divmod(position, len(self))
        if seed is None:
            return index
        return row_order(len(self), seed, epoch)[index]

    def row(self, index: int) -> Row:
        row = self._rows[index]
        if isinstance(row, _RowAddress):
            return reread_row(self.path, row.offset, row.line_number)
        return row

    @property
    def digests(self) -> dict[str, str]:
        """Return hashes of the prompts and of the labels, whatever the file's name and format."""
        return {
            "prompts": self._prompt_digest.hexdigest(),
            "labels": self._label_digest.hexdigest(),
        }

    @property
    def turn_end_tokens(self) -> tuple[int, ...]:
        """Return the tokens that end SFT's trained turns. The trained model must stop at them."""
        return tuple(sorted(self._turn_end_tokens))

    # Checking every row at the start

    def _load(self, rows: Iterator[Row]) -> list[Row | _RowAddress]:
        labelled = []
        blank = []
        for row in self._skip_long_rows(rows):
            label = fields.label_of(row, self.data.label_key, self.reading.needs_label)
            self._check_rule_in_metadata(row)
            self._label_digest.update(ascii(label).encode())
            if self.reading.needs_label and fields.is_blank(label):
                blank.append(self._row_or_address(row))
            else:
                labelled.append(self._row_or_address(row))
        if not labelled:
            return blank  # a warning then says that all labels are blank
        self.without_label = len(blank)
        return labelled

    def _row_or_address(self, row: Row) -> Row | _RowAddress:
        """Return what is kept in memory. Only plain JSONL can be read again from the middle."""
        if not self.data.use_streaming_dataset:
            return row
        if row.offset is None or not isinstance(row.place, int):
            return row
        return _RowAddress(row.offset, row.place)

    def _check_rule_in_metadata(self, row: Row) -> None:
        metadata = fields.metadata_of(row, self.data.metadata_key)
        rule = metadata.get("rm_type") if isinstance(metadata, dict) else None
        is_used = self.reading.needs_label and "rm_type" not in self.reading.metadata
        if is_used and rule and rule not in get_args(RuleName):
            rules = ", ".join(get_args(RuleName))
            raise row.error(f"its metadata.rm_type is {rule!r}. The rules are {rules}")

    def _skip_long_rows(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Yield the rows that are short enough, and add their prompts to the digest."""
        while batch := list(islice(rows, CHECK_BATCH_SIZE)):
            contents = [self._maker.content(row) for row in batch]
            if self.reading.conversations:
                long_indices = self._find_long_conversations(batch, contents)
            else:
                long_indices = self._find_long_prompts(batch, contents)
            image_keys = {}
            for index, (length, key) in self._check_images(batch, contents).items():
                image_keys[index] = key
                if length > self._lengths.max_tokens:
                    long_indices.add(index)
            self.too_long += len(long_indices)

            for index, row in enumerate(batch):
                if index in long_indices:
                    continue
                hashed: Any = contents[index].prompt
                if self.reading.tokenized_by == "env":
                    hashed = row.fields
                elif index in image_keys:  # an image counts by its content, wherever its file is
                    hashed = (replace_images(hashed, lambda part: {}), image_keys[index])
                self._prompt_digest.update(ascii(hashed).encode())
                yield row

    def _check_images(
        self, batch: list[Row], contents: list[RowContent]
    ) -> dict[int, tuple[int, str]]:
        """Decode every image. Return the length and the images' key of each row that has any."""

        def check(index: int) -> tuple[int, str]:
            prompt = contents[index].prompt
            encoded = self._maker.encode_with_images(batch[index], prompt, decodes=True)
            return len(encoded.tokens), images_key(encoded.images)

        indices = [
            index
            for index, content in enumerate(contents)
            if content.needs_tokens and content.has_images
        ]
        with ThreadPoolExecutor() as threads:  # Pillow releases the GIL
            return dict(zip(indices, threads.map(check, indices), strict=True))

    def _find_long_prompts(self, batch: list[Row], contents: list[RowContent]) -> set[int]:
        indices = []
        prompts = []
        texts = []
        for index, (row, content) in enumerate(zip(batch, contents, strict=True)):
            tools = self._maker.tools(row)
            if not content.needs_tokens or content.has_images:
                continue
            with naming_row_in_errors(row):
                text = self._lengths.text_to_count(content.prompt, tools)
            if text:
                indices.append(index)
                prompts.append((content.prompt, tools))
                texts.append(text)
        return set(compress(indices, self._lengths.too_long(prompts, texts)))

    def _find_long_conversations(self, batch: list[Row], contents: list[RowContent]) -> set[int]:
        """Return the long ones' indices, and note the tokens that end the others' trained turns."""
        conversations = []
        for row, content in zip(batch, contents, strict=True):
            assert not isinstance(content.prompt, str)
            with naming_row_in_errors(row):
                conversations.append(
                    self._maker.encoder.render(content.prompt, self._maker.tools(row))
                )

        long_indices = set()
        for index, is_too_long in enumerate(self._lengths.conversations_too_long(conversations)):
            if is_too_long:
                long_indices.add(index)
            else:
                turns = conversations[index].turns
                self._turn_end_tokens.update(turn.end_token for turn in turns if turn.is_trained)
        return long_indices
