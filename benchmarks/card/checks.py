"""What each stage has found so far, in a file that outlives a stage that is cut short."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

FILE_VARIABLE = "SWEEPER_CARD_CHECKS"

Verdict = Literal["passed", "wrong", "skipped"]


@dataclass(frozen=True)
class Check:
    name: str
    verdict: Verdict
    figures: dict[str, Any]


def record(name: str, verdict: Verdict, **figures: Any) -> None:
    """Does nothing when a benchmark is run on its own."""
    if path := os.environ.get(FILE_VARIABLE):
        with Path(path).open("a") as file:
            file.write(json.dumps(asdict(Check(name, verdict, figures))) + "\n")


def read(path: Path) -> list[Check]:
    # A stage that was killed may have left half of its last line.
    whole_lines = path.read_text().split("\n")[:-1]
    return [Check(**json.loads(line)) for line in whole_lines]
