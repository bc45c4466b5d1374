"""Measure which fine-tuning settings are fastest, smallest and best on your device."""

from sweeper.api import Result, evaluate, load, plan, run
from sweeper.core.errors import InputError, NoResultError, SweeperError

__all__ = [
    "InputError",
    "NoResultError",
    "Result",
    "SweeperError",
    "evaluate",
    "load",
    "plan",
    "run",
]
