"""One short-lived worker, for a command that needs the model's libraries but runs no study."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from sweeper.core.errors import InputError
from sweeper.core.stopping import StopSwitch
from sweeper.workers.local import LocalWorker
from sweeper.workers.messages import Ask, OnProgress
from sweeper.workers.pool import WorkerPool


@contextmanager
def temporary_worker(device_type: str, on_progress: OnProgress = lambda _: None) -> Iterator[Ask]:
    """After a failure of the worker its log stays, and the message names it."""
    handle, name = tempfile.mkstemp(prefix="sweeper-", suffix=".log")
    os.close(handle)
    try:
        with closing(WorkerPool(Path(name), StopSwitch(None))) as pool:
            pool.add(LocalWorker(device_type, pool.log))
            yield partial(pool.ask, on_progress=on_progress)
    except InputError:
        Path(name).unlink()
        raise
    Path(name).unlink()
