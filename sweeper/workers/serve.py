"""A worker's main loop: pickled requests on stdin, pickled replies on stdout."""

import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from typing import BinaryIO

from sweeper.core.errors import InputError, ScorerError
from sweeper.core.outcomes import Failed, Interrupted
from sweeper.core.stopping import Stop
from sweeper.workers.messages import DescribeDevice, Reply, Request


def main(device_type: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # So that the coordinator sees what ended it.
    # Whatever a library prints or asks must not enter the conversation, so it moves aside.
    source, sink = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    requests: queue.SimpleQueue[Request[object]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(source, requests), daemon=True).start()

    def send(message: object) -> None:
        pickle.dump(message, sink)
        sink.flush()

    device = handler = None
    while True:
        request = requests.get()
        try:
            from sweeper.proof.verdict import open_proven_device

            device = device or open_proven_device(device_type)
            if isinstance(request, DescribeDevice):
                send(Reply(device))
                continue
            from sweeper.workers.handler import Handler

            handler = handler or Handler(device, send)
            send(handler.handle(request))
        except Stop:
            send(Reply(Interrupted("the worker was told to end"), healthy=False))
        except ScorerError as error:
            send(Reply(error, healthy=False))  # The next try imports the scorer's helpers anew.
        except InputError as error:
            send(Reply(InputError(str(error))))
        except Exception as error:  # noqa: BLE001 - the worker's boundary
            traceback.print_exc()
            reason = f"{type(error).__name__}: {error}".strip().split("\n")[0]
            send(Reply(Failed(reason), healthy=False))


def _listen(source: BinaryIO, requests: "queue.SimpleQueue[Request[object]]") -> None:
    try:
        while True:
            requests.put(pickle.load(source))
    finally:
        os._exit(0)  # The pipe closes when the coordinator ends, however it ends.


if __name__ == "__main__":
    main(sys.argv[1])
