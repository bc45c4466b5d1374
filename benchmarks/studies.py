"""Run the real command on a space, for the benchmarks that measure whole studies."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import pandas as pd

TICKETS = {
    "model": "HuggingFaceTB/SmolLM2-135M",
    "data": {
        "train": str(Path(__file__).parents[1] / "search_spaces/tickets.jsonl"),
        "prompt_template": "Ticket: {message}\nRoute:",
        "completion": "route",
        "eval": 0.2,
    },
}


def command(space: dict[str, Any], folder: Path, name: str) -> list[str]:
    """The command, to run in `folder`, that puts the study in `folder / name`."""
    (folder / f"{name}.yaml").write_text(json.dumps(space))
    return [sys.executable, "-m", "sweeper", "run", f"{name}.yaml", "--out", name]


def run(space: dict[str, Any], folder: Path, name: str) -> tuple[pd.DataFrame, float]:
    """The trials, and the seconds from typing the command to its end."""
    start = time.perf_counter()
    with (folder / f"{name}.log").open("w") as log:
        subprocess.run(command(space, folder, name), cwd=folder, stdout=log, stderr=log, check=True)
    return pd.read_csv(folder / name / "trials.csv"), time.perf_counter() - start
