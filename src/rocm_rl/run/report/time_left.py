"""Estimate a running job's time left, from the steps that it has measured."""

import math
from collections import deque
from statistics import fmean

from rocm_rl.run.report.forecast_text import format_duration
from rocm_rl.run.report.screen import Screen

RECENT_ROLLOUTS = 20  # enough to include some saves and evaluations, and to follow the lengths
SECONDS_BETWEEN_LINES = 300
SHORTEST_SHOWN = 60  # seconds


class TimeLeft:
    """Follows the rollouts of one launch, and prints the estimate now and then."""

    def __init__(self, num_rollouts: int, screen: Screen) -> None:
        self._num_rollouts = num_rollouts
        self._screen = screen
        self._recent: deque[float] = deque(maxlen=RECENT_ROLLOUTS)
        self._is_warm = False
        self._seconds_since_line = math.inf

    def after_rollout(self, rollout_id: int, seconds: float) -> float | None:
        """Return the seconds left, or None after the first rollout, which also compiles kernels."""
        if not self._is_warm:
            self._is_warm = True
            return None
        self._recent.append(seconds)
        self._seconds_since_line += seconds
        pace = fmean(self._recent)
        rollouts_left = self._num_rollouts - rollout_id - 1
        seconds_left = rollouts_left * pace

        if seconds_left >= SHORTEST_SHOWN and self._seconds_since_line >= SECONDS_BETWEEN_LINES:
            self._seconds_since_line = 0
            done = f"{rollout_id + 1:,} of {self._num_rollouts:,} rollouts are done"
            left = format_duration(seconds_left)
            self._screen.service("time left", f"{left}, at {format_duration(pace)} each. {done}")
        return seconds_left
