"""Find a model, learn what its configuration tells, and load its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RevisionNotFoundError,
)
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedModel,
)
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file

from sweeper.core.errors import InputError
from sweeper.core.files import Json
from sweeper.core.internals import has_sdpa
from sweeper.core.models import ModelFacts, ModelSource, fingerprint
from sweeper.data.tokenizing import Tokenizer
from sweeper.training.architectures import OVERFLOW_FP16, is_tested
from sweeper.training.out_of_memory import out_of_memory_message


def examine(source: ModelSource) -> ModelFacts:
    with _explained(source):
        path = cached_file(source.location, "config.json", revision=source.revision)
    if Path(source.location).is_dir():
        source = replace(source, revision=fingerprint(Path(source.location)))
    else:
        # The hub's cache names the folder after the commit, so every later load gets the same one.
        source = replace(source, revision=Path(path).parent.name)
    model = skeleton(source, torch.float32)
    config = model.config.get_text_config()
    adaptable = (torch.nn.Linear, torch.nn.Embedding, Conv1D)
    return ModelFacts(
        source=source,
        architecture=model.config.model_type,
        fused=is_tested(model),
        softcapped_attention=bool(getattr(config, "attn_logit_softcapping", None)),
        has_sdpa=has_sdpa(model),
        can_checkpoint=model.supports_gradient_checkpointing,
        max_positions=getattr(config, "max_position_embeddings", None),
        vocabulary_size=len(model.get_input_embeddings().weight),
        has_tokenizer=not Path(source.location).is_dir()
        or any(Path(source.location).glob("*tokenizer*")),
        adaptable=tuple(name for name, m in model.named_modules() if isinstance(m, adaptable)),
        linear_layers=tuple(
            name
            for name, m in model.named_modules()
            if isinstance(m, torch.nn.Linear | Conv1D) and m is not model.get_output_embeddings()
        ),
        overflows_fp16=config.model_type in OVERFLOW_FP16,
        stacked_experts=any("experts" in k and v.ndim == 3 for k, v in model.named_parameters()),
    )


def skeleton(source: ModelSource, dtype: torch.dtype) -> PreTrainedModel:
    """The model on the meta device: every module and shape, and no weights."""
    with _explained(source):
        config = AutoConfig.from_pretrained(source.location, **_options(source))
    if getattr(config, "quantization_config", None):
        raise InputError(
            f"{source.name} is already quantized. Name the original model, and put "
            "`quantization: [nf4, int8]` in the space to have it quantized as it loads."
        )
    with _explained(source), torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            config, dtype=dtype, trust_remote_code=source.trust_remote_code
        )


def load_tokenizer(source: ModelSource) -> Tokenizer:
    with _explained(source):
        tokenizer = AutoTokenizer.from_pretrained(source.location, **_options(source))
    # Given a config.json alone, transformers builds a tokenizer that knows only special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InputError(f"{source.name} has no tokenizer files. Save its tokenizer there too.")
    if tokenizer.eos_token_id is None:
        raise InputError(f"The tokenizer of {source.name} has no end-of-text token. Give it one.")
    return tokenizer


def load_base(
    source: ModelSource, quantization: str, dtype: torch.dtype, device: str
) -> PreTrainedModel:
    """The frozen model on the device, ready to train."""
    with _explained(source):
        model, report = AutoModelForCausalLM.from_pretrained(
            source.location,
            dtype=dtype,
            device_map={"": device},
            quantization_config=quantization_config(quantization, dtype),
            output_loading_info=True,
            **_options(source),
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{source.name} lacks {len(missing)} of a causal language model's weights, such as "
            f"{missing[0]}. They would be random, so name a complete causal language model."
        )
    return make_ready(model)


def quantization_config(quantization: str, dtype: torch.dtype) -> BitsAndBytesConfig | None:
    if quantization == "nf4":
        return BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    return BitsAndBytesConfig(load_in_8bit=True) if quantization == "int8" else None


def make_ready(model: PreTrainedModel) -> PreTrainedModel:
    for module in model.modules():
        if hasattr(module, "init_8bit_state") and module.state.CB is None:
            module.init_8bit_state()  # Or the first trial's copy would take the state with it.
            module.register_forward_pre_hook(_keep_int8_state)
        # A model's own dropout would make the loss depend on the batch size.
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and any(s in name for s in ("drop", "jitter")):
                setattr(module, name, 0.0)
    return model.requires_grad_(False).train()


def resident_tensors(model: PreTrainedModel) -> Iterator[Tensor]:
    """A model's weights and buffers, with the scales that bitsandbytes keeps beside them."""
    yield from model.parameters()
    yield from model.buffers()
    for module in model.modules():
        state = getattr(getattr(module, "weight", None), "quant_state", None)
        for owner in (state, getattr(state, "state2", None), getattr(module, "state", None)):
            attributes = getattr(owner, "__dict__", {}).values()
            yield from (value for value in attributes if isinstance(value, Tensor))


def _keep_int8_state(module: Any, _: object) -> None:
    """On a CPU, peft's DoRA leaves a weight that bitsandbytes would take as new, with no scales."""
    module.weight.CB = None


def _options(source: ModelSource) -> Json:
    return {"revision": source.revision, "trust_remote_code": source.trust_remote_code}


def _hub_error(error: BaseException | None) -> BaseException | None:
    """transformers and the hub's client each wrap the hub's answer as "couldn't connect"."""
    while error and not isinstance(error, HfHubHTTPError | HFValidationError):
        error = error.__cause__
    return error


@contextmanager
def _explained(source: ModelSource) -> Iterator[None]:
    """Turn transformers' errors about a model into what the user should do."""
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        if out_of_memory_message(error):
            raise
        cause, name = _hub_error(error), source.name
        response = getattr(cause, "response", None)
        status = response.status_code if response is not None else 0
        if isinstance(cause, GatedRepoError):
            advice = (
                f"{name} is gated. Accept its terms at https://huggingface.co/{name}, "
                "then run `hf auth login` or set HF_TOKEN."
            )
        elif isinstance(cause, RevisionNotFoundError):
            advice = f"{name} has no revision {source.revision}. Correct or remove `revision`."
        elif status == HTTPStatus.FORBIDDEN:
            advice = (
                f"The hub forbids access to {name} (403). Give your token permission to read it, "
                "and gated repositories if it is one, at https://huggingface.co/settings/tokens."
            )
        elif status == HTTPStatus.TOO_MANY_REQUESTS:
            advice = (
                f"The hub has had too many requests from here, and will not serve {name} (429). "
                "Wait a few minutes. The limit is higher after `hf auth login` or with HF_TOKEN."
            )
        elif status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            advice = f"The hub is down, and cannot serve {name} ({status}). Try again later."
        elif cause:
            advice = (
                f"{name} is neither a folder nor a model that the hub will serve. Check the "
                "spelling; if it is private or gated, run `hf auth login` or set HF_TOKEN."
            )
        elif "trust_remote_code" in str(error):
            advice = (
                f"{name} needs to run code from its own repository. If you have read that code "
                "and trust it, add `trust_remote_code: true` to the space."
            )
        else:
            advice = f"{name} cannot be loaded as a causal language model: {error}"
        raise InputError(advice.split("\n")[0]) from error
