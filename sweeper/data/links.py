"""What ties a row to others, so that none of them is held out while another is trained on.

A link is a kind and a text. Rows that have one in common belong together, unless so many have it
that it is boilerplate, which `groups.py` decides. Links come from a row's cells, never from a
template, so the same rows are held out however they are written out.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from hashlib import blake2b

_PASSAGE_BYTES = 100  # of letters and digits: about twenty words of English
_SHORTEST_BYTES = 20  # of a context or an exchange, below which two are equal by chance
_MOST_PASSAGES = 64  # in one row
_NOT_A_WORD = re.compile(r"[\W_]+")
_ASCII_SIGNS = bytes(code for code in range(128) if not chr(code).isalnum())
# Punctuation that only ends a sentence or quotes it. In 1.5, a.b, 5!, != and f'(x) it means more.
_PUNCTUATION = re.compile(
    r"[,;:?\u3001\u3002]+(?![\d=])|(?:\.|(?<!\d)!)+(?![\da-z=])|['\"\u2018-\u201f](?!\()"
)
_RAISED = re.compile(r"(?=[\u00b2\u00b3\u00b9\u2070-\u207f])")  # NFKC would lower these.
_SPACING = re.compile(r"(?<!\d)\s+|\s+(?!\d)")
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


REASONS = {
    Kind.COPY: "copies",
    Kind.COLUMN: "the same value of data.group",
    Kind.ID: "the same document's or conversation's id",
    Kind.CONTEXT: "the same context",
    Kind.PROMPT: "the same prompt",
    Kind.CONVERSATION: "turns of one conversation",
    Kind.PASSAGE: "the same long passage",
    Kind.SYSTEM_PASSAGE: "the same long passage",
}
Link = tuple[Kind, bytes]
Normalise = Callable[[str], bytes]


def tying_kinds(group: str) -> tuple[Kind, ...]:
    """`group` is `auto`, `row`, or a column's name. The other kinds only mark a row as seen."""
    if group == "auto":
        return tuple(Kind)
    return (Kind.COPY,) if group == "row" else (Kind.COPY, Kind.COLUMN, Kind.PROMPT)


def in_sql(kinds: Iterable[Kind]) -> str:
    return f"({', '.join(f'{kind:d}' for kind in kinds)})"


def mark(link: Link) -> int:
    """A hash that is the same for every seed, model and release."""
    kind, text = link
    return int.from_bytes(blake2b(bytes([kind]) + text, digest_size=8).digest()) >> 1


def normalised(text: str) -> bytes:
    """Without case, punctuation and spacing. Signs, accents and the gaps between numbers stay."""
    folded = " ".join(unicodedata.normalize("NFKC", _RAISED.sub("^", text)).casefold().split())
    words = _SPACING.sub("", " ".join(_PUNCTUATION.sub("", folded).split()))
    return (words or folded).encode(errors="surrogatepass")


def letters(text: str) -> bytes:
    """Only its letters and digits, which is enough to know a long passage by."""
    if text.isascii():
        words = text.lower().encode().translate(None, _ASCII_SIGNS)
    else:
        folded = unicodedata.normalize("NFKC", text).casefold()
        words = _NOT_A_WORD.sub("", folded).encode()
    return words or text.strip().encode()


def links_of(
    turns: Sequence[Turn], contexts: Sequence[str], is_chat: bool, normalise: Normalise
) -> list[Link]:
    """`turns` end with the answer. A plain text is one turn, of the role "text"."""
    given = [normalise(context) for context in contexts]
    links = [(Kind.CONTEXT, context) for context in given if len(context) >= _SHORTEST_BYTES]
    everything = list(given)
    spoken: list[bytes] = []
    has_answered = False
    for role, text in turns:
        everything.append(words := normalise(text))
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
    sentences = [letters(sentence) for sentence in _SENTENCE_END.split(text)]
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
