"""The pick for a goal, with its reasons, for the terminal, the report and MLflow."""

import math

from sweeper.core.errors import NoResultError
from sweeper.core.files import Json
from sweeper.core.intervals import Interval
from sweeper.core.knob import Affects
from sweeper.core.knobs import describe
from sweeper.core.measures import MEASURES, MEMORY
from sweeper.core.sharing import setting
from sweeper.core.units import format_duration, format_size
from sweeper.reporting.gains import loss_against
from sweeper.reporting.questions import forgetting, more_rows
from sweeper.reporting.scores import against_untrained, goal_metric, rows_in_words, score_text
from sweeper.reporting.words import labelled_numbers, length, with_interval
from sweeper.study import more_data
from sweeper.study.pick import Pick, Recommendation, has_room, is_fully_trained
from sweeper.study.study import Study
from sweeper.study.tables import row
from sweeper.study.trial import Trial
from sweeper.study.worth import least_gain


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
    full = study.longest(trial.config) if is_fully_trained(study, trial) else None
    done = f", which the search has run as #{full.number}" if full else ""
    tight = "" if has_room(study, trial) else ", which leaves little room"
    lines = _scores(study, found) | forgetting(study, trial) | more_rows(study, trial)
    lines |= {
        "training": f"{epochs} in about {format_duration(study.expected_seconds(trial))}{done}",
        "peak memory": f"{MEMORY.text(trial.result)} of {limit}{tight}",
    }
    if other := found.in_place_of:
        lines["in place of"] = f"{_other(study, other, trial)}, and is no better beyond noise"
    if (other := found.runner_up) and other is not found.in_place_of:
        gap = loss_against(study, trial, other)
        lines["runner-up"] = f"{_other(study, other, trial)}. Against it the pick has {gap}"
        if _leads_by_its_rate(other, trial):
            lines["runner-up"] += ". Short trials favour a higher rate than the whole training does"
    if (first := study.first_guess) and setting(first.config) != setting(trial.config):
        gap = loss_against(study, trial, first)
        lines["first guess"] = f"trial {first.number}. Against it the pick has {gap}"
    cost = f"{study.work_done:.2f} full trainings, in {format_duration(study.seconds)}"
    return lines | {"the search": f"{cost}{_why_it_ended(study, trial)}"}


def _leads_by_its_rate(other: Trial, pick: Trial) -> bool:
    is_ahead = other.result.eval_loss < pick.result.eval_loss
    return (
        is_ahead and other.fraction < 1 and other.config.learning_rate > pick.config.learning_rate
    )


def _why_it_ended(study: Study, pick: Trial) -> str:
    if not (study.manifest.ends_by_itself and is_fully_trained(study, pick)):
        return ""
    cost = study.work(pick.config, study.manifest.first_fraction)
    least = least_gain(len(study.trainings) - 1, study.trial_work, cost)
    if math.isinf(least):
        return ". One more trial would have taken it past 2 full trainings"
    gain = f"under {least:.1%} of the loss, or less than the noise"
    return f". It ended as one more trial was likely to gain {gain}"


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
    cells |= as_json(study, found) if found else {}
    cells["more_data"] = [vars(each) for each in more_data.forecasts(study, trial)]
    return cells | score_numbers(study, trial) | {"search_seconds": study.seconds}


def as_json(study: Study, found: Recommendation) -> Json:
    return {
        "forecast": found.estimate.value,
        "forecast_low": found.estimate.low,
        "forecast_high": found.estimate.high,
        "forecast_of": found.estimate.measure.name,
        "forecast_is_measured": found.estimate.is_measured,
        "training_seconds": study.expected_seconds(found.trial),
        "search_cost_in_full_trainings": study.work_done,
    }


def score_numbers(study: Study, trial: Trial) -> Json:
    """The goal's metric on the test rows."""
    if not (scores := study.test_scores(trial.config)):
        return dict.fromkeys(("test_rows", "test", "test_low", "test_high"))
    return {"test_rows": scores["rows"]} | Interval.named(scores, scores["metric"]).as_json("test")


def short_trials_numbers(study: Study, trial: Trial) -> dict[str, str]:
    """For a pick that is not made for a goal. No test rows have scored it."""
    lines = labelled_numbers(study, trial)
    lines[study.manifest.loss.label] += " on the rows that chose it"
    return lines | forgetting(study, trial)


def _scores(study: Study, found: Recommendation) -> dict[str, str]:
    """It leads with the test rows' figure, if there is one."""
    estimate = found.estimate
    config = found.trial.config
    measure = estimate.measure
    longest = study.longest(config)
    lines = {}
    if longest and estimate.is_measured:
        count = min(
            study.manifest.space["budget"]["eval_examples"],
            study.manifest.data(config)["eval_examples"],
        )
        chosen = f"{with_interval(measure, longest.result)}, measured at the goal's full length"
        lines[measure.label] = f"{chosen} on the {count:,} rows that chose it, which flatter it"
    else:
        basis = length(study, longest) if longest else "other settings"
        interval = f"likely {measure.format(estimate.low)} to {measure.format(estimate.high)}"
        about = f"about {measure.format(estimate.value)} ({interval})"
        lines[measure.label] = f"{about}, forecast from {basis} for the rows that chose it"
    if scores := study.test_scores(config):
        tested = goal_metric(scores)
        return {
            tested.label: f"{score_text(scores, tested)} on {rows_in_words(scores)}",
            "untrained": against_untrained(scores, tested),
            f"{measure.label} in the search": lines[measure.label],
        }
    untrained = study.untrained(found.trial).get(measure.name)
    return lines | ({} if untrained is None else {"untrained": measure.format(untrained)})


def _other(study: Study, other: Trial, pick: Trial) -> str:
    differing = [k for k in study.varied if vars(other.config)[k] != vars(pick.config)[k]]
    seconds = format_duration(study.expected_seconds(other))
    return f"trial {other.number} ({describe(other.config, differing)}), which takes {seconds}"
