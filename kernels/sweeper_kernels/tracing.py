"""On fake tensors no Triton kernel runs. A trace that wants to count them listens here."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

_listeners: list[Callable[..., None]] = []


def report_fake_launch(*arguments: object) -> None:
    for listener in _listeners:
        listener(*arguments)


@contextmanager
def fake_launches_to(listener: Callable[..., None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
