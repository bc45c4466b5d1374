"""Configurations and results in a few words."""

import shlex
from collections.abc import Iterable

from sweeper.knobs import TrialConfig, label
from sweeper.record import Record
from sweeper.reporting.stored import StoredStudy, StoredTrial
from sweeper.search.sharing import loss_key
from sweeper.trial import Completed
from sweeper.units import format_duration, format_size

_SHORT = {
    "batch_size": "batch",
    "effective_batch_size": "step",
    "learning_rate": "lr",
    "quantization": "quant",
    "checkpointing": "ckpt",
}


def command(*arguments: object) -> str:
    """A sweeper command to paste into a shell."""
    return shlex.join(["sweeper", *map(str, arguments)])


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
    return _with_error(outcome.tokens_per_second, outcome.tokens_per_second_error)


def _with_error(speed: float, error: float) -> str:
    digits = int(speed < 100)
    return f"{speed:,.{digits}f} +/- {error:,.{digits}f}"


def settings(config: TrialConfig, knobs: Iterable[str]) -> dict[str, str]:
    values = config.values()
    return {knob: short_value(values[knob]) for knob in knobs if values[knob] is not None}


def stored_numbers(study: StoredStudy, trial: StoredTrial) -> dict[str, str]:
    numbers, loss = trial.numbers, study.manifest.loss_name
    pace = _with_error(numbers["tokens_per_second"], numbers["tokens_per_second_error"])
    lines = {
        "speed": f"{pace} tokens/s",
        "peak memory": format_size(numbers["peak_memory_bytes"]),
        loss.replace("_", " "): f"{numbers[loss]:.4f}",
    }
    if baseline := study.manifest.baselines.get(trial.config.model):
        lines["untrained"] = f"{baseline[loss]:.4f}"
    for finalist in study.finalists:
        if loss_key(finalist.config) == loss_key(trial.config):
            lines["as a finalist"] = (
                f"{finalist.numbers[loss]:.4f}" if finalist.numbers else finalist.state
            )
    return lines | {"one epoch": f"about {format_duration(study.epoch_seconds(trial))}"}
