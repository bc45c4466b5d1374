"""OpenAI's and ShareGPT's conversations, in the one form that chat templates take."""

import json
from dataclasses import dataclass, field
from typing import Any

from sweeper.data.cells import as_text, cell, plain, text_cell
from sweeper.data.formats.row import Number, Row
from sweeper.errors import InputError

Message = dict[str, Any]
_ROLES = {
    word: role
    for role, words in {
        "system": "system developer",
        "user": "user human",
        "assistant": "assistant gpt chatgpt bot model function_call",
        "tool": "tool function observation ipython",
    }.items()
    for word in words.split()
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_CONTENT_KEYS = ("content", "value", "text", "refusal")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MASK_KEYS = ("weight", "train", "training")
_KEYS = {"role", "from", "name", "tool_calls", "tool_call_id", "function_call"}
_KEYS |= {*_CONTENT_KEYS, *_REASONING_KEYS, *_MASK_KEYS}


@dataclass(frozen=True)
class Conversation:
    where: str
    messages: list[Message]
    trained: list[bool]  # for each message
    tools: list[dict[str, Any]] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)  # keys of its turns


def read_conversation(row: Row, given: list[Any], taught: list[Any]) -> Conversation:
    """Of the turns in `taught`, the assistant's are trained on, unless they are masked."""
    turns = [_turn(it, row.where) for it in (*given, *taught)]
    messages = [_message(turn, row.where) for turn in turns]
    trained = [
        place >= len(given)
        and message["role"] == "assistant"
        and bool(message["content"].strip() or "tool_calls" in message)
        and str(_first(turn, _MASK_KEYS)) not in ("0", "0.0", "False")
        for place, (turn, message) in enumerate(zip(turns, messages, strict=True))
    ]
    system = text_cell(row, "system") or text_cell(row, "system_prompt")
    if system.strip() and not any(it["content"] == system for it in messages[:1]):
        messages, trained = [{"role": "system", "content": system}, *messages], [False, *trained]
    name = "tools" if cell(row, "tools") else "functions"
    tools = [_typed(it) for it in listed(cell(row, name), row.where, name)]
    if not all(isinstance(it, dict) for it in tools):
        raise InputError(f'{row.where}: each of "{name}" must be an object.')
    tools = [it if "function" in it else {"type": "function", "function": it} for it in tools]
    unused = {key: None for turn in turns for key in turn if key not in _KEYS and turn[key]}
    return Conversation(row.where, messages, trained, tools, list(unused))


def _first(turn: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((turn[key] for key in keys if key in turn), None)


def listed(value: object, where: str, name: str) -> list[Any]:
    """A list, which a table's cell holds as JSON."""
    if isinstance(value, str):
        value = _decoded(value) if value.strip() else None
    if value is None or isinstance(value, list):
        return value or []
    raise InputError(f'{where}: "{name}" must be a list, or a list written as JSON.')


def _turn(written: object, where: str) -> dict[str, Any]:
    if not isinstance(written, dict):
        raise InputError(f'{where}: a turn must be an object with "role" and "content".')
    return {plain(key): value for key, value in written.items() if value is not None}


def _message(turn: dict[str, Any], where: str) -> Message:
    speaker = plain(str(turn.get("role", turn.get("from", ""))))
    if speaker not in _ROLES:
        raise InputError(
            f'{where}: a turn\'s "role" or "from" must be system, user, assistant or tool, '
            f"and is {speaker or 'missing'}."
        )
    content = _first(turn, _CONTENT_KEYS)
    calls = listed(turn.get("tool_calls"), where, "tool_calls")
    calls = [*calls, turn["function_call"]] if turn.get("function_call") else calls
    if speaker == "function_call":
        decoded = _decoded(content)
        content, calls = "", decoded if isinstance(decoded, list) else [decoded]
    message: Message = {"role": _ROLES[speaker], "content": _content(content, speaker, where)}
    if calls:
        message["tool_calls"] = [_call(it, where) for it in calls]
    if reasoning := _first(turn, _REASONING_KEYS):
        message["reasoning_content"] = message["thinking"] = as_text(reasoning, where, "thinking")
    return message | {key: str(turn[key]) for key in ("name", "tool_call_id") if key in turn}


def _content(content: object, speaker: str, where: str) -> str:
    parts = content if isinstance(content, list) else [content]
    is_text = parts and all(isinstance(it, dict) and it.get("type") in _TEXT_PARTS for it in parts)
    if _ROLES[speaker] == "tool" and isinstance(content, list | dict) and not is_text:
        return json.dumps(_typed(content), ensure_ascii=False, default=str)  # It may be any JSON.
    kinds = [
        it.get("type", "text" if "text" in it else None) for it in parts if isinstance(it, dict)
    ]
    if other := [kind for kind in kinds if kind not in _TEXT_PARTS]:
        raise InputError(
            f"{where}: a turn has a part of type {other[0]}, and only text is trained."
        )
    texts = (it.get("text") if isinstance(it, dict) else it for it in parts)
    return "".join(as_text(text, where, "content") for text in texts)


def _call(written: Any, where: str) -> dict[str, Any]:
    function = (written.get("function") or written) if isinstance(written, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise InputError(f'{where}: a tool call must be an object with "name" and "arguments".')
    arguments = function.get("arguments") or function.get("parameters") or {}
    # Templates write the arguments as JSON themselves, and would quote a string a second time.
    arguments = _decoded(arguments) if isinstance(arguments, str) else _typed(arguments)
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return call | ({"id": str(written["id"])} if written.get("id") else {})


def _decoded(text: Any) -> Any:
    try:
        return json.loads(text)
    except (ValueError, TypeError, RecursionError):
        return text


def _typed(value: Any) -> Any:
    """With numbers as numbers again."""
    if isinstance(value, dict):
        return {key: _typed(it) for key, it in value.items()}
    if isinstance(value, list):
        return [_typed(it) for it in value]
    return json.loads(value) if isinstance(value, Number) else value
