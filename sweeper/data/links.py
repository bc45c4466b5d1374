"""What ties a row to others, so that none of them is held out while another is trained on.

A link is a kind and a text. Rows that have one in common belong together, unless so many have it
that it is boilerplate, which `groups.py` decides. Links come from a row's cells, never from a
template, so the same rows are held out however they are written out.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from enum import IntEnum

_PASSAGE_BYTES = 100  # of letters and digits: about twenty words of English
_SHORTEST_BYTES = 20  # of a context or an exchange, below which two are equal by chance
_MOST_PASSAGES = 64  # in one row
_NOT_A_WORD = re.compile(r"[\W_]+")
_ASCII_SIGNS = bytes(code for code in range(128) if not chr(code).isalnum())
_SENTENCE_END = re.compile("[\n.!?:\u3002\uff01\uff1f\uff1a]")

Turn = tuple[str, str]  # a role, and what it says


class Kind(IntEnum):
    """The surest first."""

    COPY = 0
    COLUMN = 1  # the one that `data.group` names
    ID = 2  # a column such as `doc_id`
    CONTEXT = 3
    PROMPT = 4
    CONVERSATION = 5
    PASSAGE = 6
    SYSTEM_PASSAGE = 7


Link = tuple[Kind, bytes]


def normalised(text: str) -> bytes:
    """Without case, spacing and punctuation. A text of nothing else keeps its signs."""
    if text.isascii():
        words = text.lower().encode().translate(None, _ASCII_SIGNS)
    else:
        folded = unicodedata.normalize("NFKC", text).casefold()
        words = _NOT_A_WORD.sub("", folded).encode()
    return words or text.strip().encode()


def links_of(turns: Sequence[Turn], contexts: Sequence[str], is_chat: bool) -> Iterator[Link]:
    """`turns` end with the answer. A plain text is one turn, of the role "text"."""
    words = [normalised(text) for _, text in turns]
    yield Kind.COPY, b"\0".join([*map(normalised, contexts), *words])
    for context in map(normalised, contexts):
        if len(context) >= _SHORTEST_BYTES:
            yield Kind.CONTEXT, context
    spoken = [text for (role, _), text in zip(turns, words, strict=True) if role != "system"]
    roles = [role for role, _ in turns if role != "system"]
    if "assistant" in roles and any(asked := spoken[: roles.index("assistant")]):
        yield Kind.PROMPT, b"\0".join([*map(normalised, contexts), *asked])
    # A chat may be cut into rows that grow turn by turn, or that slide along it.
    answers = [place for place, role in enumerate(roles) if role == "assistant" and place]
    for place in answers if is_chat and not contexts else ():
        if len(exchange := spoken[place - 1] + b"\0" + spoken[place]) >= _SHORTEST_BYTES:
            yield Kind.CONVERSATION, exchange
    for (role, text), said in zip(turns, words, strict=True):
        if role != "assistant" and len(said) >= _PASSAGE_BYTES:
            kind = Kind.SYSTEM_PASSAGE if role == "system" else Kind.PASSAGE
            yield from ((kind, passage) for passage in _passages(text))


def _passages(text: str) -> list[bytes]:
    """A stretch from the start of each sentence, so a passage is found wherever it is set."""
    sentences = [normalised(sentence) for sentence in _SENTENCE_END.split(text)]
    whole = b"".join(sentences)
    found = {whole[-_PASSAGE_BYTES:]}
    start = 0
    for sentence in sentences:
        if start + _PASSAGE_BYTES > len(whole):
            break
        found.add(whole[start : start + _PASSAGE_BYTES])
        start += len(sentence)
    # Taken by their endings, the same ones are kept of a passage in whichever row it stands.
    return sorted(found, key=lambda passage: passage[::-1])[:_MOST_PASSAGES]
