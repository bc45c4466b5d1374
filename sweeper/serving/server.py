"""A GGUF file as llama-server runs it, on this machine's loopback."""

import json
import os
import secrets
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from sweeper.core.errors import InputError, SweeperError

_LISTED = (32, 2048, 2**20)  # of the likeliest tokens, until the wanted one is among them
_GREEDY = {"temperature": 0, "repeat_penalty": 1, "cache_prompt": True}
_POLL_SECONDS = 0.1


class Server:
    def __init__(self, port: int, key: str) -> None:
        self._port = port
        self._key = key
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(self, path: str, **body: object) -> Any:
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self._key}"}
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(f"http://127.0.0.1:{self._port}/{path}", data, headers)
        with self._opener.open(request) as reply:
            return json.loads(reply.read().decode(errors="replace"))

    def tokens(self, text: str, with_start: bool = True) -> list[int]:
        return self.ask("tokenize", content=text, add_special=with_start)["tokens"]

    def answer(self, prompt: Sequence[int], new_tokens: int) -> tuple[str, bool]:
        """The greedy answer, and whether it ended by itself."""
        reply = self.ask("completion", prompt=prompt, n_predict=new_tokens, **_GREEDY)
        return reply["content"], reply["stop_type"] == "eos"

    def next_token(self, prompt: Sequence[int], token: int, plain: int) -> tuple[float, bool]:
        """That token's loss, and whether it is the likeliest.

        The server gives log-probabilities only where it writes, and only once it has written a
        whole character. So it is made to write the `plain` token, which changes none of them.
        """
        settings = _GREEDY | {"n_predict": 1, "logit_bias": [[plain, 1000]]}
        for count in _LISTED:
            reply = self.ask("completion", prompt=prompt, n_probs=count, **settings)
            listed = reply["completion_probabilities"][0]["top_logprobs"]
            if found := next((each for each in listed if each["id"] == token), None):
                return -found["logprob"], found is listed[0]
        raise SweeperError(f"llama-server gives no probability for token {token}.")


@contextmanager
def serving(program: Path, file: Path, context: int) -> Iterator[Server]:
    """It has a key of its own, so that no other user of this machine can ask the model."""
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
    key = secrets.token_hex(16)
    command = [str(program), "--model", str(file), "--host", "127.0.0.1", "--port", str(port)]
    command += ["--ctx-size", str(context), "--parallel", "1", "--cache-ram", "0", "--no-warmup"]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("LLAMA_ARG_")}
    environment["LLAMA_API_KEY"] = key
    with (
        TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            server = Server(port, key)
            while not _is_ready(server):
                if process.poll() is not None:
                    log.seek(0)
                    lines = log.read().decode(errors="replace").splitlines()
                    cause = next((line for line in lines if "error" in line.lower()), "it crashed")
                    raise InputError(f"llama-server cannot load {file.name}: {cause[:300]}")
                time.sleep(_POLL_SECONDS)
            yield server
        except (urllib.error.URLError, ConnectionError) as error:
            raise SweeperError(f"llama-server failed on {file.name}: {error}") from None
        finally:
            process.kill()


def _is_ready(server: Server) -> bool:
    with suppress(OSError):
        return bool(server.ask("health"))
    return False
