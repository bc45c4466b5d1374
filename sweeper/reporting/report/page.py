"""Put the report together: one file that needs no network."""

import warnings
from collections import Counter
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from sweeper.files import write_text
from sweeper.folder import StudyFolder
from sweeper.reporting.cautions import cautions
from sweeper.reporting.pick import Pick
from sweeper.reporting.report import charts
from sweeper.reporting.report.effects import effects
from sweeper.reporting.report.fit_map import fit_map
from sweeper.reporting.stored import StoredStudy, StoredTrial, open_study
from sweeper.reporting.words import command, settings, short_value, stored_numbers
from sweeper.units import format_size

_TITLES = {"balanced": "Balanced", "speed": "Fastest", "memory": "Smallest", "loss": "Best loss"}


def write_report(folder: StudyFolder, with_picture: bool = True) -> None:
    study = open_study(folder.path)
    picks = {title: Pick(prefer=it).of(study) for it, title in _TITLES.items() if study.frontier}
    distinct = list({it.number: it for it in picks.values()}.values())
    figures = {}
    if picks:
        figures["speed"] = charts.frontier(study, "tokens_per_second", distinct)
        figures["loss"] = charts.frontier(study, study.manifest.loss_name, distinct)
        figures["curves"] = charts.curves(study, folder.curves, distinct)
    templates = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    templates.filters.update(size=format_size, short=short_value)
    page = templates.get_template("page.html").render(
        study=study,
        manifest=study.manifest,
        searched=list(study.searched),
        counts=Counter(it.state for it in study.trials),
        picks=[_card(study, folder, title, trial) for title, trial in picks.items()],
        cautions=list(cautions(study, distinct)),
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


def _card(
    study: StoredStudy, folder: StudyFolder, title: str, trial: StoredTrial
) -> dict[str, Any]:
    return {
        "title": title,
        "trial": trial,
        "settings": settings(trial.config, study.searched),
        "numbers": stored_numbers(study, trial),
        "command": command("train", folder.path, "--trial", trial.number, "--out", "model"),
    }
