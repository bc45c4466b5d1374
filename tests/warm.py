"""Run Python commands in forks of an interpreter that has already imported the libraries.

Importing them takes most of a tiny study's time. Each command is still a process of its own, with
its own signals, pipes and exit code. `warm_server.py` is that interpreter.

As a script, this file stands in for one command: it hands over its streams, passes signals on, and
ends as the fork does. So it imports only the standard library.
"""

import atexit
import functools
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    pass


class Fork:
    """`python` with these arguments, and as much of `subprocess.Popen` as the tests use.

    The process is killed when this object is dropped, so none outlives the tests.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        folder: Path,
        environment: Mapping[str, str],
        streams: Sequence[int],
        address: str | None = None,
    ) -> None:
        self.returncode: int | None = None
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(address or _server())
            socket.send_fds(connection, [b"\n"], streams)
            order = json.dumps([list(arguments), str(folder), dict(environment)])
            connection.sendall(f"{order}\n".encode())
            self._replies = connection.makefile("rb", buffering=0)
        self.pid = int(self._replies.readline())

    def poll(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout: float | None = 600) -> int:
        if self.returncode is None:
            if not select.select([self._replies], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired("python", timeout or 0)
            self.returncode = int(self._replies.readline())
            self._replies.close()
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


def python(*arguments: object, address: str | None = None) -> list[str]:
    """A command line for `subprocess`. The arguments begin with `-m` or `-c`.

    Variables that a library reads as it is imported have no effect on a warm start.
    """
    if not os.environ.get("WARM_STARTS"):
        return [sys.executable, *map(str, arguments)]
    return [sys.executable, "-I", "-S", __file__, address or _server(), *map(str, arguments)]


def undo_nohup() -> None:
    """For a command's process, which inherits an ignored SIGHUP if the tests run under `nohup`.

    It leaves the terminal's session first, so the only SIGHUP that reaches it is a test's.
    """
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        os.setsid()
        signal.signal(signal.SIGHUP, signal.SIG_DFL)


@functools.cache
def _server() -> str:
    """Start the server, and give its address. It ends with this process, which holds its stdin."""
    folder = tempfile.mkdtemp(prefix="warm-")
    atexit.register(shutil.rmtree, folder)
    address = f"{folder}/socket"
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        script = Path(__file__).with_name("warm_server.py")
        command = [sys.executable, script, str(listener.fileno())]
        server = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()])
    atexit.register(server.communicate)
    return address


def _stand_in(address: str, *arguments: str) -> None:
    fork = Fork(arguments, Path.cwd(), os.environ, (0, 1, 2), address)
    passed_on = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
    for number in passed_on:
        signal.signal(number, lambda received, _: os.kill(fork.pid, received))
    code = fork.wait(None)
    if code < 0:
        for number in passed_on:
            signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(-code)
    sys.exit(code)


if __name__ == "__main__":
    _stand_in(*sys.argv[1:])
