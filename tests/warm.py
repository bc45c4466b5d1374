"""Run the real command in a fork of an interpreter that has already imported the libraries.

Importing them takes most of a tiny study's time. The command and its first few workers are
processes of their own, with their own signals, pipes and exit codes. Any further worker starts as
usual.
"""

import functools
import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path

_PRELOADED = """
    sweeper.cli sweeper.search.run sweeper.workers.serve sweeper.workers.handler
    sweeper.finetune.final sweeper.planning.starter sweeper.reporting.report.picture
    mlflow.store.tracking.sqlalchemy_store mlflow.store.model_registry.sqlalchemy_store
    optuna.storages._rdb.storage alembic.command bitsandbytes torch._dynamo
    transformers.models.llama.modeling_llama matplotlib.backends.backend_agg
"""


class _Forked:
    """As much of `subprocess.Popen` as the tests and `LocalWorker` use."""

    returncode = None

    def wait(self, timeout=600):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("sweeper", timeout)
            time.sleep(0.005)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class Command(_Forked):
    """`sweeper` with these arguments. Its output is added to the two files."""

    def __init__(self, folder, arguments, stdout, stderr, env=None):
        self._ending = tempfile.NamedTemporaryFile("r")  # noqa: SIM115 - it goes with this object
        env = env or {}
        paths = map(str, (folder, stdout, stderr, self._ending.name))
        server = _server(tuple(sorted(env.items())))
        print(json.dumps([*paths, arguments, os.environ | env]), file=server.stdin, flush=True)
        self.pid = int(server.stdout.readline())

    def poll(self):
        if self.returncode is None and (code := Path(self._ending.name).read_text()):
            self.returncode = int(code)
            self._ending.close()
        return self.returncode


@functools.cache
def _server(env):
    """One for each set of variables, since libraries read some as they are imported."""
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    return subprocess.Popen([sys.executable, "-P", __file__], env=os.environ | dict(env), **pipes)


class _SpareWorker(_Forked):
    """Forked before the command starts any thread, which would make forking unsafe."""

    def __init__(self, others):
        (orders, self._orders), (requests, stdin), (stdout, replies) = (os.pipe() for _ in range(3))
        if not (pid := os.fork()):
            for ours in (self._orders, stdin, stdout, *(end for o in others for end in o.ends)):
                os.close(ours)
            os.setsid()
            _run_and_exit(lambda: self._serve(orders, requests, replies))
        self.ends = self._orders, stdin, stdout
        for theirs in (orders, requests, replies):
            os.close(theirs)
        self.pid, self.stdin, self.stdout = pid, os.fdopen(stdin, "wb"), os.fdopen(stdout, "rb")

    def _serve(self, orders, requests, replies):
        if order := os.fdopen(orders).readline():
            device_type, log, environment = json.loads(order)
            os.environ.update(environment)
            for target, source in enumerate((requests, replies, _appending(log))):
                os.dup2(source, target)
                os.close(source)
            import_module("sweeper.workers.serve").main(device_type)

    def start(self, command, env, stderr, **_):
        os.write(self._orders, f"{json.dumps([command[-1], stderr.name, env])}\n".encode())
        return self

    def poll(self):
        with suppress(ChildProcessError):  # Another thread has just collected it.
            if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
                self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wait()


def undo_nohup():
    """For a command's process, which inherits an ignored SIGHUP if the tests run under `nohup`.

    It leaves the terminal's session first, so the only SIGHUP that reaches it is a test's.
    """
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        os.setsid()
        signal.signal(signal.SIGHUP, signal.SIG_DFL)


def _appending(path):
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def _run_and_exit(function):
    code = 0
    try:
        function()
    except SystemExit as ending:
        code = ending.code or 0
        if isinstance(code, str):
            print(code, file=sys.stderr)
            code = 1
    except BaseException:  # noqa: BLE001 - as the interpreter would
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def _run_command(folder, stdout, stderr, arguments, environment):
    undo_nohup()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for target, source in enumerate((os.open(os.devnull, 0), *map(_appending, (stdout, stderr)))):
        os.dup2(source, target)
    if arguments[0] in ("run", "plan", "data", "init", "export"):
        spares, popen = [], subprocess.Popen
        for _ in range(3 if arguments[0] == "run" else 1):
            spares.append(_SpareWorker(spares))

        def start(command, **options):
            threads = (each.get("OMP_NUM_THREADS") for each in (environment, options["env"]))
            usable = spares and len(set(threads)) == 1
            return (spares.pop().start if usable else popen)(command, **options)

        stand_in = type(subprocess)("subprocess")
        vars(stand_in).update(vars(subprocess), Popen=start)
        import_module("sweeper.workers.local").subprocess = stand_in
    sys.argv = ["sweeper", *arguments]
    import_module("sweeper.cli").main()


def _serve():
    for name in _PRELOADED.split():
        import_module(name)
    gc.freeze()
    for line in sys.stdin:
        folder, stdout, stderr, ending, arguments, environment = json.loads(line)
        if watcher := os.fork():
            os.waitpid(watcher, 0)
            continue
        if os.fork():  # The watcher is orphaned, so that this loop need not wait for it.
            os._exit(0)
        if not (pid := os.fork()):
            _run_and_exit(
                functools.partial(_run_command, folder, stdout, stderr, arguments, environment)
            )
        print(pid, flush=True)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with suppress(OSError), Path(ending).open("r+") as file:
            file.write(str(code))
        os._exit(0)


if __name__ == "__main__":
    _serve()
