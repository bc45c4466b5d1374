"""Read YAML within limits, with every value as the text that was typed.

The schema converts them, so a name such as `007` or `2024-01-02` stays what it was.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError, events
from ruamel.yaml.constructor import SafeConstructor

from sweeper.core.errors import InputError

_MOST_CHARACTERS, _MOST_VALUES, _MOST_LEVELS = 200_000, 10_000, 20
# Where a no-break space, as pasted from a web page, can only mean a space.
_LAYOUT = re.compile(r"^[ \xa0]*(?:\w+:[ \xa0]*)?", re.MULTILINE)


class _AsTyped(SafeConstructor):
    yaml_constructors = SafeConstructor.yaml_constructors | {
        f"tag:yaml.org,2002:{kind}": SafeConstructor.construct_yaml_str
        for kind in ("int", "float", "bool", "timestamp", "value")
    }


def _parser() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _AsTyped
    return yaml


def read_yaml(path: Path) -> tuple[Any, str]:
    """The document, and its text."""
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS + 1)
        if len(text) > _MOST_CHARACTERS:
            raise InputError(f"{path}: a space may have at most {_MOST_CHARACTERS:,} characters.")
        text = _LAYOUT.sub(lambda found: found[0].replace("\xa0", " "), text)
        _check_size(text, path)
        return _parser().load(text), text
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from None
    except YAMLError as error:
        raise InputError(_syntax_message(path, error)) from None
    except TypeError:
        raise InputError(f"{path}: a key is not text. Put quotes around any {{braces}}.") from None


def _check_size(text: str, path: Path) -> None:
    """Counts an alias as all that it stands for, without expanding it."""
    anchors: dict[str | None, tuple[int, int]] = {}  # the values and levels of each
    # For each open collection: its anchor, the count before it, and its deepest level.
    unfinished: list[list[Any]] = []
    count = 0
    for event in _parser().parse(text):
        values, levels = 0, 0
        if isinstance(event, events.CollectionStartEvent):
            unfinished.append([event.anchor, count, 0])
            anchors[event.anchor], values = (_MOST_VALUES, 0), 1  # Inside itself, it is endless.
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before, deepest = unfinished.pop()
            anchors[anchor] = count - before, (levels := deepest - len(unfinished))
        elif isinstance(event, events.AliasEvent):
            values, levels = anchors.get(event.anchor, (1, 0))
        elif isinstance(event, events.ScalarEvent):
            values = 1
        count, depth = count + values, len(unfinished) + levels
        if unfinished:
            unfinished[-1][2] = max(unfinished[-1][2], depth)
        if count > _MOST_VALUES or depth > _MOST_LEVELS:
            raise InputError(
                f"{path}:{event.start_mark.line + 1}: a space may have at most {_MOST_VALUES:,} "
                f"values and {_MOST_LEVELS} levels of nesting, with its aliases written out."
            )


def line_of(text: str, key: Sequence[str | int]) -> int:
    """The line of the key, or of the nearest section above it that is in the file."""
    node, line = _parser().compose(text), 0
    for part in key:
        entries = node.value if node.id == "mapping" else []
        for name, value in entries:
            if name.value == str(part):
                node, line = value, name.start_mark.line
    return line + 1


def _syntax_message(path: Path, error: Any) -> str:
    mark = getattr(error, "problem_mark", None)
    problem = getattr(error, "problem", None) or str(error).split("\n")[0]
    if "'\\t'" in problem:
        problem = "a tab is used for indentation. Use spaces."
    elif getattr(error, "context", None) and (start := error.context_mark):
        problem += f" ({error.context} from line {start.line + 1})"
    return f"{path}:{mark.line + 1 if mark else 1}: not valid YAML: {problem}"
