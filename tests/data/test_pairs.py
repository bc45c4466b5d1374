"""Preference pairs, in the forms that people have them."""

import json

import pytest

from sweeper.core.errors import InputError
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
        (dict(question="Hi?", response_j="Yes", response_k="No"), {}, "<s>Hi?"),
        (dict(prompt="Hi?", chosen_response="Yes", rejected_response="No"), {}, "<s>Hi?"),
        (
            dict(
                input={"messages": [ASK], "tools": [], "parallel_tool_calls": True},
                preferred_output=[GOOD],
                non_preferred_output=[BAD],
            ),
            {},
            CHAT,
        ),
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


@pytest.mark.parametrize(
    ("row", "supervised"),
    [
        (dict(prompt="Hi?", answer="A", chosen="B", rejected="C"), {"completion": "answer"}),
        (dict(messages=[ASK, GOOD], chosen=[GOOD], rejected=[BAD]), {"messages": "messages"}),
        (dict(messages=[ASK, GOOD], rejected_response="No"), {"messages": "messages"}),
        (dict(question="Hi?", response="A", rejected_answer="B"), {"completion": "response"}),
        (dict(contents=[ASK, GOOD], completions=[{"score": 1}]), {"messages": "contents"}),
    ],
)
def test_pairs_become_supervised_training_only_if_the_space_asks(tmp_path, row, supervised):
    with pytest.raises(InputError, match=r"pairs\.jsonl:1: .*prefer.*set data\.chosen"):
        corpus(tmp_path, [row])
    part = corpus(tmp_path, [row], **supervised)
    assert [len(example.sequences) for example in part.examples()] == [1]


def test_ranked_candidates_in_a_last_turn_are_refused_as_pairs(tmp_path):
    turn = {"role": "assistant", "candidates": [{"preferenceLabel": "preferred"}]}
    with pytest.raises(InputError, match="this is preference data"):
        corpus(tmp_path, [dict(messages=[ASK, turn])])


@pytest.mark.parametrize("prompt", [None, ""])
def test_a_first_pair_with_no_prompt_does_not_strip_the_others(tmp_path, prompt):
    rows = [dict(chosen="Yes", rejected="No"), dict(prompt="Hi?", chosen="Yes", rejected="No")]
    if prompt is None:
        with pytest.raises(InputError, match=r'pairs\.jsonl:1: no "prompt" field'):
            corpus(tmp_path, rows)
    else:
        part = corpus(tmp_path, [rows[0] | {"prompt": prompt}, rows[1]])
        assert "an empty prompt" in part.corpus.notes[0]


def test_text_pairs_keep_answers_of_json_and_are_given_their_system_prompt(tmp_path):
    part = corpus(
        tmp_path, [dict(system="Rules", prompt="Hi?", chosen='[{"a": 1}]', rejected="{}")]
    )
    (pair,) = part.examples()
    found = pieces(pair.sequences[0], tiny.byte_tokenizer())
    assert found == [("<s>Rules\n\nHi?", False), ('[{"a": 1}]</s>', True)]
    assert part.corpus.shapes[0].endswith('given "system" and "prompt"')
