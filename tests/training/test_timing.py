"""The rules of timing, on a made-up machine whose clock and pace the test decides."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from sweeper.measure import timing, yardstick
from tests import tiny

ROWS = tiny.examples(2)
TRUE_SPEED = sum(map(len, ROWS)) / 2


@pytest.fixture
def hasty_timing() -> None:
    """In place of conftest.py's, so that these tests get the real rules."""


class Machine:
    """A step takes two seconds, and the yardstick a millisecond, times `slowness(now)`."""

    def __init__(self, monkeypatch, slowness=lambda now: 1, pauses=()):
        self.now, self.steps, self._slowness, self._pauses = 0.0, 0, slowness, dict(pauses)
        clock = SimpleNamespace(perf_counter=self._time, monotonic=self._time, sleep=self._pass)
        for module in (timing, yardstick):
            monkeypatch.setattr(module, "time", clock)
        self.backend, self.config = self, SimpleNamespace(effective_batch_size=2)
        self.rehearsing = nullcontext
        self.on_phase, self._yardstick = lambda phase: None, yardstick.Yardstick(self.yardstick)

    def _time(self):
        return self.now

    def _pass(self, seconds):
        self.now += seconds

    def synchronize(self):
        pass

    def yardstick(self):
        return [0.001 * self._slowness(self.now)] * 4

    def step(self, examples, rate):
        self.steps += 1
        self.now += self._pauses.get(self.steps, 0)
        for _ in range(2):
            self.on_phase("forward")
            self.now += self._slowness(self.now)

    def speed(self, reference=None):
        return timing.time_steps(self, ROWS, self._yardstick, reference)


def test_a_gpu_that_throttles_under_the_trial_is_given_its_throttled_speed(monkeypatch):
    machine = Machine(monkeypatch, slowness=lambda now: 1 if now < 1 else 2.5)
    speed = timing.time_by_the_clock(machine, ROWS)
    assert speed.tokens_per_second == pytest.approx(TRUE_SPEED / 2.5)
    assert speed.uncorrected_tokens_per_second == speed.tokens_per_second


def test_timing_stops_as_soon_as_two_passes_agree(monkeypatch):
    machine = Machine(monkeypatch)
    assert machine.speed().tokens_per_second == pytest.approx(TRUE_SPEED)
    assert machine.steps == 2


@pytest.mark.parametrize("step", [1, 2])
def test_a_pass_with_a_pause_is_timed_again(monkeypatch, step):
    machine = Machine(monkeypatch, pauses={step: 30})
    speed = machine.speed()
    assert (speed.tokens_per_second, machine.steps) == (pytest.approx(TRUE_SPEED), 3)
    assert speed.tokens_per_second_error < 1e-6


def test_a_neighbour_that_soon_leaves_is_waited_out(monkeypatch):
    machine = Machine(monkeypatch, lambda now: 4 if 4.5 < now < 20 else 1)
    first = machine.speed()
    second = machine.speed(first.yardstick_seconds)
    assert second.uncorrected_tokens_per_second == pytest.approx(TRUE_SPEED)
    assert second.is_reliable


@pytest.mark.parametrize(("slowness", "reliable"), [(1.1, True), (1.3, True), (3, False)])
def test_lasting_drift_is_corrected_and_much_of_it_is_not_trusted(monkeypatch, slowness, reliable):
    machine = Machine(monkeypatch, lambda now: slowness if now > 5 else 1)
    first = machine.speed()
    machine.now = 10
    second = machine.speed(first.yardstick_seconds)
    assert second.uncorrected_tokens_per_second == pytest.approx(TRUE_SPEED / slowness)
    assert second.tokens_per_second == pytest.approx(TRUE_SPEED)
    assert second.is_reliable == reliable
    assert machine.steps <= 2 + 4


def test_passes_that_never_agree_end_with_a_large_error(monkeypatch):
    machine = Machine(monkeypatch, pauses={step: 3**step for step in range(20)})
    assert not machine.speed().is_reliable
    assert machine.steps == 4
