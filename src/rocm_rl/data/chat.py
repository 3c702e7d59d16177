"""A tokenizer's chat template: a prompt's text, and the text that joins one turn to the next."""

import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2

from rocm_rl.config.settings import Data
from rocm_rl.errors import UsageError

Message = dict[str, Any]
Messages = list[Message]
Tools = list[dict[str, Any]]  # schemas, in OpenAI's form
MARK = "the_place_of_the_sampled_turn"
BREAK = "\U0010fffd"  # no token runs across it. It is a private character, and is not encoded
# For a template that has no place for tools. It asks for the form that SGLang's `qwen` parser reads.
TOOLS_IN_SYSTEM_MESSAGE = """You can use these tools:
{tools}

To use one, write:
<tool_call>
{{"name": "NAME", "arguments": {{"ARGUMENT": "VALUE"}}}}
</tool_call>"""


class CannotRender(UsageError):
    pass


def text_of(content: Any) -> str:
    """A message's content may be missing, or a list of parts."""
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list) else [content]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise CannotRender(f"a message's `content` must be text, or a list of text parts, not {str(content)[:60]}")
    return "".join(part["text"] for part in parts)


def arguments_of(call: dict[str, Any]) -> Any:
    """OpenAI's calls hold them as JSON text, and templates want the object."""
    arguments = call.get("function", call).get("arguments") or {}
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        return arguments


def _for_template(message: Any) -> Message:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        raise CannotRender(f"a message must be a dictionary with a `role` and a `content`, not {str(message)[:60]}")
    shaped = {key: value for key, value in message.items() if value is not None}
    shaped["content"] = text_of(message.get("content"))
    if calls := message.get("tool_calls"):
        functions = [{**call.get("function", call), "arguments": arguments_of(call)} for call in calls]
        shaped["tool_calls"] = [{**call, "function": function} for call, function in zip(calls, functions, strict=True)]
    return shaped


class ChatTemplate:
    def __init__(self, tokenizer: Any, data: Data) -> None:
        self.tokenizer = tokenizer
        self.arguments = data.apply_chat_template_kwargs
        if data.chat_template_path:
            try:
                tokenizer.chat_template = Path(data.chat_template_path).read_text(encoding="utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise UsageError(f"--chat-template-path {data.chat_template_path}: {error}") from None

    @property
    def source(self) -> str:
        return str(self.tokenizer.chat_template or "")

    def _apply(self, messages: Messages, tools: Tools | None = None, opens_turn: bool = True) -> str:
        if not self.source:
            raise CannotRender("the model's tokenizer has no chat template. Give one with --chat-template-path")
        options = self.arguments | {"tools": tools or None, "tokenize": False, "add_generation_prompt": opens_turn}
        try:
            return self.tokenizer.apply_chat_template(list(map(_for_template, messages)), **options)
        except (jinja2.TemplateError, TypeError, ValueError, AttributeError) as error:
            raise CannotRender(f"the chat template refused the messages: {error}") from None

    @cached_property
    def shows_tools(self) -> bool:
        question = [{"role": "user", "content": "?"}]
        function = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}
        return self._apply(question, [{"type": "function", "function": function}]) != self._apply(question)

    def opening(self, messages: Messages, tools: Tools | None = None) -> str:
        """The text of a prompt, up to where the model begins its turn."""
        if not messages:
            raise CannotRender("there is no message to begin with")
        if not tools or self.shows_tools:
            return self._apply(messages, tools)
        description = TOOLS_IN_SYSTEM_MESSAGE.format(tools="\n".join(map(json.dumps, tools)))
        first = _for_template(messages[0])
        if first["role"] == "system":
            return self._apply([first | {"content": f"{first['content']}\n\n{description}"}, *messages[1:]])
        return self._apply([{"role": "system", "content": description}, *messages])

    def closed(self, messages: Messages) -> str:
        """Their text, with no further turn opened."""
        return self._apply(messages, opens_turn=False)

    def _after_turn(self, messages: Messages) -> str:
        history = [{"role": "user", "content": "?"}, {"role": "assistant", "content": MARK}]
        _, mark, following = self._apply([*history, *messages]).partition(MARK)
        if not mark:
            raise CannotRender("the chat template leaves the assistant's earlier turns out")
        return following

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        """It matches the first character of each."""
        texts = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        return re.compile("|".join(f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in texts) or "(?!)")

    def _as_mere_text(self, message: Message) -> Message:
        """So that a tool's reply which spells a special token cannot open a turn of its own."""
        return message | {"content": self._special_tokens.sub(rf"\g<0>{BREAK}", message["content"])}

    def between_turns(self, messages: Messages) -> str:
        """From the end of a sampled turn's text to where the next begins, with these messages in between.

        The real history is never rendered again, since templates rewrite earlier turns.
        """
        text = self._after_turn([self._as_mere_text(_for_template(message)) for message in messages])
        if messages and text == self._after_turn([]):
            raise CannotRender(f"the chat template leaves a message with the role {messages[0]['role']!r} out")
        return text

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self.tokenizer(text, add_special_tokens=add_special_tokens)["input_ids"]

    def encode_between_turns(self, text: str) -> list[int]:
        return [token for piece in text.split(BREAK) for token in self.encode(piece)]

    def count_tokens(self, texts: list[str], add_special_tokens: bool) -> list[int]:
        """On all cores, and without the lists and offsets that a call of the tokenizer builds."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        if not backend:
            return [len(self.encode(text, add_special_tokens)) for text in texts]
        backend.no_truncation()
        backend.no_padding()
        return list(map(len, backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)))
