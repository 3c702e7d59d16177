"""Load the user's tools, and answer the model's calls of them."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import PIL.Image
import pydantic
from pydantic_core import to_json

from rocm_rl.config.errors import UsageError
from rocm_rl.config.settings import EpisodeSettings
from rocm_rl.config.settings.episodes import is_mcp_server
from rocm_rl.config.user_code import load_function, load_object
from rocm_rl.rollout.agents.mcp_format import ResultWithImages
from rocm_rl.rollout.agents.mcp_server import McpServer, ServerUnavailable, listed_schemas
from rocm_rl.rollout.agents.tool_schemas import WRONG_ARGUMENTS, TypedFunction
from rocm_rl.rollout.data.image_parts import Part, image_part, is_image_part, source_of, text_part
from rocm_rl.rollout.failures import ErrorLog
from rocm_rl.rollout.user_function import (
    UserCodeFailed,
    UserCodeTimedOut,
    UserFunction,
    json_fallback,
)

MAX_REPLY_CHARACTERS = 1 << 20
MODEL_SEES_ERROR = (
    "The model gets an error message as the reply, and such calls count in tool_errors."
)


@dataclass(frozen=True)
class Tool:
    """A tool's schema, and the function that answers its calls."""

    schema: dict[str, Any]  # in OpenAI's form
    run: Callable[[dict[str, Any]], Any]  # takes the model's arguments
    server: McpServer | None = None  # None for a Python function

    @property
    def name(self) -> str:
        return tool_name(self.schema)


def in_openai_form(schema: dict[str, Any]) -> dict[str, Any]:
    """Wrap a bare function schema as OpenAI's API does."""
    if "function" in schema:
        return schema
    return {"type": "function", "function": schema}


def tool_name(schema: dict[str, Any]) -> str:
    return in_openai_form(schema)["function"]["name"]


def tool_of(function: Any, source: str) -> Tool:
    """Make a tool from a Python function. `source` names the flag or keyword in error messages."""
    if isinstance(function, Tool):
        return function
    if isinstance(function, dict):
        raise UsageError(
            f"{source} takes functions. "
            "Schemas whose calls you answer yourself go in an Env's `tools`."
        )
    name = getattr(function, "__name__", "")
    if not (callable(function) and name.isidentifier()):
        raise UsageError(
            f"{source} takes functions that have a name, and {function!r:.80} is not one."
        )

    try:
        typed = TypedFunction(function)
        parameters = typed.parameters_schema()
    except (TypeError, NameError, ValueError, pydantic.PydanticUserError) as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(
            f"{source}: the parameters of {name} have no JSON schema: {cause}"
        ) from None
    schema = {"name": name, "description": typed.description, "parameters": parameters}
    return Tool(in_openai_form(schema), typed.call)


def tools_of(functions: Iterable[Any], source: str) -> list[Tool]:
    """Make a tool from each function. Their names must differ."""
    tools = [tool_of(function, source) for function in functions]
    by_name: dict[str, Tool] = {}
    for tool in tools:
        if tool.name in by_name:
            raise UsageError(f"{source}: {_describe_clash(by_name[tool.name], tool)}.")
        by_name[tool.name] = tool
    return tools


def _describe_clash(first: Tool, second: Tool) -> str:
    text = f"two tools are called {first.name}"
    if not first.server and not second.server:
        return text
    origins = [tool.server.name if tool.server else "a function" for tool in (first, second)]
    return f"{text}: one is from {origins[0]}, and the other from {origins[1]}"


def load_tools(settings: EpisodeSettings) -> list[Tool]:
    """Load the tools of --tools, and those of Miles' two --generate-* flags."""
    functions: list[Any] = []
    for path in settings.tools:
        if is_mcp_server(path):
            functions += _load_server_tools(path)
            continue
        loaded = load_object(path, "--tools")
        if isinstance(loaded, list | tuple):
            functions += loaded
        else:
            functions.append(load_function(path, "--tools"))

    specs_path = settings.generate_tool_specs_path
    execute_path = settings.generate_execute_tool_function_path
    if specs_path and execute_path:
        functions += _load_miles_tools(specs_path, execute_path)
    return tools_of(functions, "--tools")


def _load_server_tools(entry: str) -> list[Tool]:
    server = McpServer(entry)
    return [
        Tool(schema, partial(server.call, tool_name(schema)), server)
        for schema in listed_schemas(entry)
    ]


def servers_of(tools: Iterable[Tool]) -> list[McpServer]:
    """Return the MCP servers behind the tools, each once."""
    return list(dict.fromkeys(tool.server for tool in tools if tool.server))


def _load_miles_tools(specs_path: str, execute_path: str) -> list[Tool]:
    """Load a list of schemas, and one function `execute(name, arguments)` for all of them."""
    specs = load_object(specs_path, "--generate-tool-specs-path")
    execute = load_function(execute_path, "--generate-execute-tool-function-path")
    try:
        return [Tool(in_openai_form(spec), partial(execute, tool_name(spec))) for spec in specs]
    except (TypeError, KeyError):
        raise UsageError(
            f"--generate-tool-specs-path {specs_path} must be a list of schemas with names."
        ) from None


def reply_text(value: Any) -> str:
    """Return a tool's value as the text that the model sees: a string as it is, or else JSON."""
    if isinstance(value, str):
        text = value
    else:
        try:
            text = to_json(value, fallback=json_fallback, bytes_mode="base64").decode()
        except ValueError as error:
            raise UserCodeFailed(f"its reply cannot be written as JSON: {error}") from None
    if len(text) > MAX_REPLY_CHARACTERS:
        raise UserCodeFailed(
            f"its reply has {len(text):,} characters, and may have {MAX_REPLY_CHARACTERS:,}"
        )
    return text.encode(errors="replace").decode()  # a tokenizer rejects lone surrogates


def is_image(value: Any) -> bool:
    return isinstance(value, PIL.Image.Image) or is_image_part(value)


def items_of(value: Any) -> list[Any]:
    """Return the items of a tool's value, any of which may be an image."""
    return list(value) if isinstance(value, list | tuple) else [value]


def _has_pixels(item: Any) -> bool:
    """Say whether an item is surely an image. A search result may be a part with only a URL."""
    source = source_of(item) if is_image_part(item) else item
    return is_image(item) and isinstance(source, PIL.Image.Image | bytes)


def _reply_content(value: Any) -> str | list[Part]:
    """Return a tool's value as text, or as parts if it is an image or a list with one."""
    items = items_of(value)
    if not any(map(is_image, items)):
        return reply_text(value)
    parts = []
    for item in items:
        if is_image(item):
            parts.append(item if isinstance(item, dict) else image_part(item))
        elif isinstance(item, dict) and item.get("type") == "text":
            parts.append(text_part(reply_text(item.get("text"))))
        else:
            parts.append(text_part(reply_text(item)))
    return parts


def shown_content(value: Any, shows_images: bool) -> str | list[Part]:
    """Return what the model sees of a tool's value. Only a job with images sees those."""
    if isinstance(value, ResultWithImages):
        value = value.parts if shows_images else value.text
    if shows_images:
        return _reply_content(value)
    if any(map(_has_pixels, items_of(value))):
        raise UserCodeFailed(
            "it returned an image, and the model sees those only with --use-images"
        )
    return reply_text(value)


def error_reply(name: str, cause: str) -> str:
    """Return the text that tells the model why its call of a tool failed."""
    return reply_text(f"Error in {name}: {cause[:2000]}")


def tool_message(call: dict[str, Any], content: str | list[Part]) -> dict[str, Any]:
    """Return the message that answers a tool call."""
    name = call["function"]["name"]
    return {"role": "tool", "tool_call_id": call["id"], "name": name, "content": content}


class Toolbox:
    """Answers the model's tool calls. A call that fails is answered with an error message."""

    def __init__(
        self, tools: list[Tool], timeout: float, errors: ErrorLog, shows_images: bool = False
    ) -> None:
        self.shows_images = shows_images
        self.tools = {tool.name: UserFunction(tool.run) for tool in tools}
        self.timeout = timeout  # seconds for each call
        self._errors = errors

    async def answer(self, tool_call: dict[str, Any]) -> tuple[str | list[Part], bool]:
        """Return the content that goes back to the model, and whether it is an error message."""
        name = tool_call["function"]["name"]
        if name not in self.tools:
            return f"Error: there is no tool {name}. The tools are: {', '.join(self.tools)}.", True

        arguments = json.loads(tool_call["function"]["arguments"])
        try:
            value = await self.tools[name].call_with_timeout(self.timeout, arguments)
            return shown_content(value, self.shows_images), False
        except ServerUnavailable:
            raise
        except UserCodeTimedOut as failure:
            self.log_failure(name, f"{failure} That is --step-timeout.")
            return f"Error: {name} did not answer within {self.timeout:g} s.", True
        except UserCodeFailed as failure:
            # Wrong arguments are the model's mistake, and not the tool's.
            if not failure.summary.startswith(WRONG_ARGUMENTS):
                self.log_failure(name, str(failure))
            return error_reply(name, failure.summary), True

    def log_failure(self, name: str, text: str) -> None:
        self._errors.add(f"The tool {name}", MODEL_SEES_ERROR, text)
