"""Run a real study, and set each trial's predicted peak beside its measured one as it ends."""

import csv
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.card import checks

_FIGURES = ("tokens_per_second", "peak_memory_bytes", "predicted_peak_memory_bytes", "eval_loss")
_VERDICTS: dict[str, checks.Verdict] = {"complete": "passed", "failed": "wrong"}


def record_new_trials(table: Path, recorded: set[str]) -> None:
    if not table.exists():
        return
    for row in csv.DictReader(table.read_text().splitlines(keepends=True)):
        name = f"trial {row['trial']}"
        if name in recorded or row["state"] == "running":
            continue
        recorded.add(name)
        figures = {column: float(row[column]) for column in _FIGURES if row[column]}
        checks.record(name, _VERDICTS.get(row["state"], "skipped"), state=row["state"], **figures)
        if row["state"] == "complete" and "predicted_peak_memory_bytes" in figures:
            error = figures["predicted_peak_memory_bytes"] / figures["peak_memory_bytes"] - 1
            print(f"{name}: the predicted peak is {error:+.1%} from the measured one")


def main(scratch: Path) -> None:
    table = scratch / "study/trials.csv"
    recorded: set[str] = set()
    command = [sys.executable, "-m", "sweeper", "run", scratch / "space.yaml", "--out"]
    with subprocess.Popen([*command, table.parent], stderr=subprocess.STDOUT) as study:
        with suppress(KeyboardInterrupt):
            while study.poll() is None:
                record_new_trials(table, recorded)
                time.sleep(0.5)
        record_new_trials(table, recorded)
        study.terminate()
    record_new_trials(table, recorded)  # The study writes its table once more as it stops.
    sys.exit(study.returncode)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
