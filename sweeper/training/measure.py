"""One trial: probe and time it for its cost, then train and evaluate it for its loss."""

import math
from collections.abc import Callable

import torch

from sweeper.early_stop import is_hopeless
from sweeper.training.adapters import make_trainable
from sweeper.training.base_cache import BaseCache
from sweeper.training.loading import resident_tensors
from sweeper.training.memory import metered
from sweeper.training.optimizers import learning_rate
from sweeper.training.probe import probe
from sweeper.training.timing import time_steps
from sweeper.training.trainer import Trainer, chunks
from sweeper.trial import Baseline, Completed, Cost, Job, Loss, Phase, Progress, Stopped


class Measurement:
    """Raises whatever the device raises; `phase` then says where."""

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
        with metered(trainer, self._job.memory_limit_bytes) as meter:
            probe(trainer, self._job.sample.longest, self._job.sample.eval)
        return meter.peak_bytes

    def baseline(self) -> Baseline:
        trainer = self._build()
        with metered(trainer, self._job.memory_limit_bytes):
            trainer.evaluate([max(self._job.sample.eval, key=len)])
        self._bases.yardstick.read()  # One more chance to see the machine at its best.
        return Baseline(*self._evaluate(trainer), self._job.config.quantization)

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
        job, config = self._job, self._job.config
        rivals = [it for it in job.rivals if it.can_stop(cost)]
        steps = list(chunks(job.sample.train[: job.train_examples], config.effective_batch_size))
        rates = [learning_rate(config, index, len(steps)) for index in range(len(steps))]
        losses: list[float] = []
        torch.manual_seed(job.seed)
        for loss in trainer.train(zip(steps, rates, strict=True)):
            if not math.isfinite(loss):
                return Stopped(f"diverged: the loss is {loss} at step {len(losses) + 1}", losses)
            losses.append(loss)
            self._done = len(losses) / (len(steps) + 1)
            for rival in rivals:
                if is_hopeless(losses, rival.result.train_losses):
                    reason = f"hopeless against trial {rival.number} at step {len(losses)}"
                    return Stopped(f"{reason} of {len(steps)}", losses)
        loss, bits_per_byte = self._evaluate(trainer)
        if not math.isfinite(loss):
            return Stopped(f"diverged: the eval loss is {loss}", losses)
        return Loss(eval_loss=loss, bits_per_byte=bits_per_byte, train_losses=losses)

    def _evaluate(self, trainer: Trainer) -> tuple[float, float]:
        """The held-out loss per token in nats, and per byte in bits."""
        sample = self._job.sample
        nats = trainer.evaluate(sample.eval).item()
        n_trained = sum(example.n_trained for example in sample.eval)
        return nats / n_trained, nats / math.log(2) / sample.eval_bytes
