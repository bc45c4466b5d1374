"""Tell the world what a run is doing: status.json, a line each minute, and live losses."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sweeper.reporting.terminal import Terminal
from sweeper.study.status import WRITTEN_EVERY_SECONDS, Status

_LINE_SECONDS = 50  # of silence, so that a log has a line at least each minute


class Watcher:
    """It works from a thread, since the coordinator may be waiting on a worker for hours."""

    def __init__(self, folder: Path, terminal: Terminal, tracking: str) -> None:
        self._folder, self._terminal = folder, terminal
        self.status = Status(tracking=tracking)
        self.on_beat: Callable[[], None] = lambda: None
        self._stop = threading.Event()

    @contextmanager
    def watching(self) -> Iterator["Watcher"]:
        self.status.write(self._folder)
        thread = threading.Thread(target=self._work, daemon=True)
        thread.start()
        try:
            yield self
        finally:
            self._stop.set()
            thread.join()
            if self.status.state == "running":
                self.status.state = "failed"
            self.status.doing = []
            self._write()

    def _work(self) -> None:
        while not self._stop.wait(WRITTEN_EVERY_SECONDS):
            self.status.doing = self._terminal.doing()
            self._write()
            if time.monotonic() - self._terminal.last_line >= _LINE_SECONDS:
                self._terminal.repeat(self.status.doing)
            self.on_beat()

    def _write(self) -> None:
        with suppress(OSError):  # A full disk is the study's to report.
            self.status.write(self._folder)
