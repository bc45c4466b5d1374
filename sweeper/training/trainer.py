"""The training step and evaluation, for any model and any knobs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from sweeper.core.knobs import TrialConfig
from sweeper.core.outcomes import Phase
from sweeper.data.example import Example
from sweeper.devices.backend import Backend
from sweeper.devices.device import Device
from sweeper.devices.opening import backend_of
from sweeper.training.batch import Batch
from sweeper.training.fused.model import FusedLoss
from sweeper.training.optimizers import build_optimizer
from sweeper.training.parallel.interface import Parallelism
from sweeper.training.parallel.processes import ProcessGroup
from sweeper.training.parallel.replicated import Replicated
from sweeper.training.precision import INITIAL_LOSS_SCALE
from sweeper.training.stock import StockLoss


@dataclass(frozen=True)
class Score:
    """Over the trained tokens of some examples."""

    total_nats: float
    loss: float
    accuracy: float  # 0 unless it was asked for


class Trainer:
    """One model with its optimizer. Trials and final trainings take the same steps through it."""

    def __init__(
        self,
        model: PreTrainedModel,
        config: TrialConfig,
        device: Device,
        longest: int,
        on_phase: Callable[[Phase], None] = lambda phase: None,
        backend: Backend | None = None,
        stock_optimizer: bool = False,
        parallelism: Parallelism | None = None,
    ) -> None:
        """`longest` is the length of the data's longest row. The default is to train alone."""
        self.model, self.config, self.device = model, config, device
        self.backend, self._stock_optimizer = backend or backend_of(device), stock_optimizer
        self._longest, self.on_phase = longest, on_phase
        self.parallelism = parallelism or Replicated(ProcessGroup())
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self._where = self.parameters[0].device
        loss_type = StockLoss if config.kernels == "none" else FusedLoss
        self.loss = loss_type(model, config, device, self.backend)
        self._dropouts = [
            module for name, module in model.named_modules() if "lora_dropout" in name
        ]
        self.reset()
        self.parallelism.attach(self)

    def reset(self) -> None:
        """Forget gradients, optimizer state and the loss scale."""
        self.optimizer = build_optimizer(
            self.parameters, self.config, self.device, self._stock_optimizer
        )
        self.optimizer.zero_grad()
        self.scaler = torch.amp.GradScaler(
            self._where.type, INITIAL_LOSS_SCALE, enabled=self.config.precision.startswith("fp16")
        )

    def create_optimizer_state(self) -> None:
        """By a step that moves no weight. The gradients are left at zero."""
        for parameter in self.parameters:
            parameter.grad = torch.zeros_like(parameter)
        self._set_rate(0.0)
        self.optimizer.step()

    def _set_rate(self, rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate

    def micro_batches(self, examples: Sequence[Example]) -> list[Batch]:
        size, padded = self.config.batch_size, not self.config.padding_free
        return [Batch.of(part, padded, self._longest) for part in chunks(examples, size)]

    def step(self, examples: Sequence[Example], rate: float) -> float:
        """One optimizer step on the examples of all processes. Returns its mean loss."""
        # Dividing by the whole step's tokens makes accumulation equal to one large batch.
        n_trained = sum(example.n_trained for example in examples)
        self._set_rate(rate)
        batches = self.parallelism.batches(self, examples, self.config.effective_batch_size)
        loss = sum(self.accumulate(batch, n_trained) for batch in batches)
        self.update()
        return self.parallelism.group.sum(loss)[0]

    def accumulate(self, batch: Batch, n_trained: int) -> Tensor:
        with self.parallelism.accumulating():
            self.on_phase("forward")
            loss = self.loss(batch.to(self._where, self.backend)) / n_trained
            if batch.is_filler:
                loss = loss * 0
            self.on_phase("backward")
            self.parallelism.backward(self, loss)
        return loss.detach()

    def update(self) -> None:
        self.on_phase("optimizer")
        self.parallelism.update(self)

    def evaluate(self, examples: Sequence[Example], with_accuracy: bool = False) -> Score:
        """One micro-batch at a time, so that memory does not grow with the examples."""
        nats = torch.zeros((), dtype=torch.float64, device=self._where)
        hits = torch.zeros((), dtype=torch.int64, device=self._where) if with_accuracy else None
        with self._evaluating():
            for batch in self.parallelism.batches(self, examples, len(examples)):
                self.on_phase("evaluation")
                placed = batch.to(self._where, self.backend)
                if batch.is_filler:
                    self.loss(placed)
                else:
                    nats += self.loss(placed, hits)
        total, right = self.parallelism.group.sum(nats, 0 if hits is None else hits)
        tokens = sum(example.n_trained for example in examples)
        return Score(total, total / tokens, right / tokens)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Only dropout is switched.

        In eval mode bitsandbytes takes other paths on a CPU, and one repacks the weights for good.
        """
        for module in self._dropouts:
            module.eval()
        with torch.no_grad():
            yield
        for module in self._dropouts:
            module.train()


def chunks(examples: Sequence[Example], size: int) -> Iterator[Sequence[Example]]:
    return (examples[start : start + size] for start in range(0, len(examples), size))
