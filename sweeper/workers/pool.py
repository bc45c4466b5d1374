"""Calls to workers, made from threads so that the coordinator stays free to stop."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol

from sweeper.errors import SweeperError
from sweeper.trial import Failed, Interrupted, OutOfMemory, Progress
from sweeper.workers.messages import Request
from sweeper.workers.stopping import StopSwitch

OnProgress = Callable[[Progress], None]


class Worker(Protocol):
    alive: bool

    def call(self, request: Request, on_progress: OnProgress) -> Any: ...

    def close(self) -> None: ...


class Pool:
    def __init__(self, log: Path, switch: StopSwitch) -> None:
        self.log, self.switch = log, switch
        self._workers: list[Worker] = []

    def add(self, worker: Worker) -> Worker:
        self._workers.append(worker)
        return worker

    @property
    def workers(self) -> list[Worker]:
        if not (alive := [worker for worker in self._workers if worker.alive]):
            raise SweeperError("Every worker is lost. The same command goes on with the study.")
        return alive

    def start(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """On a daemon thread. An executor's would hold up the exit while, say, Ray connects."""
        future: Future[Any] = Future()

        def run() -> None:
            try:
                future.set_result(function(*arguments))
            except Exception as error:  # noqa: BLE001 - raised again by future.result()
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future

    def wait(self, future: Future[Any]) -> Any:
        return self.switch.first_done([future]).result()

    def call(self, request: Request, worker: Worker | None = None) -> Any:
        """A call to that worker, or else to any that stays alive to answer."""
        for _ in range(len(self._workers) + 1):
            value = self.wait(self.start((worker or self.workers[0]).call, request, lambda _: None))
            if worker or not isinstance(value, Interrupted):
                return value
            self.switch.check()
        return Failed(value.reason)

    def ask(self, request: Request, worker: Worker | None = None) -> Any:
        """A call whose failure leaves nothing to go on with."""
        value = self.call(request, worker)
        if isinstance(value, Failed | OutOfMemory | Interrupted):
            self.switch.check()
            cause = value.detail if isinstance(value, OutOfMemory) else value.reason
            raise SweeperError(f"The worker failed: {cause}\nSee {self.log}")
        return value

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
