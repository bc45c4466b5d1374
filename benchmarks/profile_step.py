"""Where the time of this trainer's step goes, by operator or GPU kernel."""

import argparse
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks import workloads
from benchmarks.contenders import our_trainer
from benchmarks.workloads import LEARNING_RATE, now
from sweeper.core.knobs import KNOBS
from sweeper.core.models import ModelSource
from sweeper.models.loading import load_base, make_ready
from sweeper.training.trainer import Trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--shape", help="a folder with a config.json: use random weights")
    parser.add_argument("--checkpointing", nargs="+", default=["false"])
    parser.add_argument("--long-rows", type=int, help="also profile rows this long")
    args = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    if args.shape:
        with torch.device(device):
            config = AutoConfig.from_pretrained(args.shape)
            base = make_ready(AutoModelForCausalLM.from_config(config, dtype=dtype))
    else:
        base = load_base(ModelSource(args.model, args.model), "none", dtype, device)
    work = [workloads.from_file(args.data, AutoTokenizer.from_pretrained(args.model), 8, 1, 1024)]
    work += [workloads.long_rows(work[0], args.long_rows, 1)] if args.long_rows else []
    for each in work:
        for mode in args.checkpointing:
            knobs = dict(batch_size=8, precision="bf16" if on_gpu else "fp32")
            knobs |= dict(checkpointing=KNOBS["checkpointing"].check(mode))
            longest = max(map(len, each.examples))
            trainer = our_trainer(base, args.shape or args.model, longest, **knobs)
            print(f"\n{each.name}, {each.tokens} tokens, checkpointing {mode}")
            show(trainer, each, on_gpu)


def show(trainer: Trainer, work: workloads.Workload, on_gpu: bool) -> None:
    for _ in range(4 if on_gpu else 1):
        start = now()
        trainer.step(work.examples, LEARNING_RATE)
        seconds = now() - start
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as trace:
        start = now()
        trainer.step(work.examples, LEARNING_RATE)
        seconds = seconds if on_gpu else now() - start
        now()
    column = "self_device_time_total" if on_gpu else "self_cpu_time_total"
    times = sorted(
        ((getattr(it, column) / 1e6, it.count, it.key) for it in trace.key_averages()), reverse=True
    )
    busy = sum(time for time, *_ in times)
    print(
        f"{seconds * 1000:.0f} ms, {work.tokens / seconds:,.0f} tokens/s, busy {busy / seconds:.0%}"
    )
    for time, count, name in times[:18]:
        print(f"{time / seconds:6.1%} {count:5} {name[:70]}")


if __name__ == "__main__":
    main()
