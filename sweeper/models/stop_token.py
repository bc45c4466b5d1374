"""Whether a model can learn to write the token that its chat template ends a turn with.

Many base models reserve such a token and never see it. Its row of the output matrix is then the
same as those of the other unused tokens. An adapter leaves that matrix alone, so it cannot tell
them apart.
"""

import json
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import cached_file

from sweeper.core.models import ModelSource
from sweeper.data.tokenizing import Tokenizer
from sweeper.models.loading import skeleton

# A token is untrained if its row has this cosine with the rows of so many other reserved tokens.
_LEAST_COSINE, _LEAST_LOOKALIKES = 0.98, 2
_MOST_COMPARED = 512


def substitute_for(stop: str, source: ModelSource, tokenizer: Tokenizer) -> str | None:
    """The model's own end-of-text token, if it never learnt `stop`."""
    model, token = skeleton(source, torch.float32), tokenizer.convert_tokens_to_ids(stop)
    own = _own_stops(model, source) or [tokenizer.eos_token_id]
    if token in own:
        return None
    unused = range(len(tokenizer), len(model.get_input_embeddings().weight))
    reserved = [other for other in (*tokenizer.added_tokens_decoder, *unused) if other != token]
    reserved.sort(key=lambda other: abs(other - token))
    rows = _output_rows(model, source, [token, *reserved[:_MOST_COMPARED]])
    if rows is None:
        return None
    alike = torch.cosine_similarity(rows[:1], rows[1:]) >= _LEAST_COSINE
    if rows[0].any() and alike.sum() < _LEAST_LOOKALIKES:
        return None
    substitute = tokenizer.eos_token_id if tokenizer.eos_token_id in own else own[0]
    return str(tokenizer.convert_ids_to_tokens(substitute))


def _own_stops(model: PreTrainedModel, source: ModelSource) -> list[int]:
    settings = model.generation_config
    with suppress(OSError):  # Many models have no generation_config.json.
        settings = GenerationConfig.from_pretrained(source.location, revision=source.revision)
    stops = settings.eos_token_id
    return [stops] if isinstance(stops, int) else list(stops or [])


def _output_rows(model: PreTrainedModel, source: ModelSource, tokens: list[int]) -> Tensor | None:
    """Read from the checkpoint, which must be in safetensors, without loading the rest of it."""
    names = {module: name for name, module in model.named_modules()}
    for layer in (model.get_output_embeddings(), model.get_input_embeddings()):  # if they are tied
        ending = f"{names[layer].rpartition('.')[2]}.weight"
        if not (path := _file_with(ending, source)):
            continue
        with safe_open(path, "pt") as file:
            for key in list(file.keys()):
                if f".{key}".endswith(f".{ending}"):
                    matrix = file.get_slice(key)
                    held = [token for token in tokens if token < matrix.get_shape()[0]]
                    rows = torch.cat([matrix[token : token + 1] for token in held]).float()
                    return rows if held[0] == tokens[0] else None
    return None


def _file_with(ending: str, source: ModelSource) -> str | None:
    def fetch(name: str) -> str | None:
        with suppress(OSError):  # Loading the model says what is wrong with it.
            return cached_file(source.location, name, revision=source.revision)
        return None

    if not (index := fetch("model.safetensors.index.json")):
        return fetch("model.safetensors")
    files = json.loads(Path(index).read_text())["weight_map"]
    return next(
        (fetch(file) for key, file in files.items() if f".{key}".endswith(f".{ending}")), None
    )
