"""Give each sample its reward. A reward that fails is tried again, and then its sample is left out."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any

from rocm_rl.config.settings import Reward
from rocm_rl.config.user_code import load_function
from rocm_rl.errors import RunError, UsageError
from rocm_rl.rewards.function import RewardFailed, RewardFunction
from rocm_rl.rewards.rules import Rule
from rocm_rl.rollout.sample import Sample, graded

FLAG = "--custom-rm-path"
RETRY_AFTER = (0.5, 2.0)  # seconds
BAD_BATCHES = 3  # in a row, in which most rewards fail, end the run


class Grader:
    def __init__(
        self, settings: Reward, args: Any = None, seconds: float = math.inf, warn: Callable[[str], None] = print
    ) -> None:
        """`args` goes to a function of (args, sample). No reward may take more than `seconds`."""
        self.key = settings.reward_key or "score"
        self.args = args
        self.seconds = seconds
        self.warn = warn
        self.rule = Rule(settings.rm_type)
        path = settings.custom_rm_path
        self.function = RewardFunction(load_function(path, FLAG) if path else self.rule, f"{FLAG} {path}")
        self._started: dict[Sample, float] = {}
        self._last_failure = ""
        self._bad_batches = 0

    def __enter__(self) -> "Grader":
        return self

    def __exit__(self, *error: object) -> None:
        self.function.close()
        self.rule.close()

    async def grade(self, sample: Sample) -> None:
        for delay in (*RETRY_AFTER, None):
            try:
                return await self.grade_once(sample)
            except RewardFailed as failure:
                if delay is None:
                    return self._leave_out(sample, failure)
            await asyncio.sleep(delay)

    async def grade_once(self, sample: Sample) -> None:
        ended = False

        def note_start() -> None:
            if not ended:  # a thread may still pick up a call that has been cancelled
                self._started[sample] = time.monotonic()

        try:
            reward = await self.function.call(self.args, sample, note_start)
        finally:
            ended = True
            self._started.pop(sample, None)
        sample.reward = self._number(reward)
        if isinstance(reward, dict):
            sample.reward_fields = reward

    def _number(self, reward: Any) -> float:
        if isinstance(reward, dict) and self.key not in reward:
            fields = ", ".join(map(str, reward))
            raise UsageError(f"The reward has no field {self.key!r}. Give --reward-key one of: {fields}.")
        value = reward[self.key] if isinstance(reward, dict) else reward
        try:
            finite = math.isfinite(value)
        except (TypeError, ValueError):
            finite = False
        if not finite:
            raise RewardFailed(f"A reward must be a finite number, not {value!r}.")
        return float(value)

    def _leave_out(self, sample: Sample, failure: RewardFailed) -> None:
        if not self._last_failure:
            self.warn(
                f"A reward failed {len(RETRY_AFTER) + 1} times, so its sample is left out. "
                f"rollout/reward_failures counts such samples.\n{failure}"
            )
        self._last_failure = str(failure)
        sample.leave_out()

    def require_progress(self) -> None:
        """Raise if a reward has outlasted its time. It is called from outside the loop, which that may block."""
        for sample, started in self._started.copy().items():
            if time.monotonic() > started + self.seconds:
                raise RunError(
                    f"The reward function did not return within {self.seconds:.0f} s, for {sample.response[:80]!r}."
                )

    def require_rewards(self, samples: list[Sample], batch: str) -> None:
        """Raise if failures persist: in all of this rollout or evaluation, or in most of several in a row."""
        failed = len(samples) - len(graded(samples))
        self._bad_batches = self._bad_batches + 1 if 2 * failed > len(samples) else 0
        if failed == len(samples) or self._bad_batches >= BAD_BATCHES:
            raise RunError(
                f"Rewards keep failing: {failed} of the {len(samples)} in {batch} did. The last failure:\n"
                f"{self._last_failure}"
            )
