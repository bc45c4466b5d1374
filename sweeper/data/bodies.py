"""What a row comes to, once it is read."""

from dataclasses import dataclass

from sweeper.data.chats.conversation import Conversation


@dataclass(frozen=True)
class Text:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Preference:
    """Two answers to one prompt, each with that prompt."""

    chosen: Text | Conversation
    rejected: Text | Conversation


Body = Text | Conversation | Preference
