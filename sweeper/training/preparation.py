"""Tokenize a space's data for one model, and check that the model can take it."""

from dataclasses import dataclass

from sweeper.core.errors import InputError
from sweeper.core.models import ModelFacts, ModelSource
from sweeper.data.chats.turns import Transcriber
from sweeper.data.example import Sample
from sweeper.data.sample import draw_sample
from sweeper.data.split import Part, split
from sweeper.data.texts import open_files
from sweeper.data.tokenizing import Tokenizer
from sweeper.models.examining import examine
from sweeper.models.loading import load_tokenizer
from sweeper.models.stop_token import substitute_for
from sweeper.spec.data import DataSpec
from sweeper.spec.schema import SampleSizes, Tokenization


@dataclass(frozen=True)
class Prepared:
    """A model's facts and tokenizer, and the data in its tokens."""

    facts: ModelFacts
    tokenizer: Tokenizer
    train: Part
    held_out: Part
    seed: int

    def sample(self, sizes: SampleSizes) -> Sample:
        return draw_sample(self.train, self.held_out, self.tokenizer, sizes)


def prepare(wanted: Tokenization) -> Prepared:
    facts = examine(wanted.model)
    name = wanted.model.name
    data = wanted.data.within(facts.max_positions)
    tokenizer = load_tokenizer(facts.source)
    tokenizer.chat_template = data.chat_template or tokenizer.chat_template
    stop = _substitute_stop(data, facts.source, tokenizer) if wanted.check_stop_token else None
    parts = split(data, wanted.seed, tokenizer, stop)
    longest = min(data.limit, max(part.total("max(uncut)") for part in parts))
    if len({bool(next(part.examples(limit=1)).second) for part in parts}) > 1:
        raise InputError("Of data.train and data.eval, only one holds preference pairs.")
    if facts.max_positions and longest > facts.max_positions:
        raise InputError(
            f"{name} takes at most {facts.max_positions} tokens, and a row has {longest}. "
            f"Set data.max_length to auto, or to {facts.max_positions} or less."
        )
    if max(part.corpus.largest_token for part in parts) >= facts.vocabulary_size:
        raise InputError(
            f"The tokenizer of {name} yields tokens that the model has no embedding for. "
            "Save the model with its own tokenizer."
        )
    return Prepared(facts, tokenizer, *parts, wanted.seed)


def _substitute_stop(data: DataSpec, source: ModelSource, tokenizer: Tokenizer) -> str | None:
    """What to end a chat's trained turns with, if the model cannot learn the template's token."""
    if not any(file.shape.is_chat for file in open_files(data)):
        return None
    stop = Transcriber(tokenizer, lambda *_: None).stop
    return substitute_for(stop, source, tokenizer) if stop else None
