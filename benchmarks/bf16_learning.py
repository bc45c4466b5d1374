"""How much of fp32's improvement does a full fine-tune in bf16 get, at a low learning rate?"""

import argparse
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import workloads
from sweeper.core.models import ModelSource
from sweeper.devices.opening import backend_of, open_device
from sweeper.models.adapters import make_trainable
from sweeper.models.examining import examine
from sweeper.models.loading import load_base, load_tokenizer
from sweeper.models.precision import weight_dtype
from sweeper.spec.rules import Rules
from sweeper.training.optimizers import learning_rate
from sweeper.training.trainer import Trainer

aten = torch.ops.aten
_PRODUCTS = (aten.mm, aten.addmm, aten.addmm_)
_HELD_OUT_STEPS = 8


class _Widened(TorchDispatchMode):
    """A CPU without bf16 instructions takes bf16 products some fifty times as slowly.

    This takes them in fp32 and rounds the result, which is the same arithmetic.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func.overloadpacket not in _PRODUCTS or args[0].dtype != torch.bfloat16:
            return func(*args, **kwargs)
        out = kwargs.pop("out", args[0] if func.overloadpacket is aten.addmm_ else None)
        result = func.overloadpacket(*(x.float() for x in args), **kwargs).bfloat16()
        return result if out is None else out.copy_(result)


def improvement(args: argparse.Namespace, stock: bool = False, **knobs: Any) -> float:
    """The fall in held-out loss. It is scored in fp32, so only the weights differ."""
    device, facts = open_device("auto"), examine(ModelSource(args.model, args.model))
    rules, place = Rules(device, {args.model: facts}), backend_of(device).torch_device
    tokenizer, count = load_tokenizer(facts.source), args.steps + _HELD_OUT_STEPS
    steps = workloads.from_file(args.data, tokenizer, args.batch, count, 256).steps
    held_out = [example for step in steps[args.steps :] for example in step]

    def build(**knobs: Any) -> Trainer:
        point = dict(model=args.model, method="full", learning_rate=args.rate, batch_size=2)
        config = rules.resolve(point | knobs)
        assert config is not None
        base = load_base(facts.source, "none", weight_dtype(config.precision), place)
        return Trainer(make_trainable(base, config, 0), config, device, 256, stock_optimizer=stock)

    def score(trainer: Trainer) -> float:
        scorer.model.load_state_dict(trainer.model.state_dict())
        return scorer.evaluate(held_out).loss

    trainer, scorer = build(**knobs), build(precision="fp32")
    before = score(trainer)
    rates = [learning_rate(trainer.config, step, args.steps) for step in range(args.steps)]
    with nullcontext() if device.native_bf16 else _Widened():
        for step, rate in zip(steps, rates, strict=False):
            trainer.step(step, rate)
    return before - score(trainer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rate", type=float, default=1e-5)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--optimizers", nargs="+", default=["adamw"])
    args = parser.parse_args()
    for optimizer in args.optimizers:
        exact = improvement(args, precision="fp32", optimizer=optimizer)
        print(f"{optimizer}: fp32 lowers the loss by {exact:.4f}", flush=True)
        for name, stock in (("stochastically", False), ("to the nearest", True)):
            found = improvement(args, stock, precision="bf16", optimizer=optimizer)
            print(f"  bf16, rounded {name}: {found:.4f}, or {found / exact:.0%}", flush=True)


if __name__ == "__main__":
    main()
