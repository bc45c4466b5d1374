"""`sweeper ui`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from sweeper.errors import InputError, SweeperError
from sweeper.folder import Manifest
from sweeper.reporting.stored import open_study
from sweeper.tracking.client import connect
from sweeper.tracking.location import redact, sqlite_path, stored_uri
from sweeper.tracking.server import serving
from sweeper.tracking.view import links
from sweeper.workers.stopping import StopSwitch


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
        Path("reports").glob("*/study.json"), key=lambda it: it.stat().st_mtime, default=None
    )
    folder = folder or (latest.parent if latest else None)
    manifest = open_study(folder).manifest if folder else None
    uri = stored_uri(manifest)
    if (path := sqlite_path(uri)) and not path.exists():
        raise InputError(f"There is no {path}. Name a study's folder, or set MLFLOW_TRACKING_URI.")
    if uri.startswith(("http", "databricks")):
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
    if manifest:
        try:
            name = manifest.tracking.get("experiment", manifest.name)
            experiment = connect(uri).get_experiment_by_name(name)
        except Exception as error:  # noqa: BLE001 - whatever MLflow's stores raise
            raise SweeperError(f"Cannot reach MLflow at {uri}: {error}".split("\n")[0]) from None
        if experiment is None:
            raise InputError(f"{uri} lacks this study. `sweeper run` on its folder delivers it.")
        found = links(address, experiment, manifest)
    print("\n".join(f"{name + ':':<10}{redact(link)}" for name, link in found.items()), flush=True)
