"""A job's prompts: the rows of a file as tokens, and the order in which they are used."""

import contextlib
import hashlib
import random
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import compress, islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from rocm_rl.config.errors import UsageError
from rocm_rl.config.settings import DataSettings, RuleName
from rocm_rl.models.vision.image import PlacedImages, images_key
from rocm_rl.rollout.data import fields
from rocm_rl.rollout.data.chat import NEEDS_USE_IMAGES, ChatTemplate
from rocm_rl.rollout.data.conversations import ConversationEncoder
from rocm_rl.rollout.data.image_column import with_row_images
from rocm_rl.rollout.data.image_parts import image_sources, replace_images, text_part
from rocm_rl.rollout.data.image_reader import ImageReader, load_images, with_data_urls
from rocm_rl.rollout.data.lengths import LengthCheck
from rocm_rl.rollout.data.messages import CannotRender, Messages, Tools, text_of
from rocm_rl.rollout.data.rows import Row, read_rows, reread_row
from rocm_rl.rollout.data.special_tokens import encode_prompt

CHECK_BATCH_SIZE = 1024  # rows whose lengths are checked together
MAX_CACHED_IMAGE_PROMPTS = 64  # each holds its images' files


@dataclass(frozen=True)
class Prompt:
    """One row, ready for a rollout or for SFT."""

    prompt: Messages | str
    label: Any
    metadata: dict[str, Any]
    tokens: list[int]  # empty if the user's code makes them
    row: dict[str, Any] = field(compare=False)  # as the file has it
    tools: Tools = field(default_factory=list)
    stored_label: Any = field(default=None, compare=False)  # here a number stays a number
    loss_mask: list[int] | None = None  # of a conversation's tokens
    images: PlacedImages = ()


@dataclass(frozen=True)
class ReadOptions:
    """Says how a job wants its rows to be read."""

    # A built-in reward rule reads the label.
    needs_label: bool = True
    # Who else may make the tokens: a plug-in from the messages, or an environment from any fields.
    tokenized_by: Literal["plug-in", "env"] | None = None
    # It is put before the user's last message.
    prefix: str = ""
    # The job's tools, which every prompt shows instead of its row's.
    tools: Tools = field(default_factory=list)
    # It overrides the row's metadata.
    metadata: dict[str, Any] = field(default_factory=dict)
    # For SFT: the rows hold the assistant's turns too, or else their labels are its answers.
    conversations: bool = False
    # The tokens that end those turns.
    stops: tuple[int, ...] = ()
    # None in a job without images.
    images: ImageReader | None = None

    def header_keys(self, data: DataSettings) -> tuple[str, ...]:
        """Return the columns by which a table's header is recognised."""
        if self.tokenized_by == "env" and not data.input_key:
            return ()
        return fields.header_keys(data.input_key)


class _Content(NamedTuple):
    prompt: Messages | str  # as a reward function sees it
    needs_tokens: bool = True  # or else the user's code makes them

    @property
    def has_images(self) -> bool:
        return not isinstance(self.prompt, str) and bool(image_sources(self.prompt))


class _Encoded(NamedTuple):
    prompt: Messages | str
    tokens: list[int]
    loss_mask: list[int] | None = None
    images: PlacedImages = ()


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


@contextlib.contextmanager
def _errors_name(row: Row) -> Iterator[None]:
    """Add the row's file and line to what the chat template refuses."""
    try:
        yield
    except CannotRender as error:
        raise row.error(str(error)) from None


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
        self._encoder = ConversationEncoder(self.template, self.reading.stops)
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
            contents = [self._content(row) for row in batch]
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
        self, batch: list[Row], contents: list[_Content]
    ) -> dict[int, tuple[int, str]]:
        """Decode every image. Return the length and the images' key of each row that has any."""

        def check(index: int) -> tuple[int, str]:
            encoded = self._encode_with_images(batch[index], contents[index].prompt, decodes=True)
            return len(encoded.tokens), images_key(encoded.images)

        indices = [
            index
            for index, content in enumerate(contents)
            if content.needs_tokens and content.has_images
        ]
        with ThreadPoolExecutor() as threads:  # Pillow releases the GIL
            return dict(zip(indices, threads.map(check, indices), strict=True))

    def _find_long_prompts(self, batch: list[Row], contents: list[_Content]) -> set[int]:
        indices = []
        prompts = []
        texts = []
        for index, (row, content) in enumerate(zip(batch, contents, strict=True)):
            tools = self._tools(row)
            if not content.needs_tokens or content.has_images:
                continue
            with _errors_name(row):
                text = self._lengths.text_to_count(content.prompt, tools)
            if text:
                indices.append(index)
                prompts.append((content.prompt, tools))
                texts.append(text)
        return set(compress(indices, self._lengths.too_long(prompts, texts)))

    def _find_long_conversations(self, batch: list[Row], contents: list[_Content]) -> set[int]:
        """Return the long ones' indices, and note the tokens that end the others' trained turns."""
        conversations = []
        for row, content in zip(batch, contents, strict=True):
            assert not isinstance(content.prompt, str)
            with _errors_name(row):
                conversations.append(self._encoder.render(content.prompt, self._tools(row)))

        long_indices = set()
        for index, is_too_long in enumerate(self._lengths.conversations_too_long(conversations)):
            if is_too_long:
                long_indices.add(index)
            else:
                turns = conversations[index].turns
                self._turn_end_tokens.update(turn.end_token for turn in turns if turn.is_trained)
        return long_indices

    # From a row to its prompt

    def _make_prompt(self, index: int) -> Prompt:
        row = self.row(index)
        content = self._content(row)
        if not content.needs_tokens:
            encoded = _Encoded(content.prompt, tokens=[])
        elif content.has_images:
            encoded = self._encode_with_images(row, content.prompt, decodes=False)
        else:
            encoded = self._encode(row, content.prompt)
        return Prompt(
            prompt=encoded.prompt,
            label=fields.label_of(row, self.data.label_key, self.reading.needs_label),
            metadata=self._metadata(row),
            tokens=encoded.tokens,
            row=row.fields,
            tools=self._tools(row),
            stored_label=fields.stored_label(row, self.data.label_key),
            loss_mask=encoded.loss_mask,
            images=encoded.images,
        )

    def _encode(self, row: Row, prompt: Messages | str) -> _Encoded:
        if isinstance(prompt, str):
            return _Encoded(prompt, encode_prompt(self.template.tokenizer, prompt))
        tools = self._tools(row)
        with _errors_name(row):
            if self.reading.conversations:
                return _Encoded(prompt, *self._encoder.encode(prompt, tools))
            return _Encoded(
                prompt, self.template.encode(self.template.render_prompt(prompt, tools))
            )

    def _encode_with_images(self, row: Row, prompt: Messages | str, decodes: bool) -> _Encoded:
        reader = self.reading.images
        assert reader
        assert not isinstance(prompt, str)
        _, tokens, loss_mask, _ = self._encode(row, prompt)
        with _errors_name(row):
            images = load_images(prompt, reader.settings, self.path.parent, decodes)
            expanded, placed = reader.place(tokens, images)
        if loss_mask:
            loss_mask = reader.expand_mask(tokens, loss_mask, images)
        return _Encoded(with_data_urls(prompt, images), expanded, loss_mask, placed)

    def _content(self, row: Row) -> _Content:
        if self.reading.tokenized_by == "env":
            try:
                return _Content(self._messages(row), needs_tokens=False)
            except UsageError:  # an environment's row needs no prompt
                return _Content([], needs_tokens=False)

        messages = self._messages(row)
        has_images = bool(image_sources(messages))
        if has_images and not self.reading.images:
            raise row.error(NEEDS_USE_IMAGES)
        if self._is_rendered(messages):
            needs_messages = self.reading.conversations or self.reading.tokenized_by or has_images
            if needs_messages or self.reading.prefix:
                raise row.error(
                    "the prompt has been through the chat template already. "
                    "Give its messages instead"
                )
            return _Content(messages[0]["content"])

        self._add_prefix(messages)
        if self.reading.conversations:
            return _Content(fields.conversation_of(row, messages, self.data.label_key))
        if self.data.apply_chat_template:
            return _Content(messages)
        if self.reading.tokenized_by:
            stored_prompt = fields.stored_prompt(row, self.data.input_key)
            if not isinstance(stored_prompt, str):
                return _Content(messages, needs_tokens=False)
        if len(messages) > 1:
            raise row.error("a prompt of several messages needs --apply-chat-template")
        return _Content(messages[0]["content"])

    def _is_rendered(self, messages: Messages) -> bool:
        if not self.data.apply_chat_template or len(messages) != 1:
            return False
        return self.template.is_rendered(text_of(messages[0]["content"]))

    def _add_prefix(self, messages: Messages) -> None:
        user_messages = [message for message in messages if message["role"] == "user"]
        question = (user_messages or messages)[-1]
        content = question["content"]
        if text_of(content).startswith(self.reading.prefix):
            return
        if isinstance(content, str):
            question["content"] = self.reading.prefix + content
        else:
            question["content"] = [text_part(self.reading.prefix), *content]

    def _messages(self, row: Row) -> Messages:
        messages = fields.messages_of(row, self.data.input_key, self.data.tool_key)
        if not self.reading.images:
            return messages
        return with_row_images(row, messages, self.reading.images.settings.image_key)

    def _tools(self, row: Row) -> Tools:
        return self.reading.tools or fields.tools_of(row, self.data.tool_key)

    def _metadata(self, row: Row) -> Any:
        metadata = fields.metadata_of(row, self.data.metadata_key)
        if not self.reading.metadata:
            return metadata
        if not isinstance(metadata, dict):
            metadata = {}
        return metadata | self.reading.metadata
