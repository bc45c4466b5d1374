"""A final model's scores in words: each with its interval, and with the rows that it is of."""

import json

from sweeper.core.files import Json
from sweeper.core.intervals import Interval
from sweeper.core.measures import (
    EVAL_LOSS,
    EXACT_MATCH,
    MACRO_F1,
    MEASURES,
    NO_LABEL,
    PREFERENCE_ACCURACY,
    SCORE,
    Measure,
)

TOO_FEW_TO_TEST = "Too few held-out rows are left to test on. Name a file of others in data.test."
_ROWS = {
    "test": "test rows, which took part in no choice",
    "chosen": "rows that chose it, which flatter it",
    "trained": "rows that it was trained on, which say nothing of new ones",
    "file": "rows",
}


def goal_metric(scores: Json) -> Measure:
    return next((each for each in MEASURES if each.name == scores["metric"]), SCORE)


def rows_in_words(scores: Json) -> str:
    unmerged = ", for the adapter before it was merged" if scores.get("before_merging") else ""
    return f"{scores['rows']:,} {_ROWS[scores['rows_are']]}{unmerged}"


def score_text(scores: Json, measure: Measure) -> str:
    return Interval.named(scores, measure.name).text(measure.format)


def against_untrained(scores: Json, measure: Measure) -> str:
    change = Interval.named(scores, f"change_in_{measure.name}")
    return f"{measure.format(scores[f'untrained_{measure.name}'])}, so {gain(change, measure)}"


def gain(change: Interval, measure: Measure) -> str:
    """A paired difference. It is called a gain only if its interval excludes zero."""

    def signed(number: float) -> str:
        return f"{100 * number:+.1f}" if measure.is_share else f"{number:+.3g}"

    verdict = "no clear change"
    if change.excludes(0):
        verdict = "a gain" if change.value * measure.better > 0 else "worse"
    points = " points" if measure.is_share else ""
    return f"{verdict}: {signed(change.value)}{points} ({change.ends(signed)})"


def score_lines(scores: Json) -> dict[str, str]:
    """The goal's metric comes first."""
    has_labels = MACRO_F1.name in scores
    lead = goal_metric(scores)
    others = [EXACT_MATCH] if has_labels or scores[EXACT_MATCH.name] else []
    others += [PREFERENCE_ACCURACY, MACRO_F1, NO_LABEL, EVAL_LOSS]
    lines = {}
    for measure in (each for each in dict.fromkeys([lead, *others]) if each.name in scores):
        label = "accuracy (exact match)" if has_labels and measure is EXACT_MATCH else measure.label
        lines[label] = score_text(scores, measure)
        if measure is lead and f"untrained_{lead.name}" in scores:
            lines["untrained"] = against_untrained(scores, lead)
    if confusions := scores.get("confusions"):
        lines["confused most"] = "; ".join(map(_confusion, confusions[:3]))
    return lines


def print_scores(scores: Json, predictions: object) -> None:
    if scores["rows_are"] == "chosen":
        print(TOO_FEW_TO_TEST)
    print(f"On {rows_in_words(scores)}:")
    for label, text in score_lines(scores).items():
        print(f"  {label}: {text}")
    if difference := other_tokens(scores):
        print(difference)
    print(f"Mistakes: {predictions} has every row, the worst first.")


def other_tokens(scores: Json) -> str | None:
    if not (count := scores.get("rows_with_other_tokens")):
        return None
    return (
        f"llama.cpp splits {count:,} of the {scores['rows']:,} prompts into other tokens than were "
        f"trained. In the first, {scores['other_tokens']}."
    )


def _confusion(found: Json) -> str:
    expected, generated = (
        json.dumps(found[key], ensure_ascii=False) for key in ("expected", "generated")
    )
    return f"{expected} taken for {generated} ({found['rows']:,})"
