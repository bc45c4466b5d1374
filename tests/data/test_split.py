import json
import pickle
import random
import re
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sweeper.core.errors import InputError
from sweeper.data.held_out import HeldOut
from sweeper.data.sample import draw_sample
from sweeper.data.seen import Seen
from sweeper.data.split import notes, split, summarise
from sweeper.spec.load import spec_from_dict
from tests import tiny

TOKENIZER = tiny.byte_tokenizer(
    chat_template="{% for m in messages %}{{ m.content }}</s>{% endfor %}"
)


def spec_of(folder, rows, seed=0, **data):
    path = Path(folder, "a.json")
    path.write_text(json.dumps([{"text": str(it)} if isinstance(it, int) else it for it in rows]))
    written = {"data": {"train": path} | data}
    return spec_from_dict({"model": "m", "seed": seed} | written)


def parts_of(spec, tokenizer):
    return split(spec.data, spec.seed, tokenizer)


def texts(examples):
    return [TOKENIZER.decode(it.tokens, skip_special_tokens=True) for it in examples]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.lists(st.integers(0, 30), max_size=60).filter(lambda it: len(set(it)) > 1),
    st.floats(0.001, 0.999),
    st.integers(0, 9),
)
def test_a_split_loses_nothing_parts_no_repeats_and_ignores_the_order(rows, share, seed):
    def parts(rows):
        with tempfile.TemporaryDirectory() as folder:
            spec = spec_of(folder, rows, seed, eval=share)
            return [sorted(texts(part.examples())) for part in parts_of(spec, TOKENIZER)]

    train, held_out = parts(rows)
    assert train and held_out
    assert not set(train) & set(held_out)
    assert sorted(train + held_out) == sorted(map(str, rows))
    assert abs(len(held_out) - share * len(rows)) <= max(map(rows.count, rows))
    assert parts(random.Random(seed).sample(rows, len(rows))) == [train, held_out]


def test_appended_rows_move_few_across_the_split(tmp_path):
    before, after = (
        set(texts(parts_of(spec_of(tmp_path, range(count), eval=0.1), TOKENIZER)[1].examples()))
        for count in (2000, 2200)
    )
    assert len(before & after) > 0.9 * len(before)


def test_each_epoch_has_its_own_order_and_can_start_anywhere(tmp_path):
    train, _ = parts_of(spec_of(tmp_path, range(100)), TOKENIZER)
    stream, rows = train.stream(0), len(train)
    first, second = (texts(stream.between(n * rows, n * rows + rows)) for n in (0, 1))
    assert first != second
    assert sorted(first) == sorted(second) == sorted(texts(train.examples()))
    assert texts(stream.between(rows + 40, 2 * rows)) == second[40:]
    assert sorted(texts(stream.first(10).between(10, 20))) == sorted(first[:10])
    assert len(pickle.dumps(stream)) < 8 * rows + 1000


def test_unusable_rows_are_counted_and_named(tmp_path):
    rows = [{"prompt": "p", "completion": str(n % 20)} for n in range(60)]
    rows += [{"prompt": "p" * 9, "completion": "c"}, {"prompt": "p", "completion": " "}]
    rows += [{"prompt": "p", "completion": "c" * 9}]
    spec = spec_of(tmp_path, rows, max_length=8, eval=0.1)
    parts = parts_of(spec, TOKENIZER)
    parted = HeldOut(*parts, 64, None, Seen())
    sample = draw_sample(*parts, parted, TOKENIZER, spec.sample_sizes(), 0)
    summary = sample.summary
    assert (summary.dropped, summary.truncated, len(sample.notes)) == (2, 1, 4)
    assert summary.train_examples + summary.eval_examples == 61


def test_train_rows_that_the_eval_file_has_too_are_left_out_and_counted(tmp_path):
    rows = [dict(prompt=f"Item {n}?", completion=f"#{n}") for n in range(30)]
    held = [rows[0], dict(prompt="item 1", completion="#1."), rows[2] | {"completion": "other"}]
    (tmp_path / "b.json").write_text(json.dumps([*held, dict(prompt="New", completion="#3")]))
    parts = parts_of(spec_of(tmp_path, rows, eval=tmp_path / "b.json"), TOKENIZER)
    assert texts(parts[0].examples()) == [f"Item {n}?#{n}" for n in range(3, 30)]
    assert (summarise(*parts).left_out, len(parts[1])) == (3, 4)
    assert "3 rows of data.train are in data.eval too" in notes(*parts)[0]


def test_the_same_file_for_both_is_a_check_whose_score_is_of_trained_rows(tmp_path):
    parts = parts_of(spec_of(tmp_path, range(9), eval=tmp_path / "a.json"), TOKENIZER)
    assert (len(parts[0]), summarise(*parts).scored_on_trained) == (9, True)
    assert "the score is that of trained rows" in notes(*parts)[0]


def test_an_eval_file_that_leaves_nothing_to_train_on_is_refused(tmp_path):
    (tmp_path / "b.txt").write_text("0\n1\n2\n")
    with pytest.raises(InputError, match=r"rows of data\.train are in data\.eval too.* only 0"):
        parts_of(spec_of(tmp_path, range(2), eval=tmp_path / "b.txt"), TOKENIZER)


def test_the_cache_serves_only_the_same_rows_settings_and_tokenizer(tmp_path, monkeypatch):
    def digest(rows=range(10, 19), tokenizer=TOKENIZER, **data):
        return summarise(*parts_of(spec_of(tmp_path, rows, **data), tokenizer)).digest

    other = tiny.byte_tokenizer()
    other.add_tokens(["12"])
    digests = [digest(), digest(range(11, 20)), digest(max_length=3), digest(tokenizer=other)]
    assert len(set(digests)) == 4
    monkeypatch.setattr("sweeper.data.building.open_files", lambda *_: pytest.fail("read again"))
    assert digest() == digests[0]


@pytest.mark.parametrize(
    "change",
    [
        dict(prompt_template="Q: {prompt}\nA:"),
        dict(max_length=16),  # which drops the rows with the longest prompts
        dict(chat=True),
    ],
)
def test_the_same_rows_are_held_out_however_they_are_written(tmp_path, change):
    rows = [dict(prompt=f"{n:03}" + "p" * (n % 16), completion=f"#{n}#") for n in range(200)]

    def parts(**data):
        found = parts_of(spec_of(tmp_path, rows, eval=0.2, **data), TOKENIZER)
        return [set(re.findall(r"#\d+#", " ".join(texts(part.examples())))) for part in found]

    for before, after in zip(parts(), parts(**change), strict=True):
        assert after <= before
        assert len(after) > len(before) / 3
