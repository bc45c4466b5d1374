"""The steps of the final training, with its evaluations and checkpoints."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from pickle import UnpicklingError

import torch

from sweeper.data.example import Example
from sweeper.data.split import Part
from sweeper.errors import InputError, NoResultError, first_line, not_finite
from sweeper.finetune import checkpoints
from sweeper.finetune.journal import Journal
from sweeper.finetune.peak import metered
from sweeper.finetune.replicated import Replicated
from sweeper.finetune.sharded import Sharded
from sweeper.finetune.team import Team
from sweeper.reporting.terminal import Terminal
from sweeper.training.exhaustion import out_of_memory_message
from sweeper.training.optimizers import learning_rate
from sweeper.units import format_duration
from sweeper.workers.stopping import Stop, StopSwitch

_EVALUATIONS = 10
_TRAINED_PER_SCORED = 4  # examples at least, so that evaluating takes under a tenth of the time


@dataclass(frozen=True)
class Course:
    """The examples of every step. They depend on the seed alone, so any step can be the first."""

    train: Part
    scored: list[Example]
    examples: int  # in all epochs
    step_size: int
    seed: int

    @property
    def steps(self) -> int:
        return math.ceil(self.examples / self.step_size)

    def from_step(self, step: int) -> Iterator[list[Example]]:
        done = min(step * self.step_size, self.examples)
        first, skip = divmod(done, len(self.train))
        epochs = (self.train.shuffled(self.seed, it, skip * (it == first)) for it in count(first))
        stream = islice((example for epoch in epochs for example in epoch), self.examples - done)
        return iter(lambda: list(islice(stream, self.step_size)), [])

    def evaluates_after(self, step: int) -> bool:
        sparing = _TRAINED_PER_SCORED * len(self.scored) / self.step_size
        return step == self.steps or step % math.ceil(max(self.steps / _EVALUATIONS, sparing)) == 0


@dataclass
class Loop:
    engine: Replicated | Sharded
    team: Team
    course: Course
    journal: Journal
    folder: Path
    terminal: Terminal
    publish: Callable[[], None]

    def run(self, switch: StopSwitch, checkpoint_seconds: float) -> None:
        journal, course = self.journal, self.course
        if journal.step:
            self._load(journal.checkpoint(self.folder))
            self.terminal.say(f"Going on from step {journal.step:,} of {course.steps:,}")
        elif not journal.evaluations:
            self._evaluate()
        due = time.monotonic() + checkpoint_seconds
        for examples in course.from_step(journal.step):
            self._step(examples)
            if evaluated := course.evaluates_after(journal.step):
                self._evaluate()
            # Clocks and signals differ between processes, so they agree on what to do.
            stop, save = self.team.sum(switch.is_set, time.monotonic() >= due)
            if stop or save or evaluated:
                self._checkpoint()
                due = time.monotonic() + checkpoint_seconds
                if stop:
                    raise Stop
                self.publish()

    def _step(self, examples: list[Example]) -> None:
        journal, course, start = self.journal, self.course, time.perf_counter()
        # Seeded by the step, dropout needs no random state in the checkpoint.
        torch.manual_seed(hash((course.seed, journal.step, self.team.rank)) % 2**32)
        rate = learning_rate(self.engine.trainer.config, journal.step, course.steps)
        with self._metered(examples, training=True):
            (loss,) = self.team.sum(self.engine.step(examples, rate))
        if not math.isfinite(loss):
            raise NoResultError(
                f"The training diverged: the loss is {loss} at step {journal.step + 1}. Short "
                "trials favour high learning rates, so pick a trial with a lower one."
            )
        journal.step += 1
        journal.train_losses.append(loss)
        journal.tokens += sum(map(len, examples))
        journal.seconds += time.perf_counter() - start
        left = format_duration(journal.seconds / journal.step * (course.steps - journal.step))
        pace = f"loss {loss:.4f}, {journal.tokens / journal.seconds:,.0f} tokens/s, {left} left"
        self.terminal.count(journal.step, course.steps, pace)

    def _evaluate(self) -> None:
        scored, step = self.course.scored, self.journal.step
        hits = torch.zeros((), dtype=torch.int64, device=self.team.device)
        with self._metered(scored, training=False):
            nats, right = self.team.sum(self.engine.evaluate(scored, hits), hits)
        tokens = sum(example.n_trained for example in scored)
        loss, accuracy = nats / tokens, right / tokens
        if step == 0 and not math.isfinite(loss):
            config = self.engine.trainer.config
            raise InputError(not_finite(config.model, config.precision, loss))
        self.journal.evaluations.append(dict(step=step, eval_loss=loss, token_accuracy=accuracy))
        self.terminal.say(f"Step {step:,}: eval loss {loss:.4f}, token accuracy {accuracy:.1%}")

    def _metered(self, examples: list[Example], training: bool) -> AbstractContextManager[None]:
        trainer = self.engine.trainer
        if isinstance(self.engine, Sharded) and not trainer.device.counts_memory:
            return nullcontext()  # The CPU's meter cannot see into shards.
        return metered(trainer, self.journal, self.team.share(examples), training)

    def _load(self, path: Path) -> None:
        try:
            self.engine.load(path)
        except (RuntimeError, OSError, EOFError, UnpicklingError) as error:
            if out_of_memory_message(error):
                raise
            raise InputError(
                f"{path} is damaged: {first_line(error)}\n"
                "Put a whole copy in its place, or start afresh with another --out."
            ) from None
        if self.team.leads:
            checkpoints.claim(path)  # An earlier release left no marker.

    def _checkpoint(self) -> None:
        if self.team.leads:
            checkpoints.create(self.journal.checkpoint(self.folder))
        self.team.wait()
        self.engine.save(self.journal.checkpoint(self.folder))
        self.team.wait()
        if self.team.leads:
            self.journal.write(self.folder)
