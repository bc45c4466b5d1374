"""What changed between two studies, and whether it is a regression."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations
from statistics import fmean, median
from typing import Any

from sweeper.knobs import KNOBS, TrialConfig
from sweeper.reporting.stored import StoredStudy, StoredTrial
from sweeper.search.sharing import Key, cost_key, loss_key

# In the mean, a speed weighs by its error, so one that was disturbed counts for little. None is
# taken as more exact than this.
_LEAST_ERROR = 0.03


@dataclass(frozen=True)
class Measure:
    name: str
    column: str
    worse: int  # the sign of a change for the worse
    key: Callable[[TrialConfig], Key]  # trials with equal keys measure the same thing


SPEED = Measure("speed", "tokens_per_second", -1, cost_key)
MEMORY = Measure("memory", "peak_memory_bytes", +1, cost_key)
LOSS = Measure("loss", "eval_loss", +1, loss_key)


@dataclass(frozen=True)
class Change:
    """In logarithms of new over old, so that changes in both directions weigh alike."""

    log_ratio: float
    noise: float
    regression: bool

    def __str__(self) -> str:
        noise = f" +/- {self.noise:.1%}" if self.noise >= 0.0005 else ""
        return f"{math.expm1(self.log_ratio):+.1%}{noise}"


@dataclass(frozen=True)
class Changes:
    each: dict[Key, Change]
    overall: Change | None


def as_written(study: StoredStudy, other: StoredStudy) -> StoredStudy:
    """With `auto` put back where both spaces say so. What it comes to may be the regression."""
    spaces = [it.manifest.space["space"] for it in (study, other)]
    auto: dict[str, Any] = {k: "auto" for k in KNOBS if all(it.get(k) == "auto" for it in spaces)}
    trials = [replace(it, config=replace(it.config, **auto)) for it in study.trials]
    return replace(study, trials=trials)


def machine_change(old: StoredStudy, new: StoredStudy) -> float | None:
    """The later machine's speed over the earlier one's, if both studies have a yardstick."""
    before, after = (
        [pace for it in study.trials if (pace := it.row["yardstick_seconds"])]
        for study in (old, new)
    )
    return median(before) / median(after) if before and after else None


def same_yardstick(old: StoredStudy, new: StoredStudy) -> bool:
    """The yardstick runs on torch and the device. If those changed, it is no longer a fixed one."""
    before, after = _facts(old), _facts(new)
    return all(before.get(it) == after.get(it) for it in ("device", "torch", "cuda", "driver"))


def scored_differently(old: StoredStudy, new: StoredStudy) -> list[str]:
    """The models whose losses were taken on other tokens in the two studies."""

    def is_same(name: str) -> bool:
        models = [study.manifest.models[name] for study in (old, new)]
        if all("scored" in model for model in models):
            return bool(models[0]["scored"] == models[1]["scored"])
        before, after = _facts(old), _facts(new)  # Format 1 has a digest of all the data only.
        return all(
            before[key] == after[key] for key in (f"data for {name}", "eval_examples", "seed")
        )

    return [
        name for name in old.manifest.models if name in new.manifest.models and not is_same(name)
    ]


def changes(old: StoredStudy, new: StoredStudy, measure: Measure, threshold: float) -> Changes:
    """A regression is a change that passes the threshold and stands clear of the noise."""
    before, after = _by_key(old, measure), _by_key(new, measure)
    pairs = {key: (before[key], after[key]) for key in after if key in before}
    if measure is LOSS:
        rescored = scored_differently(old, new)
        pairs = {key: pair for key, pair in pairs.items() if pair[0].config.model not in rescored}
    if not pairs:
        return Changes({}, None)
    ratios = {key: _log(b, measure) - _log(a, measure) for key, (a, b) in pairs.items()}
    # Speed has each trial's own error. It also varies from trial to trial by more than that, as
    # rounding makes the loss do, which the disagreement between configurations shows.
    errors, spread, floor = dict.fromkeys(pairs, 0.0), 0.0, 0.0
    if measure is SPEED:
        errors = {key: math.hypot(*map(_speed_error, pair)) for key, pair in pairs.items()}
        if same_yardstick(old, new):
            ratios = {key: ratios[key] + _log_slowing(*pair) for key, pair in pairs.items()}
    weights = [1 / math.hypot(error, _LEAST_ERROR) ** 2 for error in errors.values()]
    mean = fmean(ratios.values(), weights)
    if measure is not MEMORY and len(pairs) > 2:
        squares = fmean([(ratio - mean) ** 2 for ratio in ratios.values()], weights)
        spread = math.sqrt(squares * len(pairs) / (len(pairs) - 1))
        floor = _spread_within_groups(list(ratios.values()))
    own = median(errors.values())
    limit = measure.worse * math.log1p(measure.worse * threshold)

    def single(key: Key) -> Change:
        # Each is one more chance of a false alarm, so alone it must stand out further.
        noise = max(errors[key], own, floor)
        return Change(ratios[key], noise, measure.worse * ratios[key] - 4 * noise > limit)

    noise = max(spread, own) / math.sqrt(len(pairs))
    overall = Change(mean, noise, measure.worse * mean > max(limit, 2.5 * noise))
    return Changes({key: single(key) for key in pairs}, overall)


def _by_key(study: StoredStudy, measure: Measure) -> dict[Key, StoredTrial]:
    """The first trial that measured each thing, or for a speed the one with the least error."""
    trials = [trial for trial in study.trials if trial.numbers]
    if measure is SPEED:
        trials.sort(key=_speed_error)
    return {measure.key(trial.config): trial for trial in reversed(trials)}


def _log_slowing(old: StoredTrial, new: StoredTrial) -> float:
    before, after = (trial.row["yardstick_seconds"] for trial in (old, new))
    return math.log(after / before) if before and after else 0.0


def _spread_within_groups(values: list[float]) -> float:
    """Rousseeuw and Croux's Qn, which stays small when a fault has moved half of the values."""
    gaps = sorted(abs(a - b) for a, b in combinations(values, 2))
    return 2.22 * gaps[math.comb(len(values) // 2 + 1, 2) - 1]


def _log(trial: StoredTrial, measure: Measure) -> float:
    return math.log(max(trial.numbers[measure.column], 1e-9))


def _speed_error(trial: StoredTrial) -> float:
    return trial.numbers["tokens_per_second_error"] / trial.numbers["tokens_per_second"]


def broken(old: StoredStudy, new: StoredStudy) -> list[StoredTrial]:
    """Configurations that used to complete, and that now crash, diverge or outgrow the limit."""
    limit = new.manifest.memory_limit_bytes
    # On a GPU the limit binds reserved memory, so a peak just under it may or may not fit.
    fitted = {
        cost_key(it.config)
        for it in old.trials
        if it.numbers and it.numbers[MEMORY.column] <= limit * 0.98
    }
    still = {cost_key(it.config) for it in new.trials if it.numbers}
    faults = ("oom", "predicted_oom", "failed")
    converged = {loss_key(it.config) for it in old.trials if it.numbers}
    return [
        it
        for it in new.trials
        if (it.state in faults and cost_key(it.config) in fitted - still)
        or (it.reason.startswith("diverged") and loss_key(it.config) in converged)
    ]


def circumstances(old: StoredStudy, new: StoredStudy) -> Iterator[str]:
    before, after = _facts(old), _facts(new)
    if not scored_differently(old, new):
        del before["held-out rows"], after["held-out rows"]
    for name in before | after:
        if before.get(name) != after.get(name):
            yield f"{name}: {before.get(name, 'absent')} -> {after.get(name, 'absent')}"


def _facts(study: StoredStudy) -> dict[str, Any]:
    manifest = study.manifest
    facts = {"device": manifest.device["name"], **manifest.versions, "seed": manifest.space["seed"]}
    facts["memory_limit"] = manifest.space["device"].get("memory_limit", "what was free")
    facts |= {key: manifest.space["budget"][key] for key in ("train_examples", "eval_examples")}
    facts |= manifest.data_settings
    facts["held-out rows"] = f"chosen by a hash of the {manifest.split}"
    for knob, written in manifest.space["space"].items():
        if written == "auto":
            used = {getattr(trial.config, knob) for trial in study.trials}
            facts[f"{knob} auto"] = ", ".join(sorted(used))
    for name, model in manifest.models.items():
        data = model["data"]
        facts[f"model {name}"] = (model["revision"] or "")[:12]
        facts[f"data for {name}"] = f"{data['train_examples']:,} rows, digest {data['digest'][:8]}"
    return facts
