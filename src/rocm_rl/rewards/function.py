"""Call a reward function of any accepted form: plain or async, of (sample) or of (args, sample)."""

import asyncio
import inspect
import traceback
from collections.abc import Callable
from typing import Any

from pebble import ThreadPool

from rocm_rl.errors import UsageError
from rocm_rl.rollout.sample import Sample

THREADS = 32


class RewardFailed(Exception):
    """One try of a reward failed. The message is the user's traceback, or what was wrong with the value."""


def takes_args(function: Callable[..., Any], source: str) -> bool:
    """Whether it is called as in Miles, with the job's flags before the sample. `source` names it in an error."""
    signature = inspect.signature(function)
    for count in (2, 1) if next(iter(signature.parameters), "") == "args" else (1, 2):
        try:
            signature.bind(*[None] * count)
        except TypeError:
            continue
        return count == 2
    raise UsageError(f"{source} must take (sample) or (args, sample), and it takes {signature}.")


def _failure(error: BaseException) -> RewardFailed:
    """With the frames below ours alone."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    return RewardFailed("".join(traceback.format_exception(type(error), error, frames)).strip())


class RewardFunction:
    """A plain function runs in a thread. Every async one runs on the caller's loop, and so may share a client."""

    def __init__(self, function: Callable[..., Any], source: str) -> None:
        self.function = function
        self.takes_args = takes_args(function, source)
        self._threads = ThreadPool(THREADS)  # pebble's do not keep a process alive whose reward function hangs

    def _call_in_thread(self, arguments: tuple[Any, ...], on_start: Callable[[], None]) -> Any:
        on_start()
        try:
            return self.function(*arguments)
        except BaseException as error:
            raise _failure(error) from None

    async def call(self, args: Any, sample: Sample, on_start: Callable[[], None] = lambda: None) -> Any:
        """What the function returns. `on_start` is called when its wait for a thread is over."""
        arguments = (args, sample) if self.takes_args else (sample,)
        try:
            if inspect.iscoroutinefunction(self.function):
                on_start()
                return await self.function(*arguments)
            value = await asyncio.wrap_future(self._threads.schedule(self._call_in_thread, (arguments, on_start)))
            return await value if inspect.isawaitable(value) else value
        except RewardFailed:
            raise
        except (Exception, SystemExit) as error:
            raise _failure(error) from None

    def close(self) -> None:
        self._threads.stop()
