"""`sweeper data`."""

import json
from dataclasses import asdict

from sweeper.cli import options
from sweeper.data.texts import check_first_rows
from sweeper.devices.kinds import HOST
from sweeper.reporting.data_view import print_survey
from sweeper.reporting.terminal import Terminal
from sweeper.spec.load import load_spec
from sweeper.workers.errand import errand
from sweeper.workers.messages import TakeSurvey


def data(space: options.Space, as_json: options.Json = False) -> None:
    """Show how the data is read, and which tokens are trained on."""
    spec = load_spec(space)
    check_first_rows(spec.data)
    sources = spec.sources[: 1 if as_json else None]
    with Terminal() as terminal, errand(HOST) as ask:
        terminal.status("Tokenizing the data")
        surveys = {source.name: ask(TakeSurvey(spec, source)) for source in sources}
    for model, survey in surveys.items():
        if as_json:
            print(json.dumps(asdict(survey.summary), indent=2))
        else:
            print_survey(model, survey, spec.data.max_length)
        for note in survey.notes:
            terminal.warn(note)
