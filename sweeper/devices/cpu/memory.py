"""How much memory this process may use: the host's, or its container's if that is less."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# For each version of Linux's control groups: its folder, its limit, its usage, and the prefix of
# the lines of memory.stat that count the groups below it too.
_VERSION_1 = "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_VERSION_2 = "sys/fs/cgroup", "memory.max", "memory.current", ""


def total_and_free_bytes(root: Path = Path("/")) -> tuple[int, int]:
    host = psutil.virtual_memory()
    limits = [(host.total, host.available), *_group_limits(root)]
    return min(total for total, _ in limits), min(free for _, free in limits)


def _group_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Of this process's control group and each one above it."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, prefix = _VERSION_1 if controllers else _VERSION_2
        group = Path(name.lstrip("/"))
        for folder in (root / mount / path for path in (group, *group.parents)):
            with suppress(OSError, ValueError):  # A group with no limit says "max", or nothing.
                limit = int((folder / limit_file).read_text())
                used = int((folder / usage_file).read_text()) - _cached_bytes(folder, prefix)
                yield limit, max(0, limit - used)


def _cached_bytes(folder: Path, prefix: str) -> int:
    """The cache of files counts as used, but is given up when memory is needed."""
    counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    return sum(int(counts.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
