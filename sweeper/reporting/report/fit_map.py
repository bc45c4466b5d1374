"""What fitted and what ran out, by batch size and the other knobs that bear on memory."""

from dataclasses import dataclass

from sweeper.reporting.stored import StoredStudy, StoredTrial
from sweeper.reporting.words import short_value
from sweeper.search.sharing import EXECUTION, FAMILY
from sweeper.units import format_size

_BY_WEIGHT = ("predicted_oom", "stopped", "oom", "complete")  # a later one is surer


@dataclass(frozen=True)
class FitMap:
    knobs: list[str]
    batches: list[int]
    rows: list[tuple[list[str], list[tuple[str, str]]]]  # the knobs' values; each state and text


def fit_map(study: StoredStudy) -> FitMap:
    knobs = [k for k in (*FAMILY, *EXECUTION) if k in study.searched and k != "batch_size"]
    trials = [it for it in study.trials if it.state in _BY_WEIGHT]
    cells: dict[tuple[str, ...], dict[int, StoredTrial]] = {}
    for trial in sorted(trials, key=lambda it: _BY_WEIGHT.index(it.state)):
        values = tuple(_value(trial, knob) for knob in knobs)
        cells.setdefault(values, {})[trial.config.batch_size] = trial
    batches = sorted({it.config.batch_size for it in trials})
    rows = [
        (list(values), [_cell(cells[values].get(batch)) for batch in batches])
        for values in sorted(cells, key=lambda it: [v.zfill(9) if v.isdigit() else v for v in it])
    ]
    return FitMap(knobs, batches, rows)


def _value(trial: StoredTrial, knob: str) -> str:
    value = trial.row[knob]
    return "above 0" if knob == "lora_dropout" and value else short_value(value)


def _cell(trial: StoredTrial | None) -> tuple[str, str]:
    if trial is None:
        return "untried", ""
    predicted = trial.row["predicted_peak_memory_bytes"]
    texts = {
        "complete": format_size(trial.numbers.get("peak_memory_bytes", 0)),
        "stopped": "fits",
        "oom": "ran out",
        "predicted_oom": f"predicted {format_size(predicted)}" if predicted else "too large",
    }
    return trial.state, texts[trial.state]
