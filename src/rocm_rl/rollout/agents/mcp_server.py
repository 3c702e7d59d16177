"""Use an MCP server's tools. All episodes share one session, which is reopened if it is lost."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import Awaitable
from functools import cache
from typing import Any, TextIO, TypeVar

from rocm_rl.config import secrets
from rocm_rl.config.errors import UsageError
from rocm_rl.config.secrets import MCP_PREFIX
from rocm_rl.rollout.agents import connection_loop, mcp_format, mcp_transport
from rocm_rl.rollout.user_function import UserCodeFailed

T = TypeVar("T")
START_SECONDS = 120  # `npx` and `uvx` may first download the server
HEALTH_CHECK_SECONDS = 10
CLOSE_SECONDS = 8
STDERR_TAIL_BYTES = 2000


class ServerUnavailable(UserCodeFailed):
    """No session can be opened. That is not the model's doing, so its episode is not trained."""


class _ConnectionLost(Exception):
    pass


def _cause(error: BaseException) -> str:
    """Describe an error, or the first one in the exception groups that the client wraps it in."""
    while getattr(error, "exceptions", None):
        error = error.exceptions[0]  # type: ignore[attr-defined]
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")


class _Connection:
    """One session. A task of its own holds it: the task that enters the client must leave it."""

    def __init__(self, target: str, env: dict[str, str]) -> None:
        self.session: Any = None
        self.is_closing = False
        self.end_cause = "it closed the connection"
        self._stderr_tail = ""
        self._health_check: asyncio.Future[None] | None = None
        self._opened = asyncio.Event()
        self._close_requested = asyncio.Event()
        self._holder = asyncio.ensure_future(self._hold(target, env))
        self._start_timer = asyncio.get_running_loop().call_later(START_SECONDS, self._give_up)

    async def _hold(self, target: str, env: dict[str, str]) -> None:
        # A command's output has no lasting file, since it may repeat the command's secrets.
        with tempfile.TemporaryFile("a+") as stderr:
            try:
                if target.startswith(("http://", "https://")):
                    opening = mcp_transport.url_session(target)
                else:
                    opening = mcp_transport.command_session(target, env, stderr)
                async with opening as self.session:
                    self._start_timer.cancel()
                    self._opened.set()
                    await self._close_requested.wait()
            except Exception as error:
                if not self.is_closing:
                    self.end_cause = _cause(error)
            finally:
                self.is_closing = True
                self._start_timer.cancel()
                self._stderr_tail = _tail(stderr)
                self._opened.set()

    def _give_up(self) -> None:
        self.end_cause = f"it did not answer within {START_SECONDS} s"
        self.is_closing = True
        self._holder.cancel()

    def describe_end(self) -> str:
        text = self.end_cause.removesuffix(".") + "."
        if self._stderr_tail:
            text += f" Its last output:\n{self._stderr_tail}"
        return secrets.redact_text(text)

    async def wait_until_open(self) -> bool:
        """Return whether the session has opened."""
        await self._opened.wait()
        return self.session is not None

    async def request(self, work: Awaitable[T]) -> T:
        """Await a request. If the session ends first, the client may never answer it."""
        task = asyncio.ensure_future(work)
        try:
            await asyncio.wait([task, self._holder], return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise _ConnectionLost
            return task.result()
        finally:
            task.cancel()

    def check_health(self) -> "asyncio.Future[None]":
        """Close the session unless the server answers. Calls that fail at once share one check."""
        if self._health_check is None or self._health_check.done():
            self._health_check = asyncio.ensure_future(self._close_if_broken())
        return self._health_check

    async def _close_if_broken(self) -> None:
        try:
            listing = self.request(mcp_transport.list_tools(self.session))
            await asyncio.wait_for(listing, HEALTH_CHECK_SECONDS)
        except asyncio.TimeoutError:
            self.end_cause = "it stopped answering"
            await self.close()
        except Exception:
            await self.close()

    async def close(self) -> None:
        """End the session. The client then ends a command's process, by force if it has to."""
        self.is_closing = True
        self._close_requested.set()
        if self.session is not None:
            await asyncio.wait([self._holder], timeout=CLOSE_SECONDS)
        if not self._holder.done():
            self._holder.cancel()
            await asyncio.wait([self._holder], timeout=CLOSE_SECONDS)


def _tail(file: TextIO) -> str:
    """Return the last whole lines of a file. A secret that is cut in two could not be hidden."""
    start = max(0, os.fstat(file.fileno()).st_size - STDERR_TAIL_BYTES)
    text = os.pread(file.fileno(), STDERR_TAIL_BYTES, start).decode(errors="replace")
    if start:
        text = text.partition("\n")[2]
    return text.strip()


class McpServer:
    """A server that --tools names by its URL, or as `mcp:COMMAND`."""

    def __init__(self, entry: str) -> None:
        self.name = secrets.redact_data(entry)
        self._target = entry.removeprefix(MCP_PREFIX)
        # A restarted command gets the same variables, and none that the job sets for Ray.
        self._env = dict(os.environ)
        self._connection: _Connection | None = None

    def open(self) -> list[dict[str, Any]]:
        """Connect, and return the tools' schemas in OpenAI's form."""
        mcp_transport.require_client()
        try:
            tools = connection_loop.submit(self._list_tools()).result()
        except ServerUnavailable as failure:
            raise UsageError(f"--tools: {failure}") from None
        if not tools:
            raise UsageError(f"--tools: The MCP server {self.name} has no tools.")
        return [mcp_format.function_schema(tool) for tool in tools]

    def close(self) -> None:
        if self._connection:
            connection_loop.submit(self._connection.close()).result()

    async def call(self, tool: str, arguments: dict[str, Any]) -> str | mcp_format.ResultWithImages:
        """Return a tool's result, or raise `UserCodeFailed`."""
        result = await connection_loop.run(self._call_tool(tool, arguments))
        if mcp_format.is_error(result):
            raise mcp_format.tool_failure(mcp_format.result_text(result))
        return mcp_format.result_value(result)

    async def _connect(self) -> _Connection:
        if self._connection is None or self._connection.is_closing:
            self._connection = _Connection(self._target, self._env)
        connection = self._connection
        if not await connection.wait_until_open():
            raise self._unavailable(connection.describe_end())
        return connection

    def _unavailable(self, cause: str) -> ServerUnavailable:
        return ServerUnavailable(f"The MCP server {self.name} cannot be used: {cause}")

    async def _list_tools(self) -> list[dict[str, Any]]:
        connection = await self._connect()
        try:
            listing = connection.request(mcp_transport.list_tools(connection.session))
            return await asyncio.wait_for(listing, START_SECONDS)
        except Exception as error:
            cause = secrets.redact_text(_cause(error))
            raise self._unavailable(f"it does not list its tools: {cause}") from None

    async def _call_tool(self, tool: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Call a tool once. A lost call is not repeated, since it may have had its effect."""
        connection = await self._connect()
        try:
            call = mcp_transport.call_tool(connection.session, tool, arguments)
            return await connection.request(call)
        except asyncio.CancelledError:  # the call has timed out, so the whole server may hang
            connection.check_health()
            raise
        except Exception as error:
            await asyncio.shield(connection.check_health())
            if not connection.is_closing:
                raise UserCodeFailed(secrets.redact_text(_cause(error))) from None
            await connection.close()
            raise UserCodeFailed(
                f"The MCP server {self.name} was lost: {connection.describe_end()}",
                summary="the connection to its server was lost.",
            ) from None


@cache
def listed_schemas(entry: str) -> list[dict[str, Any]]:
    """Ask a server for its tools. The plan, the checks and the job all use this one answer."""
    with contextlib.closing(McpServer(entry)) as server:
        return server.open()
