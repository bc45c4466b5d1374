"""Everything that is settled before the first trial: the device, the models and the data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sweeper.data.example import Sample
from sweeper.errors import InputError
from sweeper.folder import Manifest, StudyFolder
from sweeper.knobs import TrialConfig
from sweeper.reporting.terminal import Terminal
from sweeper.search.identity import check_same_measurements, new_manifest
from sweeper.search.warm_start import points_of
from sweeper.spec.rules import Point, Rules
from sweeper.spec.schema import Spec
from sweeper.trial import Job
from sweeper.units import format_size
from sweeper.workers.crew import start_crew
from sweeper.workers.messages import Prepare
from sweeper.workers.pool import Pool


@dataclass(frozen=True)
class Setup:
    spec: Spec
    rules: Rules
    samples: dict[str, Sample]
    manifest: Manifest
    first: Sequence[Point] = ()  # to try before any other

    def job(self, config: TrialConfig) -> Job:
        source, limit = self.rules.models[config.model].source, self.manifest.memory_limit_bytes
        sample, examples = self.samples[config.model], self.spec.budget.train_examples
        return Job(config, source, sample, examples, self.spec.seed, limit)


def set_up(
    spec: Spec,
    folder: StudyFolder,
    pool: Pool,
    terminal: Terminal,
    warm_start: Sequence[TrialConfig],
) -> Setup:
    terminal.status("Starting the trainer")
    old = folder.read_manifest()
    crew = start_crew(spec, pool, old.device["name"] if old else None, terminal.warn)
    device, limit = crew.device, spec.device.memory_limit
    if limit and limit > device.total_bytes:
        raise InputError(
            f"device.memory_limit is {format_size(limit)}, but {device.name} has only "
            f"{format_size(device.total_bytes)}. Lower it, or remove it to use what is free."
        )
    models, samples = {}, {}
    for source in spec.sources:
        terminal.status(f"Tokenizing the data for {source.name}")
        # A GPU's steps are short, so more of them are timed.
        request = Prepare(spec, source, timed_steps=2 if device.accelerator else 1)
        models[source.name], samples[source.name] = pool.ask(request, crew.reader)
    if spec.cluster.ray:
        crew.reader.close()
    rules = Rules(device, models)
    notes = rules.review(spec.domains)

    manifest = new_manifest(spec, rules, samples)
    if old:
        check_same_measurements(old, manifest, folder.path)
        notes += [
            f"{name} was {old.versions.get(name)} when the study began, and is now {version}."
            for name, version in manifest.versions.items()
            if old.versions.get(name) != version
        ]
        # Its files may have moved, and new trials are stored in the present format.
        renewed = ("space", "models", "format_version")
        manifest = replace(old, **{name: getattr(manifest, name) for name in renewed})
    manifest.home = folder.home()
    terminal.say(
        f"Device: {crew.size} x {device.name}, limit {format_size(manifest.memory_limit_bytes)}"
    )
    for name, sample in samples.items():
        summary = sample.summary
        terminal.say(
            f"Data for {name}: {summary.train_examples:,} rows to train on "
            f"({summary.tokens:,} tokens), {summary.eval_examples:,} held out"
        )
        notes += sample.notes
    terminal.say(f"Training on {'; '.join(sample.shapes)}")
    if manifest.loss_name == "bits_per_byte":
        terminal.say("The models tokenize differently, so their losses compare in bits per byte.")
    first = list(points_of(warm_start, spec, rules))
    if len(first) < len(warm_start):
        notes.append(f"{len(warm_start) - len(first)} warm-start trials lie outside this space.")
    for note in dict.fromkeys(notes):
        terminal.warn(note)
    return Setup(spec, rules, samples, manifest, first)
