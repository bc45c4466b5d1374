"""How a study shows as the value of a notebook's cell."""

from html import escape

from sweeper.reporting.notebook import as_plain, html_table
from sweeper.reporting.summary import trial_table
from sweeper.reporting.verdict import verdict
from sweeper.reporting.words import length
from sweeper.study.study import Study


def result_html(study: Study) -> str:
    found = verdict(study)
    facts = [f"<b>{escape(name)}</b>: {escape(text)}" for name, text in found.reasons.items()]
    facts += [f"<b>Note</b>: {escape(text)}" for text in found.cautions]
    parts = [f"<h3>{escape(found.headline)}</h3>", f"<p>{escape(found.gain or '')}</p>"]
    parts.append(f"<ul>{''.join(f'<li>{fact}</li>' for fact in facts)}</ul>")
    if study.frontier:
        title = f"The frontier: {len(study.frontier)} of {len(study.trials)} trials"
        parts.append(html_table(title, *trial_table(study, study.frontier)))
    longer = [trial for trial in study.finalists if trial.is_complete]
    for fraction in sorted({trial.fraction for trial in longer}):
        alike = [trial for trial in longer if trial.fraction == fraction]
        title = f"Trained again, on {length(study, alike[0])}"
        parts.append(html_table(title, *trial_table(study, alike)))
    return as_plain("".join(parts))
