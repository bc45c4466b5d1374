"""A study's trials, whether it is running or was read from its folder."""

from dataclasses import dataclass, field
from functools import cached_property

from sweeper.core.files import Json
from sweeper.core.knobs import WHEN_ABSENT, TrialConfig
from sweeper.core.lengths import goal_size
from sweeper.spec.domains import STANDING_IN, Choice, Domain, ends, parse_domain, searched
from sweeper.spec.schema import FINALIST_LENGTH
from sweeper.study.frontier import frontier
from sweeper.study.manifest import Manifest
from sweeper.study.trial import Trial


@dataclass(frozen=True)
class Study:
    """A study as it stands at one moment."""

    manifest: Manifest
    trials: list[Trial]  # in order of number
    finalists: list[Trial] = field(default_factory=list)  # longer trainings of some trials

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
        space = self.manifest.space
        written = WHEN_ABSENT | space["space"]
        written["epochs"] = space.get("goal", {}).get("epochs", 1)
        if isinstance(templates := space["data"].get("prompt_template"), list):
            written["prompt_template"] = templates
        knobs = {name: parse_domain(name, value) for name, value in written.items()}
        return {"model": Choice(tuple(self.manifest.models)), **knobs}

    @property
    def searched(self) -> dict[str, Domain]:
        return searched(self.domains)

    @cached_property
    def varied(self) -> dict[str, Domain]:
        """The searched knobs, and those in which a baseline or an earlier space differs."""
        configs = [trial.config for trial in self.trials]
        configs += [baseline] if (baseline := self.manifest.baseline_config) else []
        rows, varied = [config.values() for config in configs], {}
        for name, domain in self.domains.items():
            taken = dict.fromkeys(row[name] for row in rows if row[name] is not None)
            if name in self.searched:
                varied[name] = domain
            elif len(taken) > 1 and ends(domain) not in STANDING_IN:
                varied[name] = Choice(tuple(value for value in taken if value is not None))
        return varied

    @property
    def baseline(self) -> Trial | None:
        """The latest trial of today's settings."""
        own = (t for t in reversed(self.trials) if t.config == self.manifest.baseline_config)
        return next(own, None)

    @property
    def trainings(self) -> list[Trial]:
        return [trial for trial in (*self.trials, *self.finalists) if trial.has_trained]

    def examples_seen(self, trial: Trial) -> int:
        """By that trial or longer training, if it ran to its end."""
        if not trial.share_of_goal:
            times = FINALIST_LENGTH if trial in self.finalists else 1
            return times * int(self.manifest.space["budget"]["train_examples"])
        rows = self.manifest.data(trial.config)["train_examples"]
        return goal_size(rows, trial.share_of_goal, trial.config.epochs)[1]

    def work(self, config: TrialConfig, share: float) -> float:
        """In trainings of the goal's length, which is the longest if epochs are searched.

        What was spent on an earlier goal, of other epochs, does not count.
        """
        if not self.domains["epochs"].holds(config.epochs):
            return 0
        return share * config.epochs / float(max(ends(self.domains["epochs"])))

    @property
    def work_done(self) -> float:
        return sum(self.work(each.config, each.share_of_goal or 0) for each in self.trainings)

    def row(self, trial: Trial) -> Json:
        return trial.to_row(pareto=trial.number in self.frontier_numbers)

    def training_seconds(self, trial: Trial) -> float:
        tokens: int = self.manifest.data(trial.config)["tokens"]
        return trial.config.epochs * tokens / trial.result.tokens_per_second

    def expected_seconds(self, trial: Trial) -> float:
        """The training's time, lengthened by as much as the full-length ones outran their own."""
        full = [each for each in self.finalists if each.is_complete and each.share_of_goal == 1]
        overrun = min((each.seconds / self.training_seconds(each) for each in full), default=1)
        return self.training_seconds(trial) * max(1, overrun)
