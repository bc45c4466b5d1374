"""Prove this machine's GPU: a real sweep, the benchmark beside its peers, the tests, and the peaks.

It needs no network, since the model has random weights. Each line is printed and saved as it
arrives, and a stage that outruns its share of the deadline is cut short.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from sweeper.core.units import parse_duration
from sweeper.devices.cpu.description import cores
from tests.shapes import SHAPES

_ROOT = Path(__file__).parents[2]
_NEED_NETWORK = "not SmolLM and not distilgpt2"
_COVERED_ELSEWHERE = "not predictions_match and not fifty_steps"


@dataclass(frozen=True)
class Stage:
    name: str
    share: float  # of the time, with what earlier stages have left over
    arguments: list[object]  # of Python


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--deadline", type=parse_duration, default="8m", help="default: 8m")
    add("--out", type=Path, default=Path("reports/card"), help="default: reports/card")
    add("--shape", choices=SHAPES, default="1b", help="the model's size; default: 1b")
    add("--data", type=Path, help="a file of questions and answers; default: made-up rows")
    add("--shared-data", type=Path, help="a file whose rows begin alike; default: made-up rows")
    add("--tokenizer", type=Path, help="a tokenizer's folder; default: one trained on the data")
    add("--unsloth-path", type=Path, help="a folder of packages for Unsloth alone")
    add("--only", nargs="+", choices=["sweep", "trainers", "tests", "peaks"])
    add("--allow-cpu", action="store_true", help="to rehearse, with --shape tiny")
    return parser.parse_args()


def stages(args: argparse.Namespace, scratch: Path) -> list[Stage]:
    """After the first, the most telling come first."""
    data = args.data.resolve() if args.data else scratch / "rows.jsonl"
    tokenizer = ["--tokenizer", args.tokenizer.resolve()] if args.tokenizer else []
    unsloth = ["--unsloth-path", args.unsloth_path.resolve()] if args.unsloth_path else []
    prepare = ["-m", "benchmarks.card.inputs", scratch, data, args.shape, *tokenizer]
    files = [data, args.shared_data.resolve() if args.shared_data else scratch / "calls.jsonl"]
    trainers = ["-m", "benchmarks.trainers", *files, "--model", scratch / "model", *unsloth]
    tests = ["-m", "pytest", "-q", "--tb=line", "--disable-warnings", "-p", "no:cacheprovider"]
    tests += ["-n", min(6, cores() // 2), "-k", f"{_NEED_NETWORK} and {_COVERED_ELSEWHERE}"]
    every = [
        Stage("sweep", 3, ["-m", "benchmarks.card.sweep", scratch, args.out.resolve()]),
        Stage("trainers", 5, [*trainers, "--out", args.out.resolve() / "trainers"]),
        Stage("tests", 2.5, [*tests, "tests/training", "tests/kernels"]),
        Stage("peaks", 1.5, ["-m", "benchmarks.prediction", "--each", 6]),
    ]
    chosen = [stage for stage in every if not args.only or stage.name in args.only]
    return [Stage("set-up", 8, prepare + ["--allow-cpu"] * args.allow_cpu), *chosen]


def run(stage: Stage, seconds: float, results: TextIO, log: TextIO) -> str:
    """The verdict. What the stage prints is a result, and what it warns of goes to the log."""
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONUNBUFFERED": "1"}
    threads = {"OMP_NUM_THREADS": "1"} if stage.name == "tests" else {}
    process = subprocess.Popen(
        [sys.executable, *map(str, stage.arguments)],
        cwd=_ROOT,
        env=os.environ | offline | threads,
        stdout=subprocess.PIPE,
        stderr=log,
        text=True,
        start_new_session=True,
    )
    relay = threading.Thread(target=lambda: [say(it, results) for it in process.stdout or ()])
    relay.start()
    try:
        return "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # It then sums up what it has.
        with suppress(subprocess.TimeoutExpired):
            process.wait(3)
        return "cut short"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        relay.join(2)


def say(line: str, results: TextIO) -> None:
    for stream in (sys.stdout, results):
        print(line.rstrip("\n"), file=stream, flush=True)


def main() -> None:
    args, verdicts = parse(), {}
    end = time.monotonic() + args.deadline - 5  # to end the last stage in
    args.out.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        (args.out / "results.txt").open("w") as results,
        (args.out / "log.txt").open("w") as log,
    ):
        waiting = stages(args, Path(scratch))
        while waiting and verdicts.get("set-up", "passed") == "passed":
            start, shares, stage = time.monotonic(), sum(it.share for it in waiting), waiting.pop(0)
            say(f"\n## {stage.name}", results)
            verdicts[stage.name] = run(stage, (end - start) * stage.share / shares, results, log)
            say(f"({verdicts[stage.name]}, {time.monotonic() - start:.0f} s)", results)
        summary = ", ".join(f"{name} {verdict}" for name, verdict in verdicts.items())
        say(f"\n{summary}. See results.txt and log.txt in {args.out}", results)
    sys.exit(0 if set(verdicts.values()) == {"passed"} else 1)


if __name__ == "__main__":
    main()
