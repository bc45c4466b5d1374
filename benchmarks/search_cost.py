"""What the search of `sweeper init`'s own space costs, against the one training that it ends in."""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ruamel.yaml import YAML

from sweeper.study.folder import open_study
from sweeper.study.pick import Pick


def timed(folder: Path, *arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "sweeper", *arguments], cwd=folder, check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("banking77", type=Path, help="BANKING77, as CSV")
    parser.add_argument("--rows", type=int, default=2400)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    args = parser.parse_args()
    with args.banking77.open(encoding="utf-8", newline="") as file:
        rows = random.Random(0).sample(list(csv.DictReader(file)), args.rows)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "rows.json").write_text(json.dumps(rows))
        timed(folder, "init", "--model", args.model, "--data", "rows.json")
        space = YAML().load(folder / "space.yaml")
        space["goal"]["epochs"] = 1
        YAML().dump(space, folder / "space.yaml")
        searching = timed(folder, "run", "space.yaml")
        saving = timed(folder, "train", "reports/space", "--out", "model")
        study = open_study(folder / "reports/space")
    full = study.full_training(Pick().of(study))
    assert full
    short = sum(trial.seconds for trial in study.trials)
    print(
        f"\nWork: {study.work_done:.2f} full trainings. `run` took {searching:.0f} s, "
        f"which is {searching / full.seconds:.2f} times its full training's {full.seconds:.0f} s. "
        f"The short trials took {short:.0f} s, and `train` {saving:.0f} s."
    )


if __name__ == "__main__":
    main()
