"""What a chat template can write, found by trying each thing once and looking for a mark."""

from dataclasses import dataclass

from sweeper.core.files import Json
from sweeper.data.chats.conversation import Message, as_json
from sweeper.data.chats.template import ANSWER, MARK, QUESTION, Template

THINKING = {"enable_thinking": True, "thinking": True}  # Families name the switch differently.


def example_tool(name: str = "f") -> Json:
    schema = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
    return {
        "type": "function",
        "function": {"name": name, "description": "d", "parameters": schema},
    }


def example_calls(*values: str, as_text: bool = False) -> Message:
    arguments = [as_json({"x": value}) if as_text else {"x": value} for value in values]
    calls = [
        {"type": "function", "id": call_id(number), "function": {"name": "f", "arguments": given}}
        for number, given in enumerate(arguments)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def example_result(text: str = MARK, number: int = 0) -> Message:
    return {"role": "tool", "content": text, "name": "f", "tool_call_id": call_id(number)}


def call_id(number: int) -> str:
    """Nine letters and digits, which is the one form that Mistral's templates take."""
    return f"call{number:05d}"


@dataclass(frozen=True)
class Abilities:
    """Each is true if the template writes that thing as it is given."""

    system: bool
    system_after_others: bool  # Mistral's drop it unless the last turn is the user's.
    tools: bool
    calls: bool
    arguments_as_text: bool  # It joins the arguments to its text, so they must be JSON already.
    any_call_id: bool
    parallel_calls: bool
    text_beside_reasoned_call: bool
    results: bool
    reasoning_field: bool
    inline_reasoning: bool  # It reads <think> in a turn's content as it does that field.
    thinks: bool  # The model reasons between <think> and </think>.

    @classmethod
    def of(cls, template: Template) -> "Abilities":
        def text(*messages: Message, tool: str = "f") -> str:
            return template.attempt([QUESTION, *messages], tools=[example_tool(tool)])

        def thought(**fields: str) -> str:
            return template.attempt([QUESTION, ANSWER | fields], options=THINKING)

        as_text = MARK not in text(example_calls(MARK)) or f"'{MARK}'}}" in text(
            example_calls(MARK)
        )
        call = example_calls(MARK, as_text=as_text)
        calls = MARK in text(call)
        other_id = call | {"tool_calls": [call["tool_calls"][0] | {"id": "call_1"}]}
        before_result = example_calls("x", as_text=as_text) if calls else ANSWER
        in_field = thought(reasoning_content=MARK)
        system = {"role": "system", "content": MARK}
        after_result = template.attempt(
            [system, QUESTION, before_result, example_result("x")], True
        )
        source = str(template.tokenizer.chat_template)
        return cls(
            system=MARK in template.attempt([system, QUESTION], prompt=True),
            system_after_others=MARK in after_result or not after_result,
            tools=MARK in template.attempt([QUESTION], prompt=True, tools=[example_tool(MARK)]),
            calls=calls,
            arguments_as_text=as_text,
            any_call_id=MARK in text(other_id),
            parallel_calls=text(example_calls(MARK, MARK, as_text=as_text)).count(MARK) == 2,
            text_beside_reasoned_call=bool(text(call | {"content": "b", "reasoning_content": "c"})),
            results=MARK in text(before_result, example_result(), ANSWER),
            reasoning_field=MARK in in_field,
            inline_reasoning=in_field == thought(content=f"<think>\n{MARK}\n</think>\n\nb"),
            thinks="<think>" in source or "</think>" in source,
        )
