"""A study's trials, whether it is running or was read from its folder."""

from dataclasses import dataclass, field
from functools import cached_property

from sweeper.core.files import Json
from sweeper.core.knobs import KNOBS, defaults
from sweeper.results.frontier import frontier
from sweeper.results.manifest import Manifest
from sweeper.results.trial import Trial
from sweeper.spec.domains import Choice, Domain, parse_domain, searched


@dataclass(frozen=True)
class Study:
    """A study as it stands at one moment."""

    manifest: Manifest
    trials: list[Trial]  # in order of number
    finalists: list[Trial] = field(default_factory=list)

    @property
    def complete(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.is_complete]

    @cached_property
    def frontier(self) -> list[Trial]:
        return frontier(self.trials, self.manifest.objectives)

    @cached_property
    def frontier_numbers(self) -> set[int]:
        return {trial.number for trial in self.frontier}

    @cached_property
    def domains(self) -> dict[str, Domain]:
        written = {**defaults(KNOBS), **self.manifest.space["space"]}
        knobs = {name: parse_domain(name, value) for name, value in written.items()}
        return {"model": Choice(tuple(self.manifest.models)), **knobs}

    @property
    def searched(self) -> dict[str, Domain]:
        return searched(self.domains)

    @property
    def train_examples(self) -> int:
        return int(self.manifest.space["budget"]["train_examples"])

    def row(self, trial: Trial) -> Json:
        return trial.to_row(pareto=trial.number in self.frontier_numbers)

    def epoch_seconds(self, trial: Trial) -> float:
        tokens: int = self.manifest.models[trial.config.model]["data"]["tokens"]
        return tokens / trial.result.tokens_per_second
