"""What the goal's training would end at, for any settings, from a study's shorter trainings."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np

from sweeper.core.knobs import TrialConfig
from sweeper.core.measures import SCORE, Measure
from sweeper.core.sharing import Key, setting
from sweeper.study import prior
from sweeper.study.loss_model import Array, LossModel, Observation
from sweeper.study.study import Study
from sweeper.study.trial import Trial

_INTERVAL = 1.28  # standard deviations to each side, which hold 8 outcomes in 10
# The standard deviation of an extrapolation of the log loss: this share of it, and this much for
# each e-fold of the length. These three are fitted to the development tasks of `benchmarks/goal`.
_TREND_DEVIATION = 0.45
_LENGTH_DEVIATION = 0.015
_UNTRAINED_LENGTH = 1 / 10  # of a trial's. With one length only, the trend starts from there.
# Gaps above a length's best log loss count in full up to about this many median gaps, or this
# much if that is more. Beyond it they count only by their logarithm.
_USUAL_MEDIANS, _USUAL_GAP = 3, 0.3
_CLEARLY = 2  # standard errors by which a task's metric must differ to overrule the loss
_LEAST = {"preference_error": 0.005}  # A few held-out pairs that are all right prove no less.
_MOST_SEEN = 150  # trainings, the longest and latest. Fitting takes the cube of their number.
_REVEALED = 0.7  # of the doubt about a setting's final loss, by one short trial
_LEAST_FALL = 0.05  # in log loss. A trial that gains less may only have had a poor rate.
_NEAREST = 4  # trainings, the lowest in loss, from which a metric is related to the loss


@dataclass(frozen=True)
class Estimate:
    """A number at the end of the goal's training."""

    measure: Measure
    value: float
    low: float
    high: float
    is_measured: bool = False  # The search has run that very training. The ends are then 95%.


class Forecast:
    """It is made anew from each state of a study."""

    def __init__(self, study: Study) -> None:
        self._study, self._loss = study, study.manifest.loss
        self._by_length: dict[float, dict[Key, Trial]] = defaultdict(dict)
        for training in sorted(study.trainings, key=lambda each: each.fraction):
            self._by_length[training.fraction][setting(training.config)] = training
        self.diverged = {setting(each.config) for each in study.trainings if each.has_diverged}

    @cached_property
    def model(self) -> LossModel:
        domains = self._study.domains | self._study.varied
        seen = [found for share in self._by_length for found in self._observations(share)]
        return LossModel(domains, seen[-_MOST_SEEN:], self.prior_rate, self._gap_size())

    def prior_rate(self, config: TrialConfig) -> float | None:
        """None without a goal, or for a model whose width is not on record."""
        manifest = self._study.manifest
        if not (manifest.goal and (width := manifest.models[config.model].get("width"))):
            return None
        return prior.best_rate(config, width, manifest.data(config)["train_examples"])

    def likely_gains(self, configs: Sequence[TrialConfig], best: TrialConfig) -> Array:
        """The expected improvement on `best` (Jones et al., 1998), as a share of the final loss."""
        gaps, covariance = self.model.gaps([best, *configs])
        variances = covariance[0, 0] + covariance.diagonal() - 2 * covariance[0]
        deviations = _REVEALED * np.sqrt(variances.clip(1e-12))[1:]
        scores = (gaps[0] - gaps[1:]) / deviations
        normal = NormalDist()
        return deviations * np.array([z * normal.cdf(z) + normal.pdf(z) for z in scores])

    def _gap_size(self) -> float | None:
        manifest = self._study.manifest
        if not (manifest.goal and self._anchors):
            return None
        model = self._anchors[0].config.model
        untrained = manifest.baselines.get(model, {}).get(self._loss.name)
        if not (untrained and (width := manifest.models[model].get("width"))):
            return None
        fall = abs(math.log(untrained) - self._log_loss(self._anchors[0]))
        return prior.gap_size(max(fall, _LEAST_FALL), width)

    def log_losses(self, configs: Sequence[TrialConfig]) -> tuple[Array, Array]:
        """At the goal's length, and the standard deviation of each, less what all share."""
        if not self._anchors:
            gaps, covariance = self.model.gaps(configs)
            return gaps, np.sqrt(covariance.diagonal())
        anchor = self._anchors[-1]
        gaps, covariance = self.model.gaps([anchor.config, *configs])
        variances = covariance[0, 0] + covariance.diagonal() - 2 * covariance[0]
        means = (self._log_loss(anchor) + self._trend + gaps - gaps[0])[1:]
        deviations = np.sqrt(variances.clip(0))[1:]
        for place, config in enumerate(configs):
            if (own := self._study.longest(config)) and own.fraction == 1:
                means[place], deviations[place] = self._log_loss(own), 0
        return means, deviations

    def estimate(self, config: TrialConfig) -> Estimate:
        """Of the goal's metric, or of the loss while too few trainings have that metric."""
        metric, own = self._study.manifest.metric, self._study.longest(config)
        if own and own.fraction == 1 and metric.get(own.result) is not None:
            value = metric.of(own.result)
            low, high = own.result.intervals.get(metric.name, (value, value))
            return Estimate(metric, value, low, high, is_measured=True)
        (mean,), (deviation,) = self.log_losses([config])
        left = -math.log(self._anchors[-1].fraction)
        deviation = math.hypot(deviation, _TREND_DEVIATION * self._trend, _LENGTH_DEVIATION * left)
        losses = mean + _INTERVAL * deviation * np.array([0, -1, 1])
        found = None if metric is self._loss else self._in_metric(metric, losses)
        return found or Estimate(self._loss, *np.exp(losses).tolist())

    def clearly_better(self, config: TrialConfig, other: TrialConfig) -> bool:
        """By the goal's own metric, if that can tell them apart."""
        if not (pair := self.longest_of_both(config, other)):
            return False
        gain, error = paired(*(each.result.example_scores for each in pair))
        return gain > _CLEARLY * error

    def noise(self, config: TrialConfig, other: TrialConfig) -> float:
        """The standard error of the gap in log loss that other held-out rows would give."""
        if not (pair := self.longest_of_both(config, other)):
            return 0
        _, error = paired(nats := pair[0].result.example_nats, pair[1].result.example_nats)
        return error * len(nats) / sum(nats) if sum(nats) else 0

    def measured_gap(self, config: TrialConfig, other: TrialConfig) -> float:
        """In log loss, after the longest training that both have had."""
        if not (pair := self.longest_of_both(config, other)):
            return math.inf
        return self._log_loss(pair[0]) - self._log_loss(pair[1])

    def longest_of_both(self, *configs: TrialConfig) -> list[Trial]:
        for at in reversed(self._by_length.values()):
            found = [at.get(setting(config)) for config in configs]
            results = [each for each in found if each and each.is_complete]
            if len(results) == len(configs):
                return results
        return []

    def _log_loss(self, training: Trial) -> float:
        return math.log(max(self._loss.of(training.result), _LEAST.get(self._loss.name, 1e-6)))

    def _observations(self, share: float) -> list[Observation]:
        """A wild or diverged loss is cut down to size, or it would bend the whole model."""
        trainings = self._by_length[share].values()
        losses = [self._log_loss(each) for each in trainings if each.is_complete]
        if not losses:
            return []
        best = min(losses)
        usual = max(_USUAL_GAP, _USUAL_MEDIANS * (float(np.median(losses)) - best))

        def clipped(training: Trial) -> float:
            loss = self._log_loss(training) if training.is_complete else max(losses) + usual
            return best + usual * math.asinh((loss - best) / usual)

        return [Observation(each.config, share, clipped(each)) for each in trainings]

    @cached_property
    def _anchors(self) -> list[Trial]:
        """The best training of each length, the shortest first."""
        lengths = ([t for t in at.values() if t.is_complete] for at in self._by_length.values())
        return [min(trainings, key=self._log_loss) for trainings in lengths if trainings]

    @cached_property
    def _trend(self) -> float:
        """How far the log loss moves from the longest length to the goal's, as a power law."""
        last = self._anchors[-1]
        length = math.log(last.fraction)
        if len(self._anchors) > 1:
            before = self._anchors[-2]
            earlier, earlier_length = self._log_loss(before), math.log(before.fraction)
        elif untrained := self._study.manifest.baselines.get(last.config.model):
            earlier = math.log(max(untrained[self._loss.name], 1e-6))
            earlier_length = length + math.log(_UNTRAINED_LENGTH)
        else:
            return 0
        return -length * (self._log_loss(last) - earlier) / (length - earlier_length)

    def _in_metric(self, metric: Measure, log_losses: Array) -> Estimate | None:
        """By the line that relates the metric to the log loss in the best trainings so far."""
        complete = (each for each in self._study.trainings if each.is_complete)
        scored = [each for each in complete if metric.get(each.result) is not None]
        nearest = sorted(scored, key=self._log_loss)[:_NEAREST]
        xs = np.array([self._log_loss(each) for each in nearest])
        ys = np.array([metric.of(each.result) for each in nearest])
        if len(set(xs)) < 2:
            return None
        slope = min(0.0, np.polyfit(xs, ys, 1)[0])
        value, high, low = ys[0] + slope * (log_losses - xs[0])
        scores = nearest[0].result.example_scores
        _, sampling = paired(scores, [0] * len(scores))
        margin = math.hypot((high - low) / 2, _INTERVAL * max(sampling, np.std(ys - slope * xs)))
        found = np.array([value, value - margin, value + margin])
        return Estimate(metric, *(found if metric is SCORE else found.clip(0, 1)).tolist())


def paired(these: Sequence[float], those: Sequence[float]) -> tuple[float, float]:
    """The mean difference over the held-out examples, and its standard error."""
    if len(these) != len(those) or len(these) < 2:
        return 0, 0
    differences = np.subtract(these, those)
    return float(differences.mean()), float(differences.std(ddof=1) / math.sqrt(len(these)))
