"""A study's trials at one moment, and what follows from them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress

import numpy as np

from sweeper.core.files import Json
from sweeper.core.knobs import TrialConfig
from sweeper.core.measures import SCORE, Measure
from sweeper.core.outcomes import Completed, Interrupted
from sweeper.core.sharing import Key, cost_key, loss_key, setting
from sweeper.spec.domains import STANDING_IN, Choice, Domain, ends, searched
from sweeper.study.manifest import Manifest
from sweeper.study.trial import Trial


class Study:
    """`trials` are the short ones, and `finalists` those that train a short one for longer."""

    def __init__(self, manifest: Manifest, trials: Iterable[Trial]) -> None:
        in_order = sorted(trials, key=lambda trial: trial.number)
        in_order = [_under_todays_scorer(trial, manifest) for trial in in_order]
        self.manifest = manifest
        self.domains = manifest.domains
        self.searched = searched(self.domains)
        self.running = [trial for trial in in_order if trial.state == "running"]
        # By `cost_key`, the trial that timed it with the least error.
        self.costs: dict[Key, Trial] = {}
        timed = (t for t in in_order if t.is_complete and t.result.speed_from_trial is None)
        for trial in sorted(timed, key=lambda trial: trial.result.relative_error):
            self.costs.setdefault(cost_key(trial.config), trial)
        self.ended = [self._at_best_speed(trial) for trial in in_order if trial.state != "running"]
        self.trials = [trial for trial in self.ended if trial.parent is None]
        longer = (trial for trial in self.ended if trial.parent is not None)
        self.finalists = [trial for trial in longer if trial.state != "interrupted"]
        self.complete = [trial for trial in self.trials if trial.is_complete]
        self.trainings = [trial for trial in self.ended if trial.has_trained]

    def _at_best_speed(self, trial: Trial) -> Trial:
        """One configuration has one speed, or noise would put its trials on the frontier."""
        source = self.costs.get(cost_key(trial.config))
        if not trial.is_complete or not source or source is trial:
            return trial
        return replace(
            trial, outcome=replace(trial.result, **vars(source.result.cost(source.number)))
        )

    @cached_property
    def losses(self) -> dict[Key, Trial]:
        """By `loss_key`, the short trial that measured it."""
        return {loss_key(t.config): t for t in reversed(self.complete) if t.has_trained}

    @cached_property
    def frontier(self) -> list[Trial]:
        """The short trials that no other beats in every objective."""
        results = [trial.result for trial in self.complete]
        return list(compress(self.complete, undominated(results, self.manifest.objectives)))

    @cached_property
    def frontier_numbers(self) -> set[int]:
        return {trial.number for trial in self.frontier}

    @cached_property
    def varied(self) -> dict[str, Domain]:
        """The searched knobs, and those in which a baseline or an earlier space differs."""
        configs = [trial.config for trial in self.trials]
        configs += [baseline] if (baseline := self.manifest.baseline_config) else []
        rows = [config.values() for config in configs]
        varied = {}
        for name, domain in self.domains.items():
            taken = dict.fromkeys(row[name] for row in rows if row[name] is not None)
            if name in self.searched:
                varied[name] = domain
            elif len(taken) > 1 and ends(domain) not in STANDING_IN:
                varied[name] = Choice(tuple(value for value in taken if value is not None))
        return varied

    @property
    def baseline(self) -> Trial | None:
        """The latest trial of today's settings."""
        own = (t for t in reversed(self.trials) if t.config == self.manifest.baseline_config)
        return next(own, None)

    def longest(self, config: TrialConfig) -> Trial | None:
        """The longest training of those settings that ended well."""
        return self._longest.get(setting(config))

    @cached_property
    def _longest(self) -> dict[Key, Trial]:
        by_length = sorted(self.trainings, key=lambda trial: trial.fraction)
        return {setting(trial.config): trial for trial in by_length if trial.is_complete}

    def short_trial_of(self, trial: Trial) -> int:
        """For a longer training, the one with its very batch size too, if there is one."""
        same = (each.number for each in self.complete if each.config == trial.config)
        return trial.number if trial.parent is None else next(same, trial.parent)

    def untrained(self, trial: Trial) -> Json:
        """The metrics of the base as that trial stores it. Empty if they were not measured."""
        own = self.manifest.baselines.get(trial.config.model, {})
        if own.get("quantization", "none") == trial.config.quantization:
            return own
        return trial.result.untrained if trial.is_complete else {}

    def test_scores(self, config: TrialConfig) -> Json | None:
        """Of the full-length training of those settings, if it has been the pick."""
        longest = self.longest(config)
        return self.manifest.tested.get(str(longest.number)) if longest else None

    def examples_seen(self, trial: Trial) -> int:
        """If it ran to its end."""
        return self.manifest.size(trial.config, trial.fraction)[1]

    def work(self, config: TrialConfig, fraction: float) -> float:
        """In trainings of the goal's length, which is the longest if epochs are searched.

        What was spent on an earlier goal, of other epochs, does not count.
        """
        if not self.domains["epochs"].holds(config.epochs):
            return 0
        return fraction * config.epochs / float(max(ends(self.domains["epochs"])))

    @property
    def work_done(self) -> float:
        return sum(self.work(trial.config, trial.fraction) for trial in self.trainings)

    @property
    def trial_work(self) -> float:
        """Of all but one training of the goal's whole length."""
        works = (
            self.work(t.config, 1) for t in self.trainings if t.fraction == 1 and t.is_complete
        )
        return self.work_done - max(works, default=0)

    @property
    def seconds(self) -> float:
        """By the clock. A run that was killed has recorded only its trials' own."""
        spans = sorted((trial.started, trial.started + trial.seconds) for trial in self.ended)
        total = reached = 0.0
        for start, end in spans:
            total += max(0, end - max(start, reached))
            reached = max(reached, end)
        return max(self.manifest.seconds, total)

    @property
    def first_guess(self) -> Trial | None:
        """The first trial that fitted, apart from the user's own baseline."""
        own = (trial for trial in self.complete if trial.config != self.manifest.baseline_config)
        return next(own, None)

    @property
    def budget(self) -> tuple[float, float, str]:
        """What is spent, what may be, and the unit."""
        allowed = self.manifest.space["budget"]
        if self.manifest.ends_by_itself:  # as far as is known: the goal's training is yet to come
            has_full = any(trial.fraction == 1 for trial in self.trainings)
            return self.work_done, self.work_done + (not has_full), "full trainings"
        if self.manifest.goal:
            return self.work_done, allowed["full_trainings"], "full trainings"
        return sum(trial.uses_budget for trial in self.trials), allowed["trials"], "trials"

    def training_seconds(self, trial: Trial) -> float:
        config = trial.config
        data = self.manifest.data(config)
        tokens: float = data["tokens"]
        if share := config.retain_share:
            row_tokens = self.manifest.models[config.model]["general"]["mixed_row_tokens"]
            tokens += row_tokens * data["train_examples"] * share / (1 - share)
        return config.epochs * tokens / trial.result.tokens_per_second

    def expected_seconds(self, trial: Trial) -> float:
        """The training's time, lengthened by as much as the full-length ones outran their own."""
        full = [each for each in self.finalists if each.is_complete and each.fraction == 1]
        overrun = min((each.seconds / self.training_seconds(each) for each in full), default=1)
        return self.training_seconds(trial) * max(1, overrun)


def _under_todays_scorer(trial: Trial, manifest: Manifest) -> Trial:
    if trial.number in manifest.to_score_again:
        return replace(
            trial, outcome=Interrupted("its scorer has changed, and its weights are kept")
        )
    if not trial.is_complete or trial.number >= manifest.scored_from:
        return trial
    metrics = {name: value for name, value in trial.result.metrics.items() if name != SCORE.name}
    return replace(trial, outcome=replace(trial.result, metrics=metrics, example_scores=[]))


def undominated(results: Sequence[Completed], objectives: Sequence[Measure]) -> list[bool]:
    points = np.array([[each.badness(result) for each in objectives] for result in results])
    kept = np.ones(len(points), dtype=bool)
    for index, point in enumerate(points):
        if kept[index]:  # Whatever a beaten point beats, its conqueror beats too.
            kept &= ~((point <= points).all(1) & (point < points).any(1))
    return list(kept.tolist())
