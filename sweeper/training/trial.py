"""One trial: probe and time it for its cost, then train and evaluate it for its loss."""

import math
from collections.abc import Callable

from sweeper.core.measures import Cost, Loss
from sweeper.core.outcomes import Completed, Phase, Progress, Stopped, UntrainedLoss
from sweeper.training.adapters import make_trainable
from sweeper.training.base_cache import BaseCache
from sweeper.training.early_stop import is_hopeless
from sweeper.training.job import Job
from sweeper.training.loading import resident_tensors
from sweeper.training.loop import Diverged, count_steps, train
from sweeper.training.memory import PeakMeter
from sweeper.training.probe import probe
from sweeper.training.timing import time_steps
from sweeper.training.trainer import Trainer


class TrialRun:
    """Runs one job. It raises whatever the device raises, and `phase` then says where."""

    def __init__(self, job: Job, bases: BaseCache, report: Callable[[Progress], None]) -> None:
        self._job, self._bases, self._report = job, bases, report
        self._done = 0.0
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
            trainer.evaluate([max(self._job.sample.eval, key=len)])
        self._bases.yardstick.read()  # One more chance to see the machine at its best.
        return UntrainedLoss(*self._evaluate(trainer), self._job.config.quantization)

    def _enter(self, phase: Phase) -> None:
        self.phase = phase
        self._report(Progress(phase, self._done))

    def _build(self) -> Trainer:
        job = self._job
        self._enter("load")
        self._bases.backend.limit_memory(job.memory_limit_bytes)
        base = self._bases.base(job.source, job.config)
        with self._bases.backend.meter(resident_tensors(base), job.memory_limit_bytes):
            pass  # The weights alone may be over the limit.
        self._enter("adapters")
        model = make_trainable(base, job.config, job.seed)
        longest = len(job.sample.longest[0])
        return Trainer(model, job.config, self._bases.device, longest, self._enter)

    def _measure_cost(self, trainer: Trainer) -> Cost:
        job = self._job
        peak = self.peak_bytes(trainer)
        reserved = trainer.backend.reserved_bytes()
        speed = time_steps(trainer, job.sample.timed, self._bases.yardstick, job.yardstick_seconds)
        trainer.reset()
        return Cost(**vars(speed), peak_memory_bytes=peak, reserved_memory_bytes=reserved)

    def _measure_loss(self, trainer: Trainer, cost: Cost) -> Loss | Stopped:
        job = self._job
        rivals = [rival for rival in job.rivals if rival.can_stop(cost)]
        examples, steps = (
            job.sample.train[: job.train_examples],
            count_steps(job.train_examples, job.config),
        )
        losses: list[float] = []
        try:
            for loss, _ in train(trainer, examples, steps, job.seed):
                losses.append(loss)
                self._done = len(losses) / (steps + 1)
                for rival in rivals:
                    if is_hopeless(losses, rival.result.train_losses):
                        reason = f"hopeless against trial {rival.number} at step {len(losses)}"
                        return Stopped(f"{reason} of {steps}", losses)
        except Diverged as cause:
            return Stopped(f"diverged: {cause}", losses)
        loss, bits_per_byte = self._evaluate(trainer)
        if not math.isfinite(loss):
            return Stopped(f"diverged: the eval loss is {loss}", losses)
        return Loss(eval_loss=loss, bits_per_byte=bits_per_byte, train_losses=losses)

    def _evaluate(self, trainer: Trainer) -> tuple[float, float]:
        """The held-out loss per token in nats, and per byte in bits."""
        score = trainer.evaluate(self._job.sample.eval)
        return score.loss, score.total_nats / math.log(2) / self._job.sample.eval_bytes
