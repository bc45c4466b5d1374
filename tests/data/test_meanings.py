"""A column that has a meaning is used, or the file is refused with the choice to make."""

import json

import pytest

from sweeper.core.errors import InputError
from sweeper.data.split import split
from sweeper.data.survey import pieces
from sweeper.spec.load import spec_from_dict
from tests import tiny

CHAT = tiny.byte_tokenizer(
    chat_template="{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
TURNS = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]


@pytest.mark.parametrize(
    ("row", "data", "expected"),
    [
        (dict(question="Q", context="C", answer="A"), {}, "<s>C\n\nQ[A</s>]"),
        (dict(question="Q", contexts=["C", "D"], answer="A"), {}, "<s>C\n\nD\n\nQ[A</s>]"),
        (dict(question="Q", story="C", answer="A"), {"context": "story"}, "<s>C\n\nQ[A</s>]"),
        (dict(question="Q", context="C", answer="A"), {"ignore": "context"}, "<s>Q[A</s>]"),
        (dict(question="Q", context="C", answer="A"), {"chat": True}, "user:C\n\nQ</s>"),
        (dict(messages=TURNS, context="C"), {}, "user:C\n\nQ</s>assistant:[A</s>]"),
        (dict(system="S", question="Q", answer="A"), {}, "<s>S\n\nQ[A</s>]"),
        (dict(system="S", instruction="Q", input="I", output="A"), {}, "<s>S\n\nQ\n\nI\n\n[A"),
        (dict(role="S", question="Q", answer="A"), {"system": "role", "chat": True}, "system:S"),
        (dict(system="S", q="Q", answer="A"), {"prompt_template": "{q}?"}, "<s>S\n\nQ?[A"),
        (dict(system="S", q="Q", answer="A"), {"prompt_template": "{q}{system}"}, "<s>QS[A"),
        (dict(q="Q", context="C", answer="A"), {"prompt_template": "{q}{context}"}, "<s>QC[A"),
    ],
)
def test_a_context_or_a_system_prompt_is_given(read, row, data, expected):
    (found,) = read("a.json", json.dumps([row]), CHAT, **data)
    assert found.startswith(expected)


def test_a_context_that_only_later_rows_have_is_given(read):
    rows = [dict(question="Q", answer="A"), dict(question="R", context="C", answer="B")]
    assert read("a.json", json.dumps(rows)) == ["<s>Q[A</s>]", "<s>C\n\nR[B</s>]"]


def test_a_misspelt_column_is_refused(read):
    with pytest.raises(InputError, match=r'no "stroy" field .* Set data\.context'):
        read("a.csv", "question,story,answer\nQ,C,A\n", context="stroy")


@pytest.mark.parametrize("column", ["label", "kto_tag"])
@pytest.mark.parametrize("marks", [("True", "False"), ("1", "0"), ("1.0", "0e0")])
def test_a_row_that_is_marked_bad_is_dropped_and_named(read, column, marks):
    rows = "".join(f"p,{text},{marks[text == 'bad']}\n" for text in ("a", "bad", "b"))
    assert read("a.csv", f"prompt,completion,{column}\n{rows}") == ["<s>p[a</s>]", "<s>p[b</s>]"]
    assert "1 row has an answer that is marked as bad (dropped)" in read.notes


@pytest.mark.parametrize("header", ["question,answer,label", "prompt,completion,label"])
def test_a_label_that_may_be_a_class_is_refused_with_both_ways_out(read, header):
    rows = "".join(f"Is {n} even?,{'No' if n % 2 else 'Yes'},{not n % 2}\n" for n in range(20))
    with pytest.raises(InputError, match=r"a\.csv:3: .*data\.verdict to label.*data\.ignore to"):
        read("a.csv", f"{header}\n{rows}")
    assert len(read("a.csv", ignore="label")) == 20
    assert set(read.trained("a.csv", verdict="label")) == {"Yes</s>"}


@pytest.mark.parametrize("labels", [[0, 0, 0], [0, 1, 2], ["a", "b", "false"]])
def test_a_label_of_several_classes_drops_nothing(read, labels):
    rows = "".join(f"q{n},a{n},{label}\n" for n, label in enumerate(labels))
    assert len(read("a.csv", f"question,answer,label\n{rows}")) == 3


@pytest.mark.parametrize("odd", ["n/a", "", "#DIV/0!"])
def test_one_odd_mark_is_named_and_does_not_let_the_bad_answers_through(read, odd):
    rows = "".join(f"q{n},a{n},{odd if n == 5 else n % 2}\n" for n in range(12))
    with pytest.raises(InputError, match=r'a\.csv:7: "label" marks good and bad answers'):
        read("a.csv", f"prompt,completion,label\n{rows}")


def test_rows_of_another_shape_are_refused_and_not_dropped(read):
    rows = [dict(question="Q", answer="A", text=None), dict(question=None, answer=None, text="T")]
    with pytest.raises(InputError, match=r'a\.jsonl:2: the row has "text", where a\.jsonl:1 has'):
        read("a.jsonl", "\n".join(map(json.dumps, rows)))


def test_texts_with_a_class_are_not_trained_alone_unasked(read):
    with pytest.raises(InputError, match=r"data\.prompt to text and data\.completion to category"):
        read("a.csv", "text,category\nHello,greeting\n")
    assert read("a.csv", text="text") == ["<s>[Hello</s>]"]


def shown(part):
    marked = (
        [f"[{t}]" if trained else t for t, trained in pieces(e, CHAT)] for e in part.examples()
    )
    return list(map("".join, marked))


def parts_of(folder, entries, **data):
    files = {
        "faq.csv": "q,a\n" + "".join(f"Q{n},A{n}\n" for n in range(40)),
        "alpaca.json": json.dumps([dict(instruction="I", output="O")]),
        "sums.json": json.dumps([dict(question="S", answer="T")]),
        "chat.json": json.dumps([dict(messages=TURNS)]),
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    train = [entry | {"path": folder / entry["path"]} for entry in entries]
    return split(spec_from_dict({"model": "m", "data": {"train": train} | data}).data, 0, CHAT)


FAQ = dict(path="faq.csv", prompt="q", completion="a")


@pytest.mark.parametrize(
    ("other", "data", "expected"),
    [
        ("chat.json", {}, {"user:Q0</s>assistant:[A0</s>]", "user:Q</s>assistant:[A</s>]"}),
        ("alpaca.json", {}, {"<s>Q0\n\n[A0</s>]", "<s>I\n\n[O</s>]"}),
        ("sums.json", {"prompt_template": "{question}="}, {"<s>Q0=[A0</s>]", "<s>S=[T</s>]"}),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_files_of_different_shapes_get_one_format(tmp_path, other, data, expected, order):
    train, held_out = parts_of(tmp_path, [FAQ, {"path": other}][::order], **data)
    assert expected <= {*shown(train), *shown(held_out)}


def test_an_eval_file_takes_the_train_files_format(tmp_path):
    _, held_out = parts_of(tmp_path, [{"path": "chat.json"}], eval=tmp_path / "sums.json")
    assert shown(held_out) == ["user:S</s>assistant:[T</s>]"]


@pytest.mark.parametrize(("weight", "trained", "held"), [(2, 72, 4), (0.25, 9, 1), (1, 36, 4)])
def test_a_weight_repeats_or_thins_only_what_is_trained(tmp_path, weight, trained, held):
    train, held_out = parts_of(tmp_path, [FAQ | {"weight": weight}], eval=0.1)
    assert (len(train), len(held_out)) == (trained, held)
    assert len(set(shown(train))) == trained / max(1, weight)
    assert not set(shown(train)) & set(shown(held_out))


def test_a_slice_takes_those_rows_of_a_file(tmp_path):
    parts = parts_of(tmp_path, [FAQ | {"split": "train[:25%]"}])
    assert {*shown(parts[0]), *shown(parts[1])} == {f"<s>Q{n}[A{n}</s>]" for n in range(10)}


@pytest.mark.parametrize(
    ("entry", "message"),
    [({"weight": 0}, "above 0"), ({"promt": "q"}, "Did you mean prompt"), ({"text": "q"}, "both")],
)
def test_a_wrong_entry_is_refused(tmp_path, entry, message):
    with pytest.raises(InputError, match=message):
        parts_of(tmp_path, [FAQ | entry])
