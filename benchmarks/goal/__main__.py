"""Measure each task's grid (once: it is kept in the folder), and replay the searches over it."""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean, median

import sweeper
from benchmarks import studies
from benchmarks.goal import searches
from benchmarks.goal.curves import Curves
from benchmarks.goal.searches import Found
from benchmarks.goal.tasks import DEVELOPMENT, RANKS, RATES, REPORTED
from sweeper.study import loss_model

Search = Callable[[Curves, float, int], Found]
SEARCHES: dict[str, Search] = {
    "with a goal": searches.sweeper,
    "no goal, balanced": partial(searches.sweeper, prefer="balanced"),
    "no goal, --prefer loss": partial(searches.sweeper, prefer="loss"),
    "TPE with Hyperband": searches.hyperband,
    "rank 16, rate 2e-4": lambda *_: Found(16, 2e-4, 0),
}
# Each takes one rule out of the search.
WITHOUT = {
    "the quadratic in the rate": (loss_model, "CURVATURE", (0.0, 0.0)),
    "the gain from rank": (loss_model, "LOW_RANK", (0.0, 0.0)),
}


def final_loss(curves: Curves, found: Found) -> float:
    return curves.training(found.rank, found.rate)["loss"]


def best_of_grid(curves: Curves) -> Found:
    return min((Found(*pair, 0) for pair in product(RANKS, RATES)), key=partial(final_loss, curves))


def report(name: str, search: Search, tasks: list[Curves], budget: float, seeds: int) -> None:
    cells, every = [], []
    for curves in tasks:
        found = [search(curves, budget, seed) for seed in range(seeds)]
        best = final_loss(curves, best_of_grid(curves))
        gaps = [final_loss(curves, each) / best - 1 for each in found]
        cells.append(f"{fmean(gaps):.1%} ({max(gaps):.1%})")
        every += [(each, final_loss(curves, each)) for each in found]
    line = f"| {name} | {fmean(each.cost for each, _ in every):.2f} | {' | '.join(cells)} |"
    if forecasts := [(e.estimate, loss) for e, loss in every if e.estimate]:
        inside = fmean(e.low <= loss <= e.high for e, loss in forecasts)
        width = median((e.high - e.low) / 2 / e.value for e, _ in forecasts)
        line += f" {inside:.0%} in the interval, whose median is ±{width:.0%}"
    print(line, flush=True)


@contextmanager
def changed(module: object, name: str, value: object) -> Iterator[None]:
    before = getattr(module, name)
    setattr(module, name, value)
    yield
    setattr(module, name, before)


def check_live(curves: Curves, folder: Path) -> None:
    space = curves.space | {"goal": {"epochs": curves.task.epochs}}
    name, replayed = f"live-{time.time():.0f}", searches.sweeper(curves, 2, seed=0)
    _, seconds = studies.run(space, folder, name)
    live = sweeper.load(folder / name).best()
    print(
        f"{curves.task.name}, live: rank {live.lora_rank}, rate {live.learning_rate}, loss "
        f"{live.forecast:.4f}, {live.search_cost_in_full_trainings:.2f} full trainings, "
        f"{seconds:.0f} s. Replayed: rank {replayed.rank}, rate {replayed.rate}, loss "
        f"{final_loss(curves, replayed):.4f}, {replayed.cost:.2f} full trainings."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the tasks' files")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--development", action="store_true", help="in place of the reported tasks")
    parser.add_argument("--live", action="store_true", help="also run one search for real")
    args = parser.parse_args()
    (folder := args.folder.resolve()).mkdir(parents=True, exist_ok=True)
    tasks = [Curves(t, args.data, folder) for t in (DEVELOPMENT if args.development else REPORTED)]
    for curves in tasks:
        best = best_of_grid(curves)
        losses = [curves.training(best.rank, best.rate, seed=seed)["loss"] for seed in range(3)]
        print(
            f"{curves.task.name}: the best is rank {best.rank}, rate {best.rate}, loss "
            f"{losses[0]:.4f}. Three seeds span {max(losses) / min(losses) - 1:.1%}."
        )
    print("\nThe pick's final loss above the grid's best: the mean, and (the worst).")
    for budget in (2, 1, 0.5):
        print(f"\n| budget {budget} | cost | {' | '.join(each.task.name for each in tasks)} |")
        settings = tasks, budget, args.seeds
        for name, search in SEARCHES.items():
            report(name, search, *settings)
        report(
            "a goal, short trials at random", partial(searches.sweeper, sampler="random"), *settings
        )
        for name, change in WITHOUT.items():
            with changed(*change):
                report(f"a goal, without {name}", searches.sweeper, *settings)
    if args.live:
        check_live(tasks[1], folder)


if __name__ == "__main__":
    main()
