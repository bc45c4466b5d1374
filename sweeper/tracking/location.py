"""Where MLflow keeps a study's runs. Nothing here imports MLflow, which takes seconds."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from urllib.parse import unquote

from sweeper.errors import InputError
from sweeper.files import sqlite_url
from sweeper.spec.schema import Spec


def tracking_uri(spec: Spec) -> str:
    uri = spec.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"
    if uri.startswith("file:") or not ("://" in uri or uri == "databricks"):
        raise InputError(
            f"MLflow no longer stores runs in plain folders such as {uri}. Set tracking.uri or "
            "MLFLOW_TRACKING_URI to sqlite:///some/file.db or to a server's URL."
        )
    path = sqlite_path(uri)
    return sqlite_url(path) if path else uri


def sqlite_path(uri: str) -> Path | None:
    if not uri.startswith("sqlite:///"):
        return None
    return Path(unquote(uri.removeprefix("sqlite:///"))).expanduser().resolve()


def redact(text: str) -> str:
    """`text` without the password of any URL in it."""
    text = re.sub(r"(://[^\s:/@]*:)\S*@", r"\1***@", text)
    return re.sub(r"(?i)([?&](?:password|pwd|token)=)[^\s&]+", r"\1***", text)


def how_to_open(uri: str) -> str:
    if uri.startswith("http"):
        return redact(uri)
    program = "mlflow" if shutil.which("mlflow") else str(Path(sys.executable).with_name("mlflow"))
    # Without the variable and the one worker, the UI starts 16 processes and takes gigabytes.
    command = [program, "ui", "--workers", "1", "--backend-store-uri", redact(uri)]
    return f"MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false {shlex.join(command)}"
