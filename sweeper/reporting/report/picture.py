"""frontier.png: the frontier as a still picture, for MLflow and for pasting."""

from pathlib import Path

from matplotlib.figure import Figure

from sweeper.files import replacing
from sweeper.reporting.report.charts import BLUE, GREY, RED, memory_axis
from sweeper.reporting.stored import StoredStudy, StoredTrial


def draw_frontier(study: StoredStudy, picks: list[StoredTrial], path: Path) -> None:
    unit, size, logarithmic = memory_axis(study)
    figure = Figure(figsize=(9, 3.6), dpi=110, layout="constrained")
    others = [it for it in study.trials if it.numbers and not it.pareto]
    columns = ("tokens_per_second", study.manifest.loss_name)
    for axes, column in zip(figure.subplots(1, 2), columns, strict=True):
        places = {
            it.number: (it.numbers["peak_memory_bytes"] / size, it.numbers[column])
            for it in others + study.frontier
        }
        for trials, colour, name in ((others, GREY, "beaten"), (study.frontier, BLUE, "frontier")):
            x, y = ([places[it.number][axis] for it in trials] for axis in (0, 1))
            axes.scatter(x, y, color=colour, label=name)
        for trial in picks:
            axes.annotate(
                f"#{trial.number}", places[trial.number], (6, 3), textcoords="offset points"
            )
        limit = study.manifest.memory_limit_bytes / size
        axes.axvline(limit, color=RED, linestyle="--", label="memory limit")
        axes.set(xlabel=f"peak memory, {unit}", ylabel=column.replace("_", " "))
        if logarithmic:
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter("{x:g}")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    title = f"{study.manifest.name} on {study.manifest.device['name']}"
    figure.suptitle(title, fontsize=11, parse_math=False)
    with replacing(path) as partial:
        figure.savefig(partial, format="png")
