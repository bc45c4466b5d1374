"""How the loss depends on the settings and on the length of the training: a Gaussian process.

It models the logarithm of the loss. Each length has a level of its own, and a setting's gap from
that level is the sum of three parts:

- a quadratic in the logarithm of the learning rate, around the best rate of `prior.py`;
- a gain from a higher rank, a plain base and more epochs;
- a smooth function of all the knobs, which changes slowly with the length.

How large the gaps are, and whether they widen with the length, differs from task to task. So the
result is the average over several answers to those questions, each weighted by its likelihood.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

from sweeper.core.knobs import KNOBS, TrialConfig
from sweeper.core.sharing import SETTING
from sweeper.spec.domains import Domain, ends
from sweeper.study.prior import FULL_RATE_FACTOR

Array = NDArray[np.float64]

# The mean and the standard deviation of each term's weight, in units of the size of the gaps.
CURVATURE, TILT, LOW_RANK = (0.4, 0.2), (0.0, 0.8), (1.0, 1.0)
_QUANTIZED, _FEWER_EPOCHS = (0.2, 0.2), (0.5, 1.0)
# The best rate goes as a trial's length to this power. It is half of the prior's, since a trial of
# a dozen steps is also less stable.
_SHORT_RATE_POWER = -0.13
# The length scales of the smooth part: in the natural logarithm of these two knobs, in
# any other knob's whole range, and in the logarithm of the length.
_LENGTH_SCALES, _OTHER_SCALE, _LENGTH_SCALE = {"learning_rate": 1.2, "lora_rank": 3.0}, 1.0, 5.0
_SMOOTH, _NOISE = 0.7, 0.07  # their standard deviations, in units of the size of the gaps
_GAP_SIZES = np.geomspace(0.005, 1, 9)
_GAP_SIZE_SPREAD = 1.0  # around the prior's, in its natural logarithm
_WIDENINGS = (0.0, 0.25, 0.5)  # Gaps grow as the length to one of these powers.
_LEVEL_SPREAD = 3.0  # wide enough to say nothing


@dataclass(frozen=True)
class Observation:
    config: TrialConfig
    share: float  # of the goal's training
    log_loss: float


class LossModel:
    """Fitted as it is made."""

    def __init__(
        self,
        domains: Mapping[str, Domain],
        seen: Sequence[Observation],
        best_rate: Callable[[TrialConfig], float | None],
        gap_size: float | None,
    ) -> None:
        """The last two are the prior's. Without them the middle of the range is expected to win."""
        self._domains = {name: domains[name] for name in SETTING if len(ends(domains[name])) > 1}
        rates = [float(rate) for rate in ends(domains["learning_rate"]) if rate] or [1.0]
        self._middle_rate = math.sqrt(min(rates) * max(rates))
        self._best_rate = best_rate
        self._top_rank = int(max(ends(domains["lora_rank"])))
        self._most_epochs = float(max(ends(domains["epochs"])))
        self._configs = [each.config for each in seen]
        self._lengths = np.log([each.share for each in seen])
        losses = np.array([each.log_loss for each in seen])
        self._centre = float(losses.mean()) if seen else 0.0
        terms = self._terms(self._configs, self._lengths)
        gaps = self._covariance(self._configs, self._lengths, self._configs, self._lengths)
        gaps += _NOISE**2 * np.eye(len(seen))
        levels = _LEVEL_SPREAD**2 * np.equal.outer(self._lengths, self._lengths)

        self._fits, log_likelihoods = [], []
        for size, widening in product(_GAP_SIZES, _WIDENINGS):
            scale = size * np.exp(widening * self._lengths)
            covariance = levels + np.outer(scale, scale) * gaps
            residual = losses - self._centre - scale * (terms @ _weights()[0])
            inverse = np.linalg.inv(covariance)
            self._fits.append((size, widening, scale, inverse, inverse @ residual))
            misfit = residual @ inverse @ residual + np.linalg.slogdet(covariance)[1]
            surprise = math.log(size / gap_size) / _GAP_SIZE_SPREAD if gap_size else 0
            log_likelihoods.append(-(misfit + surprise**2) / 2)
        likelihoods = np.exp(np.array(log_likelihoods) - max(log_likelihoods))
        self._likelihoods = likelihoods / likelihoods.sum()

    def gaps(self, configs: Sequence[TrialConfig], share: float = 1) -> tuple[Array, Array]:
        """Each one's gap from the level of that length, and the covariance of those gaps."""
        lengths = np.full(len(configs), math.log(share))
        prior = self._terms(configs, lengths) @ _weights()[0]
        own = self._covariance(configs, lengths, configs, lengths)
        across = self._covariance(configs, lengths, self._configs, self._lengths)
        means, covariances = [], []
        for size, widening, scale, inverse, solved in self._fits:
            here = size * share**widening
            link = here * across * scale
            means.append(here * prior + link @ solved)
            covariances.append(here**2 * own - link @ inverse @ link.T)
        mean = np.average(means, axis=0, weights=self._likelihoods)
        spreads = [
            c + np.outer(m - mean, m - mean) for m, c in zip(means, covariances, strict=True)
        ]
        return mean, np.average(spreads, axis=0, weights=self._likelihoods)

    def _rates(self, configs: Sequence[TrialConfig]) -> Array:
        """The logarithm of each one's rate over the one that is expected to be best for it."""
        ratios = []
        for config in configs:
            is_scaled = "method" in self._domains and config.method == "full"
            middle = self._middle_rate / (FULL_RATE_FACTOR if is_scaled else 1)
            ratios.append(max(config.learning_rate, 1e-9) / (self._best_rate(config) or middle))
        return np.log(np.array(ratios, float))

    def _terms(self, configs: Sequence[TrialConfig], lengths: Array) -> Array:
        """Past the top of an open range of ranks, only evidence counts."""
        rates = self._rates(configs) - _SHORT_RATE_POWER * lengths
        rates *= "learning_rate" in self._domains
        ranks = [min(each.lora_rank, self._top_rank) for each in configs]
        low_rank = [(c.method != "full") * r**-0.5 for c, r in zip(configs, ranks, strict=True)]
        quantized = [each.quantization != "none" for each in configs]
        fewer_epochs = [math.log(self._most_epochs / each.epochs) for each in configs]
        return np.column_stack([rates**2, rates, low_rank, quantized, fewer_epochs])

    def _covariance(
        self, these: Sequence[TrialConfig], at: Array, those: Sequence[TrialConfig], to: Array
    ) -> Array:
        squared = np.subtract.outer(at, to) ** 2 / _LENGTH_SCALE**2
        for name in self._domains:
            squared += self._distances(name, these, those) ** 2
        shaped = (self._terms(these, at) * _weights()[1] ** 2) @ self._terms(those, to).T
        return shaped + _SMOOTH**2 * np.exp(-squared / 2)

    def _distances(
        self, name: str, these: Sequence[TrialConfig], those: Sequence[TrialConfig]
    ) -> Array:
        if name == "learning_rate":
            return np.subtract.outer(self._rates(these), self._rates(those)) / _LENGTH_SCALES[name]
        ours, theirs = ([getattr(each, name) for each in side] for side in (these, those))
        if name == "lora_alpha" and any(isinstance(v, str) for v in ends(self._domains[name])):
            # The space ties it to the rank, so the adapters' scale is what differs.
            ours, theirs = ([c.lora_alpha / c.lora_rank for c in side] for side in (these, those))
            return np.subtract.outer(np.log(ours), np.log(theirs))
        if name not in KNOBS or not KNOBS[name].number:
            differ = [[value != other for other in theirs] for value in ours]
            return np.array(differ, float).reshape(len(ours), len(theirs)) / _OTHER_SCALE
        values = np.array(ends(self._domains[name]), float)
        scale = np.log if KNOBS[name].positive else np.asarray
        length_scale = _LENGTH_SCALES.get(name) or _OTHER_SCALE * np.ptp(scale(values))
        return np.subtract.outer(scale(ours), scale(theirs)) / length_scale


def _weights() -> Array:
    return np.array([CURVATURE, TILT, LOW_RANK, _QUANTIZED, _FEWER_EPOCHS]).T
