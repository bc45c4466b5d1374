"""Open Optuna's database, and explain the faults of any storage."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from optuna.exceptions import StorageInternalError
from optuna.storages import RDBStorage
from sqlalchemy.exc import SQLAlchemyError

from sweeper.core.errors import InputError, SweeperError
from sweeper.core.files import replacing, sqlite_url
from sweeper.core.masking import redact_url
from sweeper.study.folder import StudyFolder


def open_storage(server: str | None, folder: StudyFolder) -> RDBStorage:
    if not server:
        if not folder.database.exists():
            with replacing(folder.database) as partial:  # A kill must not leave half a schema.
                _connect(sqlite_url(partial)).engine.dispose()
        return _connect(sqlite_url(folder.database))
    scheme, _, rest = server.partition("://")
    # SQLAlchemy would end a password at its first @, and quote the rest of it as the host's name.
    rest = rest.replace("@", "%40", max(0, rest.partition("/")[0].count("@") - 1))
    url = f"{scheme if '+' in scheme else 'postgresql+psycopg'}://{rest}"
    # A connection may be dropped while it idles through a long trial.
    engine = {"pool_pre_ping": True, "connect_args": {"connect_timeout": 5}}
    try:
        return _connect(url, **engine)
    except ImportError:
        raise InputError("storage needs a driver. Install sweeper's `postgres` extra.") from None
    except (SQLAlchemyError, ValueError) as error:
        shown = redact_url(server)
        raise InputError(f"storage: cannot open {shown}: {_cause(error)}") from None


def _connect(url: str, **engine: object) -> RDBStorage:
    return RDBStorage(url.replace("{", "{{").replace("}", "}}"), engine)  # Optuna formats its URL.


@contextmanager
def explained_faults(folder: StudyFolder) -> Iterator[None]:
    advice = "Finished trials are safe, and the same command goes on with the study."
    full = f"The disk that holds {folder.path} is full. Free some space. {advice}"
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise SweeperError(full) from None
    except (StorageInternalError, SQLAlchemyError) as error:
        cause = _cause(error)
        is_full = "disk is full" in cause or "disk I/O error" in cause
        raise SweeperError(
            full if is_full else f"The study's database failed: {cause}. {advice}"
        ) from None


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error).split("\n")[0]
