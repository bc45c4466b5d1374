"""status.json: what a run is doing, or how the last one ended."""

import json
import os
import socket
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

import psutil

from sweeper.core.files import Json, write_text

NAME = "status.json"
WRITTEN_EVERY_SECONDS = 5
_SILENT_SECONDS = 120  # After this long without a word, a run on another machine counts as dead.

State = Literal["running", "finished", "stopped", "out of time", "failed", "cut off"]


@dataclass
class Status:
    state: State = "running"
    doing: list[str] = field(default_factory=list)  # a line for each thing that is under way
    tracking: str = ""  # MLflow's URI, masked
    updated: float = 0
    process: Json = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "Status | None":
        with suppress(OSError, ValueError, TypeError):
            status = cls(**json.loads((folder / NAME).read_text(encoding="utf-8")))
            if not status.process:  # It is someone else's file.
                return None
            if status.state == "running" and not status.is_alive():
                status.state, status.doing = "cut off", []
            return status
        return None

    def write(self, folder: Path) -> None:
        own = psutil.Process()
        self.process = {"host": socket.gethostname(), "id": os.getpid(), "began": own.create_time()}
        self.updated = time.time()
        write_text(folder / NAME, json.dumps(asdict(self), indent=1) + "\n")

    def is_alive(self) -> bool:
        if self.process.get("host") != socket.gethostname():
            return time.time() - self.updated < _SILENT_SECONDS
        with suppress(psutil.Error):
            process = psutil.Process(self.process["id"])
            is_same = abs(process.create_time() - self.process["began"]) < 2
            return is_same and process.status() != psutil.STATUS_ZOMBIE
        return False
