"""How long the trainings of a study with a goal are."""

_SHORTEST = 1 / 16  # of the goal's rows
_FEWEST_STEPS = 4  # A shorter trial says nothing about the learning rate.


def trial_share(goal_steps: float) -> float:
    """The least power of two, from `_SHORTEST` on, that leaves a trial enough steps."""
    share = _SHORTEST
    while share < 1 and share * goal_steps < _FEWEST_STEPS:
        share *= 2
    return share


def goal_size(rows: int, share: float, epochs: float) -> tuple[int, int]:
    """The rows and the examples of a training on that share of the goal's rows."""
    taken = max(1, round(share * rows))
    return taken, max(1, round(epochs * taken))
