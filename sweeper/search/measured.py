"""What finished trials already tell about a new one."""

from collections.abc import Sequence

from sweeper.core.sharing import Key, cost_key, loss_key
from sweeper.study.trial import Trial


class Measured:
    """The trial that measured each loss and each cost, by `loss_key` and `cost_key`."""

    def __init__(self, trials: Sequence[Trial]) -> None:
        self.complete = [trial for trial in trials if trial.is_complete]
        self.losses: dict[Key, Trial] = {}
        self.costs: dict[Key, Trial] = {}
        for trial in self.complete:
            if trial.result.loss_from_trial is None:
                self.losses.setdefault(loss_key(trial.config), trial)
            earlier = self.costs.get(cost_key(trial.config))
            is_settled = earlier and earlier.result.is_reliable
            if trial.result.speed_from_trial is None and not is_settled:
                self.costs[cost_key(trial.config)] = trial

    @property
    def yardstick_seconds(self) -> float | None:
        """The first trial that is timed sets the pace that every later speed is stated at."""
        return next(filter(None, (trial.result.yardstick_seconds for trial in self.complete)), None)
