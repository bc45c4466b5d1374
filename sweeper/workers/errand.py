"""One short-lived worker, for a command that needs the model's libraries but runs no study."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from sweeper.errors import InputError
from sweeper.workers.local import LocalWorker
from sweeper.workers.messages import Request
from sweeper.workers.pool import Pool
from sweeper.workers.stopping import StopSwitch

Ask = Callable[[Request], Any]


@contextmanager
def errand(device_type: str) -> Iterator[Ask]:
    """After a failure of the worker its log stays, and the message names it."""
    handle, name = tempfile.mkstemp(prefix="sweeper-", suffix=".log")
    os.close(handle)
    try:
        with closing(Pool(Path(name), StopSwitch(None))) as pool:
            pool.add(LocalWorker(device_type, pool.log))
            yield pool.ask
    except InputError:
        Path(name).unlink()
        raise
    Path(name).unlink()
