"""Applies a tokenizer's chat template, and checks that it drops no part of a message.

Templates differ in which roles, tool calls and reasoning they show. `ChatTemplate` finds that out
by rendering short probe conversations, and looking for `MARKER` in the result.
"""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2

from rocm_rl.config.errors import UsageError
from rocm_rl.config.settings import DataSettings
from rocm_rl.rollout.data.image_parts import IMAGE_MARK, split_at
from rocm_rl.rollout.data.image_reader import ImageReader
from rocm_rl.rollout.data.markers import outline, with_markers
from rocm_rl.rollout.data.messages import (
    TOOL_ROLES,
    CannotRender,
    Message,
    Messages,
    Tools,
    to_template_form,
)
from rocm_rl.rollout.data.thinking import (
    REASONING_KEYS,
    THINK_END,
    THINK_START,
    hide_thinking_tags,
    restore_thinking_tags,
)
from rocm_rl.rollout.data.tools_in_text import (
    CALL_TAG,
    describe_tools,
    result_as_user_message,
    with_calls_in_text,
)

MARKER = "the_place_of_the_sampled_turn"
PROBE_QUESTION = {"role": "user", "content": "?"}
PROBE_CALL_ID = "call00001"  # Mistral's template wants nine letters or digits
# A private-use character at which text is split before it is tokenised, so no token spans it.
TOKEN_BREAK = "\U0010fffd"
# The role to use instead of one that a template leaves out.
FALLBACK_ROLES = {"observation": "tool", "tool": "observation", "developer": "system"}
MAX_CACHED_OUTLINES = 4096
NEEDS_USE_IMAGES = "a message has an image. Give --use-images, and a model with a vision tower"


def probe_tool_call(name: str) -> Message:
    """Return an assistant's turn that only calls the tool of that name."""
    call = {"id": PROBE_CALL_ID, "type": "function", "function": {"name": name, "arguments": {}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _read_template_file(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"--chat-template-path {path}: {error}") from None


class ChatTemplate:
    """Renders a prompt (`opening`), and the text that joins two sampled turns (`between_turns`)."""

    def __init__(
        self, tokenizer: Any, data: DataSettings, images: ImageReader | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.images = images  # None in a job without images
        self.arguments = data.apply_chat_template_kwargs
        self._shown_roles: dict[str, bool] = {}
        self._checked_outlines: set[tuple[Any, ...]] = set()
        if data.chat_template_path:
            tokenizer.chat_template = _read_template_file(data.chat_template_path)
        elif images and images.processor.chat_template:
            tokenizer.chat_template = images.processor.chat_template

    @property
    def source(self) -> str:
        """Return the template's Jinja source, or "" if the tokenizer has none."""
        return str(self.tokenizer.chat_template or "")

    # Rendering

    def render_prompt(self, messages: Messages, tools: Tools | None = None) -> str:
        """Return the text of a prompt, up to where the model begins its turn."""
        if not messages:
            raise CannotRender("there is no message to begin with")
        if not tools or self.shows_tools:
            return self._render_prompt(messages, tools)
        description = describe_tools(tools)
        first = to_template_form(messages[0])
        if first["role"] == "system":
            system = first | {"content": f"{first['content']}\n\n{description}"}
            return self._render_prompt([system, *messages[1:]])
        return self._render_prompt([{"role": "system", "content": description}, *messages])

    def between_turns(self, messages: Messages, opens_turn: bool = True) -> str:
        """Return the text from the end of a sampled turn, over these messages, to the next turn.

        The real history is never rendered again, since templates rewrite earlier turns.
        """
        history = [PROBE_QUESTION, {"role": "assistant", "content": MARKER}]
        escaped = [self._escape_special_tokens(to_template_form(message)) for message in messages]
        return self.text_after(history, escaped, opens_turn)

    def text_after(self, history: Messages, messages: Messages, opens_turn: bool = True) -> str:
        """Return the text after `MARKER`, which is the content of the history's last message."""
        history = [self._adapt(message) for message in history]
        messages = [self._adapt(message) for message in messages]
        text = self._render([*history, *messages], opens_turn=opens_turn)
        _, marker, following = text.partition(MARKER)
        if not marker:
            role = history[-1]["role"]
            raise CannotRender(
                f"the chat template leaves out an earlier message with the role {role!r}"
            )
        self._require_every_part(history, messages, tools=None, opens_turn=opens_turn)
        return following

    def is_rendered(self, text: str) -> bool:
        """Return whether a prompt has been through this template already."""
        may_have_special_token = "<" in text or "[" in text
        if not may_have_special_token or not self._generation_prompt:
            return False
        _, generation_prompt, rest = text.rpartition(self._generation_prompt)
        if not generation_prompt:
            return False
        return not re.sub(r"</?think>", "", rest).strip()

    def _render_prompt(self, messages: Messages, tools: Tools | None = None) -> str:
        messages = [self._adapt(message) for message in messages]
        text = self._render(messages, tools)
        self._require_every_part([], messages, tools, opens_turn=True)
        return text

    def _render(
        self, messages: Messages, tools: Tools | None = None, opens_turn: bool = True
    ) -> str:
        """Return the template's own text for exactly these messages."""
        if not self.source:
            raise CannotRender(
                "the model's tokenizer has no chat template. Give one with --chat-template-path"
            )
        options = self.arguments | {
            "tools": tools or None,
            "tokenize": False,
            "add_generation_prompt": opens_turn,
        }
        messages = [self._with_image_parts(message) for message in messages]
        try:
            text = self.tokenizer.apply_chat_template(messages, **options)
            text.encode()  # no tokenizer takes a lone surrogate
        except UnicodeError:
            raise CannotRender(
                "a message or a tool has half of a character, as where text was cut"
            ) from None
        except (jinja2.TemplateError, TypeError, ValueError, AttributeError, LookupError) as error:
            cause = str(error).rstrip(".")
            raise CannotRender(f"the chat template refused the messages: {cause}") from None
        return restore_thinking_tags(text)

    def _with_image_parts(self, message: Message) -> Message:
        """Turn marks back into parts, so that the template writes its placeholder for each."""
        content = message["content"]
        has_image = IMAGE_MARK in content
        if has_image and not self.images:
            raise CannotRender(NEEDS_USE_IMAGES)
        if has_image or (self.images and self._takes_only_parts):
            return message | {"content": split_at(IMAGE_MARK, content)}
        return message

    def _adapt(self, message: Message) -> Message:
        """Return the message in a form of which this template shows every part, if there is one."""
        message = self._with_shown_role(to_template_form(message))
        if message["role"] != "assistant":
            message["content"] = hide_thinking_tags(message["content"])
        elif "tool_calls" in message and self._needs_calls_in_text:
            message = with_calls_in_text(message)
        return message

    def _with_shown_role(self, message: Message) -> Message:
        role = message["role"]
        if role not in FALLBACK_ROLES or self._shows_role(role):
            return message
        if self._shows_role(FALLBACK_ROLES[role]):
            return message | {"role": FALLBACK_ROLES[role]}
        if role in TOOL_ROLES and self._needs_calls_in_text:
            return result_as_user_message(message)
        return message

    def _require_every_part(
        self, history: Messages, messages: Messages, tools: Tools | None, opens_turn: bool
    ) -> None:
        """Refuse messages of which the template drops a part. Each outline is checked only once."""
        key = (outline(history), outline(messages), bool(tools), opens_turn)
        if key in self._checked_outlines:
            return
        marked_messages, descriptions = with_markers(messages)
        text = self._render([*history, *marked_messages], tools, opens_turn)
        if history:
            _, _, text = text.partition(MARKER)
        for marker, description in descriptions.items():
            if marker not in text:
                raise CannotRender(
                    f"the chat template leaves {description} out. "
                    "Change the messages, or give --chat-template-path"
                )
        if len(self._checked_outlines) < MAX_CACHED_OUTLINES:
            self._checked_outlines.add(key)

    # Probes of what the template shows

    @cached_property
    def _takes_only_parts(self) -> bool:
        """Return whether the template drops content that is plain text, as some for images do."""
        probe = [{"role": "user", "content": MARKER}]
        try:
            return MARKER not in self.tokenizer.apply_chat_template(probe, tokenize=False)
        except (jinja2.TemplateError, TypeError):
            return True

    @cached_property
    def shows_tools(self) -> bool:
        """Return whether the template has a place for the tools' schemas."""
        parameters = {"type": "object", "properties": {}}
        function = {"name": "f", "description": "", "parameters": parameters}
        tools = [{"type": "function", "function": function}]
        return self._render([PROBE_QUESTION], tools) != self._render([PROBE_QUESTION])

    @cached_property
    def reasoning_key(self) -> str | None:
        """Return the key under which the template takes the last turn's reasoning, if any."""
        for key in REASONING_KEYS:
            turn = {"role": "assistant", "content": "!", key: MARKER}
            if self._shows_marker([PROBE_QUESTION, turn]):
                return key
        return None

    @cached_property
    def shows_think_block(self) -> bool:
        """Return whether the template keeps reasoning that is written in the last turn's text."""
        turn = {"role": "assistant", "content": f"{THINK_START}{MARKER}{THINK_END}!"}
        return self._shows_marker([PROBE_QUESTION, turn])

    @cached_property
    def _shows_calls(self) -> bool:
        return self._shows_marker([PROBE_QUESTION, probe_tool_call(MARKER)])

    @cached_property
    def _needs_calls_in_text(self) -> bool:
        """Return whether the template drops calls, and asks for no other form than ours."""
        if self._shows_calls:
            return False
        return not self.shows_tools or CALL_TAG in self.source

    def _shows_role(self, role: str) -> bool:
        if role not in self._shown_roles:
            self._shown_roles[role] = self._shows_marker(self._probe_of_role(role))
        return self._shown_roles[role]

    def _probe_of_role(self, role: str) -> Messages:
        message = {"role": role, "content": MARKER}
        if role not in TOOL_ROLES:
            return [message, PROBE_QUESTION]
        turn = probe_tool_call("f") if self._shows_calls else {"role": "assistant", "content": "!"}
        result = message | {"name": "f", "tool_call_id": PROBE_CALL_ID}
        return [PROBE_QUESTION, turn, result]

    def _shows_marker(self, messages: Messages) -> bool:
        try:
            return MARKER in self._render(messages, opens_turn=False)
        except CannotRender:
            return False

    @cached_property
    def _generation_prompt(self) -> str:
        """Return what follows the user's last message, or "" if that has no special token."""
        try:
            text = self.text_after([{"role": "user", "content": MARKER}], messages=[])
        except CannotRender:
            return ""
        if not any(token in text for token in self.special_tokens):
            return ""
        before_thinking, _, _ = text.partition(THINK_START)
        return before_thinking.strip()

    # Tokens

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def encode_between_turns(self, text: str) -> list[int]:
        """Tokenise a text from `between_turns`, in which special tokens may be escaped."""
        tokens = []
        for piece in text.split(TOKEN_BREAK):
            tokens += self.encode(piece)
        return tokens

    def count_tokens(self, texts: list[str]) -> list[int]:
        """Count on all cores, without the lists and offsets that a call of the tokenizer builds."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        if not backend:
            return [len(self.encode(text)) for text in texts]
        backend.no_truncation()
        backend.no_padding()
        encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
        return [len(encoding) for encoding in encodings]

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        """Return the id of each special token, by its text."""
        added_tokens = self.tokenizer.added_tokens_decoder.items()
        return {token.content: token_id for token_id, token in added_tokens if token.special}

    @cached_property
    def _special_token_start(self) -> re.Pattern[str]:
        """Return a pattern that matches the first character of each special token."""
        patterns = []
        for text in self.special_tokens:
            first_character = re.escape(text[0])
            rest = re.escape(text[1:])
            patterns.append(f"{first_character}(?={rest})")
        return re.compile("|".join(patterns) or "(?!)")  # "(?!)" matches nothing

    def _escape_special_tokens(self, message: Message) -> Message:
        """Break up special tokens, so that a tool's reply cannot open a turn of its own."""
        content = self._special_token_start.sub(rf"\g<0>{TOKEN_BREAK}", message["content"])
        return message | {"content": content}
