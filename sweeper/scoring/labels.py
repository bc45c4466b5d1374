"""How well generated answers serve as labels: macro F1, and the commonest confusions."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import itemgetter

import numpy as np

from sweeper.core.files import Json
from sweeper.core.intervals import NORMAL_QUANTILE, Interval
from sweeper.core.measures import MACRO_F1

_RESAMPLES = 400
_CONFUSIONS = 5


def label_scores(answers: Iterable[tuple[int, str, str]], labels: Sequence[str]) -> Json:
    """`answers` are as `Sheet.answers` gives them.

    An answer that is no label is a miss for the expected one. Each resample takes each group a
    Poisson number of times, so that one pass over the rows serves all of them.
    """
    known = set(labels)
    rng = np.random.default_rng(0)
    hits: dict[str, np.ndarray] = {}
    mentions: dict[str, np.ndarray] = {}  # as the expected answer, and as the generated one
    confusions: Counter[tuple[str, str]] = Counter()
    for _, rows in groupby(answers, itemgetter(0)):
        weights = np.append(1, rng.poisson(1, _RESAMPLES))  # The first is the rows as they are.
        for _, expected, generated in rows:
            expected, generated = expected.strip(), generated.strip()
            is_right = generated == expected
            for label in (expected, generated) if is_right or generated in known else (expected,):
                mentions[label] = mentions.get(label, 0) + weights
                hits[label] = hits.get(label, 0) + weights * is_right
            if generated in known and not is_right:
                confusions[expected, generated] += 1
    mentioned = np.array(list(mentions.values()))
    each = np.array(list(hits.values())) / np.maximum(mentioned, 1)
    value, *resampled = each.sum(0) / np.maximum((mentioned > 0).sum(0), 1)
    found = Interval(float(value))
    if margin := NORMAL_QUANTILE * float(np.std(resampled)):
        found = Interval(found.value, max(0, found.value - margin), min(1, found.value + margin))
    commonest = [
        {"expected": expected, "generated": generated, "rows": count}
        for (expected, generated), count in confusions.most_common(_CONFUSIONS)
    ]
    return found.as_json(MACRO_F1.name) | {"confusions": commonest}
