"""Deliver to MLflow from a thread, so that a slow or absent server never holds the study up."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from sweeper.errors import first_line
from sweeper.folder import Manifest, StudyFolder
from sweeper.record import Record
from sweeper.spec.schema import Spec
from sweeper.tracking.client import connect
from sweeper.tracking.location import tracking_uri
from sweeper.tracking.tracker import Tracker
from sweeper.workers.stopping import StopSwitch

_RETRY_SECONDS = 10
_LAST_SECONDS, _LAST_SECONDS_IF_STOPPED = 300, 6


@dataclass(frozen=True, eq=False)
class _Parcel:
    """The whole study so far. Only the newest matters, since each includes the ones before."""

    manifest: Manifest
    records: list[Record]
    finalists: list[Record]
    status: str | None = None  # the parent run's, once the run is over


class Courier:
    def __init__(self, spec: Spec, folder: StudyFolder, warn: Callable[[str], None]) -> None:
        self._spec, self._folder, self._warn, self._uri = spec, folder, warn, tracking_uri(spec)
        self._newest: _Parcel | None = None
        self._attempted: _Parcel | None = None
        self._tracker: Tracker | None = None
        self._failing, self._closed = False, False
        self._wake = threading.Event()
        threading.Thread(target=self._work, daemon=True).start()

    def send(
        self, manifest: Manifest, records: Sequence[Record], finalists: Sequence[Record]
    ) -> None:
        self._newest = _Parcel(manifest, list(records), list(finalists))
        if not self._failing:
            self._wake.set()

    def wait(self, seconds: float, switch: StopSwitch) -> None:
        deadline = time.monotonic() + seconds
        while self._attempted is not self._newest and time.monotonic() < deadline:
            if self._failing or switch.is_set:
                return
            time.sleep(0.005)

    def close(self, status: str, switch: StopSwitch) -> None:
        assert self._newest
        self._newest = replace(self._newest, status=status)
        self._wake.set()
        start = time.monotonic()
        while self._attempted is not self._newest:
            if time.monotonic() - start > (
                _LAST_SECONDS_IF_STOPPED if switch.is_set else _LAST_SECONDS
            ):
                break
            time.sleep(0.02)
        self._closed = True
        if self._failing or self._attempted is not self._newest:
            self._warn(
                f"MLflow lacks some runs. The next run on {self._folder.path} delivers them."
            )

    def _work(self) -> None:
        while not self._closed:
            parcel = self._newest
            try:
                self._deliver(parcel)
                self._failing = False
            except Exception as error:  # noqa: BLE001 - whatever MLflow's stores raise
                if not self._failing:
                    cause = first_line(error)
                    self._warn(f"MLflow is unreachable, and the study goes on without it: {cause}")
                # Reconnecting reads back what arrived, so nothing is sent twice.
                self._tracker, self._failing = None, True
            self._attempted = parcel
            if parcel and parcel.status:
                return
            if self._failing or self._newest is parcel:
                self._wake.wait(_RETRY_SECONDS if self._failing else None)
            self._wake.clear()

    def _deliver(self, parcel: _Parcel | None) -> None:
        if parcel is None:
            connect(self._uri)  # It takes seconds, which the worker's own start hides.
            return
        self._tracker = self._tracker or Tracker(
            self._uri, self._spec, parcel.manifest, self._folder
        )
        self._tracker.deliver(parcel.records, parcel.finalists)
        if parcel.status:
            self._tracker.finish(parcel.status)
