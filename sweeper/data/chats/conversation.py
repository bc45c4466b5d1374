"""A conversation, in the one form that chat templates take."""

import json
from dataclasses import dataclass, field

from sweeper.core.files import Json

# "role" and "content", and perhaps "reasoning_content", "tool_calls", "name" and "tool_call_id".
Message = Json


@dataclass(frozen=True)
class Conversation:
    where: str
    messages: list[Message]
    trained: list[bool]  # for each message
    tools: list[Json] = field(default_factory=list)
    options: Json = field(default_factory=dict)  # variables for the chat template


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def calls_of(message: Message) -> list[Json]:
    return [call["function"] for call in message.get("tool_calls", [])]


def passages(message: Message) -> list[str]:
    """The pieces of a message that any template should write as they are."""
    names = [call["name"] for call in calls_of(message)]
    pieces = [*message["content"].split("</think>"), message.get("reasoning_content", ""), *names]
    return [text for piece in pieces if (text := piece.replace("<think>", "").strip())]


def is_written(passage: str, text: str) -> bool:
    return passage in text or as_json(passage)[1:-1] in text
