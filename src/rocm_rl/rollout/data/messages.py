"""Chat messages and tool schemas, in OpenAI's layout."""

import json
from typing import Any

from rocm_rl.config.errors import UsageError
from rocm_rl.rollout.data.image_parts import IMAGE_MARK, IMAGE_PART_TYPES, is_image_part

Message = dict[str, Any]
Messages = list[Message]
Tools = list[dict[str, Any]]

TOOL_ROLES = ("tool", "observation")  # GLM-4 calls a tool's result an observation
# A table may give such a part an empty `text` too.
MEDIA_PART_TYPES = (*IMAGE_PART_TYPES, "video", "video_url", "audio", "audio_url", "input_audio")


class CannotRender(UsageError):
    """A message is malformed, or the chat template cannot show all of it."""


def text_of(content: Any) -> str:
    """Return a message's content as text, with `IMAGE_MARK` in the place of each image.

    The content may be missing, or a list of parts.
    """
    if content is None:
        return ""
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [content]
    texts = []
    for part in parts:
        if _is_text_part(part):
            texts.append(part["text"])
        elif is_image_part(part) and isinstance(content, list):
            texts.append(IMAGE_MARK)
        else:
            raise CannotRender(
                "a message's `content` must be text, or a list of text parts and image parts, "
                f"not {str(part)[:60]}"
            )
    return "".join(texts)


def _is_text_part(part: Any) -> bool:
    if not isinstance(part, dict) or part.get("type") in MEDIA_PART_TYPES:
        return False
    return isinstance(part.get("text"), str)


def arguments_of(call: dict[str, Any]) -> Any:
    """Return a tool call's arguments as the object that templates want. OpenAI sends JSON text."""
    function = call.get("function", call)
    arguments = function.get("arguments") or function.get("parameters") or {}
    if not isinstance(arguments, str):
        return arguments
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def to_template_form(message: Any) -> Message:
    """Return a copy as chat templates expect it: no nulls, text content and parsed arguments."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise CannotRender(
            f"a message must be a dictionary with a `role` and a `content`, not {str(message)[:60]}"
        )
    result = {key: value for key, value in message.items() if value is not None}
    result.pop("tool_calls", None)
    result["content"] = text_of(message.get("content"))
    if message.get("tool_calls"):
        result["tool_calls"] = [_call_in_template_form(call) for call in message["tool_calls"]]
    return result


def _call_in_template_form(call: dict[str, Any]) -> dict[str, Any]:
    function = {**call.get("function", call), "arguments": arguments_of(call)}
    return {"type": "function", **call, "function": function}
