"""Put the report together: one file that needs no network."""

import warnings
from collections import Counter

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from sweeper.core.files import Json, write_text
from sweeper.core.knob import short_value
from sweeper.core.measures import SPEED
from sweeper.core.units import format_size
from sweeper.reporting.cautions import cautions, loss_given_up
from sweeper.reporting.reasons import for_goal, headline, reasons
from sweeper.reporting.report import charts
from sweeper.reporting.report.effects import effects
from sweeper.reporting.report.fit_map import fit_map
from sweeper.reporting.words import command, labelled_numbers, settings
from sweeper.results.folder import StudyFolder
from sweeper.results.pick import Pick
from sweeper.results.recommendation import Recommendation
from sweeper.results.study import Study
from sweeper.results.tables import open_study
from sweeper.results.trial import Trial

_TITLES = {"balanced": "Balanced", "speed": "Fastest", "memory": "Smallest", "loss": "Best loss"}


def write_report(folder: StudyFolder, with_picture: bool = True) -> None:
    study = open_study(folder.path)
    picks = {
        title: Pick(prefer=prefer).of(study) for prefer, title in _TITLES.items() if study.frontier
    }
    goal = for_goal(study)
    found = goal if isinstance(goal, Recommendation) else None
    if found:
        picks = {"For the goal": found.trial} | {k: v for k, v in picks.items() if k != "Balanced"}
    notes = [goal] if isinstance(goal, str) else list(loss_given_up(study, Pick()))
    distinct = list({trial.number: trial for trial in picks.values()}.values())
    figures = {}
    if picks:
        figures["speed"] = charts.against_memory(study, SPEED, distinct)
        figures["loss"] = charts.against_memory(study, study.manifest.loss, distinct)
        figures["curves"] = charts.curves(study, distinct)
    templates = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    templates.filters.update(size=format_size, short=short_value)
    page = templates.get_template("page.html").render(
        study=study,
        manifest=study.manifest,
        searched=list(study.searched),
        counts=Counter(trial.state for trial in study.trials),
        picks=[_card(study, folder, title, trial) for title, trial in picks.items()],
        cautions=[*notes, *cautions(study, distinct[:1] if found else distinct)],
        goal=found and {"headline": headline(study, found), "reasons": reasons(study, found)},
        figures=figures,
        fit=fit_map(study),
        effects=list(effects(study)),
        plotly=get_plotlyjs() if figures else "",
    )
    write_text(folder.report, page)
    if picks and with_picture:
        from sweeper.reporting.report.picture import draw_frontier

        with warnings.catch_warnings(action="ignore"):  # of letters that its font lacks
            draw_frontier(study, distinct, folder.picture)


def _card(study: Study, folder: StudyFolder, title: str, trial: Trial) -> Json:
    return {
        "title": title,
        "trial": trial,
        "settings": settings(trial.config, study.searched),
        "numbers": labelled_numbers(study, trial),
        "command": command("train", folder.path, "--trial", trial.number, "--out", "model"),
    }
