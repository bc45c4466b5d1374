"""The search for a goal, on made-up losses in which short trials mislead."""

import math
from dataclasses import replace

import optuna
import pytest
from optuna.storages import InMemoryStorage

from sweeper.core.errors import NoResultError
from sweeper.core.measures import Loss
from sweeper.core.outcomes import Failed, OutOfMemory
from sweeper.core.units import format_duration
from sweeper.reporting.cautions import at_the_edge
from sweeper.reporting.reasons import as_json, pick_row
from sweeper.reporting.words import how_long
from sweeper.study.pick import Pick
from sweeper.study.study import Study
from sweeper.workers.messages import RunTrial
from tests.search.made_up import MB, RATES, ROWS, MadeUpWorker, search

SPACE = {"learning_rate": RATES, "lora_rank": [2, 8, 32]}


def drifting(config, share):
    """The best rate falls from 1.3e-3 to 1e-3 with the length, and a low rank falls behind."""
    off = math.log(config.learning_rate / 1e-3 * share**0.1)
    return share**-0.2 * (1 + 0.05 * off**2 + 0.2 * share**0.5 / config.lora_rank)


def study(space=SPACE, goal=None, loss=drifting, **options):
    return search(space, goal=goal or {}, loss=loss, **options).snapshot()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("budget", [0.5, 0.95, 2, 5])
def test_the_pick_is_near_the_best_within_the_budget(seed, budget):
    found = study(budget={"full_trainings": budget}, seed=seed)
    trained = [r.job for r in MadeUpWorker.requests if isinstance(r, RunTrial) and not r.job.loss]
    assert sum(job.examples for job in trained) / ROWS == found.work_done <= budget
    assert len(found.finalists) == budget // 2
    pick = Pick().of(found)
    final, best = drifting(pick.config, 1), 1 + 0.2 / 32
    assert final < best * 1.02
    numbers = as_json(found, pick)
    assert numbers["forecast_is_measured"] == (budget >= 2)
    assert numbers["forecast"] == (final if budget >= 2 else None)


def test_a_full_training_that_outran_its_estimate_sets_the_time_that_is_promised():
    found = study()
    pick = Pick().of(found)
    estimate = found.training_seconds(pick)
    for taken, promised in ((3 * estimate, 3 * estimate), (estimate / 3, estimate)):
        timed = Study(found.manifest, [replace(it, seconds=taken) for it in found.ended])
        assert as_json(timed, pick)["training_seconds"] == pytest.approx(promised)


def test_the_searchs_time_counts_what_a_short_trial_took_by_the_clock():
    found = study()
    first = found.complete[0]
    slow = replace(first, seconds=3600 * first.fraction)  # Scoring it took nearly all of that.
    due = format_duration(found.training_seconds(first) + 3600)
    assert how_long(found, slow).endswith(f"will take about {due}.")


def test_every_training_is_a_trial_in_optuna_and_a_longer_one_in_a_study_of_its_own():
    storage = InMemoryStorage()
    found = study(SPACE | {"batch_size": [2, 8]}, storage=storage)
    names = {"s": found.trials, "s: longer trainings": found.finalists}
    for name, trials in names.items():
        stored = optuna.load_study(study_name=name, storage=storage)
        assert stored.metric_names == ["tokens_per_second", "peak_memory_bytes", "eval_loss"]
        for ours, optunas in zip(trials, stored.trials, strict=True):
            assert optunas.params == {name: getattr(ours.config, name) for name in found.searched}
            assert optunas.values == [each.of(ours.result) for each in found.manifest.objectives]


def full_length_number():
    study()
    return sum(isinstance(request, RunTrial) for request in MadeUpWorker.requests) - 1


@pytest.mark.parametrize(
    "fault", [OutOfMemory("forward", "SIGKILL", external=True), Failed("crash")]
)
def test_a_full_training_that_is_lost_once_is_tried_again(fault):
    found = study(errors={full_length_number(): fault})
    lost, again = (trial for trial in found.finalists if trial.fraction == 1)
    assert (lost.outcome, again.config, again.state) == (fault, lost.config, "complete")
    assert Pick().of(found).config == again.config and found.work_done <= 2


def test_the_best_row_and_the_limit_on_the_loss_are_those_of_the_goals_length():
    found = study()
    row = pick_row(found, Pick())
    final = drifting(Pick().of(found).config, 1)
    assert (row["eval_loss"], row["share_of_goal"]) == (final, 1)
    assert row["trial"] == Pick().of(found).number
    assert min(trial.result.eval_loss for trial in found.complete) > 1.5
    assert Pick(max_loss=final).of(found) == Pick().of(found)
    with pytest.raises(NoResultError, match=f"The lowest is {final:.4f}"):
        Pick(max_loss=0.9).of(found)


def test_absurd_rates_are_numbers_like_any_other():
    found = study({"learning_rate": [1e12, 1e15, 1e20]}, loss=lambda *_: math.nan)
    assert [trial.state for trial in found.trials] == ["stopped"] * 3


def test_the_second_best_can_win_if_the_budget_trains_two_in_full():
    def late_bloomer(config, share):
        return share**-0.2 * (1.01 - 0.1 * share if config.method == "dora" else 1)

    found = study({"method": ["lora", "dora"]}, loss=late_bloomer, budget={"full_trainings": 4})
    assert Pick().of(found).config.method == "dora"


def test_a_rate_that_diverges_only_in_a_long_training_is_not_picked():
    def fragile(config, share):
        breaks = share > 0.1 and config.learning_rate > 5e-4
        return math.nan if breaks else drifting(config, share)

    found = study({"learning_rate": [1e-4, 3e-4, 1e-3]}, loss=fragile, budget={"full_trainings": 3})
    assert Pick().of(found).config.learning_rate == 3e-4


def test_epochs_are_searched_and_an_overfitting_count_loses():
    def overfitting(config, share):
        return drifting(config, share) * {1: 1.1, 2: 1, 4: 1.2}[config.epochs]

    assert Pick().of(study({}, {"epochs": [1, 2, 4]}, overfitting)).config.epochs == 2


def test_the_pick_is_the_fastest_that_leaves_room_and_memory_is_no_aim():
    space = SPACE | {"batch_size": [1, 2, 4, 8], "checkpointing": [False, True]}
    found = study(space, limit=540)  # A batch of 4 needs up to 532 MB.
    config = Pick().of(found).config
    assert (config.lora_rank, config.batch_size, config.checkpointing) == (32, 2, False)
    assert len({trial.result.peak_memory_bytes for trial in found.frontier}) > 2
    assert Pick(max_memory=200 * MB).of(found).config.checkpointing


def test_a_goal_that_nothing_meets_in_time_says_so():
    with pytest.raises(NoResultError, match=r"within goal\.time\. The fastest"):
        Pick().of(study(goal={"time": "1s"}))


def test_goal_time_rules_out_the_longer_training():
    def longer_is_better(config, share):
        return drifting(config, share) / config.epochs**0.2

    # An epoch takes about ten minutes.
    found = study({}, {"epochs": [1, 2, 4], "time": "25m"}, longer_is_better)
    assert Pick().of(found).config.epochs == 2


def with_examples(value, noise, hits=None):
    nats = [value + noise * (-1) ** n for n in range(100)]
    scores = [] if hits is None else [float(n < hits) for n in range(100)]
    metrics = {"eval_loss": value} | ({} if hits is None else {"exact_match": hits / 100})
    return Loss(metrics=metrics, example_nats=nats, example_scores=scores)


@pytest.mark.parametrize(("noise", "epochs"), [(0.5, 1), (0.001, 2)])
def test_among_those_equal_within_noise_the_fastest_wins(noise, epochs):
    def barely_better(config, share):
        return with_examples(1, 0) if config.epochs == 1 else with_examples(0.995, noise)

    found = study({}, {"epochs": [1, 2]}, barely_better, budget={"full_trainings": 6})
    assert Pick().of(found).config.epochs == epochs


@pytest.mark.parametrize(("hits", "method"), [(52, "lora"), (70, "dora")])
def test_the_metric_overrules_the_loss_only_where_it_tells_settings_apart(hits, method):
    def disagreeing(config, share):
        return with_examples(1, 0, 50) if config.method == "lora" else with_examples(1.03, 0, hits)

    found = study({"method": ["lora", "dora"]}, {"metric": "exact_match"}, disagreeing)
    assert Pick().of(found).config.method == method
    assert pick_row(found, Pick())["forecast_of"] == "exact_match"


def test_a_pick_at_the_edge_of_the_space_is_named():
    found = study({"learning_rate": [1e-5, 3e-5, 1e-4]})
    assert "learning_rate 0.0001 is at the top" in next(at_the_edge(found, Pick().of(found)))


@pytest.mark.parametrize("stop_after", [1, 5, 8])
def test_a_search_that_is_stopped_goes_on_as_it_would_have(stop_after):
    def trainings(found):
        return [(each.config.recipe, each.fraction) for each in found.trainings]

    storage, calls = InMemoryStorage(), list(range(stop_after))
    with pytest.raises(IndexError):
        study(storage=storage, publish=calls.pop)
    assert trainings(study(storage=storage)) == trainings(study())


def test_several_workers_share_the_work_and_repeat_none():
    found = study(workers=3, budget={"full_trainings": 4})
    keys = [(each.config.recipe, each.fraction) for each in found.trainings]
    assert len(keys) == len(set(keys))
    assert 3.5 < found.work_done <= 4


def test_a_given_number_of_trials_ends_the_search():
    found = study(budget={"trials": 3})
    assert (len(found.trials), len(found.finalists)) == (3, 1)
