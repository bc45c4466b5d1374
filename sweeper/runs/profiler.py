"""Measure several executions of one recipe, inside one training."""

import gc
import time
from collections.abc import Callable
from itertools import cycle

from sweeper.core.knobs import Execution
from sweeper.core.measures import Cost
from sweeper.core.outcomes import OutOfMemory, Phase
from sweeper.core.sharing import ROOM
from sweeper.measure.probe import probe
from sweeper.measure.timing import Timing
from sweeper.measure.yardstick import Yardstick
from sweeper.models.out_of_memory import explain, out_of_memory_message
from sweeper.runs.job import Job
from sweeper.training.memory import PeakMeter
from sweeper.training.trainer import Trainer, chunks


def peak_bytes(job: Job, trainer: Trainer) -> int:
    """Real steps would miss the file's worst batch, so it is probed."""
    meter = PeakMeter(trainer, job.memory_limit_bytes)
    with meter.measuring():
        probe(trainer, job.sample.longest, job.sample.eval, job.sample.general.probed)
    return meter.peak_bytes


class Profiler:
    """Making one probes each execution. If the job's own runs out of memory, that is raised.

    Those that fit then take the training's steps in turn, and the fastest takes the rest.
    """

    def __init__(
        self,
        job: Job,
        trainer: Trainer,
        yardstick: Yardstick | None,
        on_execution: Callable[[int], None],
        phase: Callable[[], Phase],
    ) -> None:
        self._job = job
        self._trainer = trainer
        self._on_execution = on_execution
        self._executions: list[Execution] = [job.config.execution, *job.others]
        self._peaks = {0: self._probed()}  # in use and reserved, of those that fit
        self._too_large: dict[int, OutOfMemory] = {}
        for place in range(1, len(self._executions)):
            try:
                self._use(place)
                self._peaks[place] = self._probed()
            except (RuntimeError, MemoryError) as error:
                if not (message := out_of_memory_message(error)):
                    raise
                limit = int(job.memory_limit_bytes)
                self._too_large[place] = explain(message, phase(), limit, trainer.backend)
                trainer.reset()
        self._fitting = list(self._peaks)
        self._timing = Timing(len(self._fitting), yardstick)
        self._turn: int | None = None  # the place in `_fitting` of the one that is being timed
        self._use(0)

    def _probed(self) -> tuple[int, int | None]:
        gc.collect()
        self._trainer.backend.release()
        found = peak_bytes(self._job, self._trainer), self._trainer.backend.reserved_bytes()
        self._trainer.reset()
        return found

    def _use(self, place: int) -> None:
        self._on_execution(place)
        self._trainer.use(self._executions[place])

    def before_step(self, step: int) -> None:
        """The turn goes by the step's number, so a resumed training takes the same ones."""
        if not self._timing.is_plenty:
            self._take_turn(step % len(self._fitting))
        elif self._turn is not None:
            self._turn = None
            self._use(self._fastest())

    def _take_turn(self, turn: int) -> None:
        if turn != self._turn:
            self._use(self._fitting[turn])
        self._turn = turn

    def after_step(self, tokens: int, seconds: float) -> None:
        if self._turn is not None:
            self._timing.add(self._turn, tokens, seconds)

    def end_steps(self) -> None:
        """What follows the steps runs under the job's own execution."""
        self._turn = None
        self._use(0)

    def _fastest(self) -> int:
        speeds = dict(zip(self._fitting, self._timing.speeds(None), strict=True))

        def rank(place: int) -> tuple[bool, float]:
            has_room = self._peaks[place][0] <= ROOM * self._job.memory_limit_bytes
            return has_room, speeds[place].tokens_per_second

        return max(speeds, key=rank)

    def costs(self) -> list[Cost | OutOfMemory]:
        """Of the job's own execution, and then of the others."""
        steps = cycle(chunks(self._job.sample.timed, self._job.config.effective_batch_size))
        while not self._timing.is_enough:
            self._take_turn(self._timing.least_timed)
            examples = next(steps)
            start = time.perf_counter()
            with self._trainer.rehearsing():
                self._trainer.step(examples, rate=0.0)
            self.after_step(sum(map(len, examples)), time.perf_counter() - start)
        found: dict[int, Cost | OutOfMemory] = dict(self._too_large)
        speeds = self._timing.speeds(self._job.yardstick_seconds)
        for (place, (peak, reserved)), speed in zip(self._peaks.items(), speeds, strict=True):
            found[place] = Cost(
                **vars(speed), peak_memory_bytes=peak, reserved_memory_bytes=reserved
            )
        return [found[place] for place in sorted(found)]
