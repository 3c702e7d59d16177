"""Anthropic's Messages API."""

import json
from collections.abc import Iterator
from typing import Annotated, Literal

from aiohttp import web
from pydantic import BaseModel, Field, PositiveInt

from rocm_rl.rollout.agents.apis import wire
from rocm_rl.rollout.agents.apis.wire import Json
from rocm_rl.rollout.agents.chat import ChatReply, ChatRequest, ToolChoice
from rocm_rl.rollout.agents.endpoint import RequestRefused, validate
from rocm_rl.rollout.agents.session import Session
from rocm_rl.rollout.data.messages import Message, Messages

TOOL_CHOICES: dict[str, ToolChoice] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}
SIGNATURE = "unsigned"  # clients send a thinking block back only if it has one


class _Text(BaseModel):
    type: Literal["text"]
    text: str


_Texts = Annotated[list[_Text], wire.text_as_part("text")]


class _Image(BaseModel):
    type: Literal["image"]
    source: Json


class _Thinking(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[_Text | _Image], wire.text_as_part("text")] = []


_Block = Annotated[_Text | _Image | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]


class _Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[_Block], wire.text_as_part("text")]


class _Tool(BaseModel):
    type: Literal["custom"] | None = None  # only Anthropic's models know the other types
    name: str
    description: str | None = None
    input_schema: Json


class _ToolChoice(BaseModel):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Format(BaseModel):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class _OutputConfig(BaseModel):
    format: _Format | None = None


class _Body(BaseModel):
    """The fields of a request that are read."""

    model: str | None = None
    system: _Texts | None = None
    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # the earlier name of `output_config.format`
    max_tokens: PositiveInt | None = None
    stop_sequences: list[str] | None = None
    thinking: Json | None = None
    stream: bool | None = None

    @property
    def shows_thinking(self) -> bool:
        """Return whether to send thinking blocks. Without them, clients expect the text first."""
        return self.thinking is not None and self.thinking.get("type") != "disabled"


async def create(raw: Json, session: Session) -> web.Response:
    body = validate(_Body, raw)
    if body.messages[-1].role == "assistant":
        raise RequestRefused("rocm-rl cannot continue an assistant's message. End with the user's.")
    reply = await session.reply(_as_request(body))
    message = _as_anthropic_message(reply, body)
    if body.stream:
        return wire.event_stream(list(_events(message)))
    return web.json_response(message)


async def count_tokens(raw: Json, session: Session) -> web.Response:
    request = _as_request(validate(_Body, raw))
    return web.json_response({"input_tokens": session.count_tokens(request)})


def _as_request(body: _Body) -> ChatRequest:
    messages = [{"role": "system", "content": _text(body.system)}] if body.system else []
    for message in body.messages:
        if message.role == "assistant":
            messages.append(_assistant_message(message))
        else:
            messages += _results_and_text(message)

    tools = [
        wire.chat_tool(name=tool.name, description=tool.description, parameters=tool.input_schema)
        for tool in body.tools or []
    ]
    choice = body.tool_choice or _ToolChoice()
    output_config = body.output_config or _OutputConfig()
    output_format = output_config.format or body.output_format
    return ChatRequest(
        messages=messages,
        tools=tools,
        tool_choice=TOOL_CHOICES[choice.type],
        forced_tool=choice.name,
        parallel_calls=not choice.disable_parallel_tool_use,
        json_schema=output_format.definition if output_format else None,
        max_tokens=body.max_tokens,
        stop=body.stop_sequences or [],
    )


def _text(blocks: list[_Text]) -> str:
    return "\n\n".join(block.text for block in blocks)


def _content(blocks: list[_Text | _Image]) -> str | list[Json]:
    texts = [block for block in blocks if isinstance(block, _Text)]
    if len(texts) == len(blocks):
        return _text(texts)
    return [block.model_dump() for block in blocks]


def _assistant_message(message: _Message) -> Message:
    texts = [block for block in message.content if isinstance(block, _Text)]
    turn: Message = {"role": "assistant", "content": _text(texts)}
    for block in message.content:
        if isinstance(block, _Thinking):
            turn["reasoning_content"] = block.thinking
        elif isinstance(block, _ToolUse):
            call = wire.chat_tool_call(block.id, block.name, json.dumps(block.input))
            turn.setdefault("tool_calls", []).append(call)
    return turn


def _results_and_text(message: _Message) -> Messages:
    """Return a user's message as one message for each tool result, and then one for its text."""
    messages = [
        {"role": "tool", "tool_call_id": block.tool_use_id, "content": _content(block.content)}
        for block in message.content
        if isinstance(block, _ToolResult)
    ]
    blocks = [block for block in message.content if isinstance(block, _Text | _Image)]
    if blocks or not messages:
        messages.append({"role": message.role, "content": _content(blocks)})
    return messages


def _stop_reason(reply: ChatReply) -> str:
    if reply.tool_calls:
        return "tool_use"
    if reply.stop_string:
        return "stop_sequence"
    if reply.truncated:
        return "max_tokens"
    return "end_turn"


def _as_anthropic_message(reply: ChatReply, body: _Body) -> Json:
    blocks = []
    reasoning = reply.message.get("reasoning_content")
    if reasoning and body.shows_thinking:
        blocks.append({"type": "thinking", "thinking": reasoning, "signature": SIGNATURE})
    if reply.message["content"] or not reply.tool_calls:
        blocks.append({"type": "text", "text": reply.message["content"]})
    for call in reply.tool_calls:
        name = call["function"]["name"]
        arguments = json.loads(call["function"]["arguments"])
        blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    return {
        "id": wire.new_id("msg_"),
        "type": "message",
        "role": "assistant",
        "model": body.model or wire.MODEL,
        "content": blocks,
        "stop_reason": _stop_reason(reply),
        "stop_sequence": reply.stop_string,
        "usage": {"input_tokens": reply.prompt_length, "output_tokens": reply.completion_length},
    }


def _events(message: Json) -> Iterator[Json]:
    """Yield the events from which a client puts the message together again."""
    ending = {name: message[name] for name in ("stop_reason", "stop_sequence")}
    usage = message["usage"] | {"output_tokens": 0}
    started: Json = message | dict.fromkeys(ending) | {"content": [], "usage": usage}
    yield {"type": "message_start", "message": started}
    for index, block in enumerate(message["content"]):
        empty_block, delta = _as_start_and_delta(block)
        yield {"type": "content_block_start", "index": index, "content_block": empty_block}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        if block["type"] == "thinking":
            signature = {"type": "signature_delta", "signature": SIGNATURE}
            yield {"type": "content_block_delta", "index": index, "delta": signature}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": message["usage"]}
    yield {"type": "message_stop"}


def _as_start_and_delta(block: Json) -> tuple[Json, Json]:
    kind = block["type"]
    if kind == "tool_use":
        delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        return block | {"input": {}}, delta
    # A block of text or thinking holds it under the name of its type.
    return block | {kind: ""}, {"type": f"{kind}_delta", kind: block[kind]}
