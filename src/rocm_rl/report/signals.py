"""Ctrl-C, SIGTERM and a closed terminal all end a run the same orderly way. While it trains, SIGTERM saves first."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
INTERRUPTED = 130


def _handle(handler: Any) -> None:
    for number in STOPS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup stays in force
            signal.signal(number, handler)


def _interrupt(*unused: object) -> None:
    _handle(lambda *unused: None)  # a second Ctrl-C must not cut the clean-up short
    raise KeyboardInterrupt


@contextmanager
def termination() -> Iterator[Callable[[], bool]]:
    """Within, SIGTERM is only noted. Yields what asks whether one has come."""
    noted: list[int] = []
    before = signal.signal(signal.SIGTERM, lambda number, frame: noted.append(number))
    try:
        yield lambda: bool(noted)
    finally:
        signal.signal(signal.SIGTERM, before)


@contextmanager
def stops_interrupt() -> Iterator[None]:
    before = {number: signal.getsignal(number) for number in STOPS}
    _handle(_interrupt)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
