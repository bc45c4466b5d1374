"""The recipes that the script tries. Each comes with smaller ones, in case it does not fit."""

import math
from collections.abc import Iterable, Iterator
from itertools import product

from sweeper.core.files import Json
from sweeper.core.knobs import LEANEST, RECIPE, Recipe
from sweeper.search.loop import TrialLoop
from sweeper.spec.domains import ends, is_inside, landmarks, steps
from sweeper.study import prior, rates
from sweeper.study.trial import Trial

STRIDE = 2.5  # times, between the rates of a bracket
Alternatives = list[Json]  # points, the best first


class Recipes:
    """Every answer is a function of the stored trials."""

    def __init__(self, loop: TrialLoop) -> None:
        self._loop = loop
        self._domains = loop.setup.spec.domains
        self._guess = prior.first_guess(self._domains)

    def trained(self) -> list[Trial]:
        """The short trials that have trained a recipe of the present space."""
        allowed = {name: self._domains[name] for name in RECIPE}
        return [t for t in self._loop.study.trials if t.has_trained and is_inside(t.point, allowed)]

    def first_guess(self) -> Alternatives:
        found = []
        for point, recipe in self._until_trained(self._guesses()):
            rate = rates.prior_rate(self._loop.study, recipe) or recipe.learning_rate
            found.append(self._at_rate(point, rate))
        return found

    def _guesses(self) -> Iterator[Json]:
        """The prior's, and then ever leaner ones."""
        leanest = {k: v for k, v in LEANEST.items() if self._domains[k].holds(v)}
        changes = [{}, *({k: v} for k in RECIPE for v in ends(self._domains[k])), leanest]
        for model, change in product(ends(self._domains["model"]), changes):
            yield from self.sizes(self._guess | {"model": model} | change)

    def start(self) -> Trial | None:
        """The trial of the first guess that fitted."""
        trained = self.trained()
        alike = (t for point in self._guesses() for t in trained if _agree(t.point, point))
        return next(alike, trained[0]) if trained else None

    def beside(self, trial: Trial, times: float, rate: float = 0) -> Alternatives:
        """The trial at the space's nearest rate to that many times `rate`, or else its own."""
        rate = rate or trial.config.learning_rate
        values = map(float, steps(self._domains["learning_rate"]).values)
        side = [each for each in values if each and rate and (each - rate) * (times - 1) > 0]
        side.sort(key=lambda each: abs(math.log(each / rate / times)))
        return [trial.point | {"learning_rate": each} for each in side[:1]]

    def other_models(self) -> list[Alternatives]:
        return self._each_alone({"model": name} for name in ends(self._domains["model"]))

    def other_sizes(self) -> list[Alternatives]:
        """Each quantization, the lowest rank, and the smallest corner."""
        smallest = prior.smallest(self._domains)
        changes: list[Json] = [{"quantization": q} for q in ends(self._domains["quantization"])]
        return self._each_alone([*changes, {"lora_rank": smallest["lora_rank"]}, smallest])

    def other_values(self) -> list[Alternatives]:
        trained = self.trained()
        listed = ((name, value) for name in RECIPE for value in prior.listed(name, self._domains))
        return self._each_alone({k: v} for k, v in listed if all(t.point[k] != v for t in trained))

    def second_chances(self) -> list[Alternatives]:
        """A lower rate for each recipe whose only trial has diverged."""
        study = self._loop.study
        diverged = (trial for trial in self.trained() if trial.has_diverged)
        alone = (t for t in diverged if len(rates.losses_by_rate(study, t.config.recipe)) == 1)
        return [self.beside(trial, 1 / STRIDE) for trial in alone]

    def _each_alone(self, changes: Iterable[Json]) -> list[Alternatives]:
        found = {}
        for change in changes:
            sizes = (each for each in self.sizes(self.changed(change)) if each | change == each)
            if untrained := [point for point, _ in self._until_trained(sizes)]:
                found[repr(untrained[0])] = untrained
        return list(found.values())

    def changed(self, change: Json) -> Json:
        """The best of the first guess's kind, changed. Its rate moves as the prior's does."""
        study = self._loop.study
        if not (start := self.start()):
            return {}
        free = () if "model" in change else ("model", "lora_rank", "quantization")
        alike = [
            trial
            for trial in self.trained()
            if trial.is_complete and _agree(trial.point, start.point, free)
            if trial.config.model != start.config.model or _agree(trial.point, start.point)
        ]
        fewest = float(min(ends(self._domains["epochs"])))
        in_time = [trial for trial in alike if study.is_in_time(trial, fewest)]
        base = min(in_time or alike, key=study.log_loss, default=start)
        base = rates.at_best_rate(study, base, alike)
        point = base.point | change
        if "model" in change or not self._recipe(point):  # The size that fitted may not apply.
            point |= {name: self._guess[name] for name in ("lora_rank", "quantization")} | change
        recipes = base.config.recipe, self._recipe(point) or base.config.recipe
        old, new = (rates.prior_rate(study, recipe) for recipe in recipes)
        if old and new and old != new:
            return self._at_rate(point, base.config.learning_rate * new / old)
        return point

    def sizes(self, point: Json) -> Iterator[Json]:
        """The point, and then at lower ranks and on coarser bases."""
        if not point:
            return
        coarser = prior.QUANTIZATIONS[prior.QUANTIZATIONS.index(point["quantization"]) :]
        lower = [r for r in landmarks(self._domains["lora_rank"]) if r < point["lora_rank"]]
        for quantization in filter(self._domains["quantization"].holds, coarser):
            for rank in (point["lora_rank"], *sorted(lower, reverse=True)):
                yield point | {"quantization": quantization, "lora_rank": rank}

    def _until_trained(self, points: Iterable[Json]) -> Iterator[tuple[Json, Recipe]]:
        """Those that can run, up to the first that has trained at any rate."""
        trained = {rates.apart_from_rate(trial.config.recipe) for trial in self.trained()}
        for point in points:
            if recipe := self._recipe(point):
                if rates.apart_from_rate(recipe) in trained:
                    return
                yield point, recipe

    def _recipe(self, point: Json) -> Recipe | None:
        return next((option.config.recipe for option in self._loop.executions.of(point)), None)

    def _at_rate(self, point: Json, rate: float) -> Json:
        return point | {"learning_rate": prior.nearest_rate(self._domains["learning_rate"], rate)}


def _agree(point: Json, other: Json, free: tuple[str, ...] = ()) -> bool:
    """In their recipes, apart from the rate and the free knobs."""
    return all(point[k] == other[k] for k in RECIPE if k not in ("learning_rate", *free))
