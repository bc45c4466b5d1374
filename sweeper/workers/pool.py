"""Calls to workers, made from threads so that the coordinator stays free to stop."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Protocol, TypeVar

from sweeper.core.errors import SweeperError
from sweeper.core.outcomes import Failed, Fault, Interrupted, OutOfMemory
from sweeper.core.stopping import StopSwitch
from sweeper.workers.messages import Answer, OnProgress, Request

Result = TypeVar("Result")


class Worker(Protocol):
    """A process on this machine or another, which serves one request at a time."""

    alive: bool

    def call(self, request: Request[Answer], on_progress: OnProgress) -> Answer | Fault: ...

    def interrupt(self) -> None:
        """A training then writes a checkpoint, and its call returns `Interrupted`."""

    def close(self) -> None: ...


class WorkerPool:
    """Every wait in here ends with `Stop` once the switch is set."""

    def __init__(self, log: Path, switch: StopSwitch) -> None:
        self.log, self.switch = log, switch
        self._workers: list[Worker] = []
        self._readers: list[Worker] = []  # They read the data, and never train.

    def add(self, worker: Worker, trains: bool = True) -> Worker:
        (self._workers if trains else self._readers).append(worker)
        return worker

    @property
    def workers(self) -> list[Worker]:
        if not (alive := [worker for worker in self._workers if worker.alive]):
            raise SweeperError("Every worker is lost. The same command goes on with the study.")
        return alive

    def start(self, function: Callable[[], Result]) -> Future[Result]:
        """On a daemon thread. An executor's would hold up the exit while, say, Ray connects."""
        future: Future[Result] = Future()

        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(function())
            except Exception as error:  # noqa: BLE001 - raised again by future.result()
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future

    def send(
        self, request: Request[Answer], worker: Worker, on_progress: OnProgress = lambda _: None
    ) -> Future[Answer | Fault]:
        return self.start(lambda: worker.call(request, on_progress))

    def wait(self, future: Future[Result]) -> Result:
        return self.switch.first_done([future]).result()

    def call(
        self,
        request: Request[Answer],
        worker: Worker | None = None,
        on_progress: OnProgress = lambda _: None,
    ) -> Answer | Fault:
        """A call to that worker, or else to any that stays alive to answer."""
        for _ in range(len(self._workers) + 1):
            value = self.wait(self.send(request, worker or self.workers[0], on_progress))
            if worker or not isinstance(value, Interrupted):
                return value
            self.switch.check()
            reason = value.reason
        return Failed(reason)

    def ask(
        self,
        request: Request[Answer],
        worker: Worker | None = None,
        on_progress: OnProgress = lambda _: None,
    ) -> Answer:
        """A call whose failure leaves nothing to go on with."""
        value = self.call(request, worker, on_progress)
        if isinstance(value, Failed | OutOfMemory | Interrupted):
            self.switch.check()
            cause = value.detail if isinstance(value, OutOfMemory) else value.reason
            raise SweeperError(f"The worker failed: {cause}\nSee {self.log}")
        return value

    def interrupt(self) -> None:
        for worker in self._workers:
            worker.interrupt()

    def close(self) -> None:
        for worker in (*self._workers, *self._readers):
            worker.close()
