"""Turn one row of a data file into a prompt, or into a conversation for SFT."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rocm_rl.config.errors import UsageError
from rocm_rl.config.settings import DataSettings
from rocm_rl.models.vision.image import PlacedImages
from rocm_rl.rollout.data import fields
from rocm_rl.rollout.data.chat import NEEDS_USE_IMAGES, ChatTemplate
from rocm_rl.rollout.data.conversations import ConversationEncoder
from rocm_rl.rollout.data.image_column import with_row_images
from rocm_rl.rollout.data.image_parts import image_sources, text_part
from rocm_rl.rollout.data.image_reader import ImageReader, load_images, with_data_urls
from rocm_rl.rollout.data.messages import CannotRender, Messages, Tools, text_of
from rocm_rl.rollout.data.rows import Row
from rocm_rl.rollout.data.special_tokens import encode_prompt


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


class RowContent(NamedTuple):
    """A row's prompt before it is tokenised."""

    prompt: Messages | str  # as a reward function sees it
    needs_tokens: bool = True  # or else the user's code makes them

    @property
    def has_images(self) -> bool:
        return not isinstance(self.prompt, str) and bool(image_sources(self.prompt))


class EncodedRow(NamedTuple):
    prompt: Messages | str
    tokens: list[int]
    loss_mask: list[int] | None = None
    images: PlacedImages = ()


@contextlib.contextmanager
def naming_row_in_errors(row: Row) -> Iterator[None]:
    """Add the row's file and line to what the chat template refuses."""
    try:
        yield
    except CannotRender as error:
        raise row.error(str(error)) from None


class PromptMaker:
    """Makes the prompts of one file's rows. The paths of their images start at `folder`."""

    def __init__(
        self, folder: Path, data: DataSettings, template: ChatTemplate, reading: ReadOptions
    ) -> None:
        self.folder = folder
        self.data = data
        self.template = template
        self.reading = reading
        self.encoder = ConversationEncoder(template, reading.stops)

    def prompt(self, row: Row) -> Prompt:
        content = self.content(row)
        if not content.needs_tokens:
            encoded = EncodedRow(content.prompt, tokens=[])
        elif content.has_images:
            encoded = self.encode_with_images(row, content.prompt, decodes=False)
        else:
            encoded = self._encode(row, content.prompt)
        return Prompt(
            prompt=encoded.prompt,
            label=fields.label_of(row, self.data.label_key, self.reading.needs_label),
            metadata=self._metadata(row),
            tokens=encoded.tokens,
            row=row.fields,
            tools=self.tools(row),
            stored_label=fields.stored_label(row, self.data.label_key),
            loss_mask=encoded.loss_mask,
            images=encoded.images,
        )

    def _encode(self, row: Row, prompt: Messages | str) -> EncodedRow:
        if isinstance(prompt, str):
            return EncodedRow(prompt, encode_prompt(self.template.tokenizer, prompt))
        tools = self.tools(row)
        with naming_row_in_errors(row):
            if self.reading.conversations:
                return EncodedRow(prompt, *self.encoder.encode(prompt, tools))
            text = self.template.render_prompt(prompt, tools)
            return EncodedRow(prompt, self.template.encode(text))

    def encode_with_images(self, row: Row, prompt: Messages | str, decodes: bool) -> EncodedRow:
        reader = self.reading.images
        assert reader
        assert not isinstance(prompt, str)
        with_placeholders = self._encode(row, prompt)
        tokens = with_placeholders.tokens
        loss_mask = with_placeholders.loss_mask
        with naming_row_in_errors(row):
            images = load_images(prompt, reader.settings, self.folder, decodes)
            expanded, placed = reader.place(tokens, images)
        if loss_mask:
            loss_mask = reader.expand_mask(tokens, loss_mask, images)
        return EncodedRow(with_data_urls(prompt, images), expanded, loss_mask, placed)

    def content(self, row: Row) -> RowContent:
        if self.reading.tokenized_by == "env":
            try:
                return RowContent(self._messages(row), needs_tokens=False)
            except UsageError:  # an environment's row needs no prompt
                return RowContent([], needs_tokens=False)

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
            return RowContent(messages[0]["content"])

        self._add_prefix(messages)
        if self.reading.conversations:
            return RowContent(fields.conversation_of(row, messages, self.data.label_key))
        if self.data.apply_chat_template:
            return RowContent(messages)
        if self.reading.tokenized_by:
            stored_prompt = fields.stored_prompt(row, self.data.input_key)
            if not isinstance(stored_prompt, str):
                return RowContent(messages, needs_tokens=False)
        if len(messages) > 1:
            raise row.error("a prompt of several messages needs --apply-chat-template")
        return RowContent(messages[0]["content"])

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

    def tools(self, row: Row) -> Tools:
        return self.reading.tools or fields.tools_of(row, self.data.tool_key)

    def _metadata(self, row: Row) -> Any:
        metadata = fields.metadata_of(row, self.data.metadata_key)
        if not self.reading.metadata:
            return metadata
        if not isinstance(metadata, dict):
            metadata = {}
        return metadata | self.reading.metadata
