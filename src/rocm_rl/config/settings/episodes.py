"""The flags of multi-turn episodes, and of Miles' and slime's plug-ins."""

import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pydantic import PositiveFloat, PositiveInt

from rocm_rl.config.secrets import MCP_PREFIX
from rocm_rl.config.settings.section import Component, Section, flag

if TYPE_CHECKING:
    from rocm_rl.config.settings.job import Settings

DEFAULT_TURNS = 16


def is_mcp_server(entry: str) -> bool:
    """Say whether an entry of --tools names an MCP server, and not Python functions."""
    return entry.startswith((MCP_PREFIX, "http://", "https://"))


def _tool_entry_problems(entries: list[str]) -> Iterator[str]:
    """Find what was meant as an MCP server. No entry is repeated, since it may hold a secret."""
    for entry in entries:
        if entry.startswith(MCP_PREFIX):
            try:
                words = shlex.split(entry.removeprefix(MCP_PREFIX))
            except ValueError:
                words = []
            if not words:
                yield "--tools: mcp: must be followed by a command, whose quotes are all closed."
        elif not is_mcp_server(entry):
            is_file = ".py:" in entry or entry.endswith(".pickle")
            if "://" in entry or (" " in entry and not is_file):
                yield '--tools takes an MCP server by its http(s):// URL, or as "mcp:COMMAND".'


class EpisodeSettings(Section):
    """What runs a multi-turn episode: an environment, tools, an agent or a rollout function."""

    env: str | None = flag(
        None,
        "your rocm_rl.Env, as file.py:Name or an import path, or an OpenEnv server's ws:// URL",
    )
    tools: list[str] = flag(
        [],
        "functions that the model may call, or lists of them, as file.py:name or import paths; "
        'or MCP servers, as a URL or "mcp:COMMAND"',
    )
    custom_agent_function_path: str | None = flag(
        None, "your agent, which talks to base_url in OpenAI's or Anthropic's API"
    )
    custom_rollout_path: str | None = flag(
        None, "your async function of (sample, context), which runs an episode"
    )
    max_turns: PositiveInt | None = flag(
        None, "limit on the model's turns (default: 16 for --env and --tools)"
    )
    step_timeout: PositiveFloat = flag(
        600, "seconds that a tool, or your code between two turns, may take"
    )
    max_concurrent_episodes: PositiveInt | None = flag(
        None, "episodes that run at once (default: all; 1 for an OpenEnv URL)"
    )
    admit_episodes: bool = flag(
        True, "let episodes take turns only while their contexts fit the engines' KV pools"
    )
    tool_call_parser: str | None = flag(
        None, "SGLang's parser of tool calls (default: the one that fits the chat template)"
    )
    generate_tool_specs_path: str | None = flag(
        None,
        "Miles' form of --tools: a list of schemas. Needs --generate-execute-tool-function-path",
    )
    generate_execute_tool_function_path: str | None = flag(
        None, "your function of (name, arguments) that runs the tools of --generate-tool-specs-path"
    )

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.generate_tool_specs_path)

    @property
    def mcp_servers(self) -> list[str]:
        return [entry for entry in self.tools if is_mcp_server(entry)]

    @property
    def chats(self) -> bool:
        """Say whether we render the turns, so that the prompt needs the chat template too."""
        return bool(self.env or self.has_tools or self.custom_agent_function_path)

    @property
    def on_openenv(self) -> bool:
        return (self.env or "").startswith(("ws://", "wss://"))

    def _flags_that_run_episodes(self, plugins: "PluginSettings") -> Iterator[str]:
        if self.env:  # an environment may come with tools
            yield "--env"
        elif self.has_tools:
            yield "--tools"
        if self.custom_agent_function_path:
            yield "--custom-agent-function-path"
        if self.custom_rollout_path:
            yield "--custom-rollout-path"
        if plugins.custom_generate_function_path:
            yield "--custom-generate-function-path"
        elif plugins.rollout_function_path and (self.env or self.custom_rollout_path):
            # As in Miles, an agent, tools or a generate function may run its episodes.
            yield "--rollout-function-path"

    def find_problems(self, job: "Settings") -> Iterator[str]:
        runners = list(self._flags_that_run_episodes(job.plugins))
        if len(runners) > 1:
            yield f"{' and '.join(runners)} each run the whole episode. Give one of them."
        yield from _tool_entry_problems(self.tools)
        if bool(self.generate_tool_specs_path) != bool(self.generate_execute_tool_function_path):
            yield (
                "--generate-tool-specs-path and --generate-execute-tool-function-path go together."
            )

    def why_not_admitted(self, job: "Settings") -> str:
        """Return why the job ignores --admit-episodes, or nothing if it does not."""
        if not (job.multi_turn and job.has_engines):
            return "the job generates no episodes of several turns"
        if job.engine.engine == "transformers" or "disable_radix_cache" in job.engine.passthrough:
            return "SGLang's prefix cache is not in use"
        if "enable_dp_attention" in job.engine.passthrough:
            return "under DP attention each rank has its own KV pool, and SGLang picks the rank"
        if "enable_hierarchical_cache" in job.engine.passthrough:
            return "SGLang keeps the evicted prefixes in host memory"
        if job.engine.is_deterministic or job.layers.deterministic_mode:
            return "a deterministic job's samples must not depend on timing"
        return ""

    def components(self, job: "Settings") -> Iterator[Component]:
        yield Component(
            reads=["max_turns", "step_timeout", "max_concurrent_episodes", "tool_call_parser"],
            is_on=job.multi_turn,
            why_off="the job has single turns",
        )
        why_off = self.why_not_admitted(job)
        yield Component(reads=["admit_episodes"], is_on=not why_off, why_off=why_off)
        yield Component(
            reads=["max_turns"],
            is_on=self.chats or not job.plugins.generates,
            why_off="the plug-in counts its own turns",
        )


class PluginSettings(Section):
    """Functions that were written for Miles or slime, and the `args` that they get."""

    custom_generate_function_path: str | None = flag(
        None, "a Miles or slime function that generates one sample"
    )
    rollout_function_path: str | None = flag(
        None,
        "a Miles or slime function that makes a whole rollout or evaluation. "
        "Not with --partial-rollout or --fully-async",
    )
    custom_reward_post_process_path: str | None = flag(
        None, "a Miles or slime function that turns rewards into advantages"
    )
    custom_config_path: str | None = flag(
        None, "YAML file whose keys set flags, or become attributes of your functions' `args`"
    )
    custom_args: dict[str, Any] = flag({}, "JSON: further attributes of `args`")

    @property
    def generates(self) -> bool:
        """Say whether a plug-in generates the samples."""
        return bool(self.custom_generate_function_path or self.rollout_function_path)

    def find_problems(self, job: "Settings") -> Iterator[str]:
        if self.rollout_function_path and job.loop.streams:
            yield (
                "--rollout-function-path makes whole rollouts, so it cannot stream. "
                "With --partial-rollout or --fully-async, use --custom-generate-function-path."
            )
