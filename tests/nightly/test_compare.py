import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from sweeper.cli import app

STORED = Path(__file__).parents[1] / "stored/format-1/reports/space"


@pytest.fixture
def compare(tmp_path):
    """Compare the stored study with a copy whose columns are scaled, or replaced by text."""

    def compare(*options, error=0.01, **changes):
        for name, edits in (("old", {}), ("new", changes)):
            shutil.copytree(STORED, tmp_path / name, dirs_exist_ok=True)
            table = pd.read_csv(STORED / "trials.csv")
            for column, edit in edits.items():
                table[column] = edit if isinstance(edit, str) else table[column] * edit
            table["tokens_per_second_error"] = table.tokens_per_second * error
            table.to_csv(tmp_path / name / "trials.csv", index=False)
        manifest = json.loads((STORED / "study.json").read_text())
        manifest["versions"]["peft"] = "9.9"
        (tmp_path / "new/study.json").write_text(json.dumps(manifest))
        return CliRunner().invoke(
            app, ["compare", str(tmp_path / "old"), str(tmp_path / "new"), *options]
        )

    return compare


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        (dict(tokens_per_second=0.7), "Regression: speed -30.0%"),
        (dict(peak_memory_bytes=1.05), "Regression: memory +5.0%"),
        (dict(eval_loss=1.02), "Regression: loss +2.0%"),
        (dict(state="failed"), "is now failed"),
        (dict(state="stopped", reason="diverged"), "is now stopped"),
        (dict(kernels="none", tokens_per_second=0.5), "kernels auto: torch -> none"),
        (dict(tokens_per_second=0.93, peak_memory_bytes=1.01, eval_loss=1.005), "No regression"),
        (dict(tokens_per_second=2, peak_memory_bytes=0.5, eval_loss=0.5), "No regression"),
        (dict(tokens_per_second=0.85, error=0.2), "No regression"),
    ],
)
def test_a_regression_passes_the_threshold_and_the_noise(compare, changes, verdict):
    result = compare(**changes)
    assert verdict in result.output
    assert result.exit_code == (0 if verdict == "No regression" else 4)
    assert "-> 9.9" in result.output


def test_one_slow_configuration_is_found_among_steady_ones(compare):
    table = pd.read_csv(STORED / "trials.csv")
    slow = np.where((table.batch_size == 1) & table.checkpointing, 0.6, 1)
    assert "Regression: speed, in 1 of" in compare(tokens_per_second=slow).output


def test_a_fault_in_half_of_the_configurations_is_not_taken_for_noise(compare):
    slow = np.where(pd.read_csv(STORED / "trials.csv").checkpointing, 0.6, 1)
    assert "Regression: speed" in compare(tokens_per_second=slow).output


def test_the_threshold_can_be_set(compare):
    assert compare("--memory-threshold", "6", peak_memory_bytes=1.05).exit_code == 0
