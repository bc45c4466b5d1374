"""Where MLflow keeps a study's runs. Nothing here imports MLflow, which takes seconds."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from sweeper.core.errors import InputError
from sweeper.core.files import find_moved, sqlite_url
from sweeper.core.masking import MASK, redact_url
from sweeper.study.folder import StudyFolder

_DEFAULT = "sqlite:///mlflow.db"
_SQLITE = re.compile(r"sqlite(?:\+\w+)?:///(?P<path>[^?]*)(?P<query>.*)")
_MANAGED = re.compile(r"databricks(-uc)?(://.*)?|arn:aws[\w-]*:sagemaker:.+")


def tracking_uri(written: str | None) -> str:
    return _checked(written or os.environ.get("MLFLOW_TRACKING_URI") or _DEFAULT)


def is_managed(uri: str) -> bool:
    """Databricks and SageMaker name a server by something other than its address."""
    return bool(_MANAGED.fullmatch(uri))


def _checked(uri: str) -> str:
    if uri.startswith("file:") or not ("://" in uri or is_managed(uri)):
        raise InputError(
            f"MLflow no longer stores runs in plain folders such as {uri}. Set tracking.uri or "
            "MLFLOW_TRACKING_URI to sqlite:///some/file.db or to a server's URL."
        )
    path = sqlite_path(uri)
    return _with_path(uri, path) if path else uri


def sqlite_path(uri: str) -> Path | None:
    parts = _SQLITE.fullmatch(uri)
    return Path(unquote(parts["path"])).expanduser().resolve() if parts else None


def _with_path(uri: str, path: Path) -> str:
    _, mark, query = uri.partition("?")
    return sqlite_url(path) + mark + query


def stored_uri(study: StudyFolder | None) -> str:
    """Where a study's runs went. A password was never stored, so the environment must give it."""
    given = os.environ.get("MLFLOW_TRACKING_URI")
    uri = study.manifest().tracking.get("uri") if study else None
    if study and uri and (path := sqlite_path(uri)):
        found = find_moved(path, study.manifest().home, study.path)
        uri = _with_path(uri, found) if found else None
    if not uri:
        return _checked(given or _DEFAULT)
    if MASK not in uri:
        return uri
    if given and redact_url(given) == redact_url(uri):
        return given
    raise InputError(f"The runs are at {uri}. Set MLFLOW_TRACKING_URI to it, with its password.")
