import csv
import json
import re
from functools import partial
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from sweeper.core.errors import InputError
from sweeper.data.split import split
from sweeper.data.survey import pieces
from sweeper.spec.load import spec_from_dict
from tests import tiny

SHARED = Path(__file__).parents[3] / "shared/data"
PROMPT = "{% if add_generation_prompt %}<s>assistant:{% endif %}"
PLAIN = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>\n{% endfor %}" + PROMPT
WITH_TOOLS = PLAIN.replace(
    "</s>", "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}</s>"
).replace("{% for m", "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}{% for m")
NO_SYSTEM = PLAIN.replace("in messages", "in messages if m.role != 'system'")
NO_PROMPT = (
    "{% for m in messages %}{% if m.role == 'user' %}<U>{{ m.content }}</U>"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)


def turns(*texts):
    """Each is its role, a colon, and its content."""
    return [dict(zip(("role", "content"), it.split(":", 1), strict=True)) for it in texts]


def chat(read, row, template=PLAIN, **data):
    tokenizer = tiny.byte_tokenizer(chat_template=template)
    (text,) = read("a.jsonl", json.dumps(row), tokenizer, **data)
    return text.replace("<s>", "").replace("</s>", "$").replace("$\n", "$ ").replace("$]\n", "$]")


TWO = turns("system:s", "user:q", "assistant:a", "user:r", "assistant:b")
SHAREGPT = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]
PARTS = [{"type": "text", "text": "one "}, {"type": "text", "text": "two"}]
CALL = {"name": "add", "arguments": '{"x": 1}'}
CALLED = '{"name": "add", "arguments": {"x": 1}}'
CALLING = [*turns("user:q"), {"role": "assistant", "content": None, "function_call": CALL}]


@pytest.mark.parametrize(
    ("row", "template", "expected"),
    [
        ({"messages": TWO}, PLAIN, "system:s$ user:q$ assistant:[a$]user:r$ assistant:[b$]"),
        ({"messages": TWO[1:]}, NO_PROMPT, "<U>q</U>[a$]<U>r</U>[b$]"),
        ({"conversations": SHAREGPT, "system": "s"}, PLAIN, "system:s$ user:q$ assistant:[a$]"),
        ({"messages": json.dumps(TWO[1:3])}, PLAIN, "user:q$ assistant:[a$]"),
        (
            {"prompt": TWO[1:4], "completion": TWO[4:]},
            PLAIN,
            "user:q$ assistant:a$ user:r$ assistant:[b$]",
        ),
        (
            {"messages": [TWO[1], TWO[2] | {"content": PARTS}]},
            PLAIN,
            "user:q$ assistant:[one two$]",
        ),
        (
            {"messages": [TWO[1], TWO[2] | {"weight": 0}, *TWO[3:]]},
            PLAIN,
            "user:q$ assistant:a$ user:r$ assistant:[b$]",
        ),
        (
            {"messages": CALLING, "functions": [{"name": "add"}]},
            WITH_TOOLS,
            f"add;user:q$ assistant:[{CALLED}$]",
        ),
    ],
)
def test_only_the_assistants_turns_are_trained(read, row, template, expected):
    assert chat(read, row, template) == expected
    assert not read.notes


@pytest.mark.parametrize("result", [[1, 2], ["Oslo", "Rome"], {"text": "hi", "degrees": 21}])
def test_a_tools_result_stays_json(read, result):
    messages = [*CALLING, {"role": "tool", "content": result}, TWO[2] | {"train": False}]
    assert chat(read, {"messages": messages}, WITH_TOOLS).endswith(
        f"tool:{json.dumps(result)}$ assistant:a$ "
    )


def test_a_pair_becomes_two_turns(read):
    row = {"instruction": "i", "input": "x", "output": "o"}
    assert chat(read, row, chat=True) == "user:i\n\nx$ assistant:[o$]"


@pytest.mark.parametrize(
    ("row", "template", "kept", "note"),
    [
        ({"messages": CALLING}, PLAIN, f"[<tool_call>\n{CALLED}\n</tool_call>$]", "tool calls"),
        ({"messages": TWO, "tools": [{"name": "add"}]}, PLAIN, '"add"', "tool definitions"),
        ({"messages": TWO}, NO_SYSTEM, "user:s\n\nq$", "a system turn"),
        ({"messages": [TWO[1], TWO[2] | {"reasoning": "why"}]}, PLAIN, "[a$]", "leaves out"),
        ({"messages": [TWO[1] | {"name": "Kim"}, TWO[2]]}, PLAIN, "[a$]", "leaves out"),
        ({"messages": [TWO[1] | {"mood": "x"}, TWO[2]]}, PLAIN, "[a$]", '"mood" that is not used'),
        ({"messages": [{"role": "user"}, TWO[2]]}, PLAIN, "[a$]", "an empty prompt"),
    ],
)
def test_what_a_template_would_drop_is_kept_or_named(read, row, template, kept, note):
    assert kept in chat(read, row, template)
    assert re.match(f"1 row has .*{note}.* first at a.jsonl:1", read.notes)


@pytest.mark.parametrize(
    ("messages", "template", "message"),
    [
        (TWO, None, "has no chat template"),
        (turns("user:q", "narrator:a"), PLAIN, "a.jsonl:1: .* is narrator"),
        ([TWO[1] | {"content": [{"type": "image_url"}]}, TWO[2]], PLAIN, "type image_url"),
        (turns("user:q"), PLAIN, "empty in every row"),
    ],
)
def test_a_chat_that_cannot_be_trained_is_refused(read, messages, template, message):
    with pytest.raises(InputError, match=message):
        chat(read, {"messages": messages}, template)


@settings(
    derandomize=True,
    max_examples=40,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    st.lists(
        st.tuples(
            *[st.lists(st.sampled_from(["assistant:", "a", " b", "\nc", "é", "한"]), min_size=1)]
            * 2
        ),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from([PLAIN, NO_PROMPT]),
)
def test_the_mask_is_the_answers_whatever_the_turns_quote(read, exchanges, template):
    pairs = [("".join(question), "".join(answer)) for question, answer in exchanges]
    messages = turns(*(it for q, a in pairs for it in (f"user:{q}", f"assistant:{a}")))
    text = chat(read, {"messages": messages}, template, max_length=4000)
    assert re.findall(r"\[(.*?)\$\]", text, re.DOTALL) == [answer for _, answer in pairs]


@pytest.mark.skipif(not SHARED.exists(), reason="the public data files are not here")
@pytest.mark.parametrize(
    ("name", "data", "answers"),
    [
        ("gsm8k.jsonl", {}, lambda row: [row["answer"]]),
        ("alpaca_seed.json", {}, lambda row: [row["output"]]),
        ("chatbot_ko.csv", dict(prompt="Q", completion="A", chat=True), lambda row: [row["A"]]),
        (
            "sharegpt_identity.json",
            {},
            lambda row: [it["value"] for it in row["conversations"] if it["from"] == "gpt"],
        ),
        (
            "function_calls.jsonl",
            {},
            lambda row: [
                it.get("content")
                or "<tool_call>\n{}\n</tool_call>".format(
                    json.dumps(
                        {
                            "name": it["function_call"]["name"],
                            "arguments": json.loads(it["function_call"]["arguments"]),
                        },
                        ensure_ascii=False,
                    )
                )
                for it in row["messages"]
                if it["role"] == "assistant"
            ],
        ),
    ],
)
def test_public_files_train_on_their_answers(name, data, answers):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    path = SHARED / name
    with path.open(encoding="utf-8") as file:
        readers = {".csv": csv.DictReader, ".json": json.load, ".jsonl": partial(map, json.loads)}
        rows = list(readers[path.suffix](file))
    data = data | {"train": path, "eval": path, "max_length": 8000}
    train, _ = split(spec_from_dict({"model": "m", "data": data}).data, 0, tokenizer)
    for row, example in zip(rows, train.examples(), strict=True):
        trained = [text for text, is_trained in pieces(example, tokenizer) if is_trained]
        assert trained == [f"{answer}<|im_end|>" for answer in answers(row)]
