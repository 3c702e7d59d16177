"""Use an OpenEnv server as an environment. Each episode is one session on its WebSocket."""

import json
from functools import partial
from typing import Any

from rocm_rl.rollout.agents import openenv_tools
from rocm_rl.rollout.agents.env import Env, Step, ToolStep
from rocm_rl.rollout.agents.openenv_session import ServerFull, ServerReply, Session
from rocm_rl.rollout.agents.tools import error_reply, shown_content, tool_message
from rocm_rl.rollout.data.fields import prompt_keys
from rocm_rl.rollout.data.messages import Message, Messages
from rocm_rl.rollout.user_function import UserCodeFailed, with_retries

# Seconds between attempts while the server is full. The previous session may still be closing.
RETRY_DELAYS = (0.1, 0.5, 2, 5)
BAD_ACTION_CODES = ("VALIDATION_ERROR", "INVALID_JSON")  # the model's mistakes, not the server's
ASK_FOR_JSON = "Answer each time with one JSON object of this schema, and nothing else:\n{schema}"


class OpenEnv(Env):
    """Forwards `reset`, `step` and the model's tool calls to an OpenEnv server."""

    def __init__(self, url: str, input_key: str | None, shows_images: bool = False) -> None:
        self._url = url
        self._shows_images = shows_images
        self._prompt_keys = prompt_keys(input_key)
        self._session = Session(url)
        self._action_schema: dict[str, Any] = {}
        self._text_field: str | None = None  # None if the model must write its actions as JSON
        self._takes_only_calls = False

    async def reset(self, row: dict[str, Any]) -> Messages:
        """Reset with the row's `reset` arguments. Its prompt precedes the first observation."""
        open_session = partial(self._open_session, row.get("reset") or {})
        reply = await with_retries(open_session, RETRY_DELAYS, _is_server_full)
        schema = self._action_schema
        self.tools = await openenv_tools.list_tools(self._session, schema)
        self._text_field = _only_text_field(schema)
        if self.tools:
            has_fields = bool(_without_metadata(schema.get("properties", {})))
            self._takes_only_calls = openenv_tools.actions_are_calls(schema) or not has_fields

        prompt = next((row[key] for key in self._prompt_keys if key in row), "")
        paragraphs = []
        if not self._text_field and not self._takes_only_calls:
            paragraphs.append(ASK_FOR_JSON.format(schema=json.dumps(schema)))
        paragraphs.append(_first_observation_text(reply.data.get("observation"), bool(prompt)))
        text = "\n\n".join(filter(None, paragraphs))

        if isinstance(prompt, list):
            return [*prompt, _user_message(text)] if text else prompt
        return [_user_message("\n\n".join(filter(None, [prompt, text])))]

    async def _open_session(self, arguments: dict[str, Any]) -> ServerReply:
        self._action_schema = await self._session.open()
        try:
            reply = await self._session.exchange("reset", arguments)
        except ServerFull:
            await self._session.close()
            self._session = Session(self._url)
            raise
        if reply.is_error:
            raise UserCodeFailed(f"{self._session.name} refused to reset: {reply.describe_error()}")
        return reply

    async def step(self, message: dict[str, Any]) -> Step:
        if self.tools and message.get("tool_calls"):
            return await self._call_tools(message["tool_calls"])
        if self._takes_only_calls:  # as with --tools, a turn without a call is the final answer
            return Step(done=True)
        return await self._act(message["content"])

    async def _call_tools(self, calls: list[Message]) -> Step:
        """Make the calls in order, until one ends the episode."""
        call_tool = openenv_tools.call_directly
        if self._takes_only_calls:
            call_tool = openenv_tools.call_as_step

        replies = []
        failures = []
        reward = 0.0
        for call in calls:
            name = call["function"]["name"]
            result = await call_tool(self._session, name, json.loads(call["function"]["arguments"]))
            reward += result.reward
            try:
                content = shown_content(result.checked_value(), self._shows_images)
            except UserCodeFailed as failure:
                failures.append((name, str(failure)))
                content = error_reply(name, failure.summary)
            replies.append(tool_message(call, content))
            if result.done:
                break
        return ToolStep(replies, reward, result.done, failures=failures)

    async def _act(self, content: str) -> Step:
        """Send the model's text as an action."""
        action = {self._text_field: content} if self._text_field else _find_json_object(content)
        if action is None:
            error = _user_message("Error: that is not a JSON object.")
            return Step([error], metrics={"bad_actions": 1})

        reply = await self._session.exchange("step", action)
        if not reply.is_error:
            text = _observation_text(reply.data.get("observation"))
        elif reply.data.get("code") in BAD_ACTION_CODES:
            text = f"Error: {json.dumps(reply.data)}"
        else:
            raise UserCodeFailed(f"{self._session.name} failed in a step: {reply.describe_error()}")
        return Step(
            messages=[_user_message(text)],
            reward=reply.data.get("reward") or 0.0,
            done=bool(reply.data.get("done")),
            metrics={"bad_actions": 1 if reply.is_error else 0},
        )

    async def close(self) -> None:
        await self._session.close()


def _is_server_full(error: BaseException) -> bool:
    return isinstance(error, ServerFull)


def _user_message(text: str) -> Message:
    return {"role": "user", "content": text}


def _without_metadata(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name != "metadata"}


def _observation_text(observation: Any) -> str:
    """Return an observation that is a single string as it is, and any other as JSON."""
    values = [observation]
    if isinstance(observation, dict):
        observation = _without_metadata(observation)
        values = list(observation.values())
    if len(values) == 1 and isinstance(values[0], str):
        return values[0]
    return json.dumps(observation, ensure_ascii=False)


def _first_observation_text(observation: Any, has_prompt: bool) -> str:
    """Return the text of a reset. An `MCPEnvironment` often has nothing in it but metadata."""
    if not isinstance(observation, dict) or _without_metadata(observation):
        return _observation_text(observation)
    if has_prompt or not observation.get("metadata"):
        return ""
    return _observation_text(observation["metadata"])


def _only_text_field(action_schema: dict[str, Any]) -> str | None:
    """Return the field that can take the model's text, if an action needs only that one string."""
    fields = _without_metadata(action_schema.get("properties", {}))
    required = action_schema.get("required") or list(fields)
    if len(required) != 1:
        return None
    [name] = required
    is_text = fields.get(name, {}).get("type") == "string"
    return name if is_text else None


def _find_json_object(text: str) -> dict[str, Any] | None:
    """Parse the text from its first `{` to its last `}`. Return None if that fails."""
    try:
        start = text.index("{")
        end = text.rindex("}") + 1
        return json.loads(text[start:end])
    except (ValueError, RecursionError):
        return None
