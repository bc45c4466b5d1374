"""`sweeper data`, for people."""

import math

from rich.console import Console
from rich.text import Text

from sweeper.core.masking import printable
from sweeper.data.survey import SHARING_BATCH, Survey
from sweeper.spec.data import LONGEST_ROW

_SHOWN, _BARS, _BAR_WIDTH = 400, 10, 40


def print_survey(model: str, survey: Survey) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    summary, coloured = survey.summary, console.is_terminal and not console.no_color
    console.print(f"For {model}, training on {'; '.join(survey.shapes)}")
    console.print(f"Trained tokens are {'highlighted' if coloured else 'in [[double brackets]]'}.")
    for number, example in enumerate(survey.examples, start=1):
        for role, pieces in zip(
            (", chosen", ", rejected") if example[1:] else ("",), example, strict=True
        ):
            console.print(f"\nExample {number}{role}", style="bold")
            console.print(Text().join(_piece(*piece, coloured) for piece in pieces))
    spread = {"median": 0.5, "90%": 0.9, "99%": 0.99, "longest": 1}
    lengths = ", ".join(f"{name} {survey.length_at(share):,}" for name, share in spread.items())
    limit = "" if survey.max_length == LONGEST_ROW else f"; the limit is {survey.max_length:,}"
    console.print(f"\nTokens in a row: {lengths}{limit}", style="bold")
    for line in _histogram(survey.lengths, survey.max_length):
        console.print(line)
    console.print(
        f"\n{summary.train_examples:,} rows to train on, with {summary.tokens:,} tokens, "
        f"{summary.trained_tokens:,} of them trained. {summary.eval_examples:,} rows held out, "
        f"{summary.truncated:,} cut, {summary.dropped:,} dropped."
    )
    console.print(
        f"{survey.choosing_rows:,} rows choose the settings, and {survey.test_rows:,} others are "
        "kept to test the result."
    )
    if survey.grouped_by:
        console.print(
            f"The rows form {summary.groups:,} groups, by: {'; '.join(survey.grouped_by)}. "
            "A group is trained on or held out as a whole."
        )
    else:
        console.print("No rows were grouped, as none were found to belong together.")
    if survey.common_prefix > 1:
        console.print(f"Every row begins with the same {survey.common_prefix:,} tokens.")
    spared = f"{survey.shared_share:.0%} of the tokens"
    console.print(f"In batches of {SHARING_BATCH}, share_prefix spares {spared}.")


def _piece(text: str, trained: bool, coloured: bool) -> Text:
    if len(text) > _SHOWN:
        text = f"{text[: _SHOWN // 2]} … {text[-_SHOWN // 2 :]}"
    text = printable(text)
    if not trained:
        return Text(text)
    return Text(text, "black on green") if coloured else Text(f"[[{text}]]")


def _histogram(lengths: dict[int, int], max_length: int) -> list[str]:
    top = min(max(lengths), max_length)
    width = math.ceil(top / _BARS)
    edges = [(low, min(low + width - 1, top)) for low in range(1, top + 1, width)]
    bars = {
        f"{low:,} to {high:,}": sum(n for length, n in lengths.items() if low <= length <= high)
        for low, high in edges
    }
    if cut := sum(n for length, n in lengths.items() if length > max_length):
        bars["longer, so cut"] = cut
    scale = _BAR_WIDTH / max(bars.values())
    return [f"{name:>18} {'#' * math.ceil(n * scale)} {n:,}" for name, n in bars.items()]
