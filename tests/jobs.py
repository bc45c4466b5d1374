"""Trials run in this process, through the worker's own handler."""

import pytest

from sweeper.runs.job import Job
from sweeper.spec.load import spec_from_dict
from sweeper.spec.rules import Rules
from sweeper.workers.handler import Handler
from sweeper.workers.messages import PrepareSample, RunTrial
from tests import tiny


def needs(device, precision="", attention="", **_):
    """Skip what cards before Ampere cannot run."""
    if precision.startswith("bf16") and not (device.native_bf16 or device.emulates_bf16):
        pytest.skip("needs bf16")
    if attention == "flash" and not device.flash_attention:
        pytest.skip("needs flash attention")


class Bench:
    def __init__(self, device, model, folder, data=None, space=None, **budget):
        data = {"train": tiny.write_sums(folder / "sums.jsonl"), "eval": 0.2} | (data or {})
        budget = {"train_examples": 16, "eval_examples": 8} | budget
        written = {
            "model": model,
            "data": data,
            "budget": budget,
            "space": {"batch_size": 8, "effective_batch_size": 8} | (space or {}),
        }
        self.spec = spec_from_dict(written)
        self.handler = Handler(device, lambda progress: None)
        self.facts, self.sample = self.handler.handle(
            PrepareSample(self.spec.tokenization(self.spec.sources[0]), self.spec.sample_sizes())
        ).value
        self.size = self.sample.summary.train_examples, budget["train_examples"]
        self.examples = list(self.sample.train.between(0, budget["train_examples"]))
        usual_tokens = {(str(model), ""): self.sample.usual_tokens}
        self.rules = Rules(device, {str(model): self.facts}, self.sample.has_pairs, usual_tokens)

    def job(self, limit=2**33, **knobs):
        point = dict(batch_size=4, effective_batch_size=8, precision="fp32", learning_rate=0.003)
        config = self.rules.resolve({"model": self.facts.source.name} | point | knobs)
        sample = self.sample.mixing(config.retain_share)
        return Job(config, self.facts.source, sample, 0, limit, *self.size)

    def run(self, **knobs):
        return self.outcome(self.job(**knobs))

    def outcome(self, job):
        answer = self.handler.handle(RunTrial(job)).value
        return getattr(answer, "outcome", answer)
