"""Configurations and results in a few words."""

from collections.abc import Iterable

from sweeper.knobs import TrialConfig, label
from sweeper.record import Record
from sweeper.trial import Completed
from sweeper.units import format_size

_SHORT = {
    "batch_size": "batch",
    "effective_batch_size": "step",
    "learning_rate": "lr",
    "quantization": "quant",
    "checkpointing": "ckpt",
}


def short_name(knob: str) -> str:
    return _SHORT.get(knob, knob.removeprefix("lora_"))


def short_value(value: object) -> str:
    return "-" if value is None else f"{value:.3g}" if isinstance(value, float) else label(value)


def describe(config: TrialConfig, knobs: Iterable[str]) -> str:
    values = config.values()
    return " ".join(
        f"{short_name(knob)}={short_value(values[knob])}"
        for knob in knobs
        if values[knob] is not None
    )


def result(record: Record) -> str:
    outcome = record.outcome
    if not isinstance(outcome, Completed):
        return str(record.reason) if record.state == "oom" else f"{record.state}: {record.reason}"
    memory = format_size(outcome.peak_memory_bytes)
    shared = "" if outcome.loss_from_trial is None else f" (from #{outcome.loss_from_trial})"
    return f"{speed(outcome)} tokens/s, {memory}, loss {outcome.eval_loss:.4f}{shared}"


def speed(outcome: Completed) -> str:
    digits = int(outcome.tokens_per_second < 100)
    return (
        f"{outcome.tokens_per_second:,.{digits}f} +/- {outcome.tokens_per_second_error:,.{digits}f}"
    )
