"""One trial: probe and time it for its cost, then train and evaluate it for its loss."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import fields, replace
from statistics import fmean

from sweeper.core.files import Json
from sweeper.core.measures import Cost, Loss
from sweeper.core.outcomes import Completed, Phase, Progress, Stopped, UntrainedLoss
from sweeper.measure.probe import probe
from sweeper.measure.timing import time_by_the_clock, time_steps
from sweeper.models.adapters import make_trainable
from sweeper.models.general.loss import GeneralLoss
from sweeper.models.generation import Prompt, generate, room_for_answers
from sweeper.models.loading import load_tokenizer, resident_tensors
from sweeper.training.early_stop import is_hopeless
from sweeper.training.kept import Keeper
from sweeper.training.loop import Diverged, count_steps, train
from sweeper.training.memory import PeakMeter
from sweeper.training.trainer import Trainer
from sweeper.workers.base_cache import BaseCache
from sweeper.workers.job import Job


class TrialRun:
    """Runs one job. It raises whatever the device raises, and `phase` then says where."""

    def __init__(self, job: Job, bases: BaseCache, report: Callable[[Progress], None]) -> None:
        self._job, self._bases, self._report = job, bases, report
        self._done, self._latest = 0.0, (0, 0.0)
        self.phase: Phase = "load"

    def trial(self) -> Completed | Stopped:
        trainer = self._build()
        cost = self._job.cost or self._measure_cost(trainer)
        loss = self._job.loss or self._measure_loss(trainer, cost)
        return loss if isinstance(loss, Stopped) else Completed.of(cost, loss)

    def peak_bytes(self, trainer: Trainer | None = None) -> int:
        trainer = trainer or self._build()
        meter = PeakMeter(trainer, self._job.memory_limit_bytes)
        with meter.measuring():
            probe(trainer, self._job.sample.longest, self._job.sample.eval)
        return meter.peak_bytes

    def untrained_loss(self) -> UntrainedLoss:
        trainer = self._build()
        with PeakMeter(trainer, self._job.memory_limit_bytes).measuring():
            trainer.tally(trainer.batch([max(self._job.sample.eval, key=len)]))
        trainer.prepare(self._job.sample.eval)
        if self._bases.yardstick:
            self._bases.yardstick.read()  # One more chance to see the machine at its best.
        found, quantization = self._evaluate(trainer), self._job.config.quantization
        metrics = {
            part.name: vars(found)[part.name]
            for part in fields(UntrainedLoss)
            if part.name in vars(found)
        }
        if isinstance(trainer.loss, GeneralLoss):
            metrics |= {"path": str(trainer.loss.parts), "flat": trainer.loss.is_flat}
        return UntrainedLoss(quantization=quantization, **metrics)

    def _enter(self, phase: Phase) -> None:
        self.phase = phase
        self._report(Progress(phase, self._done, *self._latest))

    def _build(self) -> Trainer:
        job = self._job
        self._enter("load")
        self._bases.backend.limit_memory(job.memory_limit_bytes)
        base = self._bases.base(job.source, job.config)
        with self._bases.backend.meter(resident_tensors(base), job.memory_limit_bytes):
            pass  # The weights alone may be over the limit.
        self._enter("adapters")
        model = make_trainable(base, job.config, job.seed, job.source)
        longest = len(job.sample.longest[0])
        return Trainer(
            model, job.config, self._bases.device, longest, self._enter, source=job.source
        )

    def _measure_cost(self, trainer: Trainer) -> Cost:
        job = self._job
        peak = self.peak_bytes(trainer)
        reserved = trainer.backend.reserved_bytes()
        if yardstick := self._bases.yardstick:
            speed = time_steps(trainer, job.sample.timed, yardstick, job.yardstick_seconds)
        else:
            speed = time_by_the_clock(trainer, job.sample.timed)
        trainer.reset()
        return Cost(**vars(speed), peak_memory_bytes=peak, reserved_memory_bytes=reserved)

    def _measure_loss(self, trainer: Trainer, cost: Cost) -> Loss | Stopped:
        job = self._job
        rivals = [rival for rival in job.rivals if rival.can_stop(cost)]
        examples = job.sample.train[: job.train_examples]
        steps = count_steps(job.train_examples, job.config)
        trainer.prepare(job.sample.eval, examples)
        keeper = job.keep_in and Keeper(trainer, job.sample.eval, steps, job.metric, job.keep_in)
        losses = keeper.train_losses if keeper else []
        left = examples[len(losses) * job.config.effective_batch_size :]
        try:
            for loss, tokens in train(trainer, left, steps, job.seed, first_step=len(losses)):
                losses.append(loss)
                if keeper:
                    keeper.after_step(loss, tokens)
                self._done, self._latest = len(losses) / (steps + 1), (len(losses), loss)
                for rival in rivals:
                    if is_hopeless(losses, rival.result.train_losses):
                        reason = f"hopeless against trial {rival.number} at step {len(losses)}"
                        return Stopped(f"{reason} of {steps}", losses)
        except Diverged as cause:
            return Stopped(f"diverged: {cause}", losses)
        found = self._evaluate(trainer)
        if not math.isfinite(found.eval_loss):
            return Stopped(f"diverged: the eval loss is {found.eval_loss}", losses)
        return replace(found, train_losses=losses)

    def _evaluate(self, trainer: Trainer) -> Loss:
        job = self._job
        score = trainer.evaluate(job.sample.eval)
        by_example = [each[job.metric] for each in score.examples if job.metric in each]
        scores = [] if job.metric == "eval_loss" else [part / whole for part, whole in by_example]
        metrics: Json = dict(score.metrics)
        if job.scorer and math.isfinite(score.loss):
            scores = job.scorer.scores(job.sample.eval_rows, self._answers(trainer))
            metrics["score"] = fmean(scores)
        if "preference_accuracy" in metrics:
            metrics["preference_error"] = 1 - metrics["preference_accuracy"]
        return Loss(
            **metrics,
            bits_per_byte=score.total_nats / math.log(2) / job.sample.eval_bytes,
            example_nats=[each["eval_loss"][0] for each in score.examples],
            example_scores=scores,
        )

    def _answers(self, trainer: Trainer) -> list[str]:
        meter = PeakMeter(trainer, self._job.memory_limit_bytes)

        def within_limit() -> AbstractContextManager[None]:
            self._enter("evaluation")
            return meter.measuring()

        prompts = [Prompt.of(example) for example in self._job.sample.eval]
        tokenizer, room = load_tokenizer(self._job.source), room_for_answers(prompts)
        answers = generate(trainer.retire(), tokenizer, prompts, room, within_limit)
        return [answer.text for answer in answers]
