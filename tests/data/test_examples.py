import json

import pytest

from sweeper.data.split import draw_sample, split
from sweeper.errors import InputError
from sweeper.spec.load import spec_from_dict
from tests import tiny

TOKENIZER = tiny.byte_tokenizer()


@pytest.fixture
def read(tmp_path):
    """Each row of a file as text, with the trained part in brackets."""

    def read(name, content, tokenizer=TOKENIZER, **data):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        spec = spec_from_dict({"model": "m", "data": {"train": path, "eval": path} | data})
        train, _ = split(spec, tokenizer)
        return [
            f"{tokenizer.decode(it.tokens[~it.trained])}[{tokenizer.decode(it.tokens[it.trained])}]"
            for it in train.examples(train.rows)
        ]

    return read


@pytest.mark.parametrize(
    ("name", "content", "data", "expected"),
    [
        ("a.jsonl", '{"prompt": "p", "completion": "c"}', {}, "<s>p[c</s>]"),
        ("a.json", '[{"text": "hello"}]', {}, "<s>[hello</s>]"),
        ("a.jsonl", '{"text": "<s>hi</s>"}', {}, "<s>[hi</s>]"),
        (
            "a.json",
            '[{"instruction": "i", "input": "x", "output": "o"}]',
            {},
            "<s>i\n\nx\n\n[o</s>]",
        ),
        ("a.jsonl", '{"instruction": "i", "input": "", "output": "o"}', {}, "<s>i\n\n[o</s>]"),
        ("a.jsonl", '{"question": "2024-01-02", "answer": 1.50}', {}, "<s>2024-01-02[1.50</s>]"),
        (
            "v1[final].csv",
            "\ufeffQ,A\r\nNA,007\r\n",
            dict(prompt="Q", completion="A"),
            "<s>NA[007</s>]",
        ),
        (
            "a.csv",
            "a b,n,answer\nx,{n},y\n",
            dict(prompt_template="{{{a b}}} {n}:"),
            "<s>{x} {n}:[y</s>]",
        ),
        ("a.csv", "text\né\n".encode("cp1252"), dict(encoding="cp1252"), "<s>[é</s>]"),
        ("a.csv", "prompt,completion\nab,cdef\n", dict(max_length=5), "<s>ab[cd]"),
    ],
)
def test_the_trained_tokens_are_the_expected_ones(read, name, content, data, expected):
    assert read(name, content, **data) == [expected]


def test_the_padding_token_and_side_change_nothing(read):
    left = tiny.byte_tokenizer(padding_side="left", truncation_side="left")
    assert left.pad_token == left.eos_token
    rows = "prompt,completion\na,b\nab,cdef\n"
    assert read("a.csv", rows, left, max_length=5) == ["<s>a[b</s>]", "<s>ab[cd]"]


@pytest.mark.parametrize(
    ("name", "content", "data", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": }', {}, "a.jsonl:3: not valid JSON"),
        (
            "a.jsonl",
            '{"text": "a"}\n{"body": "b"}',
            {},
            r'a.jsonl:2: no "text" field \(found: body',
        ),
        ("a.jsonl", '{"text": ["a"]}', {}, "must be text"),
        ("a.jsonl", '{"a": "b"}', {}, "cannot tell which columns"),
        ("a.jsonl", "", {}, "has no rows"),
        ("a.csv", 'text\n"two\nlines"\na,b\n', {}, "a.csv:4: 2 cells under 1 headings"),
        ("a.csv", 'text\n"open\nmore\n', {}, "a.csv:2: not valid CSV"),
        ("a.csv", "text\né\n".encode("cp1252"), {}, "data.encoding"),
        ("a.csv", "prompt,completion\nlong prompt,c\n", dict(max_length=4), "data.max_length"),
        (
            "a.csv",
            "q,answer\na,b\n",
            dict(prompt_template="{q.__class__}"),
            'no "q.__class__" field',
        ),
    ],
)
def test_a_bad_file_is_refused_with_its_place(read, name, content, data, message):
    with pytest.raises(InputError, match=message):
        read(name, content, **data)


def test_unusable_rows_are_counted_and_repeats_stay_on_one_side(tmp_path):
    rows = [{"prompt": "p", "completion": str(n % 20)} for n in range(60)]
    rows += [{"prompt": "p" * 9, "completion": "c"}, {"prompt": "p", "completion": " "}]
    rows += [{"prompt": "p", "completion": "c" * 9}]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    data = {"train": tmp_path / "a.json", "max_length": 8, "eval": 0.1}
    spec = spec_from_dict({"model": "m", "data": data, "budget": {"train_examples": 200}})
    sample = draw_sample(spec, *split(spec, TOKENIZER), TOKENIZER)
    summary = sample.summary
    assert (summary.dropped, summary.truncated) == (2, 1)
    assert summary.train_examples + summary.eval_examples == 61
    assert 6 <= summary.eval_examples <= 8
    assert len(sample.train) == 200
    assert not {it.tokens.tobytes() for it in sample.train} & {
        it.tokens.tobytes() for it in sample.eval
    }
