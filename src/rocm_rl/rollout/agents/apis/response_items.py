"""Translate between the items of OpenAI's Responses API and chat messages."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from rocm_rl.rollout.agents.apis import wire
from rocm_rl.rollout.agents.apis.wire import Json
from rocm_rl.rollout.agents.chat import ChatReply
from rocm_rl.rollout.data.messages import Message, Messages


class _Text(BaseModel):
    type: Literal["input_text", "output_text", "reasoning_text", "text"]
    text: str


class _Image(BaseModel):
    type: Literal["input_image"]
    image_url: str


_Content = Annotated[list[_Text | _Image], wire.text_as_part("text")]


class _MessageItem(BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Reasoning(BaseModel):
    type: Literal["reasoning"]
    content: _Content | None = None


class _Call(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _CallOutput(BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: _Content


def _message_by_default(item: Any) -> Any:
    return {"type": "message", **item} if isinstance(item, dict) else item


Item = Annotated[
    _MessageItem | _Reasoning | _Call | _CallOutput,
    Field(discriminator="type"),
    BeforeValidator(_message_by_default),
]


def _text(parts: list[_Text | _Image] | None) -> str:
    return "".join(part.text for part in parts or [] if isinstance(part, _Text))


def _content(parts: list[_Text | _Image]) -> str | list[Json]:
    if any(isinstance(part, _Image) for part in parts):
        return [part.model_dump() for part in parts]
    return _text(parts)


def as_messages(items: list[Item]) -> Messages:
    """Return the items as messages. The model's consecutive items are one turn."""
    messages: Messages = []
    for item in items:
        if isinstance(item, _CallOutput):
            content = _content(item.output)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
        elif isinstance(item, _MessageItem) and item.role != "assistant":
            messages.append({"role": item.role, "content": _content(item.content)})
        else:
            if _starts_turn(item, messages):
                messages.append({"role": "assistant", "content": ""})
            _add_to_turn(messages[-1], item)
    return messages


def _starts_turn(item: Item, messages: Messages) -> bool:
    """Return whether the model's item starts a turn. A turn has one text, after its reasoning."""
    if not messages or messages[-1]["role"] != "assistant":
        return True
    return bool(messages[-1]["content"]) and not isinstance(item, _Call)


def _add_to_turn(turn: Message, item: _MessageItem | _Reasoning | _Call) -> None:
    if isinstance(item, _Call):
        call = wire.chat_tool_call(item.call_id, item.name, item.arguments)
        turn.setdefault("tool_calls", []).append(call)
    elif isinstance(item, _MessageItem):
        turn["content"] = _text(item.content)
    elif item.content:
        turn["reasoning_content"] = _text(item.content)


def output_items(reply: ChatReply) -> list[Json]:
    """Return a reply as items: its reasoning, its text and its calls."""
    items = []
    reasoning = reply.message.get("reasoning_content")
    if reasoning:
        part = {"type": "reasoning_text", "text": reasoning}
        item = {"type": "reasoning", "id": wire.new_id("rs_"), "summary": [], "content": [part]}
        items.append(item)
    if reply.message["content"] or not reply.tool_calls:
        items.append(_message_item(reply))
    items += map(_call_item, reply.tool_calls)
    return items


def _message_item(reply: ChatReply) -> Json:
    part = {
        "type": "output_text",
        "text": reply.message["content"],
        "annotations": [],
        "logprobs": wire.openai_log_probs(reply.log_probs or []),
    }
    return {
        "type": "message",
        "id": wire.new_id("msg_"),
        "role": "assistant",
        "status": "incomplete" if reply.truncated else "completed",
        "content": [part],
    }


def _call_item(call: Json) -> Json:
    return {
        "type": "function_call",
        "id": wire.new_id("fc_"),
        "call_id": call["id"],
        "name": call["function"]["name"],
        "arguments": call["function"]["arguments"],
        "status": "completed",
    }
