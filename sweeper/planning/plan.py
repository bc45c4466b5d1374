"""Predict the peak of every distinct memory configuration in a space."""

import math
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from sweeper.core.errors import InputError
from sweeper.core.files import Json
from sweeper.core.knob import label
from sweeper.core.knobs import LEANEST, TrialConfig
from sweeper.core.outcomes import Prediction
from sweeper.core.sharing import EXECUTION, FAMILY, TUNING, cost_key
from sweeper.core.units import format_size
from sweeper.data.example import Example
from sweeper.devices.device import Device
from sweeper.devices.kinds import AUTO, HOST, planned_gpu
from sweeper.spec.domains import Range, ends, landmarks
from sweeper.spec.rules import Rules
from sweeper.spec.schema import Spec
from sweeper.workers.messages import (
    Ask,
    DescribeDevice,
    ExamineModel,
    Predict,
    PrepareSample,
)

MEMORY_KNOBS = [*FAMILY, *EXECUTION]
_MOST_CONFIGURATIONS = 2000


@dataclass(frozen=True)
class Entry:
    """One memory configuration, and whether it fits."""

    config: TrialConfig
    prediction: Prediction
    fits: bool


class Plan:
    """A space's memory configurations, each of which is predicted when it is asked for."""

    def __init__(self, spec: Spec, ask: Ask) -> None:
        self.spec, self._ask, self.notes = spec, ask, list[str]()
        self.device, self.limit_bytes = _target(spec, ask(DescribeDevice()))
        models = {source.name: ask(ExamineModel(source)) for source in spec.sources}
        self._rules = Rules(self.device, models)
        self.notes += self._rules.review(spec.domains)
        self._rows = {pair: self._measure_rows(*pair) for pair in product(models, spec.templates)}
        self.longest = max(len(longest[0]) for longest, _ in self._rows.values())
        self.configs = self._enumerate()

    def entry(self, config: TrialConfig) -> Entry:
        source = self._rules.models[config.model].source
        rows = self._rows[config.model, config.prompt_template]
        prediction = self._ask(Predict(source, config, self.device, *rows))
        return Entry(config, prediction, prediction.total_bytes <= self.limit_bytes)

    def tunings(self) -> float:
        """How many ways the knobs that change only the loss can be set."""
        domains = [self.spec.domains[name] for name in TUNING]
        return math.prod(
            math.inf if isinstance(domain, Range) else len(domain.values) for domain in domains
        )

    def remedies(self, smallest: Entry) -> list[str]:
        """Values outside the space that would make its smallest configuration fit."""

        def attempt(changes: Json) -> Entry | None:
            config = self._rules.resolve(vars(smallest.config) | changes)
            return self.entry(config) if config else None

        def sentence(changes: Json, entry: Entry) -> str:
            values = " and ".join(f"{knob}: {label(value)}" for knob, value in changes.items())
            return f"{values} ({format_size(entry.prediction.total_bytes)})"

        singles = [({knob: value}, attempt({knob: value})) for knob, value in LEANEST.items()]
        if enough := [sentence(change, entry) for change, entry in singles if entry and entry.fits]:
            return enough
        changes: Json = {}
        best = smallest
        for knob, value in LEANEST.items():
            entry = attempt(changes | {knob: value})
            if entry and entry.prediction.total_bytes < 0.99 * best.prediction.total_bytes:
                changes, best = changes | {knob: value}, entry
                if entry.fits:
                    return [sentence(changes, entry)]
        return []

    def _measure_rows(self, model: str, template: str) -> tuple[list[Example], list[Example]]:
        """The longest rows to train on, and the held-out ones."""
        facts, length = self._rules.models[model], self.spec.data.max_length
        if self.spec.data.train and facts.has_tokenizer:
            tokenization = self.spec.tokenization(
                facts.source, read_weights=False, template=template
            )
            _, sample = self._ask(PrepareSample(tokenization, self.spec.sample_sizes()))
            return sample.longest, sample.eval
        if self.spec.data.train:
            self.notes.append(
                f"{model} has no tokenizer, so every row is taken as max_length long."
            )
        return [Example(np.zeros(length, np.int32), np.arange(length) > 0)], []

    def _enumerate(self) -> list[TrialConfig]:
        domains = self.spec.domains
        tuning = {name: ends(domains[name])[0] for name in TUNING}
        values = [landmarks(domains[name]) for name in MEMORY_KNOBS]
        if (count := math.prod(map(len, values))) > _MOST_CONFIGURATIONS:
            raise InputError(
                f"The space has {count:,} combinations of memory knobs, and a plan takes at most "
                f"{_MOST_CONFIGURATIONS:,}. Shorten some lists; `sweeper run` has no such limit."
            )
        points = (
            tuning | dict(zip(MEMORY_KNOBS, point, strict=True)) for point in product(*values)
        )
        configs = filter(None, map(self._rules.resolve, points))
        return list({cost_key(config): config for config in configs}.values())


def is_elsewhere(spec: Spec) -> bool:
    """Does the space describe its GPU fully, so that none need be here?"""
    return spec.device.type != HOST and spec.device.capability is not None


def _target(spec: Spec, here: Device) -> tuple[Device, int]:
    wanted = spec.device
    if not is_elsewhere(spec) and wanted.type in (AUTO, here.type):
        return here, wanted.memory_limit or here.free_bytes
    if not wanted.memory_limit:
        raise InputError("To plan for a GPU that is not here, set device.memory_limit.")
    # The trace runs here, so it can follow the Triton path only where Triton is installed.
    device = planned_gpu(wanted.memory_limit, wanted.capability)
    return replace(device, triton_fault=here.triton_fault), wanted.memory_limit
