"""Load the user's code that a job's flags name, and build the job's rollout function from it."""

import inspect
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rocm_rl.config.errors import UsageError
from rocm_rl.config.settings import DEFAULT_TURNS, Settings
from rocm_rl.config.user_code import load_function, load_named
from rocm_rl.rollout.agents.agent import AgentRollout, checked_agent
from rocm_rl.rollout.agents.apis.server import SessionServer
from rocm_rl.rollout.agents.context import Context
from rocm_rl.rollout.agents.env import Env, env_factory
from rocm_rl.rollout.agents.episode_runner import EpisodeRunner, UncheckedRollout, custom_rollout
from rocm_rl.rollout.agents.openenv import OpenEnv
from rocm_rl.rollout.agents.tool_calls import ToolCallParser
from rocm_rl.rollout.agents.tool_loop import ToolLoop
from rocm_rl.rollout.agents.tools import Tool, Toolbox, load_tools, servers_of
from rocm_rl.rollout.event_loop import CLOSE_SECONDS, EventLoop
from rocm_rl.rollout.generation import Generation, RolloutFunction, single_turn
from rocm_rl.rollout.miles import helpers
from rocm_rl.rollout.miles.convert import Converter
from rocm_rl.rollout.miles.generate_plugin import GeneratePlugin
from rocm_rl.rollout.miles.helpers import GenerateFunction
from rocm_rl.rollout.miles.host import PluginHost
from rocm_rl.rollout.rewards.grader import Grader
from rocm_rl.rollout.sample import Sample
from rocm_rl.rollout.sampler import Sampler
from rocm_rl.rollout.user_function import UserFunction


@dataclass(frozen=True)
class UserParts:
    """The user's code for a job's rollouts, loaded and checked."""

    tools: list[Tool]
    make_env: Callable[[], Env] | None
    agent: UserFunction | None
    rollout: UncheckedRollout | None
    generate_plugin: GenerateFunction | None
    rollout_plugin: UserFunction | None


def load_user_parts(settings: Settings) -> UserParts:
    """Load and check the user's code, so that a mistake shows before anything has started."""
    episodes = settings.episodes
    plugins = settings.plugins
    parts = UserParts(
        tools=load_tools(episodes),
        make_env=_load_env(settings),
        agent=_load_agent(episodes.custom_agent_function_path),
        rollout=_load_rollout(episodes.custom_rollout_path),
        generate_plugin=_load_generate_plugin(plugins.custom_generate_function_path),
        rollout_plugin=_load_rollout_plugin(plugins.rollout_function_path),
    )

    # These two are only checked here. They are loaded again where they are used.
    post_process_path = plugins.custom_reward_post_process_path
    if post_process_path:
        post_process = UserFunction.load(post_process_path, "--custom-reward-post-process-path")
        post_process.require_form("(args, samples)", positional=2)
    tis_path = settings.algorithm.custom_tis_function_path
    if tis_path and settings.algorithm.correction == "own":
        load_function(tis_path, "--custom-tis-function-path")
    return parts


def _load_env(settings: Settings) -> Callable[[], Env] | None:
    name = settings.episodes.env
    if not name:
        return None
    if settings.episodes.on_openenv:
        return partial(OpenEnv, name, settings.data.input_key, settings.images.use_images)
    if "://" in name:
        raise UsageError(
            "--env takes an OpenEnv server by its WebSocket URL, as in ws://HOST:PORT/ws."
        )
    return env_factory(load_named(name, "--env"), f"--env {name}")


def _load_agent(path: str | None) -> UserFunction | None:
    if not path:
        return None
    flag = "--custom-agent-function-path"
    return checked_agent(load_function(path, flag), flag)


def _load_rollout(path: str | None) -> UncheckedRollout | None:
    if not path:
        return None
    rollout = UserFunction(load_function(path, "--custom-rollout-path"), "A rollout function")
    rollout.require_form("(sample, context)", positional=2)
    if not rollout.is_async:
        raise UsageError("A rollout function must be async, since it awaits context.generate().")
    # It is called directly, since the errors that `context` raises must pass through it unchanged.
    return rollout.function


def _load_generate_plugin(path: str | None) -> GenerateFunction | None:
    if not path:
        return None
    flag = "--custom-generate-function-path"
    plugin = GenerateFunction(load_function(path, flag), flag)
    plugin.require_known_form()
    return plugin


def _load_rollout_plugin(path: str | None) -> UserFunction | None:
    if not path:
        return None
    plugin = UserFunction.load(path, "--rollout-function-path")
    if not inspect.isclass(plugin.function):
        form = "(args, rollout_id, data_source, evaluation=False)"
        plugin.require_form(form, positional=3, keywords=["evaluation"])
    return plugin


@dataclass(frozen=True)
class _Episodes:
    """The rollout function that runs each sample as one episode of `function`."""

    runner: EpisodeRunner
    function: UncheckedRollout

    async def __call__(self, sample: Sample, context: Context) -> list[Sample]:
        return await self.runner.run(self.function, sample, context)


@contextmanager
def start_generation(
    settings: Settings,
    parts: UserParts,
    *,
    loop: EventLoop,
    sampler: Sampler,
    parser: ToolCallParser,
    grader: Grader,
    converter: Converter,
) -> Iterator[tuple[Generation, PluginHost | None]]:
    """Choose the job's rollout function, and run the servers that it needs inside this block.

    Yields the `Generation` around that function, and the host of the plug-ins if there are any.
    """
    with ExitStack() as stack:
        host = None
        rollout_function: RolloutFunction = single_turn
        episode_function = _episode_function(settings, parts, loop, parser, grader, stack)
        if settings.plugins.generates:
            host = PluginHost(settings, sampler, grader, converter)
            stack.callback(_stop_server, loop, host.stop)
            loop.submit(host.start(loop)).result()
            generate = parts.generate_plugin or GenerateFunction(helpers.generate)
            rollout_function = GeneratePlugin(generate, host)
        if episode_function:  # beside a plug-in, it runs the episodes that the plug-in asks for
            runner = EpisodeRunner(settings, sampler, grader.errors)
            rollout_function = _Episodes(runner, episode_function)

        generation = Generation(
            loop,
            sampler,
            grader,
            rollout_function=rollout_function,
            template=parser.template,
            args=grader.args,
            end_stray_requests=host.end_stray_requests if host else None,
            max_blocked_seconds=settings.resources.phase_timeout,
        )
        # This runs before the servers stop, so that environments can still use them as they close.
        stack.callback(loop.cancel_tasks)
        yield generation, host


def on_other_engines(
    generation: Generation, settings: Settings, sampler: Sampler, grader: Grader
) -> Generation:
    """Return a `Generation` with the same rollout function, whose requests go through `sampler`."""
    rollout_function = generation.rollout_function
    if isinstance(rollout_function, _Episodes):
        runner = EpisodeRunner(settings, sampler, grader.errors)
        rollout_function = _Episodes(runner, rollout_function.function)
    return replace(generation, sampler=sampler, rollout_function=rollout_function)


def _episode_function(
    settings: Settings,
    parts: UserParts,
    loop: EventLoop,
    parser: ToolCallParser,
    grader: Grader,
    stack: ExitStack,
) -> UncheckedRollout | None:
    """Return the rollout function of a multi-turn job, or None. Its server stops with `stack`."""
    if parts.agent:
        server = SessionServer()
        stack.callback(_stop_server, loop, server.endpoint.stop)
        loop.submit(server.endpoint.start()).result()
        return AgentRollout(parts.agent, server, parser, grader)
    if parts.rollout:
        return custom_rollout(parts.rollout)
    if parts.make_env or parts.tools:
        for mcp_server in servers_of(parts.tools):
            stack.callback(mcp_server.close)
            mcp_server.open()
        toolbox = Toolbox(
            parts.tools, settings.episodes.step_timeout, grader.errors, settings.images.use_images
        )
        max_turns = settings.episodes.max_turns or DEFAULT_TURNS
        return ToolLoop(parts.make_env, toolbox, parser, max_turns, grader.errors)
    return None


def _stop_server(loop: EventLoop, stop: Callable[[], Coroutine[Any, Any, None]]) -> None:
    with suppress(Exception):  # for example a timeout, if the user's code blocks the loop
        loop.submit(stop()).result(CLOSE_SECONDS)
