"""The real loop, planner and Optuna, over a made-up worker whose numbers are known."""

import math
from collections import Counter
from itertools import groupby
from pathlib import Path

import pytest
from optuna.storages import InMemoryStorage

from sweeper.core.measures import Cost, Loss
from sweeper.core.outcomes import Completed, OutOfMemory, Prediction
from sweeper.core.stopping import StopSwitch
from sweeper.data.example import DataSummary, Sample
from sweeper.reporting.terminal import Terminal
from sweeper.search.identity import new_manifest
from sweeper.search.loop import TrialLoop
from sweeper.search.setup import Setup
from sweeper.search.store import StudyStore
from sweeper.spec.load import spec_from_dict
from sweeper.spec.rules import Rules
from sweeper.training.early_stop import is_hopeless
from sweeper.workers.messages import Predict
from sweeper.workers.pool import WorkerPool
from tests.spec.test_rules import CPU, LLAMA

MB = 10**6
RATES = {"low": 1e-4, "high": 1e-2, "log": True}
GRID = {"batch_size": [1, 2, 4, 8], "checkpointing": [False, True], "learning_rate": [1e-4, 1e-3]}


def memory(config):
    return MB * (100 + config.lora_rank + config.batch_size * (10 if config.checkpointing else 100))


class MadeUpWorker:
    alive = True

    def __init__(self, store, bias, errors):
        self._store, self._bias, self._errors = store, bias, dict(errors)

    def call(self, request, on_progress):
        if isinstance(request, Predict):
            return Prediction(memory(request.config) * self._bias, 0, 0, 0, lower_bound=False)
        job, config, number = request.job, request.job.config, len(self._store.trials)
        if memory(config) > job.memory_limit_bytes:
            return OutOfMemory("forward", "")
        speed = (50 + config.batch_size) * (0.7 if config.checkpointing else 1)
        cost = Cost(
            tokens_per_second=speed,
            tokens_per_second_error=speed * self._errors.get(number, 0),
            peak_memory_bytes=memory(config),
            yardstick_seconds=job.yardstick_seconds or 1 + number,
        )
        value = 1 + abs(math.log10(config.learning_rate) + 3) + 1 / config.lora_rank
        return Completed.of(
            job.cost or cost, job.loss or Loss(eval_loss=value, bits_per_byte=value)
        )


def study(space, trials=100, limit=10**4, bias=1.0, seed=0, model="m", errors=(), **search):
    written = dict(model=model, space=space, search=search, seed=seed, budget={"trials": trials})
    spec = spec_from_dict(written | {"device": {"memory_limit": limit * MB}}, needs_data=False)
    rules = Rules(CPU, {source.name: LLAMA for source in spec.model})
    samples = dict.fromkeys(rules.models, Sample([], [], [], 1, [], DataSummary(*[0] * 6, "")))
    manifest = new_manifest(spec, rules, samples)
    setup = Setup(spec.domains, spec.budget, spec.search, seed, rules, samples, manifest)
    store = StudyStore(InMemoryStorage(), "s", spec.domains, manifest)
    pool = WorkerPool(Path("unused"), StopSwitch(None))
    pool.add(MadeUpWorker(store, bias, errors))
    TrialLoop(setup, store, pool, Terminal(quiet=True), publish=lambda: None).run()
    return store.trials


def states(records):
    return Counter(record.state for record in records)


@pytest.mark.parametrize("sampler", ["tpe", "random", "grid"])
def test_a_grid_costs_one_training_per_rate_and_one_probe_per_setting(sampler):
    records = study(GRID, sampler=sampler)
    assert len(records) == len({it.config for it in records}) == 16
    assert sum(it.outcome.loss_from_trial is None for it in records) == 2
    assert sum(it.outcome.speed_from_trial is None for it in records) == 8
    for record in records:
        if (source := record.outcome.loss_from_trial) is not None:
            assert records[source].outcome.loss_from_trial is None
            assert records[source].config.learning_rate == record.config.learning_rate


@pytest.mark.parametrize(
    ("knobs", "search"),
    [({"lora_dropout": 0.1}, {}), ({"quantization": "int8"}, {}), ({}, {"share_training": False})],
)
def test_dropout_int8_and_the_switch_share_no_loss(knobs, search):
    records = study(GRID | knobs, **search)
    assert [it.outcome.loss_from_trial for it in records] == [None] * 16


def test_a_speed_with_a_large_error_is_measured_again_and_never_shared():
    records = study({"learning_rate": [1e-4, 2e-4, 3e-4, 4e-4]}, errors={0: 0.97})
    assert [it.outcome.speed_from_trial for it in records] == [None, None, 1, 1]
    assert {it.outcome.yardstick_seconds for it in records} == {1}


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
    assert counts == {"complete": 2, "oom": 1, "predicted_oom": 1}


@pytest.mark.parametrize("bias", [0.5, 1.4, 10])
def test_a_biased_prediction_hides_nothing_that_fits(bias):
    records = study(GRID, limit=400, bias=bias)
    assert states(records)["complete"] == 12
    assert states(records)["oom"] <= 2
    assert len(records) == 16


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


def test_every_model_is_tried_and_seldom_reloaded():
    records = study(GRID | {"learning_rate": RATES}, trials=24, model=["a", "b", "c"])
    stints = [model for model, _ in groupby(it.config.model for it in records)]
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
