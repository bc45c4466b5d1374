"""The chat templates that TRL ships, each on a tokenizer that has its family's control tokens."""

import re
from importlib.util import find_spec
from pathlib import Path

from tests import tiny

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
_CONTROL = re.compile(r"<[^<>\s{}%\"'=+~]{1,32}>|\[[/A-Z_]{4,24}\]")
# By the start of a template's name, the most particular first: the tokenizer's end-of-text token,
# the token that stops a turn of text, and any others that may stop a turn with a call.
_FAMILIES = {
    "cohere": ("<|END_OF_TURN_TOKEN|>", "<|END_OF_TURN_TOKEN|>"),
    "deepseek": ("<｜end▁of▁sentence｜>", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
    "diffusion_gemma": ("<eos>", "<turn|>", "<|tool_response>"),
    "gemma4": ("<eos>", "<turn|>", "<|tool_response>"),
    "gemma": ("<eos>", "<end_of_turn>"),
    "glm": ("<|endoftext|>", "<|user|>", "<|observation|>"),
    "gptoss": ("<|return|>", "<|return|>", "<|call|>"),
    "idefics": ("<|end_of_text|>", "<end_of_utterance>"),
    "smolvlm": ("<end_of_utterance>", "<end_of_utterance>"),
    "inkling": ("<|content_model_end_sampling|>", "<|content_model_end_sampling|>"),
    "laguna": ("<eos>", "</assistant>"),
    "llama3": ("<|eot_id|>", "<|eot_id|>", "<|eom_id|>"),
    "llava": ("</s>", "</s>"),
    "mistral": ("</s>", "</s>"),
    "muse": ("<|end_of_text|>", "<|eot|>", "<|eom|>"),
    "phi3": ("<|endoftext|>", "<|end|>"),
    "phi4_mini": ("<|endoftext|>", "<|end|>"),
    "qwen2_5_base": ("<|endoftext|>", "<|im_end|>"),
    "qwen2_base": ("<|endoftext|>", "<|im_end|>"),
    "olmo3": ("<|endoftext|>", "<|im_end|>", "<|endoftext|>"),
    "": ("<|im_end|>", "<|im_end|>"),
}


def stops(name):
    return next(tokens for start, tokens in _FAMILIES.items() if name.startswith(start))[1:]


def tokenizer_for(name, template=None):
    template = template or (FOLDER / f"{name}.jinja").read_text()
    end = next(tokens[0] for start, tokens in _FAMILIES.items() if name.startswith(start))
    tokenizer = tiny.byte_tokenizer(chat_template=template)
    tokenizer.add_special_tokens({"eos_token": end})
    tokenizer.add_tokens(sorted(set(_CONTROL.findall(template))), special_tokens=True)
    return tokenizer
