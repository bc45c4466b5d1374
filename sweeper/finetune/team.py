"""The processes that train together. Without a launcher there is one."""

import os
from collections.abc import Sequence

import torch
import torch.distributed as dist
from accelerate import PartialState

from sweeper.data.example import Example
from sweeper.devices.backend import Backend
from sweeper.devices.kinds import HOST


class Team:
    def __init__(self, backend: Backend) -> None:
        # Every process loads the whole base, which the study has shown to fit on one device.
        os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
        os.environ["ACCELERATE_DEEPSPEED_ZERO3_INIT"] = "false"
        self._state = PartialState(cpu=backend.torch_device == HOST)
        self.rank, self.size = self._state.process_index, self._state.num_processes
        self.leads, self.device = self.rank == 0, self._state.device

    def share(self, examples: Sequence[Example]) -> list[Example]:
        """This process's part, which may be empty. Dealing by length evens out the work."""
        if self.size == 1:
            return list(examples)
        return sorted(examples, key=len, reverse=True)[self.rank :: self.size]

    def sum(self, *values: float | torch.Tensor) -> list[float]:
        total = torch.tensor([float(it) for it in values], dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(total := total.to(self.device))
        return total.tolist()

    def wait(self) -> None:
        self.sum(0)

    def part(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()
