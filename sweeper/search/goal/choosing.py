"""Which settings to train next, and for how long."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from sweeper.core.knob import Point
from sweeper.core.knobs import TrialConfig
from sweeper.core.sharing import SETTING, Key, setting
from sweeper.search.goal.stages import Stage, stages
from sweeper.search.goal.suggestions import suggestions
from sweeper.spec.domains import is_inside
from sweeper.study.forecast import Forecast
from sweeper.study.recommendation import leader
from sweeper.study.study import Study

# Standard deviations of doubt that count for a setting: while trainings are short, and at full
# length. So one that starts slowly still gets its turn while it might win.
OPTIMISM, FULL_OPTIMISM = 1.0, 0.0
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Training:
    point: Point
    config: TrialConfig
    share: float


@dataclass(frozen=True)
class Chooser:
    """It keeps no state, so a study that was killed goes on as it would have."""

    budget: float  # in full trainings
    sampler: str
    seed: int
    resolve: Callable[[Point], TrialConfig | None]

    def next(
        self,
        study: Study,
        points: Mapping[int, Point],
        running: Collection[Training] = (),
        unfit: Collection[Training] = (),
    ) -> Training | None:
        """None if nothing can start now. `points` are the trials' as the space writes them."""
        forecast, first = Forecast(study), study.manifest.trial_share or 1
        made = [
            *(Training(points[t.number], t.config, t.share_of_goal or 1) for t in study.trainings),
            *running,
        ]
        closed = forecast.diverged | {setting(each.config) for each in unfit}
        candidates = self._candidates(study, forecast, made, closed, unfit)
        for stage in stages(self.budget, first):
            if stage.share == 1 > first and any(each.share < 1 for each in running):
                return None  # The dearest choice waits for all the evidence.
            # One training is always allowed, or a small budget would give no result at all.
            left = self._left(study, stage, made) if made else 1
            taken = {setting(each.config) for each in made if each.share >= stage.share}
            taken |= {setting(each.config) for each in running}
            free = [each for each in candidates if setting(each.config) not in taken]
            for choice in _most_promising_first(study, forecast, free, stage):
                # Each setting has a short trial first, which also measures its speed and memory.
                is_new = not forecast.longest(choice.config)
                shares = {first, stage.share} if is_new else {stage.share}
                if study.work(choice.config, sum(shares)) <= left + _ROUNDING:
                    return Training(choice.point, choice.config, min(shares))
        return None

    def _left(self, study: Study, stage: Stage, made: list[Training]) -> float:
        work = [(each.share, study.work(each.config, each.share)) for each in made]
        up_to_here = sum(amount for share, amount in work if share <= stage.share)
        return min(stage.allowance - up_to_here, self.budget - sum(amount for _, amount in work))

    def _candidates(
        self,
        study: Study,
        forecast: Forecast,
        made: list[Training],
        closed: set[Key],
        unfit: Collection[Training],
    ) -> list[Training]:
        """The settings that were tried, and those that Optuna suggests."""
        tried = {setting(each.config): each for each in (*made, *unfit)}
        losses, _ = forecast.log_losses([each.config for each in tried.values()])
        told = [
            (each.point, None if key in closed else float(loss))
            for (key, each), loss in zip(tried.items(), losses, strict=True)
        ]
        seed = hash((self.seed, len(made), len(unfit))) % 2**32
        new: dict[Key, Training] = {}
        for batch in suggestions(study.domains, told, self.sampler, seed):
            for point in batch:
                if (config := self.resolve(point)) and setting(config) not in tried:
                    new.setdefault(setting(config), Training(point, config, 0))
            if new:
                break
        # A space that was narrowed leaves some outside. Knobs of speed and memory do not count.
        allowed = {name: study.domains[name] for name in SETTING}
        usable = (each for key, each in (tried | new).items() if key not in closed)
        return [each for each in usable if is_inside(each.point, allowed)]


def _most_promising_first(
    study: Study, forecast: Forecast, candidates: list[Training], stage: Stage
) -> Iterator[Training]:
    means, doubts = forecast.log_losses([each.config for each in candidates])
    is_last = stage.share == 1 > (study.manifest.trial_share or 1)
    hopes = means - (FULL_OPTIMISM if is_last else OPTIMISM) * doubts
    ordered = [candidates[place] for place in np.argsort(hopes, kind="stable")]
    if trained := [found for each in ordered if (found := forecast.longest(each.config))]:
        best = leader(forecast, trained)
        if best is not trained[0]:
            yield next(each for each in ordered if setting(each.config) == setting(best.config))
    yield from ordered
