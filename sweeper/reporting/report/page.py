"""Put the report together: one file that needs no network."""

import warnings
from functools import partial

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from sweeper.core.files import Json, write_text
from sweeper.core.knob import short_value
from sweeper.core.measures import SPEED
from sweeper.core.units import format_size
from sweeper.reporting.cautions import cautions
from sweeper.reporting.gains import gain_over_baseline
from sweeper.reporting.reasons import for_goal, headline, reasons
from sweeper.reporting.report import charts
from sweeper.reporting.report.effects import effects
from sweeper.reporting.report.fit_map import fit_map
from sweeper.reporting.words import command, counts, how_far, labelled_numbers, settings
from sweeper.study.folder import StudyFolder, open_study
from sweeper.study.pick import Pick, Recommendation
from sweeper.study.status import State, Status
from sweeper.study.study import Study
from sweeper.study.trial import Trial

_TITLES = {None: "Best loss", "speed": "Fastest", "memory": "Smallest", "balanced": "Balanced"}
_MEANINGS = {
    "complete": "It fitted, and has all three numbers.",
    "oom": "It ran out of memory.",
    "predicted_oom": "It was predicted to be too large, so it never ran.",
    "stopped": "It diverged, or fell hopelessly behind a finished trial.",
    "failed": "Its worker crashed or hung.",
    "interrupted": "The run ended during it, and the next run tries it again.",
}


def write_report(
    folder: StudyFolder, state: State | None = None, with_picture: bool = True
) -> None:
    """`state` is given by a run that is just ending. Otherwise the folder tells it."""
    study, status = open_study(folder.path), Status.read(folder.path)
    state = state or (status.state if status else None)
    picks = {
        title: Pick(prefer=prefer or ("loss" if study.manifest.goal else None)).of(study)
        for prefer, title in _TITLES.items()
        if study.frontier
    }
    goal = for_goal(study)
    found = goal if isinstance(goal, Recommendation) else None
    if found:
        picks = {"For the goal": found.trial} | {k: v for k, v in picks.items() if k != "Balanced"}
    notes = [goal] if isinstance(goal, str) else []
    distinct = list({trial.number: trial for trial in picks.values()}.values())
    figures = {}
    if picks:
        figures["speed"] = charts.against_memory(study, SPEED, distinct)
        figures["loss"] = charts.against_memory(study, study.manifest.loss, distinct)
        figures["curves"] = charts.curves(study, picks)
        if rates := charts.against_rate(study):
            figures["rates"] = rates
    *unit, shows_limit = charts.memory_axis(study) if picks else ("MiB", 2**20, False)
    templates = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    templates.filters.update(size=format_size, short=short_value)
    templates.filters["cell"] = lambda config, knob: short_value(config.values()[knob])
    page = templates.get_template("page.html").render(
        study=study,
        manifest=study.manifest,
        searched=list(study.varied),
        counts=counts(study),
        how_far=how_far(study, state),
        is_unfinished=state not in ("finished", None),
        gain=picks and gain_over_baseline(study, next(iter(picks.values()))),
        meanings={s: _MEANINGS[s] for s in dict.fromkeys(trial.state for trial in study.trials)},
        command=partial(_command, folder),
        colours={
            "frontier": charts.BLUE,
            "beaten": charts.GREY,
            "pick": charts.ORANGE,
            "memory limit" + ("" if shows_limit else ", far to the right"): charts.RED,
        },
        picks=[_card(study, title, trial) for title, trial in picks.items()],
        cautions=[*notes, *cautions(study, distinct[:1] if found else distinct)],
        goal=found and {"headline": headline(study, found), "reasons": reasons(study, found)},
        figures=figures,
        unit=unit,
        fit=fit_map(study),
        effects=list(effects(study)),
        plotly=get_plotlyjs() if figures else "",
    )
    write_text(folder.report, page)
    if picks and with_picture:
        from sweeper.reporting.report.picture import draw_frontier

        with warnings.catch_warnings(action="ignore"):  # of letters that its font lacks
            draw_frontier(study, distinct, folder.picture)


def _command(folder: StudyFolder, trial: Trial) -> str:
    """It runs from any folder, and each trial's goes to a folder of its own."""
    number = trial.number
    return command("train", folder.path.resolve(), "--trial", number, "--out", f"model-{number}")


def _card(study: Study, title: str, trial: Trial) -> Json:
    return {
        "title": title,
        "trial": trial,
        "settings": settings(trial.config, study.varied),
        "numbers": labelled_numbers(study, trial),
    }
