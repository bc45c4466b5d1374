"""Measure each task's grid (once: it is kept in the folder), and replay the searches over it."""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean

from benchmarks.goal import published, searches
from benchmarks.goal.curves import Curves
from benchmarks.goal.searches import Found
from benchmarks.goal.tasks import DEVELOPMENT, REPORTED

Search = Callable[[Curves, int], Found]
SEARCHES: dict[str, Search] = {
    "auto": searches.sweeper,
    "the prior alone": partial(searches.sweeper, budget=1),
    "rank 16, rate 2e-4": lambda *_: Found(16, 2e-4),
    "TPE with Hyperband": searches.hyperband,
    "a budget of 2": partial(searches.sweeper, budget=2),
}


def final_loss(curves: Curves, found: Found) -> float:
    return curves.training(found.rank, found.rate)["loss"]


def best_of_grid(curves: Curves) -> Found:
    grid = (Found(*pair) for pair in product(curves.task.ranks, curves.task.rates))
    return min(grid, key=partial(final_loss, curves))


def report(name: str, search: Search, tasks: list[Curves], seeds: int) -> None:
    cells, every = [], []
    for curves in tasks:
        found = [search(curves, seed) for seed in range(seeds)]
        best = final_loss(curves, best_of_grid(curves))
        gap = fmean(final_loss(curves, each) / best - 1 for each in found)
        cells.append(f"{gap:.1%} for {fmean(each.work for each in found):.2f}")
        every += [(each, final_loss(curves, each)) for each in found]
    work, clock = (fmean(getattr(each, cost) for each, _ in every) for cost in ("work", "clock"))
    print(f"| {name} | {' | '.join(cells)} | {work:.2f} | {clock:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the tasks' files")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--development", nargs="+", metavar="TASK", help="in place of the reported")
    parser.add_argument("--tinker", type=Path, help="Tinker's table of sweeps, as CSV")
    args = parser.parse_args()
    (folder := args.folder.resolve()).mkdir(parents=True, exist_ok=True)
    chosen = [task for task in DEVELOPMENT if task.name in (args.development or ())] or REPORTED
    tasks = [Curves(task, args.data, folder) for task in chosen]
    for curves in tasks:
        best = best_of_grid(curves)
        losses = [curves.training(best.rank, best.rate, seed=seed)["loss"] for seed in range(3)]
        print(
            f"{curves.task.name}: the best is rank {best.rank}, rate {best.rate}, loss "
            f"{losses[0]:.4f}. Three seeds span {max(losses) / min(losses) - 1:.1%}."
        )
    print("\nThe pick's final loss above the grid's best, for how many full trainings in all.\n")
    print(f"| search | {' | '.join(each.task.name for each in tasks)} | work | by the clock |")
    for name, search in SEARCHES.items():
        report(name, search, tasks, args.seeds)
    if args.tinker:
        published.report(args.tinker)


if __name__ == "__main__":
    main()
