"""The rollout function of --tools and --env.

The tool calls in a turn go to the tools. Anything else in it goes to the environment.
"""

import asyncio
import copy
import time
from collections.abc import Callable

from rocm_rl.rollout.agents.context import Context
from rocm_rl.rollout.agents.env import Env, Step, ToolStep, checked_step
from rocm_rl.rollout.agents.tool_calls import ToolCallParser, extract_tool_calls
from rocm_rl.rollout.agents.tools import Toolbox, tool_message, tool_name
from rocm_rl.rollout.data.messages import Message, Messages
from rocm_rl.rollout.failures import ErrorLog
from rocm_rl.rollout.sample import Sample
from rocm_rl.rollout.user_function import UserCodeFailed, UserFunction

MALFORMED_CALL = (
    "Error: a tool call could not be read. "
    "Keep to the form of a call exactly, and to these tools: {names}."
)


class ToolLoop:
    """Alternates between the model's turns and the replies of tools and an environment."""

    def __init__(
        self,
        make_env: Callable[[], Env] | None,
        toolbox: Toolbox,
        parser: ToolCallParser,
        max_turns: int,
        errors: ErrorLog,
    ) -> None:
        self._make_env = make_env
        self._toolbox = toolbox
        self._parser = parser
        self._max_turns = max_turns
        self._errors = errors

    async def __call__(self, sample: Sample, context: Context) -> Sample:
        if not self._make_env:
            await self._run_turns(None, sample, context)
            return sample

        env = self._make_env()
        try:
            await _reset_env(env, sample, context)
            self._require_distinct_tools(env)
            await self._run_turns(env, sample, context)
            return sample
        finally:
            closing = asyncio.ensure_future(self._close_env(env))
            with context.step_timer.paused():
                await _wait_despite_cancellation(closing, self._toolbox.timeout)

    def _require_distinct_tools(self, env: Env) -> None:
        for name in map(tool_name, getattr(env, "tools", ())):
            if name in self._toolbox.tools:
                raise UserCodeFailed(f"The environment and --tools both have a tool called {name}.")

    async def _run_turns(self, env: Env | None, sample: Sample, context: Context) -> None:
        for turn_number in range(1, self._max_turns + 1):
            is_last_turn = turn_number == self._max_turns
            await context.generate(sample)
            malformed = await extract_tool_calls(self._parser, sample, context)
            message = sample.messages[-1]
            toolbox_calls, env_message = self._split_message(message, malformed, env)

            replies: Messages = []
            if not is_last_turn:  # the model would never see the replies
                replies = await self._call_tools(toolbox_calls, context)
                if malformed:
                    replies.append(_malformed_call_reply(sample))

            if env and env_message:
                step = await _step_env(env, env_message, sample, context, self._toolbox)
                if replies:
                    replies = _in_call_order(message, replies + step.messages)
                else:
                    replies = step.messages
                if step.done:
                    sample.messages = [*sample.messages, *replies]
                    return
            elif not toolbox_calls and not malformed:
                return

            if not is_last_turn and not context.observe(sample, replies):
                return
        sample.status = "truncated"
        context.episode.ended_by = "turn_limit"

    def _split_message(
        self, message: Message, malformed: int, env: Env | None
    ) -> tuple[list[Message], Message | None]:
        """Return the calls that the toolbox answers, and what is left for the environment."""
        env_tools = {tool_name(schema) for schema in getattr(env, "tools", ())}
        toolbox_calls = []
        env_calls = []
        for call in message.get("tool_calls", []):
            if self._toolbox.tools and call["function"]["name"] not in env_tools:
                toolbox_calls.append(call)
            else:
                env_calls.append(call)

        if env_calls:
            return toolbox_calls, message | {"tool_calls": env_calls}
        if toolbox_calls or malformed:
            return toolbox_calls, None
        return [], message

    async def _call_tools(self, calls: list[Message], context: Context) -> Messages:
        """Make the calls one after another, since each may depend on the one before."""
        replies = []
        for call in calls:
            with context.step_timer.paused():  # a tool has its own timeout
                content, is_error = await self._toolbox.answer(call)
            if is_error:
                context.episode.tool_errors += 1
            replies.append(tool_message(call, content))
        return replies

    async def _close_env(self, env: Env) -> None:
        """Close the environment. The episode is complete, so a failure is only logged."""
        try:
            if hasattr(env, "close"):
                await UserFunction(env.close).call()
        except UserCodeFailed as failure:
            self._errors.add("An environment's close()", "Its episode is kept.", str(failure))


async def _reset_env(env: Env, sample: Sample, context: Context) -> None:
    """Make the environment's opening messages the sample's prompt."""
    context.episode.step_reward = 0.0
    messages = await UserFunction(env.reset).call(copy.deepcopy(sample.row))
    if not isinstance(messages, list):
        raise UserCodeFailed(
            f"An environment's reset() must return a list of messages: {messages!r:.200}."
        )
    context.start(sample, messages, tools=[*sample.tools, *getattr(env, "tools", ())])


async def _step_env(
    env: Env, message: Message, sample: Sample, context: Context, toolbox: Toolbox
) -> Step:
    """Send the model's message to the environment, and add up the step's reward and metrics."""
    returned = await UserFunction(env.step).call(copy.deepcopy(message))
    step = checked_step(returned)
    episode = context.episode
    episode.step_reward = (episode.step_reward or 0.0) + step.reward
    for name, value in step.metrics.items():
        sample.reward_fields[name] = sample.reward_fields.get(name, 0.0) + value
    if isinstance(returned, ToolStep):
        episode.tool_errors += len(returned.failures)
        for name, cause in returned.failures:
            toolbox.log_failure(name, cause)
    return step


def _malformed_call_reply(sample: Sample) -> Message:
    names = ", ".join(map(tool_name, sample.tools))
    return {"role": "tool", "content": MALFORMED_CALL.format(names=names)}


def _in_call_order(message: Message, replies: Messages) -> Messages:
    """Sort the replies like their calls. Templates show no ids, so only the order links them."""
    calls = message.get("tool_calls", [])
    positions = {call["id"]: position for position, call in enumerate(calls)}

    def position_of(reply: Message) -> int:
        call_id = reply.get("tool_call_id") if isinstance(reply, dict) else None
        return positions.get(call_id, len(positions))

    return sorted(replies, key=position_of)


async def _wait_despite_cancellation(task: "asyncio.Future[None]", seconds: float) -> None:
    """Wait up to `seconds` for a task. If this is cancelled, raise only after that wait."""
    deadline = time.monotonic() + seconds
    was_cancelled = False
    while not task.done() and time.monotonic() < deadline:
        try:
            await asyncio.wait([task], timeout=deadline - time.monotonic())
        except asyncio.CancelledError:
            was_cancelled = True
    task.cancel()
    if was_cancelled:
        raise asyncio.CancelledError
