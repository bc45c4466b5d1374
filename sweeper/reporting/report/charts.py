"""The report's Plotly figures, as plain data."""

import json
from html import escape
from pathlib import Path
from typing import Any

from sweeper.reporting.stored import StoredStudy, StoredTrial
from sweeper.reporting.words import describe, stored_numbers

Figure = dict[str, Any]
BLUE, GREY, RED = "#1f66c1", "#aeb6c2", "#c0392b"
_MOST_CURVES = 8
_LAYOUT = {
    "margin": {"t": 16, "r": 16, "b": 48, "l": 64},
    "font": {"family": "system-ui, sans-serif"},
    "legend": {"orientation": "h", "y": -0.2},
    "hoverlabel": {"align": "left", "bgcolor": "white"},
}


def memory_axis(study: StoredStudy) -> tuple[str, int, bool]:
    """The unit, its bytes, and whether only a log scale can show both the trials and the limit."""
    peaks = [it.numbers["peak_memory_bytes"] for it in study.trials if it.numbers]
    wide = study.manifest.memory_limit_bytes > 4 * max(peaks)
    return ("GiB", 2**30, wide) if max(peaks) >= 2**30 else ("MiB", 2**20, wide)


def frontier(study: StoredStudy, column: str, picks: list[StoredTrial]) -> Figure:
    """That number against peak memory."""
    unit, size, logarithmic = memory_axis(study)
    searched, limit = list(study.searched), study.manifest.memory_limit_bytes / size

    def points(trials: list[StoredTrial], name: str, **marker: Any) -> Figure:
        return {
            "name": name,
            "x": [it.numbers["peak_memory_bytes"] / size for it in trials],
            "y": [it.numbers[column] for it in trials],
            "hovertext": [_hover(study, it, searched) for it in trials],
            "hoverinfo": "text",
            "mode": "markers",
            "marker": marker,
        }

    others = [it for it in study.trials if it.numbers and not it.pareto]
    best = points(study.frontier, "frontier", color=BLUE, size=10)
    if column == "tokens_per_second":
        errors = [it.numbers["tokens_per_second_error"] for it in study.frontier]
        best["error_y"] = {"array": errors, "thickness": 1, "width": 0, "color": BLUE}
    ringed = points(picks, "picks", color="black", size=18, symbol="circle-open") | {
        "mode": "markers+text",
        "text": [f"#{it.number}" for it in picks],
        "textposition": "top center",
        "cliponaxis": False,
    }
    line: Figure = {
        "name": "memory limit",
        "x": [limit] * 2,
        "y": [0, 1],
        "yaxis": "y2",
        "mode": "lines",
    }
    line |= {"line": {"color": RED, "dash": "dash"}, "hoverinfo": "name+x"}
    axes: Figure = {
        "xaxis": {"title": {"text": f"peak memory, {unit}"}, "type": "log" if logarithmic else "-"},
        "yaxis": {"title": {"text": column.replace("_", " ")}},
        "yaxis2": {"overlaying": "y", "range": [0, 1], "visible": False},
    }
    if logarithmic:  # Plotly would label 0.5 and 50 alike, as 5.
        axes["xaxis"] |= {"dtick": "D2", "minorloglabels": "complete"}
    data = [points(others, "beaten", color=GREY, size=7), best, ringed, line]
    return {"data": data, "layout": _LAYOUT | axes}


def curves(study: StoredStudy, path: Path, picks: list[StoredTrial]) -> Figure:
    """The picks' trainings first, then the other frontier trials', then the rest."""
    stored = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    by_number = {it.number: it for it in study.trials}
    sources = (
        it.number if it.row["loss_from_trial"] is None else it.row["loss_from_trial"]
        for it in (*picks, *study.frontier, *study.trials)
    )
    known = [n for n in dict.fromkeys(sources) if str(n) in stored.get("trials", {})]
    examples, data = study.manifest.space["budget"]["train_examples"], []
    runs = [("trials", by_number[n], examples, "") for n in known[:_MOST_CURVES]]
    runs += [("finalists", it, 4 * examples, "finalist ") for it in study.finalists]
    palette = ["#1f66c1", "#e07b00", "#2a9d55", "#9b4dca", "#00a0b0", "#a0522d", "#d6459b", "#666"]
    for place, (kind, trial, seen, prefix) in enumerate(runs):
        losses = stored.get(kind, {}).get(str(trial.number), [])
        name = escape(f"{prefix}#{trial.number} {describe(trial.config, study.searched)}")
        colour, step = palette[place % len(palette)], trial.config.effective_batch_size
        shared = {"name": name, "legendgroup": name, "hoverlabel": {"namelength": -1}}
        x = [min(seen, step * n) for n in range(1, len(losses) + 1)]
        line = {"color": colour, "width": 1.5}
        data.append(shared | {"x": x, "y": losses, "mode": "lines", "line": line})
        if trial.numbers:
            end = {"x": [seen], "y": [trial.numbers["eval_loss"]], "mode": "markers"}
            marker = {"color": colour, "symbol": "diamond", "size": 11}
            data.append(shared | end | {"marker": marker, "showlegend": False})
    width = max((seen for _, _, seen, _ in runs), default=examples)
    for model, baseline in study.manifest.baselines.items():
        flat = {"x": [0, width], "y": [baseline["eval_loss"]] * 2, "mode": "lines"}
        line = {"color": "black", "dash": "dash", "width": 1}
        data.append(flat | {"name": escape(f"untrained {model}"), "line": line})
    axes = {"xaxis": {"title": {"text": "examples seen"}}, "yaxis": {"title": {"text": "loss"}}}
    return {"data": data, "layout": _LAYOUT | axes}


def _hover(study: StoredStudy, trial: StoredTrial, searched: list[str]) -> str:
    numbers = (f"{name}: {value}" for name, value in stored_numbers(study, trial).items())
    lines = [f"#{trial.number} {describe(trial.config, searched)}", *numbers]
    return "<br>".join(escape(line, quote=False) for line in lines)  # Plotly reads tags in text.
