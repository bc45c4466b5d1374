"""How the MLflow UI first shows a study: its columns, its charts, and the link that opens them."""

import json
from typing import Any
from urllib.parse import quote, urlencode

from sweeper.folder import Manifest


def save_view(
    client: Any, experiment: str, manifest: Manifest, searched: list[str], parent: str
) -> None:
    """As the UI's own Share button does, in a tag of the experiment."""
    speed, memory, loss = "tokens_per_second", "peak_memory_bytes", manifest.loss_name
    charts = [
        {
            "uuid": f"{x}-{y}",
            "type": "SCATTER",
            "xaxis": {"key": x, "type": "METRIC"},
            "yaxis": {"key": y, "type": "METRIC"},
            "metricSectionId": "trade-offs",
            "runsCountToCompare": 1000,
        }
        for x, y in ((memory, speed), (memory, loss), (speed, loss))
    ]
    columns = [f"metrics.`{name}`" for name in (speed, memory, loss)]
    columns += [f"params.`{name}`" for name in searched] + ["tags.`state`", "tags.`pareto`"]
    view = {
        "searchFilter": _of(manifest),
        "orderByKey": f"metrics.`{loss}`",
        "orderByAsc": True,
        "selectedColumns": columns,
        "runsExpanded": {parent: True},
        "runsHiddenMode": "SHOW_ALL",
        "compareRunCharts": charts,
        "compareRunSections": [{"uuid": "trade-offs", "name": "Trade-offs", "display": True}],
    }
    client.set_experiment_tag(experiment, f"mlflow.sharedViewState.{manifest.id}", json.dumps(view))


def links(server: str, experiment: Any, manifest: Manifest) -> dict[str, str]:
    page = f"{server.rstrip('/')}/#/experiments/{experiment.experiment_id}/runs"
    query = {"workflowType": "machine_learning", "searchFilter": _of(manifest)}
    if f"mlflow.sharedViewState.{manifest.id}" in experiment.tags:
        query["viewStateShareKey"] = manifest.id
    frontier = {"searchFilter": f"{_of(manifest)} and tags.pareto = 'true'"}
    frontier["workflowType"] = "machine_learning"
    queries = {
        "Trials": query,
        "Charts": query | {"compareRunsMode": "CHART"},
        "Frontier": frontier,
    }
    return {name: f"{page}?{urlencode(it, quote_via=quote)}" for name, it in queries.items()}


def _of(manifest: Manifest) -> str:
    return f"tags.study_id = '{manifest.id}'"
