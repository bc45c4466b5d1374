"""Rows that belong together lie on one side of the split."""

import json
import random
import re
from itertools import pairwise

import pytest

from sweeper.core.errors import InputError
from sweeper.data.split import split
from sweeper.spec.load import spec_from_dict
from tests import tiny

TOKENIZER = tiny.byte_tokenizer(
    chat_template="{% for m in messages %}{{ m.content }}</s>{% endfor %}"
)
RULES = "You are a careful assistant who answers briefly, never guesses, and always names the "
RULES += "source of every single fact that it gives to the people who ask."


def words(rng, count):
    return " ".join("".join(rng.choices("abcdefghijklmnop", k=5)) for _ in range(count))


def turns(*texts, system=None):
    found = [dict(role=("user", "assistant")[n % 2], content=text) for n, text in enumerate(texts)]
    return [dict(role="system", content=system), *found] if system else found


# Each makes the rows of one hidden group. Its mark, such as <7>, is in every one of them.
def same_prompt(rng, mark, size):
    return [dict(prompt=f"Name for {mark}?", completion=words(rng, 3)) for _ in range(size)]


def pairs_of_one_prompt(rng, mark, size):
    answers = [words(rng, 2) for _ in range(size + 1)]
    return [dict(prompt=mark, chosen=a, rejected=b) for a, b in pairwise(answers)]


def near_copies(rng, mark, size):
    text = f"{mark} {words(rng, 4)}, très bien"
    forms = [text, text.upper(), f" {text}  ", text.replace(",", "") + "!", text.title()]
    return [dict(text=form) for form in forms[:size]]


def growing_chat(rng, mark, size):
    said = ["Hi", f"Hello {mark}, {words(rng, 4)}", *(words(rng, 4) for _ in range(2 * size))]
    return [dict(messages=turns(*said[: 2 * n + 2], system=RULES)) for n in range(size)]


def sliding_chat(rng, mark, size):
    said = [f"{words(rng, 3)} {mark}" for _ in range(2 * size + 2)]
    return [dict(messages=turns(*said[2 * n : 2 * n + 4])) for n in range(size)]


def context_column(rng, mark, size):
    passage = f"{mark} {words(rng, 8)}"
    return [dict(question=f"Word {n}?", context=passage, answer="it") for n in range(size)]


def passage_inside_the_prompt(rng, mark, size):
    passage = f"{mark} " + ". ".join(words(rng, 6) for _ in range(6))
    prompts = (f"{RULES} Asked: {words(rng, 3)}? {passage}. {words(rng, 2)}" for _ in range(size))
    return [dict(prompt=prompt, completion=words(rng, 1)) for prompt in prompts]


def passage_as_system_prompt(rng, mark, size):
    passage = f"{mark} {words(rng, 30)}"
    return [dict(messages=turns(words(rng, 2), "it", system=passage)) for _ in range(size)]


def conversation_id(rng, mark, size):
    return [dict(conversation_id=mark, prompt=words(rng, 2), answer=mark) for _ in range(size)]


LAYOUTS = [same_prompt, pairs_of_one_prompt, near_copies, growing_chat, sliding_chat]
LAYOUTS += [context_column, passage_inside_the_prompt, passage_as_system_prompt, conversation_id]


def parts_of(folder, rows, seed=0, **data):
    (path := folder / "rows.json").write_text(json.dumps(rows))
    spec = spec_from_dict({"model": "m", "data": {"train": path, "eval": 0.05} | data})
    return split(spec.data, seed, TOKENIZER)


def marks(part):
    texts = (TOKENIZER.decode(example.tokens) for example in part.examples())
    return {mark for text in texts for mark in re.findall(r"<\d+>", text)}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(3))
def test_no_hidden_group_lies_on_both_sides(tmp_path, layout, seed):
    rng = random.Random(seed)
    count = rng.randint(20, 50)
    rows = [row for n in range(count) for row in layout(rng, f"<{n}>", rng.randint(1, 5))]
    rng.shuffle(rows)
    train, held_out = parts_of(tmp_path, rows, seed, eval=0.2)
    assert not marks(train) & marks(held_out)
    assert train.corpus.value("SELECT count(DISTINCT key) FROM rows") == count
    assert len(train) + len(held_out) == len(rows)
    assert abs(len(held_out) - 0.2 * len(rows)) <= 5
    by_row = train.corpus.spec.model_copy(update={"group": "row"})
    apart = split(by_row.under("row" if layout is near_copies else "identity"), seed, TOKENIZER)
    assert marks(apart[0]) & marks(apart[1]), "the layout would not have leaked"


@pytest.mark.parametrize("prompts", [1, 3, 6])
def test_a_handful_of_prompts_are_all_trained_on(tmp_path, prompts):
    rng = random.Random(0)
    chosen = rng.choices(range(prompts), [2**-n for n in range(prompts)], k=400)
    rows = [dict(prompt=f"{RULES} Task <{n}>", completion=words(rng, 3)) for n in chosen]
    train, held_out = parts_of(tmp_path, rows)
    assert (len(marks(train)), len(held_out), train.corpus.grouped_by) == (prompts, 20, [])


def test_a_few_system_prompts_group_nothing(tmp_path):
    rng = random.Random(0)
    systems = [words(rng, 30) for _ in range(12)]
    rows = [dict(messages=turns(words(rng, 2), "it", system=systems[n % 12])) for n in range(360)]
    assert parts_of(tmp_path, rows)[0].corpus.grouped_by == []


def test_data_group_names_the_column(tmp_path):
    rows = [dict(author=f"a{n % 8}", prompt=f"{n}", completion=f"<{n % 8}>") for n in range(80)]
    train, held_out = parts_of(tmp_path, rows, group="author")
    assert (len(marks(train)), len(marks(held_out))) == (7, 1)
    assert "unused" not in train.corpus.shapes[0]
    with pytest.raises(InputError, match=r'no "writer" field .* Set data\.group'):
        parts_of(tmp_path, rows, group="writer")


def test_large_groups_are_no_likelier_to_be_held_out_than_single_rows(tmp_path):
    rng = random.Random(0)
    rows = [row for n in range(600) for row in same_prompt(rng, f"<{n}>", 5 if n % 2 else 1)]
    held = [int(mark[1:-1]) for mark in marks(parts_of(tmp_path, rows, eval=0.2)[1])]
    assert 0.35 < sum(n % 2 for n in held) / len(held) < 0.65


def test_one_huge_group_is_trained_on_and_is_not_all_that_is_scored(tmp_path):
    rows = [dict(text="The same")] * 30 + [dict(text=f"<{n}>") for n in range(70)]
    for seed in range(12):
        assert len(marks(parts_of(tmp_path, rows, seed, eval=0.2)[1])) == 20
