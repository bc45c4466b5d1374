"""Everything that is settled before the first trial: the device, the models and the data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sweeper.core.errors import InputError
from sweeper.core.knob import Point
from sweeper.core.knobs import TrialConfig
from sweeper.core.measures import BITS_PER_BYTE
from sweeper.core.units import format_size
from sweeper.data.example import Sample
from sweeper.reporting.terminal import Terminal
from sweeper.results.folder import StudyFolder
from sweeper.results.manifest import Manifest
from sweeper.search.identity import check_same_measurements, new_manifest
from sweeper.search.warm_start import points_of
from sweeper.spec.domains import Domain
from sweeper.spec.rules import Rules
from sweeper.spec.schema import Budget, Search, Spec
from sweeper.training.job import Job
from sweeper.workers.group import start_workers
from sweeper.workers.messages import PrepareSample
from sweeper.workers.pool import WorkerPool


@dataclass(frozen=True)
class Setup:
    """What the search goes by."""

    domains: dict[str, Domain]
    budget: Budget
    search: Search
    seed: int
    rules: Rules
    samples: dict[str, Sample]
    manifest: Manifest
    first: Sequence[Point] = ()  # to try before any other

    def job(self, config: TrialConfig) -> Job:
        source, limit = self.rules.models[config.model].source, self.manifest.memory_limit_bytes
        sample, examples = self.samples[config.model], self.budget.train_examples
        return Job(config, source, sample, examples, self.seed, limit)


def set_up(
    spec: Spec,
    folder: StudyFolder,
    pool: WorkerPool,
    terminal: Terminal,
    warm_start: Sequence[TrialConfig],
) -> Setup:
    terminal.status("Starting the trainer")
    old = folder.read_manifest()
    known_device, hang_seconds = old.device["name"] if old else None, spec.budget.hang_timeout
    workers = start_workers(
        spec.device, spec.cluster.ray, hang_seconds, pool, known_device, terminal.warn
    )
    device, limit = workers.device, spec.device.memory_limit
    if limit and limit > device.total_bytes:
        raise InputError(
            f"device.memory_limit is {format_size(limit)}, but {device.name} has only "
            f"{format_size(device.total_bytes)}. Lower it, or remove it to use what is free."
        )
    models, samples = {}, {}
    for source in spec.sources:
        terminal.status(f"Tokenizing the data for {source.name}")
        # A GPU's steps are short, so more of them are timed.
        request = PrepareSample(
            spec.tokenization(source), spec.sample_sizes(2 if device.accelerator else 1)
        )
        models[source.name], samples[source.name] = pool.ask(request, workers.reader)
    if spec.cluster.ray:
        workers.reader.close()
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
        f"Device: {workers.size} x {device.name}, limit {format_size(manifest.memory_limit_bytes)}"
    )
    for name, sample in samples.items():
        summary = sample.summary
        terminal.say(
            f"Data for {name}: {summary.train_examples:,} rows to train on "
            f"({summary.tokens:,} tokens), {summary.eval_examples:,} held out"
        )
        notes += sample.notes
    terminal.say(f"Training on {'; '.join(sample.shapes)}")
    if manifest.loss is BITS_PER_BYTE:
        terminal.say("The models tokenize differently, so their losses compare in bits per byte.")
    first = list(points_of(warm_start, spec.domains, rules))
    if len(first) < len(warm_start):
        notes.append(f"{len(warm_start) - len(first)} warm-start trials lie outside this space.")
    for note in dict.fromkeys(notes):
        terminal.warn(note)
    return Setup(spec.domains, spec.budget, spec.search, spec.seed, rules, samples, manifest, first)
