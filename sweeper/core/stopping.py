"""Stop a run in good order, on a signal or when its time is up."""

import signal
import threading
import time
from collections.abc import Collection, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from typing import TypeVar

Result = TypeVar("Result")


class Stop(Exception):
    """Raised from a wait, which is the only place where a run stops."""


def stop_signals() -> list[signal.Signals]:
    """A closed terminal sends SIGHUP, unless `nohup` has said to ignore it. Windows has none."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    return numbers


class StopSwitch:
    """A signal only sets a flag, so it can never land in the middle of a write."""

    def __init__(self, seconds: float | None) -> None:
        self.signal: int | None = None
        self.deadline = time.monotonic() + seconds if seconds else float("inf")

    @contextmanager
    def listening(self) -> Iterator[None]:
        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = stop_signals() if in_main_thread else []
        previous = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _receive(self, number: int, frame: object) -> None:
        self.signal = number

    @property
    def is_set(self) -> bool:
        return bool(self.signal) or time.monotonic() >= self.deadline

    def check(self) -> None:
        if self.is_set:
            raise Stop

    def first_done(self, futures: Collection[Future[Result]]) -> Future[Result]:
        while not (done := wait(futures, 0.1, FIRST_COMPLETED).done):
            self.check()
        return done.pop()
