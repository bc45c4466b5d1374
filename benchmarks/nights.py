"""Does `sweeper compare` stay quiet on unchanged nights, and notice a planted regression?"""

import argparse
import shutil
import subprocess
import tempfile
from itertools import pairwise
from pathlib import Path

import pandas as pd

from tests import tiny
from tests.studies import COMMAND, sweeper, write_space

PLANTED = {
    "unchanged": {},
    "30% slower": {"tokens_per_second": 0.7, "tokens_per_second_error": 0.7},
    "5% more memory": {"peak_memory_bytes": 1.05},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--comparisons", type=int, default=10)
    parser.add_argument("--folder", type=Path, help="keep the nights here, and reuse them")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="or: tiny")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        if (model := args.model) == "tiny":
            model = tiny.save_model(
                folder / "model", "llama", hidden_size=128, intermediate_size=512
            )
        write_space(folder, model, {"batch_size": [2, 4, 8], "checkpointing": [False, True]})
        nights = [folder / f"night-{n}" for n in range(args.comparisons + 1)]
        for night in nights:
            if not night.exists():
                sweeper(folder, "run", "space.yaml", "--out", night)
        for case, factors in PLANTED.items():
            alarms = sum(alarm(old, new, factors, Path(scratch)) for old, new in pairwise(nights))
            print(f"{case}: {alarms} alarms in {args.comparisons} comparisons")


def alarm(old: Path, new: Path, factors: dict[str, float], scratch: Path) -> bool:
    """The fault is planted by scaling a real night's numbers, so their noise stays real."""
    planted = shutil.copytree(new, scratch / "planted", dirs_exist_ok=True)
    table = pd.read_csv(planted / "trials.csv")
    table = table.assign(**{column: table[column] * factor for column, factor in factors.items()})
    table.to_csv(planted / "trials.csv", index=False)
    code = subprocess.run([*COMMAND, "compare", old, planted], stdout=subprocess.DEVNULL).returncode
    assert code in (0, 4)
    return code == 4


if __name__ == "__main__":
    main()
