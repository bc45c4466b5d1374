"""Preference pairs, in the forms that people have them."""

import json

import pytest

from sweeper.data.split import split
from sweeper.data.survey import pieces
from sweeper.spec.load import spec_from_dict
from tests import tiny

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
ASK, HELLO = {"role": "user", "content": "Hi?"}, {"role": "assistant", "content": "Hello"}
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("Yes", "No"))
RULES = {"role": "system", "content": "Rules"}
CHAT = "[user]Hi?</s>[assistant]"


def corpus(folder, rows, **data):
    (path := folder / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    spec = spec_from_dict({"model": "m", "data": {"train": path, "eval": path} | data})
    return split(spec.data, 0, tiny.byte_tokenizer(chat_template=TEMPLATE))[0]


@pytest.mark.parametrize(
    ("row", "data", "prompt"),
    [
        (dict(prompt="Hi?", chosen="Yes", rejected="No"), {}, "<s>Hi?"),
        (dict(prompt="Hi?", chosen="Yes", rejected="No"), {"chat": True}, CHAT),
        (
            dict(q="Hi?", a="Yes", b="No"),
            dict(prompt_template="Q: {q}", chosen="a", rejected="b"),
            "<s>Q: Hi?",
        ),
        (dict(instruction="Hi?", input="x", chosen="Yes", rejected="No"), {}, "<s>Hi?\n\nx\n\n"),
        (dict(prompt=[ASK], chosen=[GOOD], rejected=[BAD]), {}, CHAT),
        (dict(prompt=[ASK], chosen="Yes", rejected="No"), {}, CHAT),
        (dict(prompt="Hi?", chosen=[GOOD], rejected=[BAD]), {}, CHAT),
        (dict(chosen=[ASK, GOOD], rejected=[ASK, BAD]), {}, CHAT),
        (dict(chosen=json.dumps([ASK, GOOD]), rejected=json.dumps([ASK, BAD])), {}, CHAT),
        (dict(messages=[ASK, HELLO, ASK], chosen=GOOD, rejected=BAD), {}, f"{CHAT}Hello</s>{CHAT}"),
        (
            dict(prompt="Hi?", chosen=[RULES, GOOD], rejected=[RULES, BAD]),
            {},
            f"[system]Rules</s>{CHAT}",
        ),
        (
            dict(system="Rules", prompt=[ASK], chosen="Yes", rejected="No"),
            {},
            f"[system]Rules</s>{CHAT}",
        ),
        (dict(prompt="Hi?", chosen=[ASK, GOOD], rejected=[ASK, BAD]), {}, CHAT),
        (
            dict(chosen=[ASK, HELLO, ASK, GOOD], rejected=[ASK, HELLO, ASK, BAD]),
            {},
            f"{CHAT}Hello</s>{CHAT}",
        ),
        (
            {
                "conversations": [{"from": "human", "value": "Hi?"}],
                "chosen": {"from": "gpt", "value": "Yes"},
                "rejected": {"from": "gpt", "value": "No"},
            },
            {},
            CHAT,
        ),
    ],
)
def test_each_form_gives_one_prompt_and_two_trained_answers(tmp_path, row, data, prompt):
    (pair,) = corpus(tmp_path, [row], **data).examples()
    found = [pieces(each, tiny.byte_tokenizer()) for each in pair.sequences]
    assert found == [[(prompt, False), (f"{answer}</s>", True)] for answer in ("Yes", "No")]


def test_two_whole_texts_are_parted_between_words(tmp_path):
    (pair,) = corpus(tmp_path, [dict(chosen="Q: Hi? A: Yes", rejected="Q: Hi? A: Yuck")]).examples()
    assert pieces(pair.sequences[1], tiny.byte_tokenizer()) == [
        ("<s>Q: Hi? A:", False),
        (" Yuck</s>", True),
    ]


def test_pairs_that_prefer_nothing_are_dropped_and_counted(tmp_path):
    answers = [
        ("Yes", "No"),
        ("Same", "Same"),
        ("Long, and then yes", "Long, and then no"),
        ("Yes", ""),
    ]
    part = corpus(
        tmp_path, [dict(prompt="Hi?", chosen=a, rejected=b) for a, b in answers], max_length=12
    )
    assert (len(part), part.corpus.dropped) == (1, 3)
    assert any(note.startswith("2 rows have chosen and rejected") for note in part.corpus.notes)


def test_a_file_with_an_answer_column_stays_supervised_and_says_so(tmp_path):
    part = corpus(tmp_path, [dict(prompt="Hi?", answer="A", chosen="B", rejected="C")])
    assert [len(example.sequences) for example in part.examples()] == [1]
    assert any("set data.chosen" in note for note in part.corpus.notes)


def test_text_pairs_keep_answers_of_json_and_name_a_system_column_as_unused(tmp_path):
    part = corpus(
        tmp_path, [dict(system="Rules", prompt="Hi?", chosen='[{"a": 1}]', rejected="{}")]
    )
    (pair,) = part.examples()
    assert pieces(pair.sequences[0], tiny.byte_tokenizer())[1] == ('[{"a": 1}]</s>', True)
    assert "unused: system" in part.corpus.shapes[0]
