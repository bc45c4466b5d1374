"""The manual's table of knobs. `python -m sweeper.spec.knob_table` prints it."""

from sweeper.core.knob import Affects, Knob, label
from sweeper.core.knobs import KNOBS, SPACE_KNOBS

_CHANGES = {Affects.LOSS: "loss", Affects.COST: "speed, memory", Affects.BOTH: "all three"}


def knob_table() -> str:
    rows = [["knob", "meaning", "values", "default", "changes"], ["---"] * 5]
    for name in SPACE_KNOBS:
        knob = KNOBS[name]
        default = f"`{label(knob.default)}`"
        rows.append([f"`{name}`", knob.help, _values(knob), default, _CHANGES[knob.affects]])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _values(knob: Knob) -> str:
    values = [f"`{label(word)}`" for word in knob.words]
    if knob.number:
        values.insert(0, "a whole number" if knob.number is int else "a number")
        values[0] += " below 1" if knob.below == 1 else ""
    if knob.free_text:
        values.append("names with commas")
    return ", ".join(values)


if __name__ == "__main__":
    print(knob_table(), end="")
