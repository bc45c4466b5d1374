"""The default budget: start from the prior, and search for as long as it pays."""

import math

import pytest

from sweeper.core.knobs import TrialConfig
from sweeper.reporting.cautions import at_the_edge
from sweeper.reporting.reasons import for_goal, reasons
from sweeper.study.pick import Pick
from sweeper.study.prior import best_rate
from tests.search.made_up import RATES, ROWS, WIDTH, search

SPACE = {"learning_rate": RATES, "lora_rank": [8, 32], "quantization": ["nf4", "none"]}
PRIOR = best_rate(TrialConfig(model="m"), WIDTH, ROWS)


def bowl(curvature, best=PRIOR):
    def loss(config, share):
        return share**-0.1 * math.exp(curvature * math.log(config.learning_rate / best) ** 2)

    return loss


def study(loss, space=SPACE, goal=None, untrained=1.6, budget="auto", **options):
    options |= dict(goal=goal or {}, budget={"full_trainings": budget}, untrained=untrained)
    return search(space, loss=loss, **options).snapshot()


def test_a_flat_task_costs_little_more_than_its_training_and_says_why_it_ended():
    found = study(bowl(0.005, best_rate(TrialConfig(model="m"), 4096, ROWS)), width=4096)
    assert 1 < found.work_done <= 1.15
    assert [trial.fraction for trial in found.trainings].count(1) == 1
    assert "likely to gain under 0.5%" in reasons(found, for_goal(found))["the search"]


@pytest.mark.parametrize("times", [1 / 5, 6])
def test_a_steep_task_gets_more_and_leaves_the_prior(times):
    loss = bowl(0.2, PRIOR * times)
    found = study(loss, untrained=8)
    assert 1.15 < found.work_done <= 1.5
    assert loss(Pick().of(found).config, 1) < 1.05
    assert "first guess" in reasons(found, for_goal(found))


def test_a_budget_of_one_trains_the_prior_on_the_best_size_that_fits():
    found = study(bowl(0.2), SPACE | {"batch_size": [1, 2, 4]}, budget=1, limit=400)
    (trained,) = found.trainings
    assert (trained.fraction, trained.config.lora_rank, trained.config.batch_size) == (1, 32, 2)
    assert trained.config.quantization == "none"
    assert trained.config.learning_rate == pytest.approx(PRIOR, rel=0.2)


def test_a_rank_that_does_not_fit_gives_way_to_the_next():
    found = study(bowl(0.005), SPACE | {"batch_size": 1}, limit=220)
    assert Pick().of(found).config.lora_rank == 8


@pytest.mark.parametrize("is_open", [True, False])
def test_only_an_open_range_is_left_behind(is_open):
    rates = {"low": PRIOR / 3, "high": PRIOR * 3, "log": True, "open": is_open}
    found = study(bowl(0.2, PRIOR * 10), {"learning_rate": rates}, untrained=8)
    pick = Pick().of(found)
    assert (pick.config.learning_rate > PRIOR * 6) == is_open
    assert bool(list(at_the_edge(found, pick))) != is_open


def test_the_most_epochs_that_end_in_time_are_trained():
    def longer_is_better(config, share):
        return bowl(0.01)(config, share) / config.epochs**0.2

    # An epoch takes about ten minutes.
    found = study(longer_is_better, goal={"epochs": [1, 2, 4], "time": "25m"})
    assert [trial.config.epochs for trial in found.trainings if trial.fraction == 1] == [2]


def test_a_full_training_that_diverges_gives_way_to_the_next_best():
    def fragile(config, share):
        breaks = share == 1 and config.learning_rate > PRIOR * 2
        return math.nan if breaks else bowl(0.2, PRIOR * 3)(config, share)

    found = study(fragile, {"learning_rate": [PRIOR, PRIOR * 3]}, untrained=8)
    full = [trial.state for trial in found.trainings if trial.fraction == 1]
    assert full == ["stopped", "complete"]


def test_the_prior_is_the_fitted_rate_where_it_was_fitted_and_moves_as_published():
    def rate(rows=128 * 780, width=2048, **knobs):
        return best_rate(
            TrialConfig(**{"model": "m", "effective_batch_size": 128} | knobs), width, rows
        )

    assert rate() == pytest.approx(5.8e-4)
    assert rate(rows=12800) > rate() > rate(width=8192) > rate(effective_batch_size=16)
    assert 10 <= rate() / rate(method="full") <= 30
