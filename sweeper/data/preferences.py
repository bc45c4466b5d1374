"""Find the prompt that two whole texts, or two whole chats, leave implicit."""

import re
from itertools import takewhile
from os.path import commonprefix
from typing import Any

from sweeper.data.bodies import Preference, Text
from sweeper.data.chats.reading import role_of
from sweeper.data.chats.values import decoded


def split_texts(chosen: str, rejected: str) -> Preference:
    """The prompt ends before a space, so that no word is cut in two."""
    common = commonprefix([chosen, rejected])  # noqa: RUF071 - these are texts, not paths
    end = max((space.start() for space in re.finditer(r"\s+", common)), default=0)
    return Preference(Text(chosen[:end], chosen[end:]), Text(chosen[:end], rejected[end:]))


def common_turns(chosen: list[Any], rejected: list[Any]) -> int:
    """How many they begin with. Each keeps its last turn as an answer."""
    pairs = zip(chosen[:-1], rejected[:-1], strict=False)
    differing = (place for place, (ours, theirs) in enumerate(pairs) if ours != theirs)
    return next(differing, min(len(chosen), len(rejected)) - 1)


def turns_or_text(value: Any) -> Any:
    """A table holds turns as JSON. Any other text stays text, even if it is JSON."""
    found = decoded(value)
    first = found[0] if isinstance(found, list) and found else found
    return found if role_of(first) and len(first) > 1 else value


def with_prompt(common: list[Any], prompt: list[Any]) -> list[Any]:
    """The answers' common turns, which have no user's turn, and the prompt in its place."""
    system = list(takewhile(lambda turn: role_of(turn) == "system", common))
    return [*(turn for turn in system if turn not in prompt), *prompt, *common[len(system) :]]


def as_turns(answer: Any) -> list[Any]:
    if isinstance(answer, dict):  # LLaMA-Factory's form
        return [answer]
    return (
        answer
        if isinstance(answer, list) and answer
        else [{"role": "assistant", "content": answer or ""}]
    )
