"""The sweep's own trainer, on one device or as data-parallel copies."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sweeper.data.example import Example
from sweeper.finetune.team import Team
from sweeper.training.trainer import Trainer


class Replicated:
    """Gradients are summed in place once a step.

    So a process may have fewer batches than another, or none, and no buckets add to the peak.
    """

    def __init__(self, trainer: Trainer, team: Team) -> None:
        self.trainer, self._team = trainer, team

    def step(self, examples: Sequence[Example], rate: float) -> float | Tensor:
        """This process's part of the step's mean loss."""
        trainer, n_trained = self.trainer, sum(it.n_trained for it in examples)
        batches = trainer.micro_batches(self._team.share(examples))
        loss = sum(trainer.accumulate(batch, n_trained) for batch in batches)
        if self._team.size > 1:
            # The scaler starts on first use, which a process with no batch has not made.
            trainer.scaler.scale(torch.zeros((), device=self._team.device))
            for parameter in trainer.parameters:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
            for work in [dist.all_reduce(it.grad, async_op=True) for it in trainer.parameters]:
                work.wait()
        trainer.update(rate)
        return loss

    def evaluate(self, examples: Sequence[Example], hits: Tensor) -> Tensor:
        return self.trainer.evaluate(self._team.share(examples), hits)

    def weights(self) -> dict[str, Tensor]:
        named = self.trainer.model.named_parameters()
        return {name: it.detach() for name, it in named if it.requires_grad}

    def save(self, folder: Path) -> None:
        if self._team.leads:
            state = {name: part.state_dict() for name, part in self._stateful().items()}
            with (folder / "state.pt").open("wb") as file:
                torch.save(state | {"weights": self.weights()}, file)

    def load(self, folder: Path) -> None:
        """A tensor at a time, from the mapped file, so that the host never holds all of it."""
        state = torch.load(folder / "state.pt", map_location="cpu", weights_only=True, mmap=True)
        trainer, optimizer = self.trainer, self.trainer.optimizer
        # Filling the optimizer's own tensors keeps their types and their paging, where its
        # `load_state_dict` would round some, unpage others, and first copy them all.
        trainer.create_optimizer_state()
        optimizer.zero_grad()
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        for index, parameter in enumerate(parameters):
            if saved := state["optimizer"]["state"].get(index):
                _fill(optimizer.state[parameter], saved)
            else:
                del optimizer.state[parameter]  # It has had no gradient yet.
        for name, weight in self.weights().items():
            weight.copy_(state["weights"][name])
        trainer.scaler.load_state_dict(state["scaler"])

    def _stateful(self) -> dict[str, Any]:
        return {"optimizer": self.trainer.optimizer, "scaler": self.trainer.scaler}


def _fill(live: dict[str, Any], saved: dict[str, Any]) -> None:
    for name, value in saved.items():
        if isinstance(value, dict):  # bitsandbytes nests its tensors when it saves them.
            _fill(live, value)
        elif isinstance(live[name], Tensor):
            live[name].copy_(value)
        else:
            live[name] = type(live[name])(value)
