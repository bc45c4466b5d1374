"""Prove this machine's GPU: the kernels, a real sweep, the trainer, its peers, and the peaks.

It needs no network, since the model has random weights. Each figure is printed and saved as it
arrives. A stage that outruns its share of the deadline is cut short, which is no failure.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TextIO

import psutil

from benchmarks.card import checks
from sweeper.core.units import parse_duration
from sweeper.devices.cpu.description import cores
from tests.shapes import SHAPES

_ROOT = Path(__file__).parents[2]
_STAGES = ("kernels", "sweep", "tests", "trainers", "peaks")
_NEED_NETWORK = "not SmolLM and not distilgpt2"
_COVERED_ELSEWHERE = "not predictions_match and not fifty_steps"
_SECONDS_TO_SUM_UP = 3
_EXIT_WRONG = 1
_EXIT_NOTHING_REACHED = 3  # argparse uses 2.


@dataclass(frozen=True)
class Stage:
    name: str
    share: float  # of the time, with what earlier stages have left over
    arguments: list[object]  # of Python


@dataclass(frozen=True)
class Outcome:
    exit_code: int | None  # None if the stage was cut short
    counts: Counter[checks.Verdict]

    @property
    def verdict(self) -> Literal["wrong", "not reached", "cut short", "passed"]:
        if self.exit_code or self.counts["wrong"]:
            return "wrong"
        if not self.counts["passed"]:
            return "not reached"
        return "cut short" if self.exit_code is None else "passed"

    def __str__(self) -> str:
        details = [f"{count} {verdict}" for verdict, count in sorted(self.counts.items())]
        if self.exit_code:
            details.append(f"exit code {self.exit_code}")
        return f"{self.verdict} ({', '.join(details)})" if details else self.verdict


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
    add("--only", nargs="+", choices=_STAGES)
    add("--allow-cpu", action="store_true", help="to rehearse, with --shape tiny")
    return parser.parse_args()


def stages(args: argparse.Namespace, scratch: Path) -> list[Stage]:
    """After the set-up, the most telling come first: whether it is right, and then how fast."""
    data = args.data.resolve() if args.data else scratch / "rows.jsonl"
    tokenizer = ["--tokenizer", args.tokenizer.resolve()] if args.tokenizer else []
    unsloth = ["--unsloth-path", args.unsloth_path.resolve()] if args.unsloth_path else []
    prepare = ["-m", "benchmarks.card.inputs", scratch, data, args.shape, *tokenizer]
    files = [data, args.shared_data.resolve() if args.shared_data else scratch / "calls.jsonl"]
    trainers = ["-m", "benchmarks.trainers", *files, "--model", scratch / "model", *unsloth]
    tests = ["-m", "pytest", "-q", "--tb=short", "--no-summary", "-p", "no:cacheprovider"]
    tests += ["-p", "benchmarks.card.pytest_plugin", "--continue-on-collection-errors"]
    tests += ["-k", f"{_NEED_NETWORK} and {_COVERED_ELSEWHERE}"]
    if (processes := min(6, cores() // 2)) > 1:
        tests += ["-n", processes, "--maxschedchunk", 1]  # Larger chunks would undo the order.
    every = [
        Stage("kernels", 2.5, [*tests, "tests/kernels"]),
        Stage("sweep", 3, ["-m", "benchmarks.card.sweep", scratch]),
        Stage("tests", 2.5, [*tests, "tests/training"]),
        Stage("trainers", 4, [*trainers, "--out", args.out.resolve() / "trainers"]),
        Stage("peaks", 1.5, ["-m", "benchmarks.card.peaks"]),
    ]
    chosen = [stage for stage in every if not args.only or stage.name in args.only]
    # No stage can do without the set-up, so it may take as long as all of them.
    set_up_share = sum(stage.share for stage in chosen)
    return [Stage("set-up", set_up_share, prepare + ["--allow-cpu"] * args.allow_cpu), *chosen]


def run(stage: Stage, seconds: float, out: Path, results: TextIO, log: TextIO) -> Outcome:
    """What the stage prints is a result, and what it warns of goes to the log."""
    checks_file = out.resolve() / f"{stage.name}.jsonl"
    checks_file.write_text("")
    variables = {
        checks.FILE_VARIABLE: str(checks_file),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "PYTHONUNBUFFERED": "1",
    }
    if "pytest" in stage.arguments:
        variables["OMP_NUM_THREADS"] = "1"
    process = subprocess.Popen(
        [sys.executable, *map(str, stage.arguments)],
        cwd=_ROOT,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=log,
        text=True,
        start_new_session=True,
    )
    relay = threading.Thread(target=lambda: [say(it, results) for it in process.stdout or ()])
    relay.start()
    try:
        exit_code = process.wait(seconds)
    except subprocess.TimeoutExpired:
        exit_code = None
    finally:
        stop(process)
        relay.join(2)
    return Outcome(exit_code, Counter(check.verdict for check in checks.read(checks_file)))


def stop(process: subprocess.Popen[str]) -> None:
    """Let the stage sum up what it has, and leave nothing of it on the card for the next one."""
    descendants = []
    if process.poll() is None:
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_SUM_UP)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    for descendant in descendants:  # A study's workers are not in its process group.
        with suppress(psutil.NoSuchProcess):
            descendant.kill()
    process.wait()


def say(line: str, results: TextIO) -> None:
    for stream in (sys.stdout, results):
        print(line.rstrip("\n"), file=stream, flush=True)


def conclude(outcomes: dict[str, Outcome]) -> tuple[int, str]:
    """The exit code, and its meaning in words."""
    verdicts = {name: outcome.verdict for name, outcome in outcomes.items()}
    if wrong := [name for name, verdict in verdicts.items() if verdict == "wrong"]:
        return _EXIT_WRONG, f"Something is wrong, in: {', '.join(wrong)}."
    verdicts.pop("set-up")
    if set(verdicts.values()) <= {"not reached"}:
        return _EXIT_NOTHING_REACHED, "No check was reached. Give it a longer --deadline."
    if set(verdicts.values()) == {"passed"}:
        return 0, "Every check passed."
    return 0, "Every check that was reached passed. A longer --deadline reaches more."


def main() -> None:
    args = parse()
    end = time.monotonic() + args.deadline - _SECONDS_TO_SUM_UP - 2
    # A shell's background job ignores SIGINT. Its stages would too, and so never sum up.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    args.out.mkdir(parents=True, exist_ok=True)
    for name in _STAGES:
        (args.out / f"{name}.jsonl").unlink(missing_ok=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        (args.out / "results.txt").open("w") as results,
        (args.out / "log.txt").open("w") as log,
    ):
        planned = stages(args, Path(scratch))
        outcomes = {stage.name: Outcome(None, Counter()) for stage in planned}
        for place, stage in enumerate(planned):
            start = time.monotonic()
            seconds = (end - start) * stage.share / sum(it.share for it in planned[place:])
            say(f"\n## {stage.name}", results)
            outcomes[stage.name] = run(stage, seconds, args.out, results, log)
            say(f"{stage.name}: {outcomes[stage.name]}, {time.monotonic() - start:.0f} s", results)
            if stage.name == "sweep" and (study := Path(scratch, "study")).exists():
                shutil.copytree(study, args.out / "study", dirs_exist_ok=True)
            if outcomes["set-up"].verdict != "passed":
                break
        say("\n## summary", results)
        for name, outcome in outcomes.items():
            say(f"{name:<10}{outcome}", results)
        exit_code, conclusion = conclude(outcomes)
        say(f"{conclusion} See results.txt and log.txt in {args.out}", results)
    sys.exit(exit_code)


if __name__ == "__main__":
    main()
