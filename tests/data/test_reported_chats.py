"""Chats of the kinds that users of other tools reported, and each service's own form of file."""

import json
import re
import time

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from sweeper.core.errors import InputError
from tests import tiny
from tests.data import templates
from tests.data.test_chats import WITH_TOOLS, chat

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
FUNCTION = {"name": "rain", "description": "Looks outside.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = '{"city": "Oslo"}'
# It lists the tools before whichever question is the last so far.
MOVES_TOOLS = (
    "{% set asked = messages | selectattr('role', 'eq', 'user') | list %}"
    "{% for m in messages %}{% if m.role == 'user' %}"
    "{% if tools and m is sameas asked[-1] %}[TOOLS]{{ tools | tojson }}{% endif %}"
    "[INST]{{ m.content }}[/INST]{% elif m.role == 'tool' %}[RESULT]{{ m.content }}[/RESULT]"
    "{% else %}{{ m.content }}{% for c in m.tool_calls %}"
    "{% if c.id | length != 9 %}{{ raise_exception('An id has nine characters.') }}{% endif %}"
    "[CALL]{{ c.function.name }}"
    "{{ c.function.arguments | tojson }}{% endfor %}</s>{% endif %}{% endfor %}"
)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text} | fields


def calling(*arguments, **fields):
    calls = [{"function": {"name": "rain", "arguments": given}} for given in arguments]
    return assistant(None, tool_calls=calls, **fields)


RESULT = {"role": "tool", "content": "9 mm"}
AGENT = [
    user("Rain?"),
    calling(ARGUMENTS),
    RESULT,
    assistant("Yes."),
    user("Ok."),
    assistant("Bye."),
]
THINKS = [m | {"reasoning_content": f"Step {n}."} if n % 2 else m for n, m in enumerate(AGENT)]


def trained(read, name, row, template=None, **data):
    row = {"messages": row} if isinstance(row, list) else row
    tokenizer = templates.tokenizer_for(name, template)
    return read.trained("a.jsonl", json.dumps(row), tokenizer, max_length=4000, **data)


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        (AGENT, [f"[CALL]rain{ARGUMENTS}</s>", "Yes.</s>", "Bye.</s>"]),
        (
            [user("Hello, I am going out."), assistant("Look?"), user("Do."), calling(ARGUMENTS)],
            ["Look?</s>", f"[CALL]rain{ARGUMENTS}</s>"],
        ),
    ],
)
def test_a_template_that_moves_the_tools_and_wants_ids(read, messages, expected):
    assert trained(read, "mistral", {"messages": messages, "tools": TOOLS}, MOVES_TOOLS) == expected


def test_each_turn_is_trained_with_the_reasoning_that_is_later_dropped(read):
    call = f'<tool_call>\n{{"name": "rain", "arguments": {ARGUMENTS}}}\n</tool_call>'
    assert trained(read, "qwen3", {"messages": THINKS, "tools": TOOLS}) == [
        f"<think>\nStep {step}.\n</think>\n\n{text}<|im_end|>"
        for step, text in ((1, call), (3, "Yes."), (5, "Bye."))
    ]
    assert "Step 3" not in read.texts[-1]
    assert "several examples" in read.notes


@pytest.mark.parametrize(("name", "day"), [("llama3_2", "01 Jan 2025"), ("gptoss", "2025-01-01")])
def test_a_template_that_writes_the_date_gets_a_fixed_one(read, name, day):
    (answer,) = trained(read, name, [user("Rain?"), assistant("Yes.")])
    assert re.fullmatch(r"(<\|channel\|>final<\|message\|>)?Yes\.<\|(eot_id|return)\|>", answer)
    assert day in read.texts[0]


def test_parallel_calls_are_split_for_a_template_that_takes_one(read):
    messages = [
        user("Rain?"),
        calling(ARGUMENTS, {"city": "Rome"}),
        RESULT,
        RESULT,
        assistant("Yes."),
    ]
    first, second, _ = trained(read, "llama3_1", {"messages": messages, "tools": TOOLS})
    assert "Oslo" in first and "Rome" in second
    assert "parallel calls split" in read.notes


def test_a_turn_that_the_template_leaves_open_ends_with_the_next_speaker(read):
    answers = trained(read, "glm4moe", {"messages": AGENT, "tools": TOOLS})
    assert [answer[answer.rindex("<|") :] for answer in answers] == [
        "<|observation|>",
        *["<|user|>"] * 2,
    ]


def test_reasoning_that_the_template_cuts_is_trained(read):
    answer = "<think>\nIt is grey.\n</think>\n\nYes."
    (text,) = trained(read, "deepseek_r1_distill", [user("Rain?"), assistant(answer)])
    assert "It is grey.\n</think>\n\nYes." in text
    assert read.texts[0].count("<think>") == 1
    assert not read.notes


def test_arguments_that_were_encoded_twice_become_an_object(read):
    (text,) = trained(read, "qwen2_5", [user("Rain?"), calling(json.dumps(ARGUMENTS))])
    assert f'"arguments": {ARGUMENTS}' in text


def test_alpacas_history_is_earlier_turns(read):
    row = {"instruction": "r", "output": "b", "system": "s", "history": [["q", "a"]]}
    assert chat(read, row, chat=True) == "system:s$ user:q$ assistant:[a$]user:r$ assistant:[b$]"
    assert read("a.jsonl") == ["<s>s\n\nq\n\na\n\nr\n\n[b</s>]"]


CALL = {"name": "rain", "arguments": {"city": "Oslo"}}
LOUD_SCHEMA = {
    "type": "OBJECT",
    "properties": {"city": {"type": "STRING", "description": "Where."}},
}
SERVICES = {
    "OpenAI": {
        "tools": TOOLS,
        "parallel_tool_calls": False,
        "messages": [{"role": "developer", "content": "s"}, *AGENT[:4]],
    },
    "TRL": {
        "tools": json.dumps(TOOLS),
        "prompt": [{"role": "system", "content": "s"}, user("Rain?")],
        "completion": [calling({"city": "Oslo"}), RESULT | {"name": "rain"}, assistant("Yes.")],
    },
    "LLaMA-Factory's ShareGPT": {
        "system": "s",
        "tools": json.dumps([FUNCTION]),
        "conversations": [
            {"from": "human", "value": "Rain?"},
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": "9 mm"},
            {"from": "gpt", "value": "Yes."},
        ],
    },
    "LLaMA-Factory's typed parts": {
        "tools": json.dumps(TOOLS),
        "messages": [
            {"role": role, "content": [{"type": kind, "value": value}], "loss_weight": weight}
            for role, kind, value, weight in [
                ("system", "text", "s", 0.0),
                ("user", "text", "Rain?", 0.0),
                ("assistant", "tool_call", json.dumps(CALL), 1.0),
                ("tool", "text", "9 mm", 0.0),
                ("assistant", "text", "Yes.", 1.0),
            ]
        ],
    },
    "Bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "s"}],
        "toolConfig": {"tools": [{"toolSpec": {"name": "rain", "inputSchema": {"json": SCHEMA}}}]},
        "messages": [
            user([{"text": "Rain?"}]),
            assistant([{"toolUse": {"toolUseId": "t", "name": "rain", "input": {"city": "Oslo"}}}]),
            user([{"toolResult": {"toolUseId": "t", "content": [{"text": "9 mm"}]}}]),
            assistant([{"text": "Yes."}]),
        ],
    },
    "Vertex": {
        "systemInstruction": {"role": "system", "parts": [{"text": "s"}]},
        "tools": [{"functionDeclarations": [FUNCTION | {"parameters": LOUD_SCHEMA}]}],
        "contents": [
            {"role": "user", "parts": [{"text": "Rain?"}]},
            {
                "role": "model",
                "parts": [{"functionCall": {"name": "rain", "args": {"city": "Oslo"}}}],
            },
            {"parts": [{"functionResponse": {"name": "rain", "response": "9 mm"}}]},
            {"role": "model", "parts": [{"text": "Yes."}]},
        ],
    },
}


@pytest.mark.parametrize("service", SERVICES)
def test_each_services_file_gives_the_same_chat(read, service):
    assert chat(read, SERVICES[service], WITH_TOOLS) == (
        f"rain;system:s$ user:Rain?$ assistant:[{json.dumps(CALL)}$]tool:9 mm$ assistant:[Yes.$]"
    )
    assert not read.notes


def test_an_answer_gets_no_space_that_was_never_written(read):
    letters = ["</s>", "▁", "\n", "Q", ":", "a", "B", "▁B"]
    core = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, [("▁", "B")]))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Metaspace(prepend_scheme="first", split=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    rows = [{"prompt": "Q:\n", "completion": "B"}, {"prompt": "Q:", "completion": " B"}]
    assert read("a.json", json.dumps(rows), tokenizer) == ["Q:\n[B</s>]", "Q:[ B</s>]"]


def test_a_template_that_mixes_the_turns_is_refused(read):
    backwards = "{% for m in messages | reverse %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    with pytest.raises(InputError, match="cannot tell turn 2 from the others"):
        chat(read, {"messages": [user("Rain?"), assistant("Yes.")]}, backwards)


def test_a_looping_template_is_refused_after_seconds_of_work(read):
    loops = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    start = time.process_time()
    with pytest.raises(InputError, match="as if it loops"):
        chat(read, {"messages": [user("Rain?"), assistant("Yes.")]}, loops)
    assert time.process_time() - start < 60  # Left alone, it would run for hours.


@pytest.mark.parametrize("as_chat", [False, True])
def test_the_tokenizer_never_gets_the_whole_of_a_huge_row(read, monkeypatch, as_chat):
    tokenizer, sizes = tiny.byte_tokenizer(chat_template=WITH_TOOLS), []
    call = type(tokenizer).__call__

    def counted(self, texts, **options):
        sizes.append(sum(map(len, texts)))
        return call(self, texts, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", counted)
    rows = [{"prompt": str(n), "completion": "word " * 60_000} for n in range(2)]
    texts = read("a.json", json.dumps(rows), tokenizer, max_length=64, chat=as_chat)
    assert all("[word word" in text for text in texts)
    assert max(sizes) <= 2**16
