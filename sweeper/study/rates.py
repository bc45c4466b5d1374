"""The best learning rate for the whole training, from short trials that differ in it alone."""

import math
from dataclasses import replace

import numpy as np

from sweeper.core.knobs import Recipe
from sweeper.study import prior
from sweeper.study.study import Study


def apart_from_rate(recipe: Recipe) -> Recipe:
    return replace(recipe, learning_rate=0)


def losses_by_rate(study: Study, recipe: Recipe) -> dict[float, float]:
    """The log loss at each rate that the space allows, the lowest rate first.

    It is infinite if that rate has diverged in a training of any length.
    """
    found: dict[float, float] = {}
    for trial in study.trainings:
        rate = trial.config.learning_rate
        is_alike = apart_from_rate(trial.config.recipe) == apart_from_rate(recipe)
        if not (is_alike and rate and study.is_inside(trial)):
            continue
        if not trial.is_complete:
            found[rate] = math.inf
        elif not trial.is_longer:
            found.setdefault(rate, study.log_loss(trial))
    return dict(sorted(found.items()))


def best_rate(study: Study, recipe: Recipe) -> float:
    """The lowest point of a parabola in the log of the rate, through the best and its neighbours.

    A long training wants a lower rate than a short trial does, so that point is moved down. The
    flatter the parabola is, the more the prior counts.
    """
    losses = losses_by_rate(study, recipe)
    rates = list(losses)
    best = min(rates, key=losses.__getitem__, default=recipe.learning_rate)
    start = max(0, min(rates.index(best) - 1, len(rates) - 3)) if rates else 0
    near = rates[start : start + 3]
    share = study.manifest.first_fraction
    if not (share < 1 and len(near) == 3 and all(math.isfinite(losses[rate]) for rate in near)):
        return best
    curvature, slope, _ = np.polyfit(np.log(near), [losses[rate] for rate in near], 2)
    if curvature <= 0:
        return best
    lowest = -slope / (2 * curvature) + prior.LENGTH_POWER * math.log(1 / share)
    expected = math.log(prior_rate(study, recipe) or best)
    mean = np.average([lowest, expected], weights=[curvature, prior.CURVATURE])
    return float(np.clip(math.exp(mean), near[0], near[-1]))


def prior_rate(study: Study, recipe: Recipe) -> float | None:
    """None for a model whose width is not on record."""
    manifest = study.manifest
    if not (width := manifest.models[recipe.model].get("width")):
        return None
    rows, examples = manifest.size(recipe, 1)
    return prior.best_rate(recipe, width, rows if manifest.goal else examples)
