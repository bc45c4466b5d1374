"""Measure which fine-tuning settings are fastest, smallest and best on your device."""

from sweeper.api import Result, load, plan, run
from sweeper.core.errors import InputError, NoResultError, SweeperError

__all__ = ["InputError", "NoResultError", "Result", "SweeperError", "load", "plan", "run"]
