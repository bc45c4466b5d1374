"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from sweeper.core.errors import InputError
from sweeper.core.units import parse_size
from sweeper.study.pick import PREFERENCES, Pick

_PANEL = "Pick"
Space = Annotated[Path, typer.Argument(help="The search space, a YAML file.")]
Study = Annotated[Path, typer.Argument(metavar="DIR", help="The study's folder.")]
LatestStudy = Annotated[
    Path | None,
    typer.Argument(metavar="[DIR]", help="The study's folder.", show_default="the latest"),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON value.")]
TrustRemoteCode = Annotated[
    bool,
    typer.Option(
        "--trust-remote-code", help="Run the model's own code, for a study made elsewhere."
    ),
]
Trial = Annotated[
    int | None, typer.Option(metavar="N", help="This trial, by number.", rich_help_panel=_PANEL)
]
Prefer = Annotated[
    str | None,
    typer.Option(
        metavar="|".join(PREFERENCES), show_default="goal, or else loss", rich_help_panel=_PANEL
    ),
]
MaxMemory = Annotated[
    str | None, typer.Option(metavar="SIZE", help="Such as 6GiB.", rich_help_panel=_PANEL)
]
MaxLoss = Annotated[float | None, typer.Option(metavar="X", rich_help_panel=_PANEL)]


def or_latest(folder: Path | None) -> Path | None:
    found = [*Path("reports").glob("*/study.json"), *Path("reports").glob("*/status.json")]
    latest = max(found, key=lambda path: path.stat().st_mtime, default=None)
    return folder.expanduser() if folder else latest and latest.parent


def pick(
    trial: int | None, prefer: str | None, max_memory: str | None, max_loss: float | None
) -> Pick:
    try:
        limit = None if max_memory is None else parse_size(max_memory)
    except ValueError as error:
        raise InputError(f"--max-memory {error}") from None
    return Pick(trial, prefer and prefer.lower(), limit, max_loss)
