"""Open a text file, compressed or not, and explain what stops it from being read."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from sweeper.core.errors import InputError
from sweeper.data.formats.row import MOST_CHARACTERS, too_long


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    """Every line end becomes \\n, inside cells too."""
    try:
        with _open(path, encoding, "strict") as file:
            if "\0" in file.readline(100):  # as UTF-16 has, where it is read as UTF-8
                raise UnicodeError
            file.seek(0)
            if file.read(1) != "\ufeff":  # a BOM
                file.seek(0)
            yield file
    except UnicodeError:
        raise InputError(
            f"{path.name}:{_first_undecodable(path, encoding)}: this is not {encoding} text. Save "
            "it as UTF-8, or set data.encoding to what it is, such as cp1252 or utf-16."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path.name}: not a whole gzip file: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def lines(file: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MOST_CHARACTERS + 2), ""), start=1):
        if len(line) > MOST_CHARACTERS + 1:
            raise too_long(f"{name}:{number}")
        yield line


def _open(path: Path, encoding: str, errors: str) -> IO[str]:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding=encoding, errors=errors)
    return path.open(encoding=encoding, errors=errors)


def _first_undecodable(path: Path, encoding: str) -> int:
    number = 1
    with suppress(UnicodeError), _open(path, encoding, "replace") as file:
        while piece := file.read(2**16):
            before, found, _ = piece.replace("\0", "\ufffd").partition("\ufffd")
            number += before.count("\n")
            if found:
                break
    return number
