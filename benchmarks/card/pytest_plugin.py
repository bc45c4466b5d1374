"""Run the most telling tests first, and report each one as it ends."""

import os
from collections import Counter

import pytest

from benchmarks.card import checks

# These hold what only a card can get wrong.
_FIRST_FILES = ("test_operations.py", "test_rounding.py", "test_gpu_paths.py")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Every test gets one case before any gets a second, so that a short run is still broad."""
    cases_before: Counter[str] = Counter()
    rank: dict[pytest.Item, tuple[int, bool, bool]] = {}
    for item in sorted(items, key=_is_plain_pytorch):
        test = item.nodeid.partition("[")[0]
        is_later_file = item.path.name not in _FIRST_FILES
        rank[item] = (cases_before[test], _is_plain_pytorch(item), is_later_file)
        cases_before[test] += 1
    items.sort(key=rank.__getitem__)


def _is_plain_pytorch(item: pytest.Item) -> bool:
    """Does this case use neither a Triton kernel nor anything else that needs a card?"""
    return "triton" not in item.name and not item.get_closest_marker("gpu")


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        _record(report)


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        _record(report)


def _record(report: pytest.TestReport | pytest.CollectReport) -> None:
    if "PYTEST_XDIST_WORKER" in os.environ:  # The controller gets the same report.
        return
    if report.failed:
        checks.record(report.nodeid, "wrong", error=report.longreprtext)
        print(f"\nWRONG {report.nodeid}\n{report.longreprtext}", flush=True)
    else:
        checks.record(report.nodeid, "passed" if report.passed else "skipped")
