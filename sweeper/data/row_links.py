"""A row's links, from its cells as they are, so that neither a template nor `chat` changes them."""

from functools import lru_cache

from sweeper.data import columns as known
from sweeper.data.bodies import Body, Preference, Text
from sweeper.data.cells import cell, plain
from sweeper.data.chats.conversation import Conversation, as_json, calls_of
from sweeper.data.chats.reading import SYSTEM_COLUMNS
from sweeper.data.formats.row import Row
from sweeper.data.links import Kind, Link, Normalise, Turn, letters, links_of, normalised
from sweeper.data.reader import Reader


def row_links(row: Row, body: Body, reader: Reader, group: str) -> list[Link]:
    """The first is that of a copy. `group` is `auto`, `row`, or a column's name."""
    named = [] if group in ("auto", "row") else _column_link(row, group)
    return [*_links_by_text(row, body, reader, normalised), *_id_links(row), *named]


def earlier_links(row: Row, body: Body, reader: Reader, group: str) -> list[Link]:
    """Those that a study of format 3 began with."""
    links = _links_by_text(row, body, reader, letters)
    return [*links, *_id_links(row)] if group == "auto" else [links[0], *_column_link(row, group)]


def _column_link(row: Row, column: str) -> list[Link]:
    value = _as_written(cell(row, column, "group")).strip()
    return [(Kind.COLUMN, ascii(value).encode())] if value else []


def _id_links(row: Row) -> list[Link]:
    links: list[Link] = []
    for name in id_columns(tuple(row.cells)):
        if value := _as_written(row.cells[name]).strip():
            links.append((Kind.ID, ascii((plain(name), value)).encode()))
    return links


@lru_cache(maxsize=256)
def id_columns(columns: tuple[str, ...]) -> list[str]:
    return [name for name in columns if known.GROUP_IDS.fullmatch(plain(name))]


def _links_by_text(row: Row, body: Body, reader: Reader, normalise: Normalise) -> list[Link]:
    links = links_of(*_turns_and_contexts(row, body, reader), normalise)
    if isinstance(body, Preference):  # Only with the same rejected answer is it a copy.
        links[0] = (Kind.COPY, links[0][1] + normalise(_turns_of(body.rejected)[-1][1]))
    return links


def _turns_and_contexts(row: Row, body: Body, reader: Reader) -> tuple[list[Turn], list[str], bool]:
    """And whether it is a chat."""
    shape = reader.shape
    if shape.kind == "text":
        return [("text", _as_written(cell(row, shape.trained)))], [], False
    contexts = reader.passages(row)
    if not shape.given or reader.has_turns:
        answer = body.chosen if isinstance(body, Preference) else body
        return _turns_of(answer), contexts, True
    asked = [_as_written(cell(row, shape.given[0]))]
    for name in shape.given[1:]:
        (contexts if plain(name) in known.CONTEXTS else asked).append(_as_written(cell(row, name)))
    turns = [("system", _as_written(v)) for k, v in row.cells.items() if plain(k) in SYSTEM_COLUMNS]
    history = reader.history(row)
    turns += [(("user", "assistant")[place % 2], text) for place, text in enumerate(history)]
    turns += [("user", "\n".join(asked)), ("assistant", _as_written(cell(row, shape.trained)))]
    return turns, contexts, bool(history)


def _as_written(value: object) -> str:
    return "" if value is None else str(value)


def _turns_of(body: Text | Conversation) -> list[Turn]:
    if isinstance(body, Text):
        return [("user", body.prompt), ("assistant", body.completion)]
    return [
        (turn["role"], turn["content"] + "".join(map(as_json, calls_of(turn))))
        for turn in body.messages
    ]
