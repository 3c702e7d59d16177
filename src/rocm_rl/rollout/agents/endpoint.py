"""An HTTP server for the user's code. It listens on loopback, and runs on the job's event loop."""

import asyncio
import resource
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from aiohttp import web
from pydantic import BaseModel, ValidationError

from rocm_rl.config.errors import RunError, UsageError
from rocm_rl.rollout.event_loop import cancel

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

HOST = "127.0.0.1"
MAX_REQUEST_BYTES = 32 << 20


class RequestRefused(Exception):
    """A handler raises this to answer with an error that OpenAI's and Anthropic's clients read."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code

    def as_response(self) -> web.Response:
        error = {"message": str(self), "type": "invalid_request_error", "code": self.code}
        return web.json_response({"type": "error", "error": error}, status=self.status)


async def json_body(request: web.Request) -> dict[str, Any]:
    """Return the request's JSON object, or refuse the request."""
    try:
        body = await request.json()
    except web.HTTPRequestEntityTooLarge:
        raise RequestRefused(f"A request may have {MAX_REQUEST_BYTES >> 20} MiB.", 413) from None
    except (ValueError, RecursionError):
        raise RequestRefused("The request is not JSON.") from None
    if not isinstance(body, dict):
        raise RequestRefused("The request must be a JSON object.")
    return body


def validate(model: type[Model], value: Any, location: tuple[str | int, ...] = ()) -> Model:
    """Validate a request's body, or the part of it at `location`. Refuse an invalid one."""
    try:
        return model.model_validate(value)
    except ValidationError as error:
        details = error.errors()[0]
        # In a union, pydantic also names the class that it tried, which is no part of the request.
        path = [str(step) for step in (*location, *details["loc"])]
        field = ".".join(step for step in path if not step.startswith("_"))
        raise RequestRefused(f"rocm-rl cannot serve this {field}: {details['msg']}.") from None


class RunningRequests:
    """Tracks an episode's requests, so that they end with it even if the client still waits."""

    def __init__(self) -> None:
        # An error of the engines or of the job's flags. It ends the run, whatever the client does.
        self.run_error: RunError | None = None
        self._tasks: set[asyncio.Future[Any]] = set()

    async def serve(self, work: Coroutine[Any, Any, T]) -> T:
        """Do one request's work. Refuse the request if the episode or the run ends meanwhile."""
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        try:
            await asyncio.wait([task])
        finally:
            self._tasks.discard(task)
            task.cancel()
        if task.cancelled():
            raise RequestRefused("The episode has ended.", 410)
        error = task.exception()
        if isinstance(error, RunError):
            self.run_error = error
            status = 400 if isinstance(error, UsageError) else 410
            raise RequestRefused(str(error), status)
        return task.result()

    async def cancel_all(self) -> None:
        await cancel(self._tasks)


class Endpoint:
    """Serves routes on a free port, and answers every refusal in JSON."""

    def __init__(self, routes: list[web.RouteDef]) -> None:
        self.port = 0  # until it has started
        self._route_names = ", ".join(f"{route.method} {route.path}" for route in routes)
        app = web.Application(client_max_size=MAX_REQUEST_BYTES, middlewares=[self._errors_as_json])
        app.add_routes(routes)
        self._runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1
        )

    @web.middleware
    async def _errors_as_json(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed):
            route = f"{request.method} {request.path}"
            message = f"rocm-rl has no {route}. It serves {self._route_names}."
            return RequestRefused(message, 404).as_response()
        except RequestRefused as refusal:
            return refusal.as_response()

    async def start(self) -> None:
        _raise_open_file_limit()
        await self._runner.setup()
        await web.TCPSite(self._runner, HOST, port=0, backlog=4096).start()
        self.port = self._runner.addresses[0][1]

    async def stop(self) -> None:
        await self._runner.cleanup()


def _raise_open_file_limit() -> None:
    """Allow as many open files as possible, since each running episode takes two sockets."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
