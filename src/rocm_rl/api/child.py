"""The job's process under `rocm_rl.train`. Its last message to the caller is the result, or the error."""

import asyncio
import contextlib
import os
import signal
import threading
from concurrent.futures import Future, InvalidStateError
from itertools import count
from multiprocessing.connection import Connection
from typing import Any

from rocm_rl.api.messages import RewardReply, RewardRequest
from rocm_rl.cli.train import run_job
from rocm_rl.errors import RunError
from rocm_rl.rewards.function import RewardFailed
from rocm_rl.rollout.sample import Sample


class Caller:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._connection = Connection(descriptor)
        self._sending = threading.Lock()
        self._numbers = count()
        self._replies: dict[int, Future[RewardReply]] = {}
        threading.Thread(target=self._receive, daemon=True).start()

    def _receive(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                reply = self._connection.recv()
                with contextlib.suppress(InvalidStateError):  # its sample is no longer wanted
                    self._replies.pop(reply.number).set_result(reply)
        os.kill(os.getpid(), signal.SIGTERM)  # the caller has died: save, and end

    def send(self, message: Any) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._connection.send(message)

    async def reward(self, args: Any, sample: Sample) -> Any:
        number = next(self._numbers)
        awaited = self._replies[number] = Future()
        self.send(RewardRequest(number, args, sample))
        reply = await asyncio.wrap_future(awaited)
        if reply.failure:
            raise RewardFailed(reply.failure)
        return reply.value


_caller: Caller


async def callers_reward(args: Any, sample: Sample) -> Any:
    return await _caller.reward(args, sample)


def main(descriptor: str, *argv: str) -> None:
    global _caller
    _caller = Caller(int(descriptor))
    try:
        _caller.send(run_job(list(argv)))
    except RunError as error:
        _caller.send(error)
