"""The prior alone, on the model families of Tinker's SFT sweeps that it was not fitted to."""

import csv
import math
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from sweeper.core.knobs import TrialConfig
from sweeper.study.prior import best_rate

FITTED_TO = ("Qwen", "nvidia")
_BATCH, _STEPS = 128, 780
Grid = dict[tuple[int, float], float]  # the loss, by rank and rate


def grids(path: Path) -> dict[tuple[str, int], Grid]:
    """By model and width. Repeats are averaged, and a run that diverged has an infinite loss."""
    runs: dict[tuple[str, int], dict[tuple[int, float], list[float]]] = defaultdict(dict)
    with path.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            loss = float(row["test_nll"]) if row["status"] == "ok" else math.inf
            own = runs[row["model"], int(row["hidden"])]
            own.setdefault((int(row["rank"]), float(row["lr"])), []).append(loss)
    return {model: {k: fmean(v) for k, v in own.items()} for model, own in runs.items()}


def gap(grid: Grid, rank: int, rate: float) -> float:
    """Of the grid's nearest run, above its best."""
    nearest = min(
        grid, key=lambda run: (abs(math.log(run[0] / rank)), abs(math.log(run[1] / rate)))
    )
    return grid[nearest] / min(grid.values()) - 1


def report(path: Path) -> None:
    held_aside = {k: v for k, v in grids(path).items() if not k[0].startswith(FITTED_TO)}
    config = TrialConfig(model="", effective_batch_size=_BATCH)
    rules = {
        "the prior": lambda width: (1024, best_rate(config, width, _BATCH * _STEPS)),
        "rank 16, rate 2e-4": lambda width: (16, 2e-4),
    }
    for name, rule in rules.items():
        gaps = [gap(grid, *rule(width)) for (_, width), grid in held_aside.items()]
        finite = [each for each in gaps if math.isfinite(each)]
        print(
            f"Tinker's {len(gaps)} models held aside, {name}: {fmean(finite):.2%} above the best "
            f"on average, {max(finite):.2%} at worst, {len(gaps) - len(finite)} diverged"
        )
