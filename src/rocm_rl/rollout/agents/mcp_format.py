"""Turn MCP's tool definitions and results into what a chat model reads.

MCP spells its fields in camel case, and OpenEnv spells the same fields in snake case.
"""

import json
from dataclasses import dataclass
from typing import Any

from rocm_rl.config import secrets
from rocm_rl.rollout.data.image_parts import Part, has_images, image_part, text_part
from rocm_rl.rollout.user_function import UserCodeFailed


@dataclass(frozen=True)
class ResultWithImages:
    """A call's result as parts, and as the text that a job without images shows instead."""

    parts: list[Part]
    text: str


def function_schema(tool: dict[str, Any]) -> dict[str, Any]:
    """Return a tool's definition in OpenAI's form."""
    parameters = tool.get("inputSchema") or tool.get("input_schema") or {"type": "object"}
    function = {
        "name": tool["name"],
        "description": tool.get("description") or "",
        "parameters": parameters,
    }
    return {"type": "function", "function": function}


def is_error(result: Any) -> bool:
    """Say whether a call's result reports that the tool failed."""
    return isinstance(result, dict) and bool(result.get("isError") or result.get("is_error"))


def tool_failure(message: str) -> UserCodeFailed:
    """Wrap a server's error message, which may repeat its key. The model gets the summary."""
    message = secrets.redact_text(message)[:2000]
    return UserCodeFailed(f"Its server answered: {message}", summary=message)


def result_text(result: Any) -> str:
    """Return a call's result as text. A part that is not text, such as an image, is only named."""
    if isinstance(result, str):
        return result
    if not _has_content_parts(result):  # an OpenEnv environment may return any value
        return json.dumps(result, ensure_ascii=False)

    lines = [_part_text(part) for part in result["content"]]
    return "\n".join(lines + _structured_lines(result))


def _structured_lines(result: dict[str, Any]) -> list[str]:
    """Return a result's structured content, unless it has text, which then repeats that."""
    structured = result.get("structuredContent", result.get("structured_content"))
    has_text = any(part["type"] == "text" for part in result["content"])
    if structured is None or has_text:
        return []
    return [json.dumps(structured, ensure_ascii=False)]


def result_value(result: Any) -> str | ResultWithImages:
    """Return a call's result as text, or with its images if it has any."""
    text = result_text(result)
    if not _has_content_parts(result):
        return text
    parts = [_shown_part(part) for part in result["content"]]
    parts += map(text_part, _structured_lines(result))
    return ResultWithImages(parts, text) if has_images(parts) else text


def _shown_part(part: dict[str, Any]) -> Part:
    """Take only an image's own bytes from a server. A path would name a file of ours."""
    if part["type"] == "image" and isinstance(part.get("data"), str):
        return image_part(f"data:;base64,{part['data']}")
    return text_part(_part_text(part))


def _has_content_parts(result: Any) -> bool:
    parts = result.get("content") if isinstance(result, dict) else None
    if not isinstance(parts, list):
        return False
    return all(isinstance(part, dict) and "type" in part for part in parts)


def _part_text(part: dict[str, Any]) -> str:
    if part["type"] == "resource_link":
        return f"[link: {part.get('uri')}]"
    body = part.get("resource") or part
    if isinstance(body.get("text"), str):
        return body["text"]
    kind = body.get("mimeType") or part["type"]
    return f"[{kind} content, not shown]"
