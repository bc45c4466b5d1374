"""Everything that is settled before the first trial: the device, the models and the data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sweeper.data.example import Sample
from sweeper.errors import InputError
from sweeper.folder import Manifest, StudyFolder
from sweeper.knobs import TrialConfig
from sweeper.reporting.terminal import Terminal
from sweeper.search.identity import check_same_measurements, new_manifest
from sweeper.spec.rules import Rules
from sweeper.spec.schema import Spec
from sweeper.trial import Job
from sweeper.units import format_size
from sweeper.workers.messages import Describe, Prepare, Request


@dataclass(frozen=True)
class Setup:
    spec: Spec
    rules: Rules
    samples: dict[str, Sample]
    manifest: Manifest

    def job(self, config: TrialConfig) -> Job:
        source, limit = self.rules.models[config.model].source, self.manifest.memory_limit_bytes
        sample, examples = self.samples[config.model], self.spec.budget.train_examples
        return Job(config, source, sample, examples, self.spec.seed, limit)


def set_up(
    spec: Spec, folder: StudyFolder, ask: Callable[[Request], Any], terminal: Terminal
) -> Setup:
    device, limit = ask(Describe()), spec.device.memory_limit
    if limit and limit > device.total_bytes:
        raise InputError(
            f"device.memory_limit is {format_size(limit)}, but {device.name} has only "
            f"{format_size(device.total_bytes)}. Lower it, or remove it to use what is free."
        )
    models, samples = {}, {}
    for source in spec.sources:
        terminal.status(f"Tokenizing the data for {source.name}")
        models[source.name], samples[source.name] = ask(Prepare(spec, source))
    rules = Rules(device, models)
    notes = rules.review(spec.domains)

    manifest = new_manifest(spec, rules, samples)
    if old := folder.read_manifest():
        check_same_measurements(old, manifest, folder.path)
        manifest = old
    terminal.say(f"Device: {device.name}, limit {format_size(manifest.memory_limit_bytes)}")
    for name, sample in samples.items():
        summary = sample.summary
        terminal.say(
            f"Data for {name}: {summary.train_examples:,} rows to train on "
            f"({summary.tokens:,} tokens), {summary.eval_examples:,} held out"
        )
        if summary.truncated:
            notes.append(f"{summary.truncated:,} rows lose their end to data.max_length.")
        if summary.dropped:
            notes.append(
                f"{summary.dropped:,} rows are dropped: their completion is empty, or their "
                "prompt fills data.max_length."
            )
    if manifest.loss_name == "bits_per_byte":
        terminal.say("The models tokenize differently, so their losses compare in bits per byte.")
    for note in dict.fromkeys(notes):
        terminal.warn(note)
    return Setup(spec, rules, samples, manifest)
