"""What ties a row to others, so that none of them is held out while another is trained on.

A link is a kind and a text. Rows that have one in common belong together, unless so many have it
that it is boilerplate, which `groups.py` decides. Links come from a row's cells, never from a
template, so the same rows are held out however they are written out.
"""

import re
import unicodedata
from collections.abc import Sequence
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


def links_of(turns: Sequence[Turn], contexts: Sequence[str], is_chat: bool) -> list[Link]:
    """`turns` end with the answer. A plain text is one turn, of the role "text"."""
    given = [normalised(context) for context in contexts]
    links = [(Kind.CONTEXT, context) for context in given if len(context) >= _SHORTEST_BYTES]
    everything = list(given)
    spoken: list[bytes] = []
    has_answered = False
    for role, text in turns:
        everything.append(words := normalised(text))
        if role != "assistant" and len(words) >= _PASSAGE_BYTES:
            kind = Kind.SYSTEM_PASSAGE if role == "system" else Kind.PASSAGE
            links += [(kind, passage) for passage in _passages(text)]
        if role == "assistant" and any(spoken):
            if not has_answered:
                links.append((Kind.PROMPT, b"\0".join([*given, *spoken])))
            has_answered = True
            # A chat may be cut into rows that grow turn by turn, or that slide along it.
            exchange = spoken[-1] + b"\0" + words
            if is_chat and not given and len(exchange) >= _SHORTEST_BYTES:
                links.append((Kind.CONVERSATION, exchange))
        if role != "system":
            spoken.append(words)
    return [(Kind.COPY, b"\0".join(everything)), *links]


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
