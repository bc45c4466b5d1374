"""The pick for a goal, with its reasons, for the terminal, the report and MLflow."""

import math

from sweeper.core.errors import NoResultError
from sweeper.core.files import Json
from sweeper.core.knob import Affects
from sweeper.core.knobs import describe
from sweeper.core.measures import MEASURES
from sweeper.core.units import format_duration, format_size
from sweeper.reporting.words import length
from sweeper.study.forecast import Forecast
from sweeper.study.pick import Pick, Recommendation, has_room
from sweeper.study.study import Study
from sweeper.study.tables import row
from sweeper.study.trial import Trial


def for_goal(study: Study) -> Recommendation | str | None:
    """The default pick of a study that has a goal, or else why there is none."""
    try:
        return Pick().recommendation(study)
    except NoResultError as cause:
        return str(cause)


def headline(study: Study, found: Recommendation) -> str:
    knobs = describe(found.trial.config, study.varied)
    return f"For the goal, use trial {found.trial.number}{knobs and ': '}{knobs}"


def reasons(study: Study, found: Recommendation) -> dict[str, str]:
    trial, limit = found.trial, format_size(study.manifest.memory_limit_bytes)
    epochs = f"{trial.config.epochs:g} epoch{'' if trial.config.epochs == 1 else 's'}"
    tight = "" if has_room(study, trial) else ", which leaves little room"
    lines = {
        found.estimate.measure.label: _ending(study, found),
        "training": f"{epochs} in about {format_duration(study.expected_seconds(trial))}",
        "peak memory": f"{format_size(trial.result.peak_memory_bytes)} of {limit}{tight}",
    }
    if other := found.in_place_of:
        lines["in place of"] = f"{_other(study, other, trial)}, and is no better beyond noise"
    if (other := found.runner_up) and other is not found.in_place_of:
        gap = f"{abs(found.runner_up_gap):.1%} {'higher' if found.runner_up_gap >= 0 else 'lower'}"
        lines["runner-up"] = f"{_other(study, other, trial)}, for a loss forecast to be {gap}"
    return lines | {"the search": f"{study.work_done:.2f} full trainings"}


def gain_over_baseline(study: Study, pick: Trial) -> str | None:
    if not (baseline := study.baseline) or baseline.state == "interrupted":
        return None
    name = f"your baseline (trial {baseline.number})"
    if not baseline.is_complete:
        return f"Trial {pick.number} completes, and {name} does not: {baseline.outcome.reason}."
    if baseline.config == pick.config:
        return f"No trial has beaten {name}."
    loss, ours, theirs = study.manifest.loss, pick.result, baseline.result
    ratio, when = loss.of(ours) / max(loss.of(theirs), 1e-9), "in a short trial"
    if study.manifest.goal:
        (own, other), _ = Forecast(study).log_losses([pick.config, baseline.config])
        ratio, when = math.exp(own - other), "by forecast"
    memory = ours.peak_memory_bytes / theirs.peak_memory_bytes - 1
    return (
        f"Against {name}, trial {pick.number} has {abs(ratio - 1):.1%} "
        f"{'more' if ratio > 1 else 'less'} loss {when}, trains at "
        f"{ours.tokens_per_second / theirs.tokens_per_second:.2f} times the speed, and needs "
        f"{abs(memory):.0%} {'more' if memory > 0 else 'less'} memory."
    )


def pick_row(study: Study, pick: Pick) -> Json:
    """The trial's row, with the loss and the metrics of its longest training."""
    trial = pick.of(study)
    cells = row(study, trial)
    if (longest := study.longest(trial.config)) and longest.fraction > trial.fraction:
        longer = row(study, longest)
        names = (measure.name for measure in MEASURES if measure.depends_on is Affects.LOSS)
        cells |= {
            k: longer[k] for k in (*names, "loss_from_trial", "share_of_goal", "optuna_trial")
        }
    found = pick.recommendation(study)
    return cells | (as_json(study, found) if found else {})


def as_json(study: Study, found: Recommendation) -> Json:
    return {
        "forecast": found.estimate.value,
        "forecast_low": found.estimate.low,
        "forecast_high": found.estimate.high,
        "forecast_of": found.estimate.measure.name,
        "training_seconds": study.expected_seconds(found.trial),
        "search_cost_in_full_trainings": study.work_done,
    }


def _ending(study: Study, found: Recommendation) -> str:
    estimate, config = found.estimate, found.trial.config
    text = estimate.measure.format
    untrained = study.manifest.baselines.get(config.model, {}).get(estimate.measure.name)
    before = "" if untrained is None else f"; untrained, {text(untrained)}"
    if estimate.is_measured:
        return f"{text(estimate.value)}, measured at the goal's full length{before}"
    longest = study.longest(config)
    basis = length(study, longest) if longest else "other settings"
    interval = f"likely {text(estimate.low)} to {text(estimate.high)}"
    return f"about {text(estimate.value)} ({interval}), forecast from {basis}{before}"


def _other(study: Study, other: Trial, pick: Trial) -> str:
    differing = [k for k in study.varied if vars(other.config)[k] != vars(pick.config)[k]]
    seconds = format_duration(study.expected_seconds(other))
    return f"trial {other.number} ({describe(other.config, differing)}), which takes {seconds}"
