"""Calls to workers, made from threads so that the coordinator stays free to stop."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from sweeper.errors import SweeperError
from sweeper.trial import Failed, OutOfMemory, Progress
from sweeper.workers.local import LocalWorker
from sweeper.workers.messages import Request
from sweeper.workers.stopping import StopSwitch


class Pool:
    def __init__(self, device_type: str, log: Path, switch: StopSwitch) -> None:
        self.switch, self._log = switch, log
        self._worker = LocalWorker(device_type, log)
        self._threads = ThreadPoolExecutor()

    def call(
        self, request: Request, on_progress: Callable[[Progress], None] = lambda _: None
    ) -> Any:
        future = self._threads.submit(self._worker.call, request, on_progress)
        return self.switch.first_done([future]).result()

    def ask(self, request: Request) -> Any:
        """A call whose failure leaves nothing to go on with."""
        value = self.call(request)
        if isinstance(value, Failed | OutOfMemory):
            cause = value.reason if isinstance(value, Failed) else value.detail
            raise SweeperError(f"The worker failed: {cause}\nSee {self._log}")
        return value

    def close(self) -> None:
        self._worker.close()
        self._threads.shutdown()
