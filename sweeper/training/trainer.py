"""The training step and evaluation, for any model and any knobs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from sweeper.data.example import Example
from sweeper.devices.backend import Backend
from sweeper.devices.device import Device
from sweeper.devices.opening import backend_of
from sweeper.knobs import TrialConfig
from sweeper.training.batch import Batch
from sweeper.training.fused.model import FusedLoss
from sweeper.training.optimizers import build_optimizer
from sweeper.training.stock import StockLoss
from sweeper.trial import Phase

# torch starts at 65,536 and halves it on each overflow, which would skip a short trial's steps.
INITIAL_LOSS_SCALE = 1024.0


class Trainer:
    def __init__(
        self,
        model: Any,
        config: TrialConfig,
        device: Device,
        longest: int,
        on_phase: Callable[[Phase], None] = lambda phase: None,
        backend: Backend | None = None,
        stock_optimizer: bool = False,
    ) -> None:
        """`longest` is the length of the data's longest row. See `build_optimizer` for the last."""
        self.model, self.config, self.device = model, config, device
        self.backend, self._stock_optimizer = backend or backend_of(device), stock_optimizer
        self._longest, self.on_phase = longest, on_phase
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self._where = self.parameters[0].device
        loss_type = StockLoss if config.kernels == "none" else FusedLoss
        self.loss = loss_type(model, config, device, self.backend)
        self._dropouts = dropouts(model)
        self.reset()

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
        for group in self.optimizer.param_groups:
            group["lr"] = 0.0
        self.optimizer.step()

    def micro_batches(self, examples: Sequence[Example]) -> list[Batch]:
        size, padded = self.config.batch_size, not self.config.padding_free
        return [Batch.of(part, padded, self._longest) for part in chunks(examples, size)]

    def train(self, steps: Iterable[tuple[Sequence[Example], float]]) -> Iterator[float]:
        """Run each step, given as its examples and rate, and yield its loss once it is done."""
        loss = None
        for examples, rate in steps:
            batches = self.micro_batches(examples)  # while a GPU is still busy with the last step
            if loss is not None:
                yield loss.item()
            loss = self.step(batches, rate)
        if loss is not None:
            yield loss.item()

    def step(self, batches: Sequence[Batch], rate: float) -> Tensor:
        """One optimizer step. Returns its mean loss without waiting for the device."""
        # Dividing by the whole step's tokens makes accumulation equal to one large batch.
        n_trained = sum(batch.n_trained for batch in batches)
        loss = torch.stack([self.accumulate(batch, n_trained) for batch in batches]).sum()
        self.update(rate)
        return loss

    def accumulate(self, batch: Batch, n_trained: int) -> Tensor:
        self.on_phase("forward")
        loss = self.loss(batch.to(self._where, self.backend)) / n_trained
        self.on_phase("backward")
        self.scaler.scale(loss).backward()
        return loss.detach()

    def update(self, rate: float) -> None:
        self.on_phase("optimizer")
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        if self.config.max_grad_norm:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.parameters, self.config.max_grad_norm, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def evaluate(self, examples: Sequence[Example], hits: Tensor | None = None) -> Tensor:
        """The sum of the loss over the examples' trained tokens, one micro-batch at a time."""
        total = torch.zeros((), dtype=torch.float64, device=self._where)
        with evaluating(self._dropouts):
            for batch in self.micro_batches(examples):
                self.on_phase("evaluation")
                total += self.loss(batch.to(self._where, self.backend), hits)
        return total


def dropouts(model: Any) -> list[Any]:
    return [module for name, module in model.named_modules() if "lora_dropout" in name]


@contextmanager
def evaluating(dropouts: Sequence[Any]) -> Iterator[None]:
    """Only dropout is switched.

    In eval mode bitsandbytes takes other paths on a CPU, and one repacks the weights for good.
    """
    for module in dropouts:
        module.eval()
    with torch.no_grad():
        yield
    for module in dropouts:
        module.train()


def chunks(examples: Sequence[Example], size: int) -> Iterator[Sequence[Example]]:
    return (examples[start : start + size] for start in range(0, len(examples), size))
