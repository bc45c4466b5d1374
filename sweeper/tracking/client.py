"""Connect to MLflow, creating the database and the experiment if need be."""

import logging
import os
from typing import Any

from filelock import FileLock

from sweeper.files import replacing, sqlite_url
from sweeper.tracking.location import sqlite_path


def connect(uri: str) -> Any:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    # By default an unreachable server blocks each call for minutes. The courier does the retrying.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
    from mlflow import MlflowClient

    logging.getLogger("mlflow").setLevel(logging.CRITICAL)
    if (path := sqlite_path(uri)) and not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # A kill or a second process during the first migration would corrupt the database.
        with FileLock(f"{path}.lock"):
            if not path.exists():
                with replacing(path) as partial:
                    MlflowClient(sqlite_url(partial)).search_experiments()
    return MlflowClient(uri)


def experiment_id(client: Any, uri: str, name: str) -> str:
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        path = sqlite_path(uri)
        # Without a location, artifacts would follow the working directory.
        artifacts = (path.parent / "mlartifacts").as_uri() if path else None
        return client.create_experiment(name, artifacts)
    if experiment.lifecycle_stage == "deleted":  # It still blocks its name.
        client.restore_experiment(experiment.experiment_id)
    return experiment.experiment_id
