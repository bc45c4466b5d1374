"""Deliver to MLflow from a thread, so that a slow or absent server never holds the work up."""

import threading
import time
from collections.abc import Callable

from sweeper.core.errors import first_line
from sweeper.core.stopping import StopSwitch

_RETRY_SECONDS = 10
_LAST_SECONDS, _LAST_SECONDS_IF_STOPPED = 300, 6  # to wait for the last delivery

Delivery = Callable[[], object]


class BackgroundLogger:
    """Each delivery brings MLflow up to date from any state, so only the newest one matters."""

    def __init__(self, warn: Callable[[str], None], on_failure: str) -> None:
        self._warn, self._on_failure = warn, on_failure
        self._newest: Delivery | None = None
        self._attempted: Delivery | None = None
        self._failing, self._closed = False, False
        self._wake = threading.Event()
        threading.Thread(target=self._work, daemon=True).start()

    def send(self, delivery: Delivery) -> None:
        self._newest = delivery
        if not self._failing:
            self._wake.set()

    def wait(self, switch: StopSwitch, seconds: float = 60) -> None:
        """On a CPU, a delivery that ran beside a training would slow it."""
        deadline = time.monotonic() + seconds
        while self._attempted is not self._newest and time.monotonic() < deadline:
            if self._failing or switch.is_set:
                return
            time.sleep(0.005)

    def close(self, switch: StopSwitch) -> bool:
        """Whether the newest delivery has arrived."""
        self._wake.set()
        start = time.monotonic()
        while self._attempted is not self._newest:
            patience = _LAST_SECONDS_IF_STOPPED if switch.is_set else _LAST_SECONDS
            if time.monotonic() - start > patience:
                break
            time.sleep(0.02)
        self._closed = True
        self._wake.set()
        return self._attempted is self._newest and not self._failing

    def _work(self) -> None:
        while True:
            self._wake.wait(_RETRY_SECONDS if self._failing else None)
            self._wake.clear()
            if self._closed:
                return
            delivery = self._newest
            if delivery and (self._failing or delivery is not self._attempted):
                self._attempt(delivery)

    def _attempt(self, delivery: Delivery) -> None:
        try:
            delivery()
            self._failing = False
        except Exception as error:  # noqa: BLE001 - whatever MLflow's stores raise
            if not self._failing:
                # MLflow's own errors carry the status that its server would answer with.
                status = getattr(error, "get_http_status_code", lambda: 500)()
                fault = "has refused a request" if 400 <= status < 500 else "is unreachable"
                self._warn(f"MLflow {fault}, and {self._on_failure}: {first_line(error)}")
            self._failing = True
        self._attempted = delivery
