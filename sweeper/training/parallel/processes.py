"""The processes that train together."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from sweeper.data.example import Example
from sweeper.devices.backend import Backend
from sweeper.devices.kinds import HOST


@dataclass(frozen=True)
class ProcessGroup:
    """This process's place among them. By default it is alone."""

    rank: int = 0
    size: int = 1
    device: str = HOST

    @classmethod
    def join(cls, backend: Backend) -> "ProcessGroup":
        """The group that a launcher has started. Joining it also picks this process's GPU."""
        from accelerate import PartialState

        # Every process loads the whole base, which the study has shown to fit on one device.
        os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
        os.environ["ACCELERATE_DEEPSPEED_ZERO3_INIT"] = "false"
        state = PartialState(cpu=backend.torch_device == HOST)
        return cls(state.process_index, state.num_processes, str(state.device))

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, examples: Sequence[Example]) -> list[Example]:
        """This process's part, which may be empty. Dealing by length evens out the work."""
        if self.size == 1:
            return list(examples)
        return sorted(examples, key=len, reverse=True)[self.rank :: self.size]

    def sum(self, *values: float | Tensor) -> list[float]:
        numbers = [float(value) for value in values]
        if self.size == 1:
            return numbers
        dist.all_reduce(total := torch.tensor(numbers, dtype=torch.float64, device=self.device))
        return total.tolist()

    def wait(self) -> None:
        self.sum(0)

    def leave(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()
