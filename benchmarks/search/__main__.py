"""Measure the grid (once: it is kept in the folder), replay both searches, and check one live."""

import argparse
import pickle
import time
from itertools import islice
from pathlib import Path
from statistics import median, quantiles

from benchmarks import studies
from benchmarks.search import grid, handwritten
from benchmarks.search.replay import Replay


def compare(replay: Replay, seeds: int) -> None:
    arms = {
        "script, TRL": lambda seed: replay.script(seed, "trl"),
        "script, this trainer": lambda seed: replay.script(seed, "sweeper"),
        "sweeper": replay.sweeper,
    }
    medians = []
    for name, arm in arms.items():
        runs = [replay.until_target(arm(seed)) for seed in range(seeds)]
        low, middle, high = quantiles([seconds for seconds, _ in runs])
        states = [state for _, steps in runs for *_, state in steps]
        medians.append(middle)
        print(
            f"{name}: {middle:.0f} s (quartiles {low:.0f} to {high:.0f}), "
            f"{median(len(steps) for _, steps in runs):.0f} trials, "
            f"{states.count('oom') / len(states):.1%} of them out of memory"
        )
    slow, middle, fast = medians
    print(f"{slow / fast:.1f}x sooner: {slow / middle:.1f}x trainer, {middle / fast:.1f}x search")


def check_sweeper(replay: Replay, folder: Path) -> None:
    expected, steps = replay.until_target(replay.sweeper(seed=0))
    space = replay.grid.space | {"device": {"type": "cpu", "memory_limit": replay.limit}}
    space["budget"] = space["budget"] | {"trials": len(steps)}
    trials, seconds = studies.run(space, folder, f"live-{time.time():.0f}")
    ran = trials[trials.state != "predicted_oom"]
    configs = [replay.grid.config(row) for row in ran[list(grid.KNOBS)].to_dict("records")]
    share = replay.share(
        [c for c, state in zip(configs, ran.state, strict=True) if state == "complete"]
    )
    print(
        f"sweeper, live: {len(ran)} trials in {seconds:.0f} s (replayed: {expected:.0f} s), "
        f"{share:.0%} of the hypervolume, {sum(ran.state == 'oom')} out of memory"
    )


def check_script(replay: Replay, trials: int) -> None:
    """TRL trains for real. Whether a trial fits still comes from the grid, as a CPU has no OOM."""
    (((model, _), sample),) = replay.grid.setup.samples.items()
    start, expected = time.perf_counter(), 0.0
    fitting = (config for _, config, state in replay.script(0, "trl") if state == "complete")
    for config in islice(fitting, trials):
        handwritten.trl_trial(model, vars(config), grid.STEP, sample.train, sample.eval)
        expected += replay.script_seconds(config, "trl")
    seconds = time.perf_counter() - start
    print(f"script, live: {trials} trainings in {seconds:.0f} s (replayed: {expected:.0f} s)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds banking77.csv")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument(
        "--live", type=int, default=0, help="also run live; the script for N trials"
    )
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    stored = args.folder / "grid.pickle"
    if not stored.exists():
        stored.write_bytes(pickle.dumps(grid.measure(grid.space(args.data, args.folder.resolve()))))
    replay = Replay(pickle.loads(stored.read_bytes()))
    if args.seeds:
        compare(replay, args.seeds)
    if args.live:
        check_sweeper(replay, args.folder)
        check_script(replay, args.live)


if __name__ == "__main__":
    main()
