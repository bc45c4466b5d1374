"""A study goes on under a changed space, starts from a baseline, and learns from another study."""

import math
from dataclasses import replace

import pytest
from optuna.storages import RDBStorage

from sweeper.reporting.gains import gain_over_baseline
from sweeper.search.warm_start import WarmStart
from sweeper.study.pick import Pick
from tests.search.made_up import RATES, plain_loss, search
from tests.search.test_goal import drifting


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    """A real one, since only that refuses other choices under a known name."""
    return RDBStorage(f"sqlite:///{tmp_path_factory.mktemp('optuna')}/optuna.db")


@pytest.fixture
def storage(database):
    yield database
    for study in database.get_all_studies():
        database.delete_study(database.get_study_id_from_name(study.study_name))


def test_a_widened_space_keeps_every_result_and_repeats_none(storage):
    spaces = [
        ({"learning_rate": [1e-4, 1e-3]}, 2),
        ({"learning_rate": [1e-4, 1e-3, 3e-3]}, 3),  # a new value
        ({"learning_rate": [1e-3, 3e-3], "lora_rank": [16, 32]}, 5),  # narrowed, and a new knob
        ({"learning_rate": [1e-4, 1e-3], "lora_rank": 32, "batch_size": [4, 8]}, 8),
    ]
    before = []
    for space, count in spaces:
        trials = search(space, storage=storage).snapshot().trials
        assert trials[: len(before)] == before
        assert len(trials) == len({trial.config for trial in trials}) == count
        before = trials
    assert sum(trial.has_trained for trial in before) == 6
    store = search({"learning_rate": RATES | {"low": 5e-3}}, 12, storage=storage)
    assert all(trial.config.learning_rate >= 5e-3 for trial in store.snapshot().trials[8:])
    assert list(store.snapshot().varied) == ["lora_rank", "learning_rate", "batch_size"]


def test_a_goal_goes_on_into_a_wider_range(storage):
    options = dict(goal={}, loss=drifting, storage=storage)
    narrow = search({"learning_rate": [1e-5, 3e-5, 1e-4]}, **options).snapshot()
    wide = search({"learning_rate": RATES}, budget={"full_trainings": 4}, **options).snapshot()
    assert wide.trainings[: len(narrow.trials)] == narrow.trials and wide.work_done <= 4
    assert drifting(Pick().of(wide).config, 1) < 1.05 < drifting(Pick().of(narrow).config, 1)


@pytest.mark.parametrize("goal", [None, {}])
def test_the_baseline_is_the_first_trial_even_outside_the_space(goal):
    baseline = {"learning_rate": 2e-5, "batch_size": 1, "checkpointing": True}
    space = {"learning_rate": [3e-4, 1e-3], "batch_size": [4, 8]}
    study = search(space, baseline=baseline, goal=goal, loss=drifting).snapshot()
    assert study.baseline == study.trials[0]
    assert {name: getattr(study.baseline.config, name) for name in baseline} == baseline
    assert not any(trial.config.checkpointing for trial in study.trials[1:])
    gain = gain_over_baseline(study, Pick(prefer="goal" if goal == {} else "speed").of(study))
    assert "loss (-" in gain and f"{58 / (51 * 0.7):.2f} times the speed" in gain


@pytest.mark.parametrize("goal", [None, {}])
def test_a_warm_start_passes_on_what_was_bad(goal):
    def fragile(config, share):
        return math.nan if config.learning_rate > 2e-3 else plain_loss(config, share)

    space = {"learning_rate": [1e-4, 3e-4, 1e-3, 3e-3, 1e-2], "batch_size": [1, 8]}
    options = dict(limit=400, predict_memory=False, loss=fragile)
    old = search(space, sampler="grid", **options).snapshot()
    assert {"stopped", "oom"} <= {trial.state for trial in old.trials}
    for seed in range(3):
        new = search(space, 3, seed=seed, goal=goal, warm_start=WarmStart.of(old), **options)
        assert {trial.state for trial in new.snapshot().trials} == {"complete"}


def test_a_goals_pick_lies_inside_a_narrowed_space(storage):
    options = dict(goal={}, loss=drifting, storage=storage)
    assert (
        Pick().of(search({"learning_rate": RATES}, **options).snapshot()).config.learning_rate
        > 4e-4
    )
    narrow = search({"learning_rate": [1e-5, 3e-5]}, budget={"full_trainings": 4}, **options)
    assert Pick().of(narrow.snapshot()).config.learning_rate == 3e-5


def test_a_goal_of_other_epochs_gets_its_own_budget_and_pick(storage):
    for epochs in (2, 1):
        space, goal = {"learning_rate": RATES}, {"epochs": epochs}
        study = search(space, goal=goal, loss=drifting, storage=storage).snapshot()
        assert Pick().of(study).config.epochs == epochs and 1.5 < study.work_done <= 2


def test_a_baseline_that_is_added_later_is_run(storage):
    options = dict(goal={}, loss=drifting, storage=storage)
    search({"learning_rate": RATES}, **options)
    options |= dict(baseline={"learning_rate": 2e-5}, budget={"full_trainings": 2.1})
    later = search({"learning_rate": RATES}, **options)
    assert later.snapshot().baseline.is_complete


def test_a_setting_is_kept_while_any_execution_can_run_it():
    space = {"batch_size": 2, "checkpointing": [False, True], "attention": ["flash", "sdpa"]}
    old = search(space, limit=200, predict_memory=False).snapshot()
    assert {trial.state for trial in old.trials} == {"oom", "complete"}
    new = search(space, limit=200, goal={}, warm_start=replace(WarmStart.of(old), best=()))
    assert new.snapshot().complete
