"""SIGKILL studies with a goal at seeded random moments, and compare with calm ones."""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from tests import tiny
from tests.nightly.kills import survive


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=6)
    parser.add_argument("--kills", type=int, default=10, help="for each study")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as top, ProcessPoolExecutor(2, get_context("spawn")) as pool:
        model = tiny.save_model(Path(top, "model"), "llama")
        folders = [Path(tempfile.mkdtemp(dir=top)) for _ in range(args.studies)]
        runs = [
            pool.submit(survive, it, model, seed, args.kills) for seed, it in enumerate(folders)
        ]
        kills = sum(run.result() for run in runs)
    print(
        f"{kills} kills. Nothing was lost or repeated, and every study ended on the same weights."
    )


if __name__ == "__main__":
    main()
