"""Rewards: the built-in rules, and a user's function."""

import asyncio
import importlib
import inspect
import math
import multiprocessing
import runpy
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures import TimeoutError as TimedOut
from pathlib import Path
from typing import Any

from pebble import ProcessExpired, ProcessPool, ThreadPool

from rocm_rl.config.settings import Reward
from rocm_rl.errors import RunError, UsageError
from rocm_rl.rewards import answers
from rocm_rl.rocm.host import usable_cores
from rocm_rl.rollout.sample import Sample

SECONDS_PER_ANSWER = 5


def load_function(path: str, flag: str = "--custom-rm-path") -> Callable[..., Any]:
    module, _, name = path.rpartition(":" if ":" in path else ".")
    sys.path.append(str(Path.cwd()))
    try:
        names = runpy.run_path(module) if module.endswith(".py") else vars(importlib.import_module(module))
    except Exception as error:
        raise UsageError(f"{flag} {path}: {type(error).__name__}: {error}") from None
    if not callable(names.get(name)):
        raise UsageError(f"{flag} {path}: {module} has no function {name!r}.")
    return names[name]


class Grader:
    """Grades in the background. An answer whose comparison outlasts its time counts as wrong."""

    def __init__(self, settings: Reward, args: Any = None) -> None:
        self.settings, self.args = settings, args
        self.function = load_function(settings.custom_rm_path) if settings.custom_rm_path else None
        self.timeouts = 0
        self._threads = ThreadPool(32)  # pebble's threads do not keep a process alive whose reward function hangs
        self._pool: Any = None
        self._tasks: set[Future[bool]] = set()
        self._lock = threading.Lock()

    def __enter__(self) -> "Grader":
        return self

    def __exit__(self, *error: object) -> None:
        self._threads.stop()
        if self._pool:
            for task in list(self._tasks):
                task.cancel()
            self._pool.stop()
            self._pool.join()

    def submit(self, sample: Sample) -> "Future[float]":
        if self.function:
            return self._threads.schedule(self._custom, (self.function, sample))
        return self.submit_text(sample.response, sample.label)

    def submit_text(self, response: str, label: str) -> "Future[float]":
        return self._threads.schedule(self._built_in, (response, label))

    def _built_in(self, response: str, label: str) -> float:
        if self.settings.rm_type == "dapo":
            return self._number(answers.dapo_verdict(response, label))
        text = answers.after_thinking(response) if self.settings.rm_type == "deepscaler" else response
        if (answer := answers.last_boxed(text)) is None:
            return 0.0
        expected = answers.expected_answer(label)
        verdict = answers.plainly_equal(answer, expected)
        return float(self._symbolic(answer, expected) if verdict is None else verdict)

    def _symbolic(self, answer: str, expected: str) -> bool:
        with self._lock:
            if not self._pool:
                context = multiprocessing.get_context("spawn")
                self._pool = ProcessPool(min(8, usable_cores()), initializer=answers.prepare_worker, context=context)
            task = self._pool.schedule(answers.symbolically_equal, (answer, expected), timeout=SECONDS_PER_ANSWER)
            self._tasks.add(task)
        try:
            return task.result()
        except (TimedOut, ProcessExpired, MemoryError, RecursionError):
            self.timeouts += 1
            return False
        finally:
            self._tasks.discard(task)

    def _custom(self, function: Callable[..., Any], sample: Sample) -> float:
        try:
            reward = function(self.args, sample)
            reward = asyncio.run(reward) if inspect.iscoroutine(reward) else reward
        except Exception as error:
            raise RunError(f"{self.settings.custom_rm_path}(args, sample) raised {error!r}.") from error
        return self._number(reward)

    def _number(self, reward: Any) -> float:
        key = self.settings.reward_key or "score"
        if isinstance(reward, dict) and key not in reward:
            raise UsageError(f"The reward has no field {key!r}. Give --reward-key one of: {', '.join(reward)}.")
        value = reward[key] if isinstance(reward, dict) else reward
        if not hasattr(value, "__float__") or not math.isfinite(value):
            raise RunError(f"A reward must be a finite number, not {value!r}.")
        return float(value)
