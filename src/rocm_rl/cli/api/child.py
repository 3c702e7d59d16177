"""Be the job's process under `rocm_rl.train`. Its last message is the result, or the error."""

import asyncio
import contextlib
import os
import signal
import socket
import threading
import time
from concurrent.futures import Future, InvalidStateError
from itertools import count
from multiprocessing.connection import Connection
from typing import Any

from rocm_rl.cli.api.messages import CallRequest, Cancel, Reply
from rocm_rl.cli.train import run_job
from rocm_rl.config.errors import RunError
from rocm_rl.rollout.agents.env import Env, Step
from rocm_rl.rollout.user_function import UserCodeFailed
from rocm_rl.run.report.streams import prepare_standard_streams


class Caller:
    """The connection to the process that called `rocm_rl.train`."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._connection = Connection(descriptor)
        self.argv: list[str] = self._connection.recv()  # the first message holds the job's flags
        self._sending = threading.Lock()
        self._numbers = count()
        self._replies: dict[int, Future[Reply]] = {}
        threading.Thread(target=self._receive, daemon=True).start()
        threading.Thread(target=self._watch, args=(os.getppid(),), daemon=True).start()

    def _watch(self, caller_pid: int) -> None:
        """End the connection when the caller dies, since its forks would hold it open."""
        while os.getppid() == caller_pid:
            time.sleep(1)
        with socket.socket(fileno=os.dup(self._connection.fileno())) as connection:
            connection.shutdown(socket.SHUT_RDWR)

    def _receive(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                reply = self._connection.recv()
                with contextlib.suppress(KeyError, InvalidStateError):  # it is no longer wanted
                    self._replies[reply.number].set_result(reply)
        os.kill(os.getpid(), signal.SIGTERM)  # the caller has died: save, and end

    def send(self, message: Any) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._connection.send(message)

    async def ask(self, method: str, *args: Any) -> Any:
        """Call a method of the caller's `CallersObjects`, and return its result."""
        number = next(self._numbers)
        awaited: Future[Reply] = Future()
        self._replies[number] = awaited
        self.send(CallRequest(number, method, args))
        try:
            reply = await asyncio.wrap_future(awaited)
        except asyncio.CancelledError:
            self.send(Cancel(number))
            raise
        finally:
            del self._replies[number]
        if reply.failure:
            raise UserCodeFailed(reply.failure, reply.summary)
        return reply.value


_caller: Caller

# The job's flags name the following in place of the user's own objects.


async def callers_reward(args: Any, sample: Any) -> Any:
    return await _caller.ask("reward", args, sample)


async def callers_tool(name: str, arguments: dict[str, Any]) -> Any:
    return await _caller.ask("tool", name, arguments)


async def callers_agent(base_url: str, prompt: Any, request_kwargs: Any, metadata: Any) -> Any:
    return await _caller.ask("agent", base_url, prompt, request_kwargs, metadata)


class CallersEnv(Env):
    _numbers = count()

    def __init__(self) -> None:
        self.number = next(self._numbers)

    async def reset(self, row: dict[str, Any]) -> list[dict[str, Any]]:
        messages, self.tools = await _caller.ask("reset_env", self.number, row)
        return messages

    async def step(self, message: dict[str, Any]) -> Step:
        return await _caller.ask("step_env", self.number, message)

    async def close(self) -> None:
        await _caller.ask("close_env", self.number)


def main(descriptor: str) -> None:
    global _caller
    prepare_standard_streams()
    _caller = Caller(int(descriptor))
    try:
        _caller.send(run_job(_caller.argv))
    except RunError as error:
        _caller.send(error)
    except KeyboardInterrupt:  # it came before the run began, and the caller has had it too
        pass
