"""How do the time and memory of `sweeper data` grow with the file, and what does the cache save?"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.studies import TICKETS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 100_000, 1_000_000])
    parser.add_argument("--formats", nargs="+", default=["jsonl"], choices=["jsonl", "json", "csv"])
    args = parser.parse_args()
    print("format       rows  file MiB      tokens  first s  peak MiB  second s")
    for kind in args.formats:
        for count in args.rows:
            with tempfile.TemporaryDirectory() as name:
                path = Path(name, f"rows.{kind}")
                write_rows(path, count)
                summary, first, peak = prepare(path)
                again, second, _ = prepare(path)
                assert again == summary
                assert summary["train_examples"] + summary["eval_examples"] == count
                sizes = f"{count:>10,}{path.stat().st_size / 2**20:>10.0f}{summary['tokens']:>12,}"
                print(f"{kind:<7}{sizes}{first:>9.1f}{peak:>10.0f}{second:>10.1f}", flush=True)


def made_up(count: int) -> Iterator[dict[str, str]]:
    words = Path(TICKETS["data"]["train"]).read_text(encoding="utf-8").replace('"', "").split()
    rng = random.Random(0)
    for number in range(count):
        question, answer = (" ".join(rng.choices(words, k=rng.randint(5, 30))) for _ in "qa")
        yield {"question": f"{number}. {question}", "answer": answer}


def write_rows(path: Path, count: int) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["question", "answer"])
            writer.writeheader()
            writer.writerows(made_up(count))
        elif path.suffix == ".json":
            json.dump(list(made_up(count)), file)
        else:
            file.writelines(f"{json.dumps(row)}\n" for row in made_up(count))


def prepare(path: Path) -> tuple[dict[str, int], float, float]:
    """The summary, the seconds, and the most MiB resident in the command's processes together."""
    space = path.with_name("space.yaml")
    space.write_text(json.dumps({"model": TICKETS["model"], "data": {"train": path.name}}))
    command = [sys.executable, "-m", "sweeper", "data", str(space), "--json"]
    env = os.environ | {"SWEEPER_CACHE": str(path.parent)}
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(it.memory_info().rss for it in (process, *process.children())))
        time.sleep(0.1)
    return json.load(process.stdout), time.perf_counter() - start, peak / 2**20


if __name__ == "__main__":
    main()
