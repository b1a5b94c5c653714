"""Stopping at a point where everything can be saved, and not in the middle of a step."""

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]


class Interrupted(KeyboardInterrupt):
    """Work stopped on request, and was saved."""


class StopFlag:
    def __init__(self) -> None:
        self.requested = False
        self.signals: list[int] = []

    def check(self) -> None:
        if self.requested:
            raise Interrupted


@contextmanager
def stop_on_signals(extra: Iterable[int] = ()) -> Iterator[StopFlag]:
    """Ctrl-C, SIGTERM and a dropped terminal raise the flag. A third Ctrl-C stops at once."""
    flag = StopFlag()

    def raise_flag(number: int, _frame: Any) -> None:
        flag.requested = True
        flag.signals.append(number)
        if flag.signals.count(signal.SIGINT) > 2:
            raise KeyboardInterrupt

    numbers = [*_STOP_SIGNALS, *extra]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
        numbers.remove(signal.SIGHUP)  # nohup
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous = {number: signal.signal(number, raise_flag) for number in numbers}
    try:
        yield flag
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
