"""Read the turns of OpenAI's, ShareGPT's, TRL's, LLaMA-Factory's, Bedrock's and Vertex's files."""

from typing import Any

from sweeper.core.errors import InputError
from sweeper.core.files import Json
from sweeper.data.cells import as_text, cell, plain
from sweeper.data.chats.conversation import Conversation, Message, as_json
from sweeper.data.chats.parts import Parts, are_parts, has_results, read_parts, result_text
from sweeper.data.chats.tools import read_call, read_tools
from sweeper.data.chats.values import decoded, listed, typed
from sweeper.data.formats.row import Row

SYSTEM_COLUMNS = ("system", "system_prompt", "system_instruction", "systeminstruction")
_ROLES = {
    word: role
    for role, words in {
        "system": "system developer",
        "user": "user human",
        "assistant": "assistant gpt chatgpt bot model function_call tool_call",
        "tool": "tool function observation ipython tool_response",
    }.items()
    for word in words.split()
}
_ROLE_KEYS = ("role", "from", "author")
_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_WEIGHT_KEYS = ("weight", "loss_weight", "train", "training", "loss")
_KEYS = {"name", "tool_calls", "tool_call_id", "function_call"}
_KEYS |= {*_ROLE_KEYS, *_CONTENT_KEYS, *_REASONING_KEYS, *_WEIGHT_KEYS}
_EXCHANGES = (("human", "assistant"), ("user", "assistant"), ("input", "output"))
_ZERO, _ONE = ("0", "0.0", "false"), ("1", "1.0", "true", "none")


def role_of(turn: object) -> str | None:
    """None if this is not a turn."""
    words = (turn.get(key) for key in _ROLE_KEYS) if isinstance(turn, dict) else ()
    return next((_ROLES.get(str(word).strip().lower()) for word in words if word), None)


def in_turns(written: list[Any]) -> list[Any]:
    """ms-swift, Firefly and XTuner keep a question and its answer in one object."""
    turns = []
    for each in written:
        is_exchange = isinstance(each, dict) and not any(key in each for key in _ROLE_KEYS)
        keys = next((it for it in _EXCHANGES if is_exchange and set(it) <= each.keys()), None)
        if not keys:
            turns.append(each)
            continue
        said = zip(("system", "user", "assistant"), ("system", *keys), strict=True)
        turns += [{"role": role, "content": each[key]} for role, key in said if each.get(key)]
    return turns


def read_conversation(row: Row, given: list[Any], taught: list[Any]) -> Conversation:
    """Of the turns in `taught`, the assistant's are trained on, unless they are masked."""
    turns = [_turn(written, row.where) for written in (*given, *taught)]
    messages, trained = [], []
    for place, turn in enumerate(turns):
        for message in _messages(turn, row.where):
            is_answer = message["role"] == "assistant" and place >= len(given)
            has_text = bool(message["content"].strip()) or "tool_calls" in message
            messages.append(message)
            trained.append(is_answer and has_text and not _is_masked(turn, row.where))
    system = _system(row, turns)
    if system.strip() and not any(message["content"] == system for message in messages[:1]):
        messages, trained = [{"role": "system", "content": system}, *messages], [False, *trained]
    options = typed(decoded(cell(row, "chat_template_kwargs") or {}))
    if not isinstance(options, dict):
        raise InputError(f'{row.where}: "chat_template_kwargs" must be an object.')
    return Conversation(row.where, messages, trained, read_tools(row), options)


def unused_keys(turns: list[Any]) -> list[str]:
    keys = (plain(key) for turn in turns for key, value in turn.items() if value)
    return [key for key in dict.fromkeys(keys) if key not in _KEYS]


def _system(row: Row, turns: list[Json]) -> str:
    # Vertex's older chat files, whose turns have authors, call the system prompt "context".
    columns = (
        [*SYSTEM_COLUMNS, "context"] if any("author" in turn for turn in turns) else SYSTEM_COLUMNS
    )
    written = next(filter(None, (cell(row, name) for name in columns)), None)
    if isinstance(written, dict):
        written = written.get("parts", written)
    parts = written if isinstance(written, list) else [written]
    return "\n".join(read_parts(part, row.where).text for part in parts)


def _is_masked(turn: Json, where: str) -> bool:
    weight = str(_first(turn, _WEIGHT_KEYS)).lower()
    if weight not in _ZERO + _ONE:
        raise InputError(
            f"{where}: a turn has the weight {weight}, and is either trained or not. Use 0 or 1."
        )
    return weight in _ZERO


def _first(turn: Json, keys: tuple[str, ...]) -> Any:
    return next((turn[key] for key in keys if key in turn), None)


def _turn(written: object, where: str) -> Json:
    if not isinstance(written, dict):
        raise InputError(f'{where}: a turn must be an object with "role" and "content".')
    return {plain(key): value for key, value in written.items() if value is not None}


def _messages(turn: Json, where: str) -> list[Message]:
    """One message, after any tool results that Bedrock and Vertex put inside a turn."""
    content = _first(turn, _CONTENT_KEYS)
    speaker = plain(str(_first(turn, _ROLE_KEYS) or ("tool" if has_results(content) else "")))
    if speaker not in _ROLES:
        raise InputError(
            f'{where}: a turn\'s "role" or "from" must be system, user, assistant or tool, '
            f"and is {speaker or 'missing'}."
        )
    if speaker in ("function_call", "tool_call"):
        parts = _sharegpt_calls(content)
    elif _ROLES[speaker] == "tool" and not has_results(content):
        parts = Parts(result_text(content, where))
    elif _ROLES[speaker] == "assistant" and _is_json_answer(content, turn):
        parts = Parts(as_json(typed(content)))
    else:
        parts = read_parts(content, where)
    message: Message = {"role": _ROLES[speaker], "content": parts.text}
    calls = [*parts.calls, *listed(turn.get("tool_calls"), where, "tool_calls")]
    if calls := calls + ([turn["function_call"]] if turn.get("function_call") else []):
        message["tool_calls"] = [read_call(call, where) for call in calls]
    if reasoning := as_text(_first(turn, _REASONING_KEYS), where, "reasoning") or parts.reasoning:
        message["reasoning_content"] = reasoning
    message |= {key: str(turn[key]) for key in ("name", "tool_call_id") if key in turn}
    only_results = parts.results and not (parts.text or calls)
    return parts.results if only_results else [*parts.results, message]


def _is_json_answer(content: object, turn: Json) -> bool:
    if "parts" in turn or not isinstance(content, list | dict):
        return False
    if content == []:  # Nothing was found, unless the turn says something else.
        return not (turn.get("tool_calls") or turn.get("function_call"))
    return not are_parts(content)


def _sharegpt_calls(content: object) -> Parts:
    """One call or a list of them as JSON, which LLaMA-Factory lets reasoning come before."""
    reasoning = ""
    if isinstance(content, str) and content.lstrip().startswith("<think>"):
        reasoning, _, content = content.lstrip().removeprefix("<think>").partition("</think>")
    calls = decoded(content)
    return Parts(reasoning=reasoning.strip(), calls=calls if isinstance(calls, list) else [calls])
