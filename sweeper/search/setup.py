"""Everything that is settled before the first trial: the device, the models and the data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

from sweeper.core.errors import InputError, NoResultError
from sweeper.core.knob import Point
from sweeper.core.knobs import TrialConfig
from sweeper.core.lengths import goal_size
from sweeper.core.measures import BITS_PER_BYTE, PREFERENCE_ACCURACY, PREFERENCE_ERROR
from sweeper.core.scorer import Scorer
from sweeper.core.sharing import EXECUTION, setting
from sweeper.core.units import format_size
from sweeper.data.example import Example, Sample
from sweeper.reporting.terminal import Terminal
from sweeper.reporting.words import RANKED_BY_ACCURACY
from sweeper.search.identity import check_same_measurements, new_manifest
from sweeper.search.warm_start import WarmStart, points_of
from sweeper.spec.domains import Choice, Domain
from sweeper.spec.rules import Rules
from sweeper.spec.schema import Budget, Search, Spec
from sweeper.study.folder import StudyFolder
from sweeper.study.manifest import Manifest
from sweeper.study.trial import Trial
from sweeper.workers.group import start_workers
from sweeper.workers.job import Job
from sweeper.workers.long_rows import long_row_costs
from sweeper.workers.messages import PrepareSample, ReadExamples
from sweeper.workers.pool import Worker, WorkerPool

Variant = tuple[str, str]  # a model's name, and a prompt template if those are searched


@dataclass(frozen=True)
class Setup:
    """What the search goes by."""

    domains: dict[str, Domain]
    budget: Budget
    search: Search
    seed: int
    rules: Rules
    samples: dict[Variant, Sample]
    manifest: Manifest
    most_trials: int | None = None
    first: Sequence[Point] = ()  # to try before any other
    scorer: Scorer | None = None
    # For a goal: the examples of a training on that share of its rows.
    read_examples: Callable[[TrialConfig, float, Worker], list[Example]] | None = None
    warm_start: WarmStart = field(default_factory=WarmStart)

    def job(self, config: TrialConfig) -> Job:
        source, limit = self.rules.models[config.model].source, self.manifest.memory_limit_bytes
        sample = self.samples[config.model, config.prompt_template]
        job = Job(config, source, sample, self.budget.train_examples, self.seed, limit)
        return replace(job, metric=self.manifest.metric.name)


def set_up(
    spec: Spec,
    folder: StudyFolder,
    pool: WorkerPool,
    terminal: Terminal,
    warm_start: WarmStart,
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
    models, samples, tokenizations = {}, {}, {}
    for source, template in product(spec.sources, spec.templates):
        terminal.status(f"Tokenizing the data for {source.name}")
        variant = source.name, template
        tokenizations[variant] = spec.tokenization(source, template=template)
        # A GPU's steps are short, so more of them are timed.
        sizes = spec.sample_sizes(2 if device.accelerator else 1)
        request = PrepareSample(tokenizations[variant], sizes)
        models[source.name], samples[variant] = pool.ask(request, workers.reader)
        _check_same_answers(samples[source.name, spec.templates[0]], samples[variant], template)
    if spec.cluster.ray and not spec.goal:
        workers.reader.close()
    rules = Rules(device, models, pairs=any(sample.has_pairs for sample in samples.values()))
    if spec.goal and spec.goal.metric == PREFERENCE_ACCURACY.name and not rules.pairs:
        raise InputError(
            "goal.metric preference_accuracy is for preference pairs, and the data has none."
        )
    notes = rules.review(spec.domains)
    if spec.baseline:
        point = {name: Choice((value,)) for name, value in spec.baseline_point.items()}
        notes += rules.review(point, refusal="The baseline cannot run here")

    scorer = Scorer.read(*spec.goal.scorer) if spec.goal and spec.goal.scorer else None
    manifest = new_manifest(spec, rules, samples, scorer)
    if old:
        check_same_measurements(old, manifest, folder.path)
        notes += [
            f"{name} was {old.versions.get(name)} when the study began, and is now {version}."
            for name, version in manifest.versions.items()
            if old.versions.get(name) != version
        ]
        # Its files may have moved, and new trials are stored in the present format.
        renewed = ("space", "models", "baseline", "format_version")
        manifest = replace(old, **{name: getattr(manifest, name) for name in renewed})
    manifest.home = folder.home()
    for cost in long_row_costs(spec, rules, samples, manifest.memory_limit_bytes, pool.ask):
        if cost.keeps_all_from_fitting and spec.search.predict_memory and not old:
            raise NoResultError(str(cost))
        notes.append(str(cost))
    terminal.say(
        f"Device: {workers.size} x {device.name}, limit {format_size(manifest.memory_limit_bytes)}"
    )
    for (name, template), sample in samples.items():
        summary, name = sample.summary, f"{name} under {template!r}" if template else name
        terminal.say(
            f"Data for {name}: {summary.train_examples:,} rows to train on "
            f"({summary.tokens:,} tokens), {summary.eval_examples:,} held out"
        )
        notes += sample.notes
    terminal.say(f"Training on {'; '.join(sample.shapes)}")
    if manifest.loss is PREFERENCE_ERROR:
        terminal.say(RANKED_BY_ACCURACY)
    if manifest.loss is BITS_PER_BYTE:
        terminal.say("The models tokenize differently, so their losses compare in bits per byte.")
    first = list(points_of(warm_start.best, spec.domains, rules))
    if outside := len(warm_start.best) - len(first):
        notes.append(f"{outside} warm-start trials lie outside this space.")
    if spec.baseline:
        first.insert(0, spec.baseline_point)
    for note in dict.fromkeys(notes):
        terminal.warn(note)

    def read_examples(config: TrialConfig, share: float, idle: Worker) -> list[Example]:
        size = goal_size(manifest.data(config)["train_examples"], share, config.epochs)
        tokenization = tokenizations[config.model, config.prompt_template]
        reader = workers.reader if spec.cluster.ray else idle
        return pool.ask(ReadExamples(tokenization, *size), reader)

    settings = spec.domains, spec.budget, spec.search, spec.seed, rules, samples, manifest
    return Setup(
        *settings,
        spec.most_trials,
        first,
        scorer,
        read_examples,
        warm_start.under(manifest.memory_limit_bytes),
    )


def outside_the_space(trials: Sequence[Trial], setup: Setup) -> list[int]:
    """The trials whose training the space no longer allows, on any batch size or kernels."""

    def is_allowed(config: TrialConfig) -> bool:
        own = {name: Choice((getattr(config, name),)) for name in EXECUTION}
        points = points_of([config], setup.domains | own, setup.rules)
        allowed = [*map(setup.rules.resolve, points), setup.manifest.baseline_config]
        return setting(config) in map(setting, filter(None, allowed))

    return [trial.number for trial in trials if not is_allowed(trial.config)]


def _check_same_answers(first: Sample, other: Sample, template: str) -> None:
    def answers(sample: Sample) -> list[list[int]]:
        return [example.tokens[example.trained].tolist() for example in sample.eval]

    if answers(first) != answers(other):
        raise InputError(
            f"Under the prompt_template {template!r} other held-out tokens are scored than under "
            "the first, so their losses would not compare. Raise data.max_length until no row is "
            "cut, and let every template name the same columns."
        )
