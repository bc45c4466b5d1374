"""What is declared once reaches every place that derives from it."""

from dataclasses import fields, replace
from pathlib import Path

import pandas as pd
import pytest

from sweeper.core.errors import InputError
from sweeper.core.knob import Affects, label
from sweeper.core.knobs import KNOBS, TrialConfig
from sweeper.core.measures import MEASURES, Cost, Loss
from sweeper.exporting.recipes import Recipe
from sweeper.study.folder import StudyFolder
from sweeper.study.tables import open_study, write_tables
from tests.spec.test_rules import LLAMA

LINEAR = replace(LLAMA, linear_layers=("layers.0.self_attn.q_proj", "layers.0.mlp.up_proj"))
# A prompt template is no setting of theirs, since it is in the exported tokens.
EXPORTED = [name for name, knob in KNOBS.items() if not knob.verbatim]


def other_values(knob):
    values = [word for word in knob.words if word not in ("auto", "r", "2r")]
    return values + ([1, 2] if knob.number is int or knob.below > 2 else [0.25, 0.5]) * bool(
        knob.number
    )


@pytest.mark.parametrize("tool", ["trl", "axolotl"])
@pytest.mark.parametrize("name", EXPORTED)
def test_each_value_of_a_knob_is_exported_or_named_as_left_out(name, tool):
    values = other_values(KNOBS[name])
    assert len(values) > 1
    silent = []
    for value in values:
        config = replace(TrialConfig("m", batch_size=1, precision="fp32"), **{name: value})
        config = replace(config, dpo_loss="sigmoid") if name == "dpo_beta" else config
        recipe = Recipe(config, LINEAR, Path("data"), 64, 0)
        try:
            settings, words = getattr(recipe, tool)(), " ".join(recipe.notes)
        except InputError as refusal:
            settings, words = None, str(refusal)
        if f"{name} {label(value)}" not in words and f"({value})" not in words:
            assert settings not in silent, f"{name} {value} is exported like another value"
            silent.append(settings)


def test_each_number_that_a_trial_measures_has_its_row():
    bookkeeping = {"speed_from_trial", "loss_from_trial", "train_losses"}
    bookkeeping |= {"example_nats", "example_scores"}
    halves = {Affects.COST: Cost, Affects.LOSS: Loss}
    measured = {(part.name, kind) for kind, half in halves.items() for part in fields(half)}
    rows = {(measure.name, measure.depends_on) for measure in MEASURES}
    assert {pair for pair in measured if pair[0] not in bookkeeping} == rows


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_table_reads_and_writes_back_as_it_was(tmp_path, version):
    stored = Path(__file__).parent / f"stored/format-{version}/reports/space"
    write_tables(StudyFolder(tmp_path), open_study(stored))
    for name in ("trials.csv", "frontier.csv", "finalists.csv"):
        old, new = (pd.read_csv(folder / name) for folder in (stored, tmp_path))
        pd.testing.assert_frame_equal(new[old.columns], old, check_dtype=False, check_exact=True)
