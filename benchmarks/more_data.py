"""How often the forecast for twice the rows holds the real loss, on cases it was not fitted to."""

import argparse
import csv
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median

from benchmarks.goal.curves import Curves
from benchmarks.goal.tasks import DEVELOPMENT, Task
from sweeper.core.knobs import TrialConfig
from sweeper.study.manifest import trial_share
from sweeper.study.more_data import Point, extrapolate
from sweeper.study.prior import best_rate

Case = tuple[Point, Point, float]  # a short training, the full one, and the loss at twice its rows
FITTED_TO = "flan"
_RANK = 64
_WIDTHS = {"pythia": 128, "llama": 576}
_FILES = {
    "texts": ("banking77.csv", ("category", "text"), 1024, 4),
    "replies": ("chatbot_ko.csv", ("A", "Q"), 512, 4),
    "questions": ("gsm8k.jsonl", ("answer", "question"), 256, 2),
    "mistakes": ("gsm8k_pairs.jsonl", ("prompt", "rejected"), 192, 1),
    "topics": ("chatbot_ko.csv", ("label", "Q"), 512, 4),
}
REPORTED = [
    Task(f"{name}-{model}", model, file, columns, rows, 48, 1, step, 160)
    for name, (file, columns, rows, step) in _FILES.items()
    for model in _WIDTHS
]


def published(path: Path) -> Iterator[Case]:
    """Each with a short training on a sixteenth of the rows, as a search has."""
    curves: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)
    with path.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            if row["task"] != FITTED_TO and int(row["rows"]):
                curves[row["task"], row["model"]][int(row["rows"])] = float(row["test_loss"])
    for losses in curves.values():
        for rows, loss in losses.items():
            if rows // 16 in losses and 2 * rows in losses:
                yield (rows // 16, losses[rows // 16]), (rows, loss), losses[2 * rows]


def trained(task: Task, data: Path, folder: Path) -> Case:
    """A study of half the task's rows, at the prior's rate, and then the same settings on all."""
    curves = Curves(replace(task, name=f"more-{task.name}"), data, folder)
    rows = task.rows // 2
    config = TrialConfig("", effective_batch_size=task.step, epochs=task.epochs)
    rate = best_rate(config, _WIDTHS[task.model], rows)
    share = min(1 / 4, trial_share(task.epochs * rows / task.step, "auto"))
    short, full, twice = (curves.training(_RANK, rate, part) for part in (share / 2, 1 / 2, 1))
    losses = (f"{each['loss']:.3f} on {each['rows']} rows" for each in (short, full, twice))
    print(f"{task.name}: {', '.join(losses)}", flush=True)
    return (short["rows"], short["loss"]), (full["rows"], full["loss"]), twice["loss"]


def report(name: str, cases: list[Case]) -> None:
    found = [(extrapolate(fewer, every, 2), real) for fewer, every, real in cases]
    held = fmean(each.forecast_low <= real <= each.forecast_high for each, real in found)
    error = median(abs(each.forecast / real - 1) for each, real in found)
    width = median(each.forecast_high / each.forecast - 1 for each, _ in found)
    print(
        f"{name}: of {len(cases)} cases the interval held {held:.0%}. Its median half-width is "
        f"{width:.1%}, and the median error {error:.1%}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the tasks' files")
    parser.add_argument("folder", type=Path, help="where the trainings are kept")
    parser.add_argument("--published", type=Path, help="Lin et al.'s losses by rows, as CSV")
    parser.add_argument("--development", action="store_true", help="the tasks it was fitted to")
    args = parser.parse_args()
    (folder := args.folder.resolve()).mkdir(parents=True, exist_ok=True)
    fitted_to = [task for task in DEVELOPMENT if task.model in _WIDTHS and not task.columns[2:]]
    tasks = fitted_to if args.development else REPORTED
    report("Small models", [trained(task, args.data, folder) for task in tasks])
    if args.published:
        report("Published curves", list(published(args.published)))


if __name__ == "__main__":
    main()
