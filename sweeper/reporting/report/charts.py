"""The report's Plotly figures, as plain data."""

from html import escape

from sweeper.core.files import Json
from sweeper.core.knobs import describe
from sweeper.core.measures import MEMORY, Measure
from sweeper.reporting.words import labelled_numbers
from sweeper.results.study import Study
from sweeper.results.trial import Trial

Figure = Json
BLUE, GREY, RED = "#1f66c1", "#aeb6c2", "#c0392b"
_MOST_CURVES = 8
_LAYOUT = {
    "margin": {"t": 16, "r": 16, "b": 48, "l": 64},
    "font": {"family": "system-ui, sans-serif"},
    "legend": {"orientation": "h", "y": -0.2},
    "hoverlabel": {"align": "left", "bgcolor": "white"},
}


def memory_axis(study: Study) -> tuple[str, int, bool]:
    """The unit, its bytes, and whether only a log scale can show both the trials and the limit."""
    peaks = [MEMORY.of(trial.result) for trial in study.complete]
    wide = study.manifest.memory_limit_bytes > 4 * max(peaks)
    return ("GiB", 2**30, wide) if max(peaks) >= 2**30 else ("MiB", 2**20, wide)


def against_memory(study: Study, measure: Measure, picks: list[Trial]) -> Figure:
    unit, size, logarithmic = memory_axis(study)
    searched, limit = list(study.searched), study.manifest.memory_limit_bytes / size

    def points(trials: list[Trial], name: str, **marker: object) -> Figure:
        return {
            "name": name,
            "x": [MEMORY.of(trial.result) / size for trial in trials],
            "y": [measure.of(trial.result) for trial in trials],
            "hovertext": [_hover(study, trial, searched) for trial in trials],
            "hoverinfo": "text",
            "mode": "markers",
            "marker": marker,
        }

    others = [trial for trial in study.complete if trial.number not in study.frontier_numbers]
    best = points(study.frontier, "frontier", color=BLUE, size=10)
    if measure.error:
        errors = [measure.error_of(trial.result) for trial in study.frontier]
        best["error_y"] = {"array": errors, "thickness": 1, "width": 0, "color": BLUE}
    ringed = points(picks, "picks", color="black", size=18, symbol="circle-open") | {
        "mode": "markers+text",
        "text": [f"#{trial.number}" for trial in picks],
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
        "yaxis": {"title": {"text": measure.name.replace("_", " ")}},
        "yaxis2": {"overlaying": "y", "range": [0, 1], "visible": False},
    }
    if logarithmic:  # Plotly would label 0.5 and 50 alike, as 5.
        axes["xaxis"] |= {"dtick": "D2", "minorloglabels": "complete"}
    data = [points(others, "beaten", color=GREY, size=7), best, ringed, line]
    return {"data": data, "layout": _LAYOUT | axes}


def curves(study: Study, picks: list[Trial]) -> Figure:
    """The picks' trainings first, then the other frontier trials', then the rest."""
    by_number = {trial.number: trial for trial in study.trials}
    sources = dict.fromkeys(map(_trained_by, (*picks, *study.frontier, *study.trials)))
    known = [by_number[n] for n in sources if n in by_number and by_number[n].train_losses]
    runs = [(trial, study.examples_seen(trial), "") for trial in known[:_MOST_CURVES]]
    runs += [(trial, study.examples_seen(trial), "finalist ") for trial in study.finalists]
    data = []
    palette = ["#1f66c1", "#e07b00", "#2a9d55", "#9b4dca", "#00a0b0", "#a0522d", "#d6459b", "#666"]
    for place, (trial, seen, prefix) in enumerate(runs):
        losses = trial.train_losses
        name = escape(f"{prefix}#{trial.number} {describe(trial.config, study.searched)}")
        colour, step = palette[place % len(palette)], trial.config.effective_batch_size
        shared = {"name": name, "legendgroup": name, "hoverlabel": {"namelength": -1}}
        x = [min(seen, step * n) for n in range(1, len(losses) + 1)]
        line = {"color": colour, "width": 1.5}
        data.append(shared | {"x": x, "y": losses, "mode": "lines", "line": line})
        if trial.is_complete:
            end = {"x": [seen], "y": [trial.result.eval_loss], "mode": "markers"}
            marker = {"color": colour, "symbol": "diamond", "size": 11}
            data.append(shared | end | {"marker": marker, "showlegend": False})
    width = max((seen for _, seen, _ in runs), default=1)
    for model, baseline in study.manifest.baselines.items():
        flat = {"x": [0, width], "y": [baseline["eval_loss"]] * 2, "mode": "lines"}
        line = {"color": "black", "dash": "dash", "width": 1}
        data.append(flat | {"name": escape(f"untrained {model}"), "line": line})
    axes = {"xaxis": {"title": {"text": "examples seen"}}, "yaxis": {"title": {"text": "loss"}}}
    return {"data": data, "layout": _LAYOUT | axes}


def _trained_by(trial: Trial) -> int:
    source = trial.result.loss_from_trial if trial.is_complete else None
    return trial.number if source is None else source


def _hover(study: Study, trial: Trial, searched: list[str]) -> str:
    numbers = (f"{name}: {value}" for name, value in labelled_numbers(study, trial).items())
    lines = [f"#{trial.number} {describe(trial.config, searched)}", *numbers]
    return "<br>".join(escape(line, quote=False) for line in lines)  # Plotly reads tags in text.
