"""A warm worker process on this machine, replaced whenever it dies or cannot be trusted."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sweeper.errors import InputError
from sweeper.trial import Failed, Interrupted, Outcome, OutOfMemory, Phase, Progress
from sweeper.workers.messages import Reply, Request


class LocalWorker:
    def __init__(self, device_type: str, log: Path) -> None:
        self._device_type, self.log = device_type, log
        self._process: subprocess.Popen[bytes] | None = None
        self._closed, self._lock = False, threading.Lock()

    def call(
        self, request: Request, on_progress: Callable[[Progress], None] = lambda _: None
    ) -> Any:
        """The reply's value, or the `Outcome` that says why there is none."""
        with self._lock:
            if self._closed:
                return Interrupted()
            if self._process is None or self._process.poll() is not None:
                self._process = self._start()
            process = self._process
        assert process.stdin and process.stdout
        phase: Phase = "load"
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            while not isinstance(message := pickle.load(process.stdout), Reply):
                phase = message.phase
                on_progress(message)
        except (EOFError, OSError, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            code = process.poll()
            _end(process)
            return Interrupted() if self._closed else self._death(code, phase)
        if not message.healthy:
            _end(process)
        if isinstance(message.value, InputError):
            raise message.value
        return message.value

    def close(self) -> None:
        """End the process now. A call that is waiting for it returns `Interrupted`."""
        with self._lock:
            self._closed = True
            if self._process:
                self._process.kill()
                self._process.wait()

    def _start(self) -> "subprocess.Popen[bytes]":
        environment = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", **os.environ}
        if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & set(environment):
            # Batches of ever new lengths fragment the default allocator.
            environment["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
        with self.log.open("ab") as log:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "sweeper.workers.serve", self._device_type],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                start_new_session=True,  # Ctrl-C is for the coordinator to handle.
            )

    def _death(self, code: int | None, phase: Phase) -> Outcome:
        if code == -9:
            detail = "the worker got SIGKILL, as when the host runs out of memory"
            return OutOfMemory(phase, detail, killed=True)
        how = signal.strsignal(-code) if code and code < 0 else f"exit code {code}"
        return Failed(f"the worker died during {phase} ({how}); see {self.log.name}")


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    with suppress(OSError), process:  # closes the pipes, and waits
        pass
