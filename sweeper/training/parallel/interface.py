"""What a way of using devices has to do."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

from sweeper.data.example import Example
from sweeper.models.batch import Batch
from sweeper.training.parallel.processes import ProcessGroup

if TYPE_CHECKING:
    from sweeper.training.trainer import Trainer


class Parallelism(Protocol):
    """The parts of a step, and of saving, that differ between those ways."""

    group: ProcessGroup

    def attach(self, trainer: "Trainer") -> None:
        """Called once, when the trainer has its model and optimizer."""

    def batches(self, trainer: "Trainer", examples: Sequence[Example], most: int) -> list[Batch]:
        """This process's micro-batches of the examples, of which there are never over `most`."""

    def accumulating(self) -> AbstractContextManager[object]:
        """Surrounds the forward and backward pass of each micro-batch."""

    def backward(self, trainer: "Trainer", loss: Tensor) -> None: ...

    def update(self, trainer: "Trainer") -> None:
        """Sum the processes' gradients, clip them, step the optimizer, and clear them."""

    def weights(self, trainer: "Trainer") -> dict[str, Tensor]:
        """The trained ones. Every process must call this, and the main one gets them."""

    def save(self, trainer: "Trainer", folder: Path) -> None: ...

    def load(self, trainer: "Trainer", folder: Path) -> None: ...
