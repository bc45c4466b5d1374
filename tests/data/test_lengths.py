"""Nothing is cut unless the user or the model's context says so, and then the loss is told."""

import json
import random

import pytest

from sweeper.data.split import long_rows, notes, split, summarise
from sweeper.spec.load import spec_from_dict
from sweeper.training.preparation import prepare
from tests import tiny
from tests.studies import sweeper, write_space


def spec_of(folder, rows, model="m", **data):
    (path := folder / "rows.json").write_text(json.dumps(rows))
    return spec_from_dict({"model": model, "data": {"train": path, "eval": path} | data})


def test_a_long_answer_keeps_its_end_and_its_stop_token(read):
    (found,) = read("a.json", json.dumps([dict(prompt="p", completion="word " * 400)]))
    assert found == f"<s>p[{'word ' * 400}</s>]"


@pytest.mark.parametrize("has_start_token", [True, False])
@pytest.mark.parametrize("characters", [100, 70_000])
def test_a_long_text_is_trained_whole_in_pieces(read, has_start_token, characters):
    tokenizer = tiny.byte_tokenizer()
    if not has_start_token:
        tokenizer.backend_tokenizer.post_processor = None
    text = "x" + "".join(random.Random(0).choices("abc ", k=characters)) + "x"
    trained = read.trained("a.json", json.dumps([dict(text=text)]), tokenizer, max_length=40)
    assert "".join(trained) == text[not has_start_token :] + "</s>"
    assert (
        max(len(tokenizer(piece, add_special_tokens=False).input_ids) for piece in read.texts) <= 40
    )


def test_auto_is_the_models_context(tmp_path, tiny_model):
    model = tiny_model(max_position_embeddings=32)
    spec = spec_of(tmp_path, [dict(text="a" * 100), dict(text="b" * 20)], model)
    train = prepare(spec.tokenization(spec.sources[0])).train
    assert (train.total("max(length)"), train.total("sum(n_trained)")) == (27, 122)


def test_a_cut_of_the_users_own_reports_the_share_that_it_loses(tmp_path):
    rows = [dict(prompt="p", completion="a" * 29), dict(prompt="q" * 20, completion="b" * 9)]
    parts = split(spec_of(tmp_path, rows, max_length=12).data, 0, tiny.byte_tokenizer())
    assert summarise(*parts).lost_share == 0.75
    assert "The cut at 12 tokens loses 75.0% of the tokens that would be trained." in notes(*parts)


def test_a_huge_row_is_found_on_either_side_of_the_split(tmp_path):
    rows = [dict(text=f"row {n}") for n in range(9)] + [dict(text="a" * 700)]
    data = spec_of(tmp_path, rows, eval=0.5).data
    splits = [split(data, seed, tiny.byte_tokenizer()) for seed in range(6)]
    assert {train.total("max(length)") for train, _ in splits} == {7, 702}
    assert {long_rows(*parts).length for parts in splits} == {702}


def test_a_lone_huge_row_is_named_with_its_cost_and_the_way_out(home, tiny_model):
    def write(**sections):
        write_space(home, tiny_model(max_position_embeddings=4096), **sections)
        with (home / "sums.jsonl").open("a") as file:
            file.write(json.dumps(dict(question="Long?", answer="a" * 3000)) + "\n")

    write()
    planned = " ".join(sweeper(home, "plan", "space.yaml").stderr.split())
    assert "sums.jsonl:61 has 3,007 tokens" in planned and "would do for the other rows" in planned
    write(device={"memory_limit": "4MiB"})
    refusal = " ".join(sweeper(home, "run", "space.yaml", expect=3).stderr.split())
    assert "That alone keeps everything from fitting in 4.0 MiB" in refusal
    assert "delete the row, or set data.max_length to" in refusal
