"""What fitted and what ran out, by batch size and the other knobs that bear on memory."""

from dataclasses import dataclass

from sweeper.core.knob import short_value
from sweeper.core.knobs import EXECUTION, KNOBS
from sweeper.core.measures import MEMORY
from sweeper.core.sharing import FAMILY
from sweeper.core.units import format_size
from sweeper.study.study import Study
from sweeper.study.trial import Trial

_BY_WEIGHT = ("predicted_oom", "stopped", "oom", "complete")  # a later one is surer


@dataclass(frozen=True)
class FitMap:
    """A table with a column for each batch size."""

    knobs: list[str]
    batches: list[int]
    rows: list[tuple[list[str], list[tuple[str, str]]]]  # the knobs' values; each state and text


def fit_map(study: Study) -> FitMap:
    knobs = [k for k in (*FAMILY, *EXECUTION) if k in study.varied and k != "batch_size"]
    trials = [trial for trial in study.trials if trial.state in _BY_WEIGHT]
    cells: dict[tuple[str, ...], dict[int, Trial]] = {}
    for trial in sorted(trials, key=lambda trial: _BY_WEIGHT.index(trial.state)):
        values = tuple(_value(trial, knob) for knob in knobs)
        cells.setdefault(values, {})[trial.config.batch_size] = trial
    batches = sorted({trial.config.batch_size for trial in trials})
    rows = [
        (list(values), [_cell(cells[values].get(batch)) for batch in batches])
        for values in sorted(cells, key=lambda row: [v.zfill(9) if v.isdigit() else v for v in row])
    ]
    return FitMap(knobs, batches, rows)


def _value(trial: Trial, knob: str) -> str:
    value = trial.config.values()[knob]
    return (
        "above 0"
        if value and knob in KNOBS and KNOBS[knob].costs_same_unless_zero
        else short_value(value)
    )


def _cell(trial: Trial | None) -> tuple[str, str]:
    if trial is None:
        return "untried", "not tried"
    if trial.is_complete:
        return trial.state, MEMORY.text(trial.result)
    predicted = trial.predicted_peak_memory_bytes
    texts = {
        "stopped": "fits",
        "oom": "ran out",
        "predicted_oom": f"predicted {format_size(predicted)}" if predicted else "too large",
    }
    return trial.state, texts[trial.state]
