"""Where MLflow keeps a study's runs. Nothing here imports MLflow, which takes seconds."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from sweeper.errors import InputError
from sweeper.files import sqlite_url
from sweeper.folder import Manifest
from sweeper.spec.schema import Spec

_DEFAULT = "sqlite:///mlflow.db"


def tracking_uri(spec: Spec) -> str:
    return _checked(spec.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI") or _DEFAULT)


def _checked(uri: str) -> str:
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


def stored_uri(manifest: Manifest | None) -> str:
    """Where a study's runs went. A password was never stored, so the environment must give it."""
    given = os.environ.get("MLFLOW_TRACKING_URI")
    uri = manifest.tracking.get("uri") if manifest else None
    if not uri or ((path := sqlite_path(uri)) and not path.exists()):  # as after a move
        return _checked(given or _DEFAULT)
    if "***" not in uri:
        return uri
    if given and redact(given) == uri:
        return given
    raise InputError(f"The runs are at {uri}. Set MLFLOW_TRACKING_URI to it, with its password.")
