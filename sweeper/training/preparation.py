"""Tokenize a space's data for one model, and check that the model can take it."""

from dataclasses import dataclass
from typing import Any

from sweeper.data.chats.conversation import Conversation
from sweeper.data.chats.turns import Transcriber
from sweeper.data.split import Part, split
from sweeper.data.texts import open_source
from sweeper.errors import InputError
from sweeper.spec.domains import ends
from sweeper.spec.schema import Spec
from sweeper.training.loading import examine, load_tokenizer
from sweeper.training.stop_token import substitute_for
from sweeper.trial import ModelFacts, ModelSource


@dataclass(frozen=True)
class Prepared:
    facts: ModelFacts
    tokenizer: Any
    train: Part
    held_out: Part


def prepare(spec: Spec, source: ModelSource, read_weights: bool = True) -> Prepared:
    facts = examine(source)
    tokenizer = load_tokenizer(facts.source)
    tokenizer.chat_template = spec.data.chat_template or tokenizer.chat_template
    stop = _substitute_stop(spec, facts.source, tokenizer) if read_weights else None
    parts = split(spec, tokenizer, stop)
    longest = max(part.total("max(length)") for part in parts)
    if facts.max_positions and longest > facts.max_positions:
        raise InputError(
            f"{source.name} takes at most {facts.max_positions} tokens, and a row has {longest}. "
            f"Set data.max_length to {facts.max_positions} or less."
        )
    if max(part.corpus.largest_token for part in parts) >= facts.vocabulary_size:
        raise InputError(
            f"The tokenizer of {source.name} yields tokens that the model has no embedding for. "
            "Save the model with its own tokenizer."
        )
    return Prepared(facts, tokenizer, *parts)


def _substitute_stop(spec: Spec, source: ModelSource, tokenizer: Any) -> str | None:
    """What to end a chat's trained turns with, if the model cannot learn the template's token."""
    if set(ends(spec.domains["method"])) == {"full"}:
        return None
    _, items = open_source(spec.data.train[0], spec.data)
    if not isinstance(next(items).body, Conversation):
        return None
    stop = Transcriber(tokenizer, lambda *_: None).stop
    return substitute_for(stop, source, tokenizer) if stop else None
