"""A row's prompt, label, metadata and tools."""

import ast
import contextlib
import json
import math
import re
from typing import Any

from rocm_rl.data.chat import CannotRender, Messages, Tools, text_of
from rocm_rl.data.rows import Row

ROLES = ("system", "developer", "user", "assistant", "tool", "observation")
USUAL_LABELS = ("answer", "answers", "final_answer", "ground_truth", "target", "solution", "output")
MESSAGES_AS_TEXT = re.compile(r"""\s*(array\()?\[\s*\{\s*["'](?i:role|content)["']\s*:""")
LONGEST_LITERAL = 1 << 20


def prompt_keys(input_key: str | None) -> tuple[str, ...]:
    return (input_key,) if input_key else ("input", "prompt")


def _from_cell(value: Any) -> Any:
    """A table's cell holds a list or an object as JSON, or as pandas writes it."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(value.strip()) if len(value) <= LONGEST_LITERAL else value
    return value


def _message(row: Row, given: dict[str, Any]) -> dict[str, Any]:
    message = {str(key).lower(): item for key, item in given.items()}
    if isinstance(message.get("content"), list) or message.get("tool_calls"):
        try:
            message["content"] = text_of(message.get("content"))
        except CannotRender as error:
            raise row.error(str(error)) from None
    if not (isinstance(message.get("role"), str) and isinstance(message.get("content"), str)):
        raise row.error("each message needs a `role` and a `content`, both text")
    if not message["content"].isascii() and (half := re.search("[\ud800-\udfff]", message["content"])):
        raise row.error(f"the prompt has half of a character, the surrogate {half[0]!a}, as where text was cut")
    role = message.pop("role").strip().lower()
    if role not in ROLES:  # a chat template may drop such a message silently
        raise row.error(f"the role {role!r} is none of {', '.join(ROLES)}")
    return {"role": role, **message}


def messages_of(row: Row, input_key: str | None) -> Messages:
    value = row.get(*prompt_keys(input_key))
    if isinstance(value, str) and MESSAGES_AS_TEXT.match(value):
        value = _from_cell(value)
        if isinstance(value, str):
            raise row.error("the prompt begins as a list of messages, but is neither JSON nor a Python list")
    given = [{"role": "user", "content": value}] if isinstance(value, str) else value
    if not isinstance(given, list) or not given or not all(isinstance(one, dict) for one in given):
        raise row.error("the prompt must be text, or a list of messages")
    messages = [_message(row, one) for one in given]
    if not any(message["content"].strip() for message in messages):
        raise row.error("the prompt is empty")
    return messages


def likely_label_key(row: Row) -> str | None:
    """For a row without the field `label`."""
    inner = [f"{outer}.{name}" for outer, value in row.fields.items() if isinstance(value, dict) for name in value]
    names = sorted([*row.fields, *inner], key=lambda name: "ground_truth" not in name)
    return next((name for name in names if name.rpartition(".")[2].strip().lower() in USUAL_LABELS), None)


def has_label_field(row: Row, label_key: str | None) -> bool:
    return bool(label_key or row.find("label"))


def stored_label(row: Row, label_key: str | None) -> Any:
    return row.get(label_key or "label") if has_label_field(row, label_key) else None


def label_of(row: Row, label_key: str | None, required: bool = True) -> Any:
    """A number becomes text, and a missing value "". A rule, for which it is `required`, takes no object."""
    key = label_key or "label"
    if required and not has_label_field(row, label_key) and (likely := likely_label_key(row)):
        raise row.error(f"no field 'label'. The labels seem to be under {likely!r}: give --label-key {likely}")
    value = row.get(key) if required else stored_label(row, label_key)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if not required and isinstance(value, list | dict | bool):
        return value
    if isinstance(value, list):
        for item in value:
            row.as_text(item, f"each item of {key!r}")
        return value
    return row.text(key)


def conversation_of(row: Row, messages: Messages, label_key: str | None) -> Messages:
    """For supervised training. Where the messages hold no answer, the label is the answer."""
    if messages[0]["role"] == "assistant":
        raise row.error("a conversation cannot begin with a message of the assistant")
    if any(message["role"] == "assistant" for message in messages):
        return messages
    if not has_label_field(row, label_key) or is_blank(row.text(label_key or "label")):
        raise row.error("there is nothing to train on: no message is the assistant's, and there is no label to be one")
    return [*messages, {"role": "assistant", "content": row.text(label_key or "label")}]


def is_blank(label: Any) -> bool:
    if isinstance(label, list):
        return all(map(is_blank, label))
    return isinstance(label, str) and not label.strip()


def metadata_of(row: Row, key: str) -> Any:
    name = row.find(key)
    value = row.fields[name] if name else None
    parsed = _from_cell(value)
    return (parsed if isinstance(parsed, dict) else value) or {}


def tools_of(row: Row, key: str) -> Tools:
    name = row.find(key)
    tools = _from_cell(row.fields[name]) if name else None
    if isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools):
        return tools
    if tools and key != "tools":  # a field that only happens to have the default name is left alone
        raise row.error(f"{key!r} must be a list of tools' schemas")
    return []
