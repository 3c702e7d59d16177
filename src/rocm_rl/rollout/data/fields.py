"""Reads a row's prompt, label, metadata and tools."""

import math
import re
from typing import Any

from rocm_rl.rollout.data.arrow_nulls import is_padded, without_nulls
from rocm_rl.rollout.data.cells import AmbiguousNumber, is_missing_value, parse_cell
from rocm_rl.rollout.data.message_layouts import is_sharegpt, read_message
from rocm_rl.rollout.data.messages import CannotRender, Messages, Tools, text_of
from rocm_rl.rollout.data.rows import Row

# A row without any of `prompt_keys` has its prompt under one of these.
CONVERSATION_KEYS = ("messages", "conversations")
COMMON_LABEL_KEYS = (
    "answer",
    "answers",
    "final_answer",
    "ground_truth",
    "target",
    "solution",
    "output",
)
# The start of a list of messages that is stored as text, by JSON, Python or NumPy.
MESSAGES_AS_TEXT = re.compile(r"""\s*(array\()?\[\s*\{\s*["'](?i:role|content|from)["']\s*:""")


def prompt_keys(input_key: str | None) -> tuple[str, ...]:
    """Return the keys under which a prompt is looked for first."""
    if input_key:
        return (input_key,)
    return ("input", "prompt")


def header_keys(input_key: str | None) -> tuple[str, ...]:
    """Return every key that may hold the prompt. A table's header must name one of them."""
    if input_key:
        return (input_key,)
    return (*prompt_keys(None), *CONVERSATION_KEYS)


def stored_prompt(row: Row, input_key: str | None) -> Any:
    """Return the prompt as the file has it."""
    key = row.find(*header_keys(input_key))
    if key:
        return row.fields[key]
    return row.get(*prompt_keys(input_key))  # a nested field, or else an error


def messages_of(row: Row, input_key: str | None, tool_key: str = "tools") -> Messages:
    """Return the prompt as messages in OpenAI's layout. A plain text is one message of the user."""
    stored_messages = _stored_messages(row, input_key)
    try:
        messages = [read_message(message) for message in stored_messages]
        if is_sharegpt(stored_messages[0]):
            messages = _with_system_field(row, messages)
    except CannotRender as error:
        raise row.error(str(error)) from None
    if not any(text_of(message["content"]).strip() for message in messages):
        raise row.error("the prompt is empty")
    has_calls = any(message.get("tool_calls") for message in messages)
    if has_calls and is_padded(_stored_tools(row, tool_key)):
        return without_nulls(messages)
    return messages


def _stored_messages(row: Row, input_key: str | None) -> list[dict[str, Any]]:
    prompt = stored_prompt(row, input_key)
    if isinstance(prompt, str) and not MESSAGES_AS_TEXT.match(prompt):
        return [{"role": "user", "content": prompt}]
    prompt = parse_cell(prompt)
    if isinstance(prompt, str):
        raise row.error(
            "the prompt begins as a list of messages, but is neither JSON nor a Python list"
        )
    if prompt and isinstance(prompt, list):
        messages = [parse_cell(message) for message in prompt]
        if all(isinstance(message, dict) for message in messages):
            return messages
    raise row.error("the prompt must be text, or a list of messages")


def _with_system_field(row: Row, messages: Messages) -> Messages:
    """Put the row's `system` field first. ShareGPT's layout may keep the system message there."""
    key = row.find("system")
    text = row.fields[key] if key else None
    if not isinstance(text, str) or not text.strip():
        return messages
    system = read_message({"role": "system", "content": text})
    if system in messages:
        return messages
    return [system, *messages]


def likely_label_key(row: Row) -> str | None:
    """Return the key that seems to hold the label, for a row without the field `label`."""
    keys = list(row.fields)
    for outer_key, value in row.fields.items():
        if isinstance(value, dict):
            keys += [f"{outer_key}.{inner_key}" for inner_key in value]
    keys.sort(key=lambda key: "ground_truth" not in key)  # verl's key comes first
    for key in keys:
        last_part = key.rpartition(".")[2]
        if last_part.strip().lower() in COMMON_LABEL_KEYS:
            return key
    return None


def has_label_field(row: Row, label_key: str | None) -> bool:
    """Return whether the row has the field `label`, or the user has named another."""
    return bool(label_key or row.find("label"))


def stored_label(row: Row, label_key: str | None, strict: bool = False) -> Any:
    """Return the label with its own type. With `strict`, an ambiguous number is an error."""
    if not has_label_field(row, label_key):
        return None
    key = label_key or "label"
    label = row.get(key)
    if not isinstance(label, str):
        return label
    column = row.layout.columns.get(row.find(key) or key)
    if is_missing_value(label, in_table=column is not None):
        return ""
    if column is None:
        return label
    try:
        return column.with_decimal_point(label)
    except AmbiguousNumber as advice:
        if strict:
            raise row.error(f"the label {label!r} has two meanings: {advice}") from None
        return label


def label_of(row: Row, label_key: str | None, required: bool = True) -> Any:
    """Return the label, with a number as text and a missing value as "".

    A built-in rule makes the label `required`. It must then be text, a number or a list of those.
    """
    key = label_key or "label"
    if required:
        _require_label_field(row, label_key)
    label = stored_label(row, label_key, strict=required)
    if label is None or (isinstance(label, float) and math.isnan(label)):
        return ""
    if not required and isinstance(label, list | dict | bool):
        return label
    if isinstance(label, list):
        for item in label:
            row.as_text(item, name=f"each item of {key!r}")  # only to check it
        return label
    return row.as_text(label, name=repr(key))


def _require_label_field(row: Row, label_key: str | None) -> None:
    if not has_label_field(row, label_key):
        likely_key = likely_label_key(row)
        if likely_key:
            raise row.error(
                f"no field 'label'. The labels seem to be under {likely_key!r}: "
                f"give --label-key {likely_key}"
            )
    row.get(label_key or "label")  # its error lists the row's fields


def is_blank(label: Any) -> bool:
    if isinstance(label, list):
        return all(map(is_blank, label))
    return isinstance(label, str) and not label.strip()


def conversation_of(row: Row, messages: Messages, label_key: str | None) -> Messages:
    """Return the messages to train on. If they do not end in an answer, the label is the answer."""
    if messages[0]["role"] == "assistant":
        raise row.error("a conversation cannot begin with a message of the assistant")
    if messages[-1]["role"] == "assistant":
        return messages
    answer = _label_as_answer(row, label_key)
    if answer.strip():
        return [*messages, {"role": "assistant", "content": answer}]
    if not any(message["role"] == "assistant" for message in messages):
        raise row.error(
            "there is nothing to train on: no message is the assistant's, and there is no label "
            "to be one"
        )
    return messages


def _label_as_answer(row: Row, label_key: str | None) -> str:
    """Return the label as the text to train on, or "" if the row has none."""
    if not has_label_field(row, label_key):
        return ""
    key = label_key or "label"
    label = row.get(key)
    if label is None or is_missing_value(str(label), in_table=False):
        return ""
    return row.text(key)


def metadata_of(row: Row, metadata_key: str) -> Any:
    """Return the row's metadata, or {} if it has none. An object stored as text is parsed."""
    key = row.find(metadata_key)
    if not key:
        return {}
    parsed = parse_cell(row.fields[key])
    if isinstance(parsed, dict):
        return parsed
    return row.fields[key] or {}


def tools_of(row: Row, tool_key: str) -> Tools:
    """Return the schemas of the row's tools."""
    tools = _stored_tools(row, tool_key)
    return without_nulls(tools) if is_padded(tools) else tools


def _stored_tools(row: Row, tool_key: str) -> Tools:
    is_default_key = tool_key == "tools"
    key = row.find("tools", "functions") if is_default_key else row.find(tool_key)
    if not key:
        return []
    value = parse_cell(row.fields[key])
    if isinstance(value, dict) and ("function" in value or "parameters" in value):
        return [value]
    if isinstance(value, list):
        tools = [parse_cell(tool) for tool in value]
        if all(isinstance(tool, dict) for tool in tools):
            return tools
    is_broken_json = isinstance(value, str) and re.match(r"\s*\[\s*\{", value)
    if is_broken_json or (value and not is_default_key):
        raise row.error(f"{key!r} must be a list of tools' schemas")
    return []  # the field only happens to have the default name
