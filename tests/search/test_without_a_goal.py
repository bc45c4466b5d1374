"""A space without a goal, over a made-up worker whose numbers are known."""

from collections import Counter
from itertools import groupby

import pytest

from sweeper.core.stopping import Stop, StopSwitch
from sweeper.reporting.summary import why_no_result
from sweeper.study.pick import Pick
from sweeper.workers.messages import RunTrial
from sweeper.workers.trial import is_hopeless
from tests.search.made_up import GRID, RATES, MadeUpWorker, search


def study(*arguments, **options):
    return search(*arguments, **options).snapshot().trials


def states(records):
    return Counter(record.state for record in records)


@pytest.mark.parametrize("sampler", ["auto", "random", "grid"])
def test_a_grid_costs_one_training_per_rate_and_one_probe_per_setting(sampler):
    records = study(GRID, sampler=sampler)
    assert len(records) == len({it.config for it in records}) == 16
    assert sum(it.outcome.loss_from_trial is None for it in records) == 2
    assert sum(it.outcome.speed_from_trial is None for it in records) == 8
    for record in records:
        if (source := record.outcome.loss_from_trial) is not None:
            assert records[source].outcome.loss_from_trial is None
            assert records[source].config.learning_rate == record.config.learning_rate


@pytest.mark.parametrize("knobs", [{"lora_dropout": 0.1}, {"quantization": "int8"}])
def test_dropout_and_int8_have_a_frontier_too(knobs):
    assert len(search(GRID | knobs).snapshot().frontier) == 8


def test_without_sharing_every_trial_trains_and_is_timed():
    records = study(GRID, share_training=False)
    sources = [(it.outcome.loss_from_trial, it.outcome.speed_from_trial) for it in records]
    assert sources == [(None, None)] * 16


def test_one_configuration_has_one_speed_at_one_pace():
    found = search({"learning_rate": [1e-4, 2e-4, 4e-4], "lora_rank": [8, 16]}).snapshot()
    assert len({it.outcome.tokens_per_second for it in found.trials}) == 2
    assert {it.outcome.yardstick_seconds for it in found.trials} == {1}


@pytest.mark.parametrize("trials", [6, 12, 24])
def test_the_default_pick_is_the_lowest_loss_on_the_fastest_settings_that_fit(trials):
    space = GRID | {"learning_rate": RATES, "lora_rank": [4, 64]}
    found = search(space, trials, limit=620).snapshot()
    pick = Pick().of(found)
    assert pick.result.eval_loss == min(it.result.eval_loss for it in found.complete)
    assert (pick.config.batch_size, pick.config.checkpointing) == (4, False)
    assert sum(it.uses_budget for it in found.trials) == trials


def test_finalists_are_a_second_rung_of_the_same_study():
    store = search(GRID, finalists=2)
    found = store.snapshot()
    assert [it.fraction for it in found.finalists] == [4, 4]
    assert {it.number for it in found.finalists} <= found.frontier_numbers
    assert len(store.study.trials) == 16


def test_the_sampler_learns_to_avoid_what_runs_out_of_memory():
    space = {"batch_size": [1, 2, 4, 8], "learning_rate": RATES}
    off = dict(predict_memory=False, share_training=False)
    late = [it for seed in range(3) for it in study(space, 30, 400, seed=seed, **off)[10:]]
    assert states(late)["oom"] / len(late) < 0.35  # Chance would give a half.


def test_oversized_configurations_cost_no_budget():
    space = {"batch_size": [1, 2, 4, 8], "learning_rate": RATES}
    assert states(study(space, 20, 400, sampler="random")) == {"complete": 20, "predicted_oom": 2}


def test_one_near_the_limit_is_really_probed_but_only_once():
    counts = states(study({"batch_size": [1, 2], "learning_rate": [1e-4, 1e-3]}, limit=315))
    assert counts == {"complete": 2, "oom": 1}


@pytest.mark.parametrize("bias", [0.5, 1.4, 10])
def test_a_biased_prediction_hides_nothing_that_fits(bias):
    records = study(GRID, limit=400, bias=bias)
    assert states(records)["complete"] == 12
    assert states(records)["oom"] <= 2
    assert len(records) == 14


def test_an_endless_space_in_which_nothing_fits_ends_after_probing_its_smallest():
    records = study({"batch_size": [1, 2, 4], "learning_rate": RATES}, limit=50)
    assert [it.config.batch_size for it in records if it.state == "oom"] == [1]


def test_the_guided_search_finds_the_trade_offs_at_the_best_rate():
    records = study(GRID | {"learning_rate": RATES, "lora_rank": [4, 64]}, trials=16)
    good = [it for it in records if it.outcome.eval_loss < 1.3]
    assert {(1, True), (8, False)} <= {
        (it.config.batch_size, it.config.checkpointing) for it in good
    }
    assert sum(it.outcome.loss_from_trial is None for it in records) <= 9


def test_a_rate_that_diverged_is_not_trained_again_for_each_batch_size():
    records = study(GRID, loss=lambda config, _: 1 if config.learning_rate < 1e-3 else float("nan"))
    assert states(records) == {"complete": 8, "stopped": 1}


def test_a_known_oom_does_not_run_again_without_predictions():
    space = {"batch_size": [1, 4, 8], "learning_rate": [1e-4, 3e-4, 1e-3]}
    records = study(space, limit=400, predict_memory=False, sampler="grid")
    assert states(records) == {"complete": 3, "oom": 2}


@pytest.mark.parametrize("sampler", ["auto", "grid"])
@pytest.mark.parametrize(("limit", "fitting"), [(50, 0), (204, 4)])
def test_what_is_larger_than_too_large_is_never_predicted(sampler, limit, fitting):
    space = {"batch_size": {"low": 1, "high": 16}, "lora_rank": {"low": 1, "high": 256}}
    store = search(space, limit=limit, sampler=sampler)
    assert states(store.snapshot().trials)["complete"] == fitting
    assert len(MadeUpWorker.requests) < 60
    assert fitting or why_no_result(store.snapshot()).startswith("Nothing fits")


def test_a_vast_grid_stops_when_its_time_is_up():
    space = {name: {"low": 1, "high": 10_000} for name in ("lora_rank", "effective_batch_size")}
    with pytest.raises(Stop):  # Under `full` the ranks all run alike, so each is passed over.
        search(
            space | {"method": "full", "batch_size": 1}, 10**6, switch=StopSwitch(1), sampler="grid"
        )


def test_every_model_is_tried_and_seldom_reloaded():
    study(GRID | {"learning_rate": RATES}, trials=24, model=["a", "b", "c"])
    jobs = [request.job for request in MadeUpWorker.requests if isinstance(request, RunTrial)]
    stints = [model for model, _ in groupby(job.config.model for job in jobs)]
    assert set(stints) == {"a", "b", "c"}
    assert len(stints) <= 6


@pytest.mark.parametrize(
    ("losses", "hopeless"),
    [
        ([3] * 6, True),
        ([3] * 3, False),
        ([1.05] * 6, False),
        ([6, 5, 4, 3, 2.2, 1.6], False),
        ([3] * 11, False),
    ],
)
def test_only_a_curve_that_will_not_catch_up_is_hopeless(losses, hopeless):
    assert is_hopeless(losses, [1.0] * 12) == hopeless
