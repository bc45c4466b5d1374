"""The scalars of one AdamW step, worked out on the host in double precision."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AdamWStep:
    """The weight loses `weight * decay + size * mean / (sqrt(square) + eps)`."""

    mean_share: float  # of the new gradient in its running mean
    square_share: float
    size: float
    eps: float
    decay: float

    @classmethod
    def of(
        cls, number: int, rate: float, betas: tuple[float, float], eps: float, weight_decay: float
    ) -> "AdamWStep":
        """Step `number`, counted from 1. Both bias corrections are folded into the scalars."""
        root = (1 - betas[1] ** number) ** 0.5
        size = rate * root / (1 - betas[0] ** number)
        return cls(1 - betas[0], 1 - betas[1], size, eps * root, float(rate * weight_decay))
