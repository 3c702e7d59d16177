"""Converts the layouts in which data sets hold a message, such as ShareGPT's, into OpenAI's."""

import json
import re
from typing import Any

from rocm_rl.rollout.data.cells import parse_cell
from rocm_rl.rollout.data.image_parts import (
    Part,
    has_images,
    image_part,
    is_image_part,
    source_of,
    text_part,
)
from rocm_rl.rollout.data.messages import TOOL_ROLES, CannotRender, Message, text_of
from rocm_rl.rollout.data.thinking import REASONING_KEYS

ROLES = ("system", "developer", "user", "assistant", "tool", "observation")
ROLE_ALIASES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "function": "tool",
    "function_response": "tool",
    "tool_response": "tool",
    "ipython": "tool",
}
CALL_ROLES = ("function_call", "tool_call")  # the text of such a message is the JSON of its calls
REASONING_PART_TYPES = ("thinking", "reasoning")
SURROGATE = re.compile("[\ud800-\udfff]")
NEEDS_ROLE_AND_CONTENT = "each message needs a `role` and a `content`, both text"


def is_sharegpt(message: dict[str, Any]) -> bool:
    keys = {str(key).lower() for key in message}
    return "from" in keys and "role" not in keys


def read_message(stored: dict[str, Any]) -> Message:
    """Return the message with a known `role`. Raises `CannotRender`.

    Its `content` is text, or a list of parts if it has an image.
    """
    message = {str(key).lower(): value for key, value in stored.items()}
    if is_sharegpt(message):
        message["role"] = message.pop("from")
        message["content"] = message.pop("value", message.get("content"))
    if not isinstance(message.get("role"), str):
        raise CannotRender(NEEDS_ROLE_AND_CONTENT)
    role = message.pop("role").strip().lower()
    message = {"role": ROLE_ALIASES.get(role, role), **message}

    _collect_calls(message)
    if message["role"] not in ROLES:  # a chat template may drop such a message silently
        raise CannotRender(f"the role {role!r} is none of {', '.join(ROLES)}")
    if message["role"] == "assistant":
        _collect_reasoning(message)
    message["content"] = _read_content(message)
    _refuse_surrogates(text_of(message["content"]))
    return message


def _collect_calls(message: Message) -> None:
    """Move the message's calls to `tool_calls`, from wherever its layout keeps them."""
    if message["role"] in CALL_ROLES:
        message["role"] = "assistant"
        message["tool_calls"] = message.get("content") or [{}]  # an empty call is refused below
        message["content"] = ""
    if message.get("function_call") and not message.get("tool_calls"):
        message["tool_calls"] = message.pop("function_call")
    if message.get("tool_calls"):
        message["tool_calls"] = _read_calls(message["tool_calls"])


def _read_calls(stored: Any) -> list[dict[str, Any]]:
    """Return a list of tool calls, from one call or several, as objects or as JSON text."""
    parsed = parse_cell(stored)
    items = parsed if isinstance(parsed, list) else [parsed]
    calls = [parse_cell(item) for item in items]
    for call in calls:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise CannotRender(
                f"a tool call needs a `name` and `arguments`, and is {str(call)[:60]}"
            )
    return calls


def _collect_reasoning(message: Message) -> None:
    """Move the message's reasoning to `reasoning_content`, from other keys and content parts."""
    texts = [message[key] for key in REASONING_KEYS if message.get(key)]
    if isinstance(message.get("content"), list):
        other_parts = []
        for part in message["content"]:
            if isinstance(part, dict) and part.get("type") in REASONING_PART_TYPES:
                texts.append(part.get(part["type"]) or part.get("text") or "")
            else:
                other_parts.append(part)
        message["content"] = other_parts
    if not texts:
        return
    if not all(isinstance(text, str) for text in texts):
        raise CannotRender("a message's reasoning must be text")
    for key in REASONING_KEYS:
        if key != "reasoning_content":
            message.pop(key, None)
    unique_texts = dict.fromkeys(texts)  # servers repeat the reasoning under two keys
    message["reasoning_content"] = "\n".join(unique_texts)


def _read_part(part: Any) -> Part:
    if is_image_part(part):
        return image_part(source_of(part))
    return text_part(text_of([part]))


def _read_content(message: Message) -> str | list[Part]:
    content = message.get("content")
    if isinstance(content, list) and has_images(content):
        if message["role"] == "assistant":
            raise CannotRender("a message of the assistant cannot have an image")
        return [_read_part(part) for part in content]
    if message["role"] in TOOL_ROLES and _is_json_result(content):
        return json.dumps(content, ensure_ascii=False, default=str)
    may_lack_text = message.get("tool_calls") or message.get("reasoning_content")
    if isinstance(content, list) or may_lack_text:
        return text_of(content)
    if not isinstance(content, str):
        raise CannotRender(NEEDS_ROLE_AND_CONTENT)
    return content


def _is_json_result(content: Any) -> bool:
    """Return whether content is a tool's own JSON value, and neither text nor a list of parts."""
    if isinstance(content, list):
        return not all(isinstance(part, dict) and "type" in part for part in content)
    return content is not None and not isinstance(content, str)


def _refuse_surrogates(text: str) -> None:
    if text.isascii():
        return
    surrogate = SURROGATE.search(text)
    if surrogate:
        raise CannotRender(
            f"the prompt has half of a character, the surrogate {surrogate[0]!a}, "
            "as where text was cut"
        )
