import csv
import gzip
import io
import json
from datetime import date

import datasets
import openpyxl
import pandas as pd
import pytest

from sweeper.core.errors import InputError
from tests import tiny

PAIRS = [("None", "NA"), ("007", "1.50"), ('a, "b"; c', "two\nlines"), ("한국어 ✓", " 2024-01-02 ")]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
EXPECTED = [f"<s>{prompt}[{completion}</s>]" for prompt, completion in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", header=("prompt", "completion"), above=(), rows=PAIRS):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([*above, header, *rows])
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL),
        ("a.json", JSONL),
        ("a.jsonl", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps({"data": ROWS})),
        ("a.JSONL", "\ufeff" + JSONL.replace("\n", "\r\n\r\n")),
        ("a.jsonl", JSONL.replace('"prompt"', '" Prompt"')),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)),
        ("a.csv", table()),
        ("a.csv", table(";")),
        ("a.csv", "sep=;\n" + table(";")),
        ("a.tsv", table("\t")),
        ("a.csv", "\ufeff" + table().replace("\n", "\r\n")),
        ("a.csv", table(header=("PROMPT ", " Completion"))),
        ("a.csv", table(above=[['Rows, "as exported', ""], []])),
        ("a.csv", table(rows=[("", ""), *PAIRS, (), ("prompt", "completion")])),
        ("데이터 #1 100% (final)?.csv.gz", gzip.compress(table().encode(), mtime=0)),
    ],
    ids=lambda it: it if len(it) < 30 else "",
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, name, content):
    assert read(name, content) == EXPECTED


def test_a_space_after_the_separator_is_text_unless_the_header_has_it_too(read):
    rows = 'a, b\nc, "d, e"\n"f"," g"\n'
    expected = ["<s>a[b</s>]", "<s>c[d, e</s>]", "<s>f[ g</s>]"]
    assert read("a.csv", f"prompt, completion\n{rows}") == expected
    assert read("a.csv", "prompt,completion\na, b\n") == ["<s>a[ b</s>]"]


def test_an_empty_prompt_is_trained_with_a_warning(read):
    assert read("a.csv", "prompt,completion\na,b\n,c\n") == ["<s>a[b</s>]", "<s>[c</s>]"]
    assert read.notes == "1 row has an empty prompt, first at a.csv:3."


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
def test_a_row_that_says_text_is_not_the_header(read, tmp_path, name):
    def saved(*columns):
        frame = pd.DataFrame([["a", "b", "code"], ["c", "d", "text"]], columns=[*columns, "kind"])
        (frame.to_csv if name == "a.csv" else frame.to_excel)(tmp_path / name)  # with its index
        return read(name)

    assert saved("question", "answer") == ["<s>a[b</s>]", "<s>c[d</s>]"]
    assert saved("text", "other") == ["<s>[a</s>]", "<s>[c</s>]"]
    with pytest.raises(InputError, match=r"cannot tell .*Q, A, kind"):
        saved("Q", "A")


def test_a_stray_quote_in_tsv_is_text_or_is_refused(read):
    head = "prompt\tcompletion\n"
    rows = 'a\t"if x:\n\ty"\n"b" is?\tc\n"d\te\nf\tg\n'
    expected = ["a[if x:\n\ty", '"b" is?[c', '"d[e', "f[g"]
    assert read("a.tsv", head + rows) == [f"<s>{it}</s>]" for it in expected]
    with pytest.raises(InputError, match=r"a\.tsv:2: a quote joins 3 lines"):
        read("a.tsv", head + '"a\tb\nc\td\n5"\tinches\n')


def test_labels_and_floats_are_read_as_people_see_them(read, tmp_path):
    kinds = dict(prompt=datasets.Value("float32"), answer=datasets.ClassLabel(names=["no", "yes"]))
    rows = dict(prompt=[0.1, 1234567, 3], answer=[1, 0, -1])
    typed = datasets.Dataset.from_dict(rows, datasets.Features(kinds))
    typed.save_to_disk(tmp_path / "saved")
    typed.to_parquet(tmp_path / "a.parquet")
    assert read("saved") == read("a.parquet") == ["<s>0.1[yes</s>]", "<s>1234567[no</s>]"]


def test_a_field_that_the_first_row_lacks_is_used_or_named(read):
    rows = [dict(instruction="a", output="b"), dict(instruction="c", context="d", output="e", x=1)]
    assert read("a.json", json.dumps(rows))[1] == "<s>c\n\nd\n\n[e</s>]"
    assert '1 row has a field "x" that is not used' in read.notes


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_a_bom_is_skipped_in_any_encoding(read, encoding):
    assert read("a.csv", f"\ufeff{table()}".encode(encoding), encoding=encoding) == EXPECTED


def test_arrow_formats_and_several_files(read, tmp_path):
    pd.DataFrame(ROWS).to_parquet(tmp_path / "a.parquet")
    whole = datasets.Dataset.from_list(ROWS)
    whole.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=whole.select([0]), other=whole).save_to_disk(tmp_path / "two")
    assert read("a.parquet") == read("one") == read("two", split="other") == EXPECTED
    (tmp_path / "part-1.csv").write_text(table(rows=PAIRS[:1]))
    (tmp_path / "part-2.jsonl").write_text(JSONL.split("\n", 1)[1])
    assert read("part-*") == EXPECTED
    assert read("one", train=[tmp_path / "a.parquet", tmp_path / "one"]) == EXPECTED * 2
    with pytest.raises(InputError, match=r"no split others\. Did you mean other"):
        read("two", split="others")


def test_a_hub_data_set_is_asked_for_by_subset_and_split(read, tmp_path, monkeypatch):
    """A repository in a folder stands in for the hub, which datasets reads in the same way."""
    (tmp_path / "other.jsonl").write_text('{"text": "other"}')
    (tmp_path / "rows.jsonl").write_text(JSONL)
    configs = [
        {"config_name": name, "data_files": [{"split": "dev", "path": f"{name}.jsonl"}]}
        for name in ("other", "rows")
    ]
    (tmp_path / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    load = datasets.load_dataset
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda _, *args, **kw: load(str(tmp_path), *args, **kw, cache_dir=tmp_path / ".cache"),
    )
    source = dict(train="some/rows", eval="some/rows", split="dev")
    assert read("", **source, subset="rows") == EXPECTED
    with pytest.raises(InputError, match=r"Check data\.subset"):
        read("", **source, subset="lacking")


def test_a_workbook_reads_as_it_is_shown(read, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("rows")
    for row in (
        ["Title"],
        [],
        ["Prompt", "Completion"],
        *PAIRS,
        [],
        [7, 1.5],
        [date(2024, 1, 2), 3],
    ):
        sheet.append(row)
    sheet["A9"].number_format, sheet["B9"].number_format = "000", "0.00"
    book.save(tmp_path / "a.xlsx")
    assert read("a.xlsx") == [*EXPECTED, "<s>007[1.50</s>]", "<s>2024-01-02[3</s>]"]
    sheet["A10"].number_format = "mm-dd-yy"  # Each locale shows this one differently.
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match=r"a\.xlsx:10: .* as text"):
        read("a.xlsx")


def test_json_that_spans_many_reads_keeps_its_rows_and_lines(read):
    rows = [json.dumps({"text": "x" * (n % 97) + str(n)}) for n in range(4000)]
    expected = [f"<s>[{json.loads(row)['text']}</s>]" for row in rows]
    assert read("a.jsonl", "\n".join(rows)) == read("a.json", f"[{' ,  '.join(rows)}]") == expected
    with pytest.raises(InputError, match=":4001: not valid JSON"):
        read("a.jsonl", "\n".join([*rows, "{"]))


def test_plain_text_has_an_example_on_each_line(read):
    assert read("a.txt", "one\r\n\r\n two \r\n") == ["<s>[one</s>]", "<s>[ two </s>]"]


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
        ("a.jsonl", '{"text": "a", "text": "b"}', {}, 'a.jsonl:1: the row has "text" twice'),
        ("a.jsonl", '{"prompt": "p", "answer": "a", "output": "b"}', {}, "Set data.completion"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', {}, "a.json:2: .* the end of the file"),
        ("a.jsonl", '{"text": "a"}'.encode("utf-16"), {}, "a.jsonl:1: .* data.encoding"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-12], {}, "not a whole gzip"),
        ("a.parquet", "text", {}, "not a readable Parquet file"),
        ("a.xlsx", "text", {}, "not a readable xlsx file"),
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


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.txt"])
def test_a_row_past_the_limit_is_refused(read, name):
    first = '{"text": "a"}\n{"text": "' if name == "a.jsonl" else "text\n"
    with pytest.raises(InputError, match=":2: a row may have at most 4,000,000 characters"):
        read(name, first + "a" * 4_100_000)


@pytest.mark.parametrize("stored_as", ["saved", "a.parquet"])
def test_the_json_feature_of_datasets_is_decoded(read, tmp_path, stored_as):
    def store(rows, features):
        data_set = datasets.Dataset.from_list(rows, features=datasets.Features(features))
        (data_set.save_to_disk if stored_as == "saved" else data_set.to_parquet)(
            tmp_path / stored_as
        )

    rows = [{"prompt": "p", "completion": answer} for answer in ('say "é"\nnow', 12)]
    store(rows, {"prompt": datasets.Value("string"), "completion": datasets.Json()})
    assert read(stored_as) == ['<s>p[say "é"\nnow</s>]', "<s>p[12</s>]"]

    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a", "weight": 1}]
    store([{"messages": turns}], {"messages": datasets.List(datasets.Json())})
    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    assert read(stored_as, tokenizer=tiny.byte_tokenizer(chat_template=template)) == [
        "q</s>[a</s>]"
    ]


def test_an_answer_that_is_the_same_in_every_row_gets_a_warning(read):
    read("a.csv", "prompt,completion\na,yes\nb,yes\n")
    assert "2 rows have the very same answer" in read.notes


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", f"```jsonl\n{JSONL}```\n", "a.jsonl:1: .*Markdown code fence"),
        ("a.json", f"{json.dumps(ROWS)}\n```", "a.json:2: .*Markdown code fence"),
        ("a.csv", f"```csv\n{table()}```\n", "Markdown code fence"),
        ("a.jsonl", f"{JSONL}// the rest\n", "a.jsonl:5: .*a comment"),
        ("a.jsonl", f"# made today\n{JSONL}", "a.jsonl:1: .*a comment"),
        ("a.json", '[{"text": "a" /* why */}]', "a comment"),
        ("a.json", '[{"text": "a", "tags": [1,\n]}]', "trailing comma"),
        ("a.jsonl", '{"text": "a",}', "trailing comma"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_what_editors_and_chatbots_add_is_named(read, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(name, content)
