"""What the final training does between its steps: evaluations, checkpoints and progress."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from pickle import UnpicklingError

from sweeper.core import evaluations
from sweeper.core.errors import InputError, first_line, not_finite
from sweeper.core.evaluations import Evaluation
from sweeper.core.knobs import TrialConfig
from sweeper.core.measures import METRICS
from sweeper.core.stopping import Stop, StopSwitch
from sweeper.core.units import format_duration
from sweeper.data.example import Example
from sweeper.data.split import Part
from sweeper.finetune import checkpoints
from sweeper.models.out_of_memory import out_of_memory_message
from sweeper.reporting.terminal import Terminal
from sweeper.study.training_state import TrainingState
from sweeper.training.kept import KeptTraining
from sweeper.training.loop import count_steps, train
from sweeper.training.memory import PeakMeter
from sweeper.training.trainer import Trainer


@dataclass(frozen=True)
class DataSchedule:
    """The examples of every step. They depend on the seed alone, so any step can be the first."""

    train: Part
    scored: list[Example]
    examples: int  # in all epochs
    config: TrialConfig
    seed: int

    @property
    def steps(self) -> int:
        return count_steps(self.examples, self.config)

    def from_step(self, step: int) -> Iterator[Example]:
        return self.train.stream(self.seed, step * self.config.effective_batch_size, self.examples)

    def evaluates_after(self, step: int) -> bool:
        size = self.config.effective_batch_size
        return evaluations.is_due(step, self.steps, len(self.scored), size)


@dataclass
class CheckpointedTraining:
    """Runs the training loop from wherever the state says that it stopped."""

    trainer: Trainer
    schedule: DataSchedule
    state: TrainingState
    meter: PeakMeter | None
    folder: Path
    terminal: Terminal
    publish: Callable[[], None]
    keep_best_by: str | None  # the goal's metric, or None to keep the last weights

    def run(self, switch: StopSwitch, checkpoint_seconds: float) -> None:
        state, schedule, group = self.state, self.schedule, self.trainer.parallelism.group
        self._prepare(switch)
        if state.step:
            self._load(state.checkpoint(self.folder))
            self.terminal.say(f"Going on from step {state.step:,} of {schedule.steps:,}")
        elif not state.evaluations:
            self._evaluate()
        examples = schedule.from_step(state.step)
        steps = train(self.trainer, examples, schedule.steps, schedule.seed, state.step, self.meter)
        due, start = time.monotonic() + checkpoint_seconds, time.perf_counter()
        for loss, tokens in steps:
            self._count_step(loss, tokens, time.perf_counter() - start)
            if evaluated := schedule.evaluates_after(state.step):
                self._evaluate()
            # Clocks and signals differ between processes, so they agree on what to do.
            stop, save = group.sum(switch.is_set, time.monotonic() >= due)
            if stop or save or evaluated:
                self._save()
                due = time.monotonic() + checkpoint_seconds
                if stop:
                    raise Stop
                self.publish()
            start = time.perf_counter()

    def _prepare(self, switch: StopSwitch) -> None:
        """While the model is still untrained. What is done is kept, so it may stop anywhere."""

        def examples() -> Iterator[Example]:
            schedule, alone = self.schedule, self.trainer.parallelism.group.size == 1
            left = islice(schedule.from_step(self.state.step), 2 * len(schedule.train))
            for example in left:
                if alone:
                    switch.check()
                yield example

        if self.trainer.config.is_for_pairs:
            self.terminal.status("Scoring the pairs with the reference model")
        self.trainer.prepare(self.schedule.scored, examples())

    def adopt(self, kept: KeptTraining, source: Path) -> bool:
        """Take over a training that the search has run. False if its weights are missing."""
        step = self._best_step(kept.evaluations) or self.schedule.steps
        if not (source / str(step)).exists():
            return False
        self.trainer.parallelism.load(self.trainer, source / str(step))
        vars(self.state).update(vars(kept), step=self.schedule.steps)
        self.state.kept_step = None if step == self.schedule.steps else step
        return True

    def return_to_best(self) -> None:
        step = self._best_step(self.state.evaluations)
        if step and step != self.state.step:
            if (path := self.state.checkpoint(self.folder, step)).exists():
                self._load(path)
                self.state.kept_step = step
            else:
                self.terminal.warn(f"{path} was the best and is missing, so the last is saved.")

    def _best_step(self, among: list[Evaluation]) -> int | None:
        if not self.keep_best_by or len(among) < 2:
            return None
        return int(evaluations.best_of(among, self.keep_best_by, len(self.schedule.scored))["step"])

    def _count_step(self, loss: float, tokens: int, seconds: float) -> None:
        state, steps = self.state, self.schedule.steps
        state.step += 1
        state.train_losses.append(loss)
        state.tokens += tokens
        state.seconds += seconds
        left = format_duration(state.seconds / state.step * (steps - state.step))
        pace = f"loss {loss:.4f}, {state.tokens / state.seconds:,.0f} tokens/s, {left} left"
        self.terminal.count(state.step, steps, pace)

    def _evaluate(self) -> None:
        scored, step, config = self.schedule.scored, self.state.step, self.trainer.config
        with self.meter.if_heaviest(scored, step, training=False) if self.meter else nullcontext():
            score = self.trainer.evaluate(scored)
        if step == 0 and not math.isfinite(score.loss):
            raise InputError(not_finite(config.model, config.precision, score.loss))
        self.state.evaluations.append(score.at(step))
        shown = (measure for name, measure in METRICS.items() if name in score.metrics)
        numbers = (f"{each.label} {each.format(score.metrics[each.name])}" for each in shown)
        self.terminal.say(f"Step {step:,}: {', '.join(numbers)}")

    def _load(self, path: Path) -> None:
        try:
            self.trainer.parallelism.load(self.trainer, path)
        except (RuntimeError, OSError, EOFError, UnpicklingError) as error:
            if out_of_memory_message(error):
                raise
            raise InputError(
                f"{path} is damaged: {first_line(error)}\n"
                "Put a whole copy in its place, or start afresh with another --out."
            ) from None
        if self.trainer.parallelism.group.is_main:
            checkpoints.claim(path)  # An earlier release left no marker.

    def _save(self) -> None:
        """The state names the new checkpoint only once it is whole. The old one goes after that."""
        path, group = self.state.checkpoint(self.folder), self.trainer.parallelism.group
        if group.is_main:
            checkpoints.create(path)
        group.wait()
        self.trainer.parallelism.save(self.trainer, path)
        group.wait()
        if group.is_main:
            self.state.peak_memory_bytes = self.meter.peak_bytes if self.meter else 0
            self.state.write(self.folder)
            best = self.state.checkpoint(self.folder, self._best_step(self.state.evaluations))
            checkpoints.delete_all_but([path, best], self.folder)
