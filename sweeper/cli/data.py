"""`sweeper data`."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from sweeper.cli import options
from sweeper.core.errors import InputError
from sweeper.data.texts import check_first_rows
from sweeper.devices.kinds import HOST
from sweeper.reporting.data_view import print_survey
from sweeper.reporting.terminal import Terminal
from sweeper.spec.load import load_spec
from sweeper.workers.messages import SurveyData
from sweeper.workers.surveys import survey_of
from sweeper.workers.temporary import temporary_worker

_DUMP_START = b'{"pieces": '


def data(
    space: options.Space,
    as_json: options.Json = False,
    dump: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write every example as JSONL.")
    ] = None,
    part: Annotated[
        Literal["train", "eval", "test"], typer.Option(help="The rows that --dump writes.")
    ] = "train",
) -> None:
    """Show how the data is read, and which tokens are trained on."""
    spec = load_spec(space)
    check_first_rows(spec.data)
    if part != "train" and not dump:
        raise InputError("--part says which rows --dump writes. Add --dump FILE.")
    if dump:
        _check_dump(dump := dump.expanduser().resolve())
    first, *others = spec.sources[: 1 if as_json else None]
    with Terminal() as terminal, temporary_worker(HOST) as ask:
        terminal.status("Tokenizing the data")
        sizes = spec.sample_sizes()
        surveys = {
            first.name: survey_of(SurveyData(spec.tokenization(first), sizes, dump, part), ask)
        }
        for each in others:
            surveys[each.name] = survey_of(SurveyData(spec.tokenization(each), sizes), ask)
    for model, survey in surveys.items():
        if as_json:
            sharing: dict[str, object] = {
                "common_prefix": survey.common_prefix,
                "shared_share": survey.shared_share,
            }
            sharing |= {"grouped_by": survey.grouped_by, "choosing_rows": survey.choosing_rows}
            sharing |= {"test_rows": survey.test_rows}
            print(json.dumps(asdict(survey.summary) | sharing, indent=2))
        else:
            print_survey(model, survey)
        for note in survey.notes:
            terminal.warn(note)
        if survey.long_rows:
            terminal.warn(survey.long_rows.sentence())


def _check_dump(path: Path) -> None:
    """Only an earlier dump is replaced, since one slip would otherwise cost the data itself."""
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(f"--dump: cannot write to the folder {path.parent}.")
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_DUMP_START)) in (_DUMP_START, b""):
                return
    if path.exists():
        raise InputError(f"--dump: {path} exists, and is not an earlier dump. Name another file.")
