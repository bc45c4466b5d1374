"""Take apart a turn's content, which each service writes as its own kind of list."""

from dataclasses import dataclass, field
from typing import Any

from sweeper.core.errors import InputError
from sweeper.core.files import Json
from sweeper.data.cells import as_text
from sweeper.data.chats.conversation import Message, as_json
from sweeper.data.chats.values import decoded, typed

# The kinds of part, in lower case and without underscores.
_TEXT = ("text", "inputtext", "outputtext", "refusal")
_REASONING = ("reasoning", "thinking", "reasoningcontent")
_CALLS = ("toolcall", "tooluse", "functioncall")
_RESULTS = ("toolresult", "functionresponse")
_OTHERS = ("image", "imageurl", "imagefile", "audio", "outputaudio", "video", "inlinedata")
_KINDS = (*_TEXT, *_REASONING, *_CALLS, *_RESULTS, *_OTHERS, "filedata", "redactedthinking")
_BESIDE_TEXT = ("thought", "thoughtsignature", "cachecontrol")


@dataclass
class Parts:
    """One turn's content, by kind."""

    text: str = ""
    reasoning: str = ""
    calls: list[Any] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)


def read_parts(content: object, where: str) -> Parts:
    parts = Parts()
    for part in content if isinstance(content, list) else [content]:
        kind, value = _kind_and_value(part)
        word = _word(kind)
        if word in _REASONING or (word in _TEXT and isinstance(part, dict) and part.get("thought")):
            while isinstance(value, dict):  # Bedrock nests it as reasoningText.text.
                value = value.get("reasoningText", value.get("text"))
            parts.reasoning += as_text(value, where, kind)
        elif word in _TEXT:
            parts.text += as_text(value, where, "content")
        elif word in _CALLS:
            parts.calls.append(decoded(value))
        elif word in _RESULTS and isinstance(value, dict):
            parts.results.append(_result(value, where))
        else:
            raise InputError(
                f"{where}: a turn has a part of type {kind}, and only text is trained."
            )
    return parts


def are_parts(content: list[Any] | Json) -> bool:
    """It is a turn's content as some service writes it, and not the user's own JSON."""
    if isinstance(content, dict):
        return _is_typed_part(content) or list(content) == ["text"]
    return any(map(_is_typed_part, content)) or all(map(_is_keyed_part, content))


def _is_typed_part(value: object) -> bool:
    return isinstance(value, dict) and _word(str(value.get("type"))) in _KINDS


def _is_keyed_part(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    words = {_word(key) for key, each in value.items() if each is not None}
    return bool(words) and words <= {*_KINDS, *_BESIDE_TEXT}


def _word(kind: str) -> str:
    return kind.replace("_", "").lower()


def _kind_and_value(part: object) -> tuple[str, Any]:
    """OpenAI and LLaMA-Factory give a part a `type`. Bedrock and Vertex name its one key so."""
    if not isinstance(part, dict):
        return "text", part
    if kind := part.get("type"):
        key = next((key for key in ("text", "value", str(kind)) if key in part), None)
        return str(kind), part[key] if key else part
    kind = next((key for key in part if not key.startswith("thought")), "text")
    kind = "text" if "text" in part else kind
    return kind, part.get(kind)


def _result(written: Json, where: str) -> Message:
    value = written.get("response", written.get("content"))
    if isinstance(value, list) and value and all(map(_is_bedrock_block, value)):
        texts = (result_text(block.get("json", block.get("text")), where) for block in value)
        value = "\n".join(texts)
    call_id = written.get("toolUseId") or written.get("tool_use_id") or written.get("id")
    names = {"name": written.get("name"), "tool_call_id": call_id}
    result = {"role": "tool", "content": result_text(value, where)}
    return result | {key: str(name) for key, name in names.items() if name}


def _is_bedrock_block(value: object) -> bool:
    return isinstance(value, dict) and list(value) in (["text"], ["json"])


def result_text(value: object, where: str) -> str:
    """A tool's result may be any JSON, unless it is a list of typed parts of text."""
    parts = value if isinstance(value, list) else [value]
    kinds = [part.get("type") if isinstance(part, dict) else None for part in parts]
    is_text = kinds and all(kind in ("text", "input_text", "output_text") for kind in kinds)
    if isinstance(value, list | dict) and not is_text:
        return as_json(typed(value))
    return read_parts(value, where).text


def has_results(content: object) -> bool:
    """Whether the content is a list of results, and not itself one tool's result."""
    parts = content if isinstance(content, list) else []
    return any(_word(_kind_and_value(part)[0]) in _RESULTS for part in parts)
