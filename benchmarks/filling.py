"""How well the trainer fills a device: its speed within a given memory, beside TRL's.

Each setting takes the same timed steps from the same adapters, after one that warms it up. Memory
is the peak above the weights for the worst micro-batch: by the probe here, and for TRL by a step
that has the file's longest row.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import contenders, workloads
from benchmarks.workloads import LEARNING_RATE, Workload, now
from sweeper.devices.opening import open_device
from sweeper.devices.storage_meter import StorageMeter
from sweeper.measure.probe import probe
from sweeper.models.loading import load_config, resident_tensors
from sweeper.spec.load import spec_from_dict
from sweeper.training.memory import PeakMeter
from sweeper.training.preparation import prepare

BASE = "HuggingFaceTB/SmolLM2-135M"
_BATCHES = (1, 2, 4, 8)


@dataclass(frozen=True)
class Result:
    speed: float
    peak_bytes: int
    loss: float

    def __str__(self) -> str:
        return (
            f"{self.speed:,.0f} tokens/s, {self.peak_bytes / 2**20:,.0f} MiB, loss {self.loss:.4f}"
        )


class Bench:
    def __init__(self, file: Path, model: str, precision: str, step: int, steps: int) -> None:
        space = {"batch_size": step, "effective_batch_size": step}
        spec = spec_from_dict({"model": model, "data": {"train": file}, "space": space})
        data = prepare(spec.tokenization(spec.sources[0]))
        rows = list(data.train.stream(0).between(0, step * (steps + 1)))
        self.warm_up, *timed = (rows[start : start + step] for start in range(0, len(rows), step))
        self.work = Workload(file.name, timed)
        self.sample = data.sample(spec.sample_sizes())
        self.flops = workloads.useful_flops(load_config(data.facts.source), self.work)
        self.longest = next(data.train.examples("length DESC", 1))
        self.model = model
        self.precision = precision
        self.base = contenders.load("sweeper", model, precision, "none")

    def trainer(self, batch_size: int, holds: bool = True, **knobs: Any) -> Any:
        knobs = {"batch_tokens": self.sample.usual_tokens(batch_size)} | knobs
        knobs |= dict(batch_size=batch_size, effective_batch_size=len(self.warm_up))
        held_tokens = self.sample.held_tokens if holds else 0
        known = self.base, self.model, len(self.longest), held_tokens
        return contenders.our_trainer(*known, precision=self.precision, **knobs)

    def peak_bytes(self, trainer: Any) -> int:
        frozen = (each for each in resident_tensors(trainer.model) if not each.requires_grad)
        meter = PeakMeter(trainer)
        with meter.measuring():
            probe(trainer, self.sample.longest)
        trainer.reset()
        return meter.peak_bytes - StorageMeter(frozen).live_bytes

    def ours(self, name: str, batch_size: int, **knobs: Any) -> Result:
        trainer = self.trainer(batch_size, **knobs)
        peak = self.peak_bytes(trainer)
        trainer.step(self.warm_up, LEARNING_RATE)
        start = now()
        losses = [trainer.step(step, LEARNING_RATE) for step in self.work.steps]
        seconds = now() - start
        found = Result(self.work.tokens / seconds, peak, losses[-1])
        share = self.flops / seconds / workloads.matmul_rate(self.precision)
        print(f"  sweeper, {name}: {found}, {share:.0%} of the matrix rate", flush=True)
        return found

    def trl(self) -> Result:
        def run(warm_up: Any, steps: Any, metered: bool) -> contenders.Result:
            settings = contenders.Run("batch 1", False, [warm_up], steps, metered)
            return contenders.train_peer("trl", self.base, self.model, self.precision, "", settings)

        timed = run(self.warm_up, self.work.steps, metered=False)
        shortest = min(self.warm_up, key=len)
        peak = run([shortest] * 2, [[shortest, self.longest]], metered=True).peak_bytes
        assert peak
        found = Result(self.work.tokens / timed.seconds, peak, timed.loss)
        print(f"  TRL, batch 1: {found}", flush=True)
        return found


def within_trls_memory(bench: Bench) -> None:
    theirs = bench.trl()
    fits = (
        n for n in reversed(_BATCHES) if bench.peak_bytes(bench.trainer(n)) <= theirs.peak_bytes
    )
    batch_size = next(fits)
    ours = bench.ours(f"batch {batch_size}", batch_size)
    print(f"  Within TRL's memory: {ours.speed / theirs.speed:.2f} times its speed")


def capped(bench: Bench) -> None:
    free = bench.ours("batch 8, no cap", 8, batch_tokens="none")
    _compare("With the cap", bench.ours("batch 8", 8), free)


def held_prefix(bench: Bench) -> None:
    anew = bench.ours("batch 1, the prefix anew each time", 1, holds=False)
    _compare("With the prefix held", bench.ours("batch 1", 1), anew)
    _compare("At batch 16 against TRL", bench.ours("batch 16", 16), bench.trl())


def _compare(name: str, ours: Result, other: Result) -> None:
    memory = ours.peak_bytes / other.peak_bytes
    print(
        f"  {name}: {ours.speed / other.speed:.2f} times the speed, in {memory:.0%} of the memory"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the three files")
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()
    device = open_device("auto")
    cases = [
        (within_trls_memory, file, BASE, precision, 8)
        for precision in ("fp32", "bf16")[: 1 + device.native_bf16]
        for file in ("gsm8k.jsonl", "alpaca_seed.json")
    ]
    cases.append((capped, "alpaca_seed.json", BASE, "fp32", 8))
    cases.append((held_prefix, "function_calls.jsonl", f"{BASE}-Instruct", "fp32", 16))
    for measure, file, model, precision, step in cases:
        print(f"{file}, {precision}, {step} examples a step", flush=True)
        measure(Bench(args.data / file, model, precision, step, args.steps))


if __name__ == "__main__":
    main()
