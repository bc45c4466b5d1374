"""JSON inside a row's cells, which a file may hold as a value or as text."""

import json
from typing import Any

from sweeper.core.errors import InputError
from sweeper.data.formats.row import Number


def listed(value: object, where: str, name: str) -> list[Any]:
    if isinstance(value, str):
        value = decoded(value) if value.strip() else None
    if value is None or isinstance(value, list):
        return value or []
    raise InputError(f'{where}: "{name}" must be a list, or a list written as JSON.')


def decoded(value: Any) -> Any:
    """The value that a text holds as JSON. Anything else is returned as it is."""
    try:
        return json.loads(value)
    except (ValueError, TypeError, RecursionError):
        return value


def typed(value: Any) -> Any:
    """The value with its numbers as numbers, and no longer as the text of the file."""
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    return json.loads(value) if isinstance(value, Number) else value
