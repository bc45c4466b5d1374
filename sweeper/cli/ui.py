"""`sweeper ui`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from sweeper.core.errors import InputError, SweeperError, first_line
from sweeper.core.masking import redact
from sweeper.core.stopping import StopSwitch
from sweeper.results.folder import StudyFolder
from sweeper.results.location import StudyLocation
from sweeper.results.manifest import Manifest
from sweeper.tracking.client import connect
from sweeper.tracking.location import is_managed, sqlite_path, stored_uri
from sweeper.tracking.server import serving
from sweeper.tracking.view import links, search_filter


def ui(
    folder: Annotated[
        Path | None,
        typer.Argument(metavar="[DIR]", help="The study's folder.", show_default="the latest"),
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, show_default="5000, if free")
    ] = None,
) -> None:
    """Start the MLflow UI on loopback, and print the links to the study."""
    latest = max(
        Path("reports").glob("*/study.json"), key=lambda path: path.stat().st_mtime, default=None
    )
    folder = folder or (latest.parent if latest else None)
    study = StudyLocation.of(StudyFolder(folder.expanduser())) if folder else None
    manifest, uri = study.manifest if study else None, stored_uri(study)
    if (path := sqlite_path(uri)) and not path.exists():
        raise InputError(f"There is no {path}. Name a study's folder, or set MLFLOW_TRACKING_URI.")
    if uri.startswith("http") or is_managed(uri):
        _print_links(uri, uri, manifest)
        return
    switch = StopSwitch(None)
    with switch.listening(), serving(uri, port) as (address, process):
        _print_links(uri, address, manifest)
        typer.echo("Press Ctrl-C to stop.", err=True)
        while not switch.is_set and process.poll() is None:
            time.sleep(0.2)
        if not switch.is_set:
            raise SweeperError("MLflow's server has stopped.")


def _print_links(uri: str, address: str, manifest: Manifest | None) -> None:
    found = {"MLflow": address}
    if manifest and is_managed(uri):
        found |= {"Name": manifest.experiment, "Filter": search_filter(manifest)}
    elif manifest:
        try:
            found = links(connect(uri), address, manifest)
        except Exception as error:  # noqa: BLE001 - whatever MLflow's stores raise
            raise SweeperError(f"Cannot reach MLflow at {uri}: {first_line(error)}") from None
        if not found:
            raise InputError(
                f"{uri} has no runs of this study: they were deleted, or never arrived. "
                "`sweeper run` on its folder delivers those that are missing."
            )
    print("\n".join(f"{name + ':':<10}{redact(link)}" for name, link in found.items()), flush=True)
