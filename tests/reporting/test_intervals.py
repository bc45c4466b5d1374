"""Intervals hold the truth as often as they say, and only a clear difference is a gain."""

import numpy as np
import pytest
from scipy.stats import bootstrap

from sweeper.core.intervals import Ratio
from sweeper.core.measures import EVAL_LOSS, EXACT_MATCH
from sweeper.reporting.gains import gain_over_baseline
from sweeper.reporting.scores import gain
from sweeper.study.pick import Pick
from tests.search.made_up import search
from tests.search.test_goal import with_examples


@pytest.mark.parametrize(("groups", "size"), [(20, 1), (64, 1), (20, 8)])
def test_a_shares_interval_holds_however_alike_a_groups_rows_are(groups, size):
    rng = np.random.default_rng(0)
    held = 0
    for _ in range(1000):
        hits = rng.binomial(size, rng.beta(0.4, 0.1, groups))
        found = Ratio((hit, size) for hit in hits).interval(EXACT_MATCH)
        held += found.low <= 0.8 <= found.high
    assert 930 <= held <= 990


def test_a_losss_interval_is_that_of_resampling_the_groups():
    rng = np.random.default_rng(0)
    tokens = rng.integers(5, 200, 400)
    nats = tokens * rng.gamma(4, 0.5, 400)
    found = Ratio(zip(nats, tokens, strict=True)).interval(EVAL_LOSS)
    resampled = bootstrap((nats, tokens), lambda a, b: a.sum() / b.sum(), paired=True)
    assert (found.low, found.high) == pytest.approx(resampled.confidence_interval, rel=0.006)


def test_two_right_rows_prove_little():
    assert Ratio([(1, 1)] * 2).interval(EXACT_MATCH).low < 0.1
    for rows, verdict in ((3, "no clear change"), (30, "a gain")):
        change = Ratio([(1, 1)] * rows).difference(EXACT_MATCH)
        assert gain(change, EXACT_MATCH).startswith(verdict)


@pytest.mark.parametrize(("noise", "words"), [(0.001, "5.0% less loss"), (0.9, "no clearly diff")])
def test_a_gain_over_the_baseline_is_stated_only_beyond_its_interval(noise, words):
    def loss(config, share):
        return with_examples(1, 0) if config.lora_rank == 4 else with_examples(0.95, noise)

    baseline = {"lora_rank": 4, "batch_size": 1}
    space = {"lora_rank": [8], "batch_size": [8]}
    study = search(space, baseline=baseline, loss=loss, speed_error=0.3).snapshot()
    text = gain_over_baseline(study, Pick().of(study))
    assert f"has {words}" in text and "no clearly different speed" in text


@pytest.mark.parametrize("sign", [1, -1])
def test_a_share_changes_by_100_points_at_most(sign):
    change = Ratio([(sign, 1)] * 48).difference(EXACT_MATCH)
    assert -1 <= change.low < change.high <= 1 and change.excludes(0)
