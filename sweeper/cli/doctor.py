"""`sweeper doctor`."""

import json
import subprocess
import sys
from collections.abc import Iterator

import typer

from sweeper.doctor.remedies import remedy
from sweeper.workers.local import trainer_environment

_CHECKS = {
    "torch": "PyTorch",
    "gpu": "GPU",
    "fast_parts": "fast parts",
    "bf16": "bf16",
    "flash_attention": "flash attention",
    "c_compiler": "C compiler",
    "triton": "Triton",
    "bitsandbytes": "bitsandbytes",
    "trainer": "trainer",
    "tracking": "tracking",
    "llama_cpp": "llama.cpp",
}


def doctor() -> None:
    """Check the installation by running each part, and say how to mend it."""
    faults = 0
    for name, verdict, text in _results(list(_CHECKS)):
        print(f"{verdict:<6}{_CHECKS[name]:<17}{text}", flush=True)
        if verdict == "FAULT":
            faults += 1
            print(f"{'':<6}{'to mend it':<17}{remedy(name, text)}")
            if name == "torch":  # Every other check would only repeat it.
                break
    print(f"{faults} to mend." if faults else "Nothing to mend.")
    raise typer.Exit(1 if faults else 0)


def _results(waiting: list[str]) -> Iterator[tuple[str, str, str]]:
    """A check that kills its process fails, and the rest go on in a new one."""
    while waiting:
        command = [sys.executable, "-P", "-m", "sweeper.doctor.checks", *waiting]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=trainer_environment()
        ) as process:
            for line in process.stdout or ():
                verdict, text = json.loads(line)
                yield waiting.pop(0), verdict, text
        if waiting:
            yield waiting.pop(0), "FAULT", f"it crashed Python (exit code {process.returncode})"
