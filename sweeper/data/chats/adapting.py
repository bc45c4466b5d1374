"""Fit a conversation to a chat template, so that none of it is refused or dropped."""

import re
from dataclasses import replace
from itertools import count, pairwise

from sweeper.data.chats.abilities import THINKING, Abilities, call_id
from sweeper.data.chats.conversation import Conversation, Message, as_json
from sweeper.data.formats.row import Note

Turn = tuple[Message, bool]  # with whether it is trained
_INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>\s*(.*)", re.DOTALL)


def adapt(chat: Conversation, can: Abilities, note: Note) -> Conversation:
    def lacks(what: str, place: str) -> None:
        note(f"{what} written into {place} as text, as the chat template lacks a form", chat.where)

    messages = [_with_reasoning_placed(message, can) for message in _paired(chat.messages, can)]
    turns = list(zip(messages, chat.trained, strict=True))
    calls = [len(message.get("tool_calls", [])) for message in messages]
    if any(calls) and not can.calls:
        lacks("tool calls", "the assistant's turn")
        turns = [(_calls_as_text(message), trained) for message, trained in turns]
    elif max(calls) > 1 and not can.parallel_calls:
        note("parallel calls split into a turn each, as the chat template takes one", chat.where)
        turns = _one_call_a_turn(turns)
    if any(message["role"] == "tool" for message in messages) and not can.results:
        lacks("tool results", "a user turn")
        turns = _results_as_text(turns)
    if chat.tools and not can.tools:
        lacks("tool definitions", "the system turn")
        listing = "\n".join(["<tools>", *map(as_json, chat.tools), "</tools>"])
        if turns[0][0]["role"] == "system":
            turns[0][0]["content"] += f"\n\n{listing}"
        else:
            turns.insert(0, ({"role": "system", "content": listing}, False))
    answered = {before["role"] for (before, _), (_, trained) in pairwise(turns) if trained}
    keeps_system = can.system and (can.system_after_others or answered <= {"user"})
    if [message["role"] for message, _ in turns[:2]] == ["system", "user"] and not keeps_system:
        lacks("a system turn", "the first user turn")
        system, _ = turns.pop(0)
        turns[0][0]["content"] = f"{system['content']}\n\n{turns[0][0]['content']}"
    return replace(
        chat,
        messages=[message for message, _ in turns],
        trained=[trained for _, trained in turns],
        tools=chat.tools if can.tools else [],
        options=(THINKING if any(map(has_reasoning, messages)) else {}) | chat.options,
    )


def has_reasoning(message: Message) -> bool:
    inline = message["role"] == "assistant" and "</think>" in message["content"]
    return inline or "reasoning_content" in message


def _paired(messages: list[Message], can: Abilities) -> list[Message]:
    """Copies in which every call has an id, and every result has its call's id and name."""
    paired, numbers = [], count()
    unanswered: dict[object, Message] = {}  # by the id in the file, or else by the new one
    for message in map(dict, messages):
        if "tool_calls" in message:
            calls, unanswered = message.pop("tool_calls"), {}
            for call in calls:
                given = call.get("id")
                fits = given and (can.any_call_id or re.fullmatch(r"[A-Za-z0-9]{9}", given))
                call = call | {"id": given if fits else call_id(next(numbers))}
                if can.calls and can.arguments_as_text:
                    arguments = as_json(call["function"]["arguments"])
                    call["function"] = call["function"] | {"arguments": arguments}
                unanswered[given or call["id"]] = call
                message.setdefault("tool_calls", []).append(call)
        elif message["role"] == "tool" and unanswered:
            call = unanswered.pop(_answered(message, unanswered))
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
        paired.append(message)
    return paired


def _answered(result: Message, calls: dict[object, Message]) -> object:
    """The call that has the result's id, or else the first with its name, or else the first."""
    if result.get("tool_call_id") in calls:
        return result["tool_call_id"]
    named = [key for key, call in calls.items() if call["function"]["name"] == result.get("name")]
    return [*named, *calls][0]


def _with_reasoning_placed(message: Message, can: Abilities) -> Message:
    """Reasoning goes into its own field or between <think> tags, whichever the template reads."""
    if message["role"] != "assistant":
        return message
    inline = _INLINE_REASONING.fullmatch(message["content"])
    if inline and can.reasoning_field and not can.inline_reasoning:
        message = {"reasoning_content": inline[1].strip()} | message | {"content": inline[2]}
    reasoning = message.get("reasoning_content")
    if reasoning and can.thinks and not can.reasoning_field and not inline:
        message["content"] = f"<think>\n{reasoning}\n</think>\n\n{message['content']}"
        del message["reasoning_content"]
    elif reasoning and "tool_calls" in message and can.calls and not can.text_beside_reasoned_call:
        joined = "\n\n".join(filter(None, [reasoning, message["content"]]))
        message |= {"reasoning_content": joined, "content": ""}
    return message


def _calls_as_text(message: Message) -> Message:
    calls = (as_json(call["function"]) for call in message.pop("tool_calls", []))
    texts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return message | {"content": "\n".join(filter(None, texts))}


def _one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Each later call waits for the result before it. Without that result it follows at once."""
    split: list[Turn] = []
    place = 0
    while place < len(turns):
        (message, trained), place = turns[place], place + 1
        calls, results = message.get("tool_calls", []), []
        if len(calls) < 2:
            split.append((message, trained))
            continue
        while place < len(turns) and turns[place][0]["role"] == "tool":
            results.append(turns[place][0])
            place += 1
        for call in calls:
            split.append((message | {"tool_calls": [call]}, trained))
            split += [
                (result, False) for result in results if result.get("tool_call_id") == call["id"]
            ]
            message = {"role": "assistant", "content": ""}
        ids = {call["id"] for call in calls}
        split += [(result, False) for result in results if result.get("tool_call_id") not in ids]
    return split


def _results_as_text(turns: list[Turn]) -> list[Turn]:
    """Results in a row make one user turn, since many templates demand that speakers alternate."""
    written: list[Turn] = []
    after_result = False
    for message, trained in turns:
        is_result = message["role"] == "tool"
        if is_result:
            text = f"<tool_response>\n{message['content']}\n</tool_response>"
            message = {"role": "user", "content": text}
        if after_result and message["role"] == "user":
            written[-1][0]["content"] += f"\n{message['content']}"
        else:
            written.append((message, trained))
        after_result = is_result
    return written
