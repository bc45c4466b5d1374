"""Refuse a row that has a picture, a sound or a video, since it would be trained without it."""

import re
from collections.abc import Collection, Iterator

from sweeper.core.errors import InputError
from sweeper.data.bodies import Body, Preference, Text
from sweeper.data.cells import plain
from sweeper.data.chats.reading import in_turns, role_of
from sweeper.data.chats.values import decoded
from sweeper.data.formats.row import Row

_NAME = re.compile(r"(^|_)(image|img|picture|photo|screenshot|audio|wav|video)s?(_|\d|url|$)")
_LOCATOR = re.compile(r"\S*[/\\]\S{2,}|\S*\d{4}\S*|\S{64,}")  # a path, an id, or base64
_STORED = {"bytes", "path", "array"}  # how a data set keeps one
_SAID = {"content", "value", "text", "parts", "tool_calls", "function_call"}
_SAID |= {"human", "user", "assistant", "input", "output"}
_FILE = r"\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|m4a|opus|mp4|avi|mov|mkv|webm)"
_EMBEDDED = r"data:(image|audio|video)/[\w.+-]+;base64,"
_VALUE = re.compile(rf"{_FILE}(\?\S*)?\s*$|^{_EMBEDDED}", re.IGNORECASE)
_IN_TEXT = re.compile(rf"{_FILE}</(img|audio|video)>|(^|\]\(){_EMBEDDED}", re.IGNORECASE)
_ONLY_TEXT = "a picture or a sound, and sweeper trains only on text"


def refuse_media(row: Row, body: Body, used: Collection[str]) -> None:
    for name, value in row.cells.items():
        if plain(name) not in used and _holds_media(name, value):
            raise InputError(
                f'{row.where}: "{name}" holds {_ONLY_TEXT}. If the answers do not depend on it, '
                f"set data.ignore to {name}."
            )
        if plain(name) in used and any(map(_turn_has_media, _turns(value))):
            raise InputError(f"{row.where}: a turn has {_ONLY_TEXT}.")
    if any(_IN_TEXT.search(text) for text in _given(body) if "</" in text or "data:" in text):
        raise InputError(f"{row.where}: the prompt has {_ONLY_TEXT}.")


def _holds_media(name: str, value: object) -> bool:
    if isinstance(value, str) and value[:1] in ("[", "{"):  # A table's cell may hold JSON.
        value = decoded(value)
    is_named = bool(_NAME.search(plain(name)))
    if isinstance(value, dict):
        if is_named and any(value.get(key) for key in _STORED):
            return True
        return any(_holds_media(name, each) or _holds_media(k, each) for k, each in value.items())
    if isinstance(value, list):
        return any(_holds_media(name, each) for each in value)
    if isinstance(value, str):
        return bool((is_named and _LOCATOR.fullmatch(value[:64])) or _VALUE.search(value))
    return isinstance(value, bytes) and (is_named or name == "bytes")


def _turns(value: object) -> list[dict[str, object]]:
    turns = decoded(value) if isinstance(value, str) and value[:1] == "[" else value
    return (
        [turn for turn in turns if any(map(role_of, in_turns([turn])))]
        if isinstance(turns, list)
        else []
    )


def _turn_has_media(turn: dict[str, object]) -> bool:
    """Beside its content, as Ollama has it, or as a part of a tool's result."""
    beside = {key: value for key, value in turn.items() if value and plain(key) not in _SAID}
    if any(_NAME.search(plain(key)) or _holds_media(key, value) for key, value in beside.items()):
        return True
    return _has_media_part(turn.get("content"), role_of(turn) == "tool")


def _has_media_part(content: object, is_result: bool) -> bool:
    for part in content if isinstance(content, list) else []:
        if isinstance(part, dict):
            kind = str(part.get("type") or (next(iter(part)) if len(part) == 1 else ""))
            if is_result and _NAME.search(kind):
                return True
            result = part if kind == "tool_result" else part.get("toolResult")
            if isinstance(result, dict) and _has_media_part(result.get("content"), True):
                return True
    return False


def _given(body: Body) -> Iterator[str]:
    body = body.chosen if isinstance(body, Preference) else body
    if isinstance(body, Text):
        yield body.prompt
    else:
        yield from (turn["content"] for turn in body.messages if turn["role"] != "assistant")
