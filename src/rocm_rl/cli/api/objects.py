"""Hold the user's reward, environment, tools and agent, and answer the job's calls to them."""

import contextlib
from collections.abc import Callable, Iterable
from decimal import Decimal
from fractions import Fraction
from typing import Any

from pydantic_core import to_jsonable_python

from rocm_rl.cli.api.images import with_images_as_text
from rocm_rl.config.errors import UsageError
from rocm_rl.rollout.agents.agent import KEYWORDS, checked_agent
from rocm_rl.rollout.agents.env import Env, Step, checked_step, env_factory
from rocm_rl.rollout.agents.tools import is_image, items_of, reply_text, tools_of
from rocm_rl.rollout.miles.convert import callers_sample_adapter
from rocm_rl.rollout.rewards.function import RewardFunction
from rocm_rl.rollout.user_function import UserCodeFailed, UserFunction, json_fallback


def _portable(value: Any) -> Any:
    """Return the value in types that the job's process is sure to know."""
    if isinstance(value, Decimal | Fraction):  # JSON's form of these is text
        return float(value)
    try:
        return to_jsonable_python(value, fallback=json_fallback)
    except ValueError as error:
        raise UserCodeFailed(f"The value cannot be sent to the job: {error}") from None


class CallersObjects:
    """The user's objects. Each async method answers one kind of request from the job."""

    def __init__(
        self, reward: Any, env: Any, tools: Iterable[Any] | None, agent: Callable[..., Any] | None
    ) -> None:
        """Raise if one of them is not what its keyword takes."""
        if reward is not None and not callable(reward):
            raise UsageError(
                "reward= takes a function. "
                "A built-in rule goes to rm_type=, and a path to custom_rm_path=."
            )
        if agent is not None and not callable(agent):
            raise UsageError("agent= takes a function. A path goes to custom_agent_function_path=.")
        self.make_env = None if env is None else env_factory(env, "env=")
        self.tools = {tool.name: tool for tool in tools_of(tools or [], "tools=")}
        self.agent_function = None if agent is None else checked_agent(agent, "agent=")
        self.reward_function = None if reward is None else RewardFunction(reward, "reward=")
        self._adapt_sample = callers_sample_adapter(reward)
        self._envs: dict[int, Env] = {}

    async def reward(self, args: Any, sample: Any) -> Any:
        assert self.reward_function
        reward = await self.reward_function.call(args, self._adapt_sample(sample))
        return _portable(reward)

    async def tool(self, name: str, arguments: dict[str, Any]) -> Any:
        result = await UserFunction(self.tools[name].run).call(arguments)
        if not any(map(is_image, items_of(result))):
            return reply_text(result)
        # Only the job knows whether its model sees images.
        if is_image(result):
            return result
        return [item if is_image(item) else _portable(item) for item in result]

    async def agent(self, *values: Any) -> Any:
        assert self.agent_function
        offered = dict(zip(KEYWORDS, values, strict=True))
        keywords = self.agent_function.bind_by_name(offered)
        return _portable(await self.agent_function.call(**keywords))

    async def reset_env(self, number: int, row: dict[str, Any]) -> Any:
        """Open an environment, and return its opening messages and its tools."""
        assert self.make_env
        env = self.make_env()
        self._envs[number] = env
        messages = await UserFunction(env.reset).call(row)
        tools = list(getattr(env, "tools", ()))
        return _portable([with_images_as_text(messages), tools])

    async def step_env(self, number: int, message: dict[str, Any]) -> Step:
        env = self._envs[number]
        step = checked_step(await UserFunction(env.step).call(message))
        messages = _portable(with_images_as_text(step.messages))
        return Step(messages, step.reward, step.done, step.metrics)

    async def close_env(self, number: int) -> None:
        env = self._envs.pop(number, None)
        if env is not None and hasattr(env, "close"):
            await UserFunction(env.close).call()

    async def close_envs(self) -> None:
        """Close those that a job which died has left open."""
        for number in list(self._envs):
            with contextlib.suppress(UserCodeFailed):
                await self.close_env(number)

    def close(self) -> None:
        if self.reward_function:
            self.reward_function.close()
