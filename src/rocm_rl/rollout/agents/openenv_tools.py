"""List and call the tools of an OpenEnv `MCPEnvironment`."""

import asyncio
import contextlib
import json
from dataclasses import dataclass
from typing import Any

from rocm_rl.rollout.agents import connection_loop, mcp_format
from rocm_rl.rollout.agents.openenv_session import LIST_TOOLS, Session
from rocm_rl.rollout.user_function import UserCodeFailed

PEEK_SECONDS = 10
Value = str | mcp_format.ResultWithImages


@dataclass(frozen=True)
class CallResult:
    value: Value
    is_error: bool
    reward: float = 0.0
    done: bool = False

    def checked_value(self) -> Value:
        """Return the value, or raise if it is an error message."""
        if self.is_error:
            raise mcp_format.tool_failure(str(self.value))
        return self.value


def actions_are_calls(action_schema: dict[str, Any]) -> bool:
    """Say whether the environment's action is OpenEnv's `CallToolAction`, or derives from it."""
    fields = action_schema.get("properties", {})
    return "tool_name" in fields and fields.get("type", {}).get("default") == "call_tool"


async def list_tools(session: Session, action_schema: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the environment's tools in OpenAI's form. One that has none returns an empty list."""
    tools = None
    if actions_are_calls(action_schema):
        # Only this list has the tools that the environment offers for training alone.
        reply = await session.exchange("step", {"type": "list_tools"})
        tools = (reply.data.get("observation") or {}).get("tools")
    if not tools:  # an action class of the environment's own refuses `list_tools`
        reply = await session.exchange("mcp", LIST_TOOLS)
        tools = (reply.data.get("result") or {}).get("tools")
    if not tools and actions_are_calls(action_schema):
        raise UserCodeFailed(f"{session.name} takes only tool calls, and lists no tools.")
    return [mcp_format.function_schema(tool) for tool in tools or []]


def peek_at_tools(url: str) -> list[dict[str, Any]]:
    """Return the tools for a rehearsal's model to call, or none if the server is not up yet."""

    async def ask() -> list[dict[str, Any]]:
        session = Session(url)
        try:
            return await list_tools(session, await session.open())
        finally:
            await session.close()

    with contextlib.suppress(Exception):  # the episodes will say what is wrong
        return connection_loop.submit(asyncio.wait_for(ask(), PEEK_SECONDS)).result()
    return []


async def call_as_step(session: Session, name: str, arguments: dict[str, Any]) -> CallResult:
    """Call a tool as the environment's action, which may earn a reward and end the episode."""
    action = {"type": "call_tool", "tool_name": name, "arguments": arguments}
    reply = await session.exchange("step", action)
    if reply.is_error and reply.data.get("code") == "VALIDATION_ERROR":
        return CallResult(json.dumps(reply.data), is_error=True)
    if reply.is_error:
        raise UserCodeFailed(f"{session.name} failed in a step: {reply.describe_error()}")

    observation = reply.data.get("observation") or {}
    if "result" not in observation:  # the environment has answered with a class of its own
        fields = {key: value for key, value in observation.items() if key != "metadata"}
        observation = {"result": fields}
    value, is_error = _value_and_failure(observation)
    reward = reply.data.get("reward") or 0.0
    return CallResult(value, is_error, reward, done=bool(reply.data.get("done")))


async def call_directly(session: Session, name: str, arguments: dict[str, Any]) -> CallResult:
    """Call a tool of an environment whose actions are something else. It earns no reward."""
    params = {"name": name, "arguments": arguments}
    request = {"jsonrpc": "2.0", "id": 0, "method": "tools/call", "params": params}
    reply = await session.exchange("mcp", request)
    if reply.is_error:
        raise UserCodeFailed(f"{session.name} failed in a tool call: {reply.describe_error()}")
    return CallResult(*_value_and_failure(reply.data))


def _value_and_failure(outcome: dict[str, Any]) -> tuple[Value, bool]:
    """Read a `result` or an `error`, which both kinds of call return."""
    error = outcome.get("error")
    if error:
        message = error.get("message") if isinstance(error, dict) else error
        return str(message), True
    result = outcome.get("result")
    if mcp_format.is_error(result):
        return mcp_format.result_text(result), True
    return mcp_format.result_value(result), False
