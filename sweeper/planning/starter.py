"""`sweeper init`: a first space, from the device, the model and the data."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from sweeper.core.errors import NoResultError
from sweeper.core.files import Json
from sweeper.core.knobs import KNOBS
from sweeper.core.lengths import trial_share
from sweeper.core.units import format_size
from sweeper.data.shapes import Shape
from sweeper.data.survey import Survey
from sweeper.devices.device import Device
from sweeper.planning.importing import Imported
from sweeper.planning.plan import Entry, Plan
from sweeper.spec.load import spec_from_dict
from sweeper.workers.messages import Ask, DescribeDevice, ExamineModel, ReadShape, SurveyData

_LONGEST = 4096
_BATCHES = (1, 2, 4, 8, 16)
_RATES, _PAIR_RATES = "low: 1e-4, high: 2e-3", "low: 5e-6, high: 3e-4"
_FEWEST_TRIALS = 6


@dataclass(frozen=True)
class _Findings:
    """The space so far, and what its comments will tell."""

    written: Json
    device: Device
    survey: Survey
    smallest: Entry


def starter_space(model: str, data: Json, folder: Path, ask: Ask, imported: Imported) -> str:
    """Paths are given from the working folder, and are written from `folder`."""
    found = _look(model, data, ask, imported)
    written, survey = found.written, found.survey
    spec = spec_from_dict(written)
    for key in ("train", "eval"):
        if isinstance(sources := getattr(spec.data, key), tuple):
            paths = [_relative(entry.source, folder) for entry in sources]
            written["data"][key] = paths if len(paths) > 1 else paths[0]
    if (template := data.get("chat_template")) != spec.data.chat_template:  # a file's name
        written["data"]["chat_template"] = _relative(
            Path(str(template)).expanduser().resolve(), folder
        )
    location = spec.model[0].location
    templates = Environment(
        loader=PackageLoader(__package__, "."), undefined=StrictUndefined, trim_blocks=True
    )
    # JSON is YAML too, and quotes whatever needs it.
    templates.filters["yaml"] = lambda value: json.dumps(value, ensure_ascii=False)
    templates.filters["words"] = lambda values: f"[{', '.join(map(str, values))}]"
    return (
        templates.get_template("starter.yaml.jinja").render(
            **written
            | {
                "model": _relative(Path(location), folder)
                if Path(location).is_absolute()
                else model
            },
            top={
                key: _relative(Path(value).resolve(), folder)
                if key == "adapter" and Path(value).exists()
                else value
                for key, value in imported.top.items()
            },
            left_out=[" ".join(text.split()) for text in imported.left_out],
            rates=_PAIR_RATES if written["goal"]["metric"] == "preference_accuracy" else _RATES,
            device=found.device,
            free=format_size(found.device.free_bytes),
            smallest=format_size(found.smallest.prediction.total_bytes),
            median=survey.length_at(0.5),
            longest=survey.length_at(1),
            cut=sum(rows for tokens, rows in survey.lengths.items() if tokens > spec.data.limit),
        )
        + "\n"
    )


def _look(model: str, data: Json, ask: Ask, imported: Imported) -> _Findings:
    written: Json = {"model": model, "data": dict(data)} | imported.top
    spec, device = spec_from_dict(written), ask(DescribeDevice())
    facts = ask(ExamineModel(source := spec.sources[0]))
    most = min(_LONGEST, facts.max_positions or _LONGEST)
    (shape, *_), has_template = ask(ReadShape(spec.tokenization(source)))
    if not {"chat", "prompt_template"} & set(data):
        written["data"] |= _prompting(shape, has_template or "chat_template" in data)
    written["data"].setdefault("max_length", most)
    survey = ask(SurveyData(spec_from_dict(written).tokenization(source, read_weights=False)))
    # Every row if that costs little. A few very long ones would set every trial's peak.
    length = min(survey.length_at(1), 2 * survey.length_at(0.99))
    written["data"]["max_length"] = min(most, 64 * math.ceil(length / 64))
    rows = survey.summary.train_examples + survey.summary.eval_examples
    if "eval_split" not in data:
        written["data"]["eval"] = 0.2 if rows < 200 else 0.1 if rows < 1000 else 0.05
    # What the user gave stands, with numbers and flags as such.
    settled = spec.data.model_dump(include={"max_length", "chat"} & set(data))
    written["data"] |= data | settled

    quick, baseline = device.accelerator, imported.baseline
    step = baseline.get("effective_batch_size", 16 if quick else 8)
    # A small file leaves trials little shorter than the goal, so it needs more whole trainings.
    share = trial_share(survey.summary.train_examples * imported.epochs / step)
    written["goal"] = {
        "epochs": KNOBS["epochs"].check(imported.epochs),
        "metric": "preference_accuracy" if shape.rejected else "eval_loss",
    }
    written["budget"] = dict(
        full_trainings=min(_FEWEST_TRIALS, max(2, math.ceil(_FEWEST_TRIALS * share) + 1)),
        eval_examples=256 if quick else 64,
    )
    written["space"] = dict(
        batch_size=[size for size in _BATCHES if size <= step],
        effective_batch_size=step,
        lora_rank=[8, 16, 32, 64],
        quantization=["none", "nf4"],
        checkpointing=[False, True] if facts.can_checkpoint else [False],
    )
    written["baseline"] = baseline
    return _Findings(written, device, survey, _narrow(written, ask))


def _narrow(written: Json, ask: Ask) -> Entry:
    """Keep the batch sizes and the kinds of base that can fit. Returns the smallest trial."""
    space = written["space"]
    lightest = space | {"lora_rank": min(space["lora_rank"])}
    lightest["checkpointing"] = space["checkpointing"][-1]
    plan = Plan(spec_from_dict(written | {"space": lightest}), ask)
    entries = sorted(map(plan.entry, plan.configs), key=lambda entry: entry.prediction.total_bytes)
    if not (fitting := [entry for entry in entries if entry.fits]):
        raise NoResultError(
            f"Even in NF4 this model needs {format_size(entries[0].prediction.total_bytes)} on "
            f"these rows, and {plan.device.name} has {format_size(plan.limit_bytes)} free. "
            "Choose a smaller model."
        )
    if not plan.device.accelerator:  # where NF4 is only slower
        fitting = [entry for entry in fitting if entry.config.quantization == "none"] or fitting
    for knob in ("batch_size", "quantization"):
        space[knob] = [
            v for v in space[knob] if any(getattr(entry.config, knob) == v for entry in fitting)
        ]
    return fitting[0]


def _prompting(shape: Shape, has_chat_template: bool) -> Json:
    """Without a separator, the completion would run straight on from the prompt."""
    if (
        shape.kind in ("text", "messages")
        or not shape.given
        or shape.given[0].startswith("conversation")
    ):
        return {}
    if has_chat_template:
        return {"chat": True}
    if shape.kind in ("alpaca", "preference"):
        return {}
    (prompt,), completion = shape.given, shape.trained
    if set(prompt) & set("{}:!") or set(completion) & set("{}"):  # A template cannot name these.
        return {}
    text = f"{prompt.capitalize()}: {{{prompt}}}\n{completion.capitalize()}:\n"
    return {"completion": completion, "prompt_template": text}


def _relative(source: Path | str, folder: Path) -> str:
    if isinstance(source, Path) and source.is_relative_to(folder.resolve()):
        return source.relative_to(folder.resolve()).as_posix()
    return str(source)
