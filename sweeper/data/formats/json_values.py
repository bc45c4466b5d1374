"""JSON objects, one after another or in a list, decoded without holding the file."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from sweeper.core.errors import InputError
from sweeper.core.files import Json
from sweeper.data.formats.row import MOST_CHARACTERS, Number, Row, foreign_text, too_long

_BLANK = re.compile(r"[\s\ufeff]*")
_VERSION = r'\s*"version"\s*:\s*("[^"]*"|[\d.]+)\s*'  # SQuAD has it before or after its data.
_LIST = r'\s*"(?:data|rows|train|examples|records|items)"\s*:\s*(?=\[\s*\{)'
_WRAPPED = re.compile(rf"\{{(?:{_VERSION},)?{_LIST}")
_VERSION_AFTER = re.compile(rf"\s*,{_VERSION}")
_PIECE = 2**16
_AHEAD = 256  # characters that a pattern may need


class _RepeatedKey(Exception):
    pass


def _object(pairs: list[tuple[str, Any]]) -> Json:
    if len(found := dict(pairs)) < len(pairs):
        raise _RepeatedKey(next(key for key, value in pairs if found.pop(key, pairs) is pairs))
    return found


def _constant(word: str) -> str | None:
    return None if word == "NaN" else word  # which is how Python writes a missing cell


DECODER = json.JSONDecoder(
    parse_int=Number, parse_float=Number, parse_constant=_constant, object_pairs_hook=_object
)


def rows(file: IO[str], name: str) -> Iterator[Row]:
    text = _Window(file, name)
    text.peek()
    if text.skip(_WRAPPED):  # {"data": [...]}
        yield from _listed(text)
        text.skip(_VERSION_AFTER)
        text.expect("}")
    while first := text.peek():
        if first == "[":
            yield from _listed(text)
        else:
            yield text.row()
            text.take(",")


def _listed(text: "_Window") -> Iterator[Row]:
    text.expect("[")
    while not text.take("]"):
        yield text.row()
        if text.peek() != "]":
            text.expect(",")


class _Window:
    """The part of the file that is being decoded."""

    def __init__(self, file: IO[str], name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not blank, or "" at the end."""
        while self.skip(_BLANK) and self._at == len(self._text) and self._extend():
            pass
        return self._text[self._at : self._at + 1]

    def skip(self, pattern: re.Pattern[str]) -> bool:
        if len(self._text) - self._at < _AHEAD:
            self._extend()
        if match := pattern.match(self._text, self._at):
            self._advance(match.end())
        return bool(match)

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def expect(self, character: str) -> None:
        if not self.take(character):
            found = repr(self.peek()) if self.peek() else "the end of the file"
            cause = self._slip(self._at) or f"{character!r} is due, not {found}"
            raise InputError(f"{self._name}:{self._line}: not valid JSON: {cause}")

    def _slip(self, at: int) -> str | None:
        """The name of what stands there, if it is something that editors and chatbots add."""
        before, here = self._text[self._at : at].rstrip(), self._text[at : at + 80].lstrip()
        if (before.endswith(",") and here.startswith(("}", "]"))) or re.match(r",\s*[}\]]", here):
            return "a trailing comma. Remove it"
        if here.startswith("'"):
            return "a single quote. JSON takes double quotes"
        return foreign_text(here)

    def row(self) -> Row:
        self.peek()
        where = f"{self._name}:{self._line}"
        try:
            value = self._value(where)
        except RecursionError:
            raise InputError(f"{where}: the row is nested too deeply.") from None
        except _RepeatedKey as key:
            raise InputError(f'{where}: the row has "{key}" twice. Remove one.') from None
        if not isinstance(value, dict):
            raise InputError(f'{where}: a row must be an object, such as {{"text": "..."}}')
        return Row(where, value)

    def _value(self, where: str) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if cut and len(self._text) - self._at > MOST_CHARACTERS:
                    raise too_long(where) from None
                if cut and self._extend():
                    continue
                later = error.doc.count("\n", self._at, error.pos)
                place = f" (on line {self._line + later})" if later else ""
                cause = error.msg.removesuffix(" at").removesuffix(" starting")
                cause = self._slip(error.pos) or cause
                raise InputError(f"{where}: not valid JSON{place}: {cause}") from None
            if end - self._at > MOST_CHARACTERS:
                raise too_long(where)
            self._advance(end)
            return value

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _extend(self) -> bool:
        if piece := self._file.read(max(_PIECE, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + piece, 0
        return bool(piece)
