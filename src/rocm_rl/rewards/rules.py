"""The built-in rewards of --rm-type."""

import multiprocessing
import threading
from concurrent.futures import Future
from concurrent.futures import TimeoutError as TimedOut
from typing import Any

from pebble import ProcessExpired, ProcessPool

from rocm_rl.rewards import answers
from rocm_rl.rocm.host import usable_cores
from rocm_rl.rollout.sample import Sample

SECONDS_PER_ANSWER = 5


class Rule:
    """A reward function that many threads may call. An answer whose comparison outlasts its time counts as wrong."""

    def __init__(self, rm_type: str | None) -> None:
        self.rm_type = rm_type
        self.timeouts = 0
        self._pool: Any = None
        self._tasks: set[Future[bool]] = set()
        self._lock = threading.Lock()

    def __call__(self, sample: Sample) -> Any:
        if self.rm_type == "dapo":
            return answers.dapo_verdict(sample.response, sample.label)
        text = answers.after_thinking(sample.response) if self.rm_type == "deepscaler" else sample.response
        answer = answers.last_boxed(text)
        if answer is None:
            return 0.0
        expected = answers.expected_answer(sample.label)
        verdict = answers.plainly_equal(answer, expected)
        return float(self._symbolically_equal(answer, expected) if verdict is None else verdict)

    def _symbolically_equal(self, answer: str, expected: str) -> bool:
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

    def close(self) -> None:
        if self._pool:
            for task in list(self._tasks):
                task.cancel()
            self._pool.stop()
            self._pool.join()
