"""This trainer beside its peers: the same examples, model, adapters, precision and checkpointing.

Each library runs in its own process. They take turns, so that drift in the machine falls on all.
"""

import argparse
import json
import math
import shutil
import sys
import tempfile
import traceback
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from benchmarks import contenders, operations, workloads
from benchmarks.card import checks
from benchmarks.contenders import Run
from benchmarks.workloads import Workload
from sweeper.data.example import Example
from sweeper.data.prefixes import shared_share

_OURS = ("sweeper", "sweeper offload")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", nargs="+", type=Path, help="training files")
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="the model, or its tokenizer alone")
    add("--shape", help="use random weights: 1b, 8b, general, or a folder with a config.json")
    add("--libraries", nargs="+", choices=contenders.SETTINGS, help="default: all installed")
    add("--unsloth-path", help="a folder of packages for Unsloth alone, as it pins older ones")
    add("--quantization", nargs="+", help="default: none, and on a GPU nf4 too")
    add("--checkpointing", choices=["true", "false"], help="default: true on a GPU")
    add("--batch", type=int, default=8)
    add("--steps", type=int, help="timed steps for each file; default 2, or 6 on a GPU")
    add("--long-rows", type=int, help="also train on rows this long; default 4096 on a GPU")
    add("--repeats", type=int, default=2)
    add("--stock", action="store_true", help="also this trainer with `kernels: none`")
    add("--skip-kernels", action="store_true")
    add("--out", type=Path, help="a folder for the raw results and the libraries' logs")
    return parser.parse_args()


def plan(
    library: str, work: Workload, on_gpu: bool, checkpointing: bool, repeat: int, stock: bool
) -> list[Run]:
    # A GPU picks kernels by shape, so it warms up on the timed steps. A CPU needs only a token one.
    stub = [
        [
            Example(it.tokens[-4:], it.trained[-4:] & [False, True, True, True])
            for it in work.steps[0]
        ]
    ]
    settings = contenders.SETTINGS[library]
    unhelpful = {"batch 1"} if on_gpu else {"offload"}
    unhelpful |= {"flat", "batch 1"} if len(work.steps[0]) == 1 else set()
    unhelpful |= set() if checkpointing else {"offload"}
    unhelpful |= set() if stock else {"stock"}
    unhelpful |= set() if shared_share(work.examples, len(work.steps[0])) > 0.05 else {"unshared"}
    runs = [
        Run(setting, checkpointing, work.steps if on_gpu else stub, work.steps, metered=False)
        for setting in settings
        if setting not in unhelpful
    ]
    if not on_gpu and repeat == 0:
        metered = {"sweeper": ["", "stock"], "trl": ["flat", "batch 1"]}.get(library, [""])
        runs += [
            Run(setting, checkpointing, stub, work.steps[:1], metered=True)
            for setting in metered
            if setting not in unhelpful
        ]
    return runs


def in_new_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def prepare(args: argparse.Namespace, scratch: str) -> dict[str, Any]:
    from huggingface_hub import snapshot_download
    from transformers import AutoConfig, AutoTokenizer

    from sweeper.devices.opening import open_device

    device = open_device("auto")
    on_gpu = device.type == "cuda"
    folder = str(Path(args.model).resolve())
    if not Path(folder).is_dir():
        folder = snapshot_download(args.model, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if args.shape:
        workloads.save_random_model(args.shape, tokenizer, folder := f"{scratch}/model")
    steps = args.steps or (6 if on_gpu else 2)
    work = [workloads.from_file(path, tokenizer, args.batch, steps, 1024) for path in args.data]
    if length := args.long_rows if args.long_rows is not None else 4096 * on_gpu:
        work.append(workloads.long_rows(work[0], length, steps=2))
    precision = "fp32" if not on_gpu else "bf16" if device.native_bf16 else "fp16"
    config = AutoConfig.from_pretrained(folder)
    flops = {it.name: workloads.useful_flops(config, it) for it in work}
    print(f"{device.name}, {precision}")
    return dict(on_gpu=on_gpu, folder=folder, work=work, precision=precision, flops=flops, rates=[])


def measure(args: argparse.Namespace, scratch: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    rows: list[dict[str, Any]] = []
    with ExitStack() as stack:
        processes, starts = {}, {}
        for library in args.libraries or contenders.SETTINGS:
            path = args.unsloth_path if library.startswith("unsloth") else None
            processes[library] = ProcessPoolExecutor(1, get_context("spawn"))
            stack.callback(processes[library].shutdown, wait=False, cancel_futures=True)
            starts[library] = processes[library].submit(contenders.start, library, path, scratch)
        setup = in_new_process(prepare, args, scratch)
        for library, started in starts.items():
            print(f"{library}: {started.exception() or started.result()}", flush=True)
        on_gpu = setup["on_gpu"]
        usable = [name for name, it in starts.items() if not it.exception()]
        usable = [name for name in usable if on_gpu or name in ("sweeper", "trainer", "trl")]
        checkpointing = args.checkpointing == "true" if args.checkpointing else on_gpu
        quantizations = args.quantization or ["none", "nf4"][: 1 + on_gpu]
        stack.enter_context(suppress(KeyboardInterrupt))  # What was measured is still reported.
        for repeat, quantization, library in product(range(args.repeats), quantizations, usable):
            pairs = [
                (w, run)
                for w in setup["work"]
                for run in plan(library, w, on_gpu, checkpointing, repeat, args.stock)
            ]
            model = setup["folder"], setup["precision"], quantization
            visit = processes[library].submit(
                contenders.visit, library, *model, [r for _, r in pairs]
            )
            rate = processes[library].submit(workloads.matmul_rate, setup["precision"])
            if error := visit.exception():
                print(f"{quantization}, {library} failed: {error!r}", flush=True)
                traceback.print_exception(error)
                verdict = "wrong" if library == "sweeper" else "skipped"
                checks.record(f"{quantization}, {library}", verdict, error=repr(error))
                continue
            setup["rates"].append(rate.result())
            for (work, run), result in zip(pairs, visit.result(), strict=True):
                row = dict(
                    quantization=quantization, work=work.name, tokens=work.tokens, library=library
                )
                row |= dict(
                    setting=run.setting, checkpointing=run.checkpointing, metered=run.metered
                )
                case = f"{quantization}, {work.name}, {library} {run.setting}".strip()
                if isinstance(result, str):
                    print(f"{case}: {result}", flush=True)
                    checks.record(case, "skipped", error=result)
                    continue
                rows.append(row | asdict(result))
                if library == "sweeper":
                    verdict = "passed" if math.isfinite(result.loss) else "wrong"
                    checks.record(case, verdict, **rows[-1])
                if not run.metered:
                    speed = f"{work.tokens / result.seconds:,.0f} tokens/s"
                    peak = f", {result.peak_bytes / 2**20:,.0f} MiB" if result.peak_bytes else ""
                    print(f"{case}: {speed}{peak}", flush=True)
            if args.out:
                (args.out / "trainers.json").write_text(json.dumps(rows, indent=1))
    return setup, rows


def report(setup: dict[str, Any], rows: list[dict[str, Any]]) -> None:
    timed: dict[Any, dict[Any, list[dict[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if not row["metered"]:
            timed[row["quantization"], row["work"]][
                f"{row['library']} {row['setting']}".strip()
            ].append(row)
    speedups, peak_rate = defaultdict(list), median(setup["rates"])
    print(f"A large matrix product, after each turn: median {peak_rate / 1e9:,.0f} GFLOP/s")
    print("\n| base | work | trainer | tokens/s (range) | ours is | MiB above weights | loss |")
    print("| --- " * 7 + "|")
    for (quantization, work), contenders_rows in timed.items():
        rates = {
            name: [it["tokens"] / it["seconds"] for it in runs]
            for name, runs in contenders_rows.items()
        }
        for name, (first, *_) in contenders_rows.items():
            ours = rates.get("sweeper offload" if "offload" in name else "sweeper", [float("nan")])
            rate, ratio = median(rates[name]), median(ours) / median(rates[name])
            speed = f"{rate:,.0f} ({min(rates[name]):,.0f} to {max(rates[name]):,.0f})"
            share = setup["flops"][work] * rate / first["tokens"] / peak_rate
            verdict = f"{share:.0%} of peak" if name in _OURS else f"{ratio:.2f}x"
            memory = f"{first['peak_bytes'] / 2**20:,.0f}" if first["peak_bytes"] else ""
            cells = [quantization, work, name, speed, verdict, memory, f"{first['loss']:.4f}"]
            print(f"| {' | '.join(cells)} |")
            if name not in _OURS and not work.endswith("rows"):
                speedups[quantization, name].append(ratio)
    print()
    for (quantization, name), ratios in speedups.items():
        print(
            f"On the files, {quantization}: {geometric_mean(ratios):.2f}x {name} (geometric mean)"
        )
    peaks: dict[Any, dict[str, float]] = defaultdict(dict)
    for row in rows:
        if row["metered"]:
            case = f"{row['work']}, {row['quantization']}, checkpointing {row['checkpointing']}"
            peaks[case][f"{row['library']} {row['setting']}".strip()] = row["peak_bytes"] / 2**20
    for case, peak in peaks.items():
        ours = peak.pop("sweeper", float("nan"))
        others = (f"{ours / size:.0%} of {name}'s {size:,.0f}" for name, size in peak.items())
        print(f"Memory above the weights, {case}: {ours:,.0f} MiB, {', '.join(others)}")


def main() -> None:
    args = parse()
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        setup, rows = measure(args, scratch)
        if not any(row["library"] == "sweeper" for row in rows):
            sys.exit("sweeper's trainer has no result to compare with.")
        report(setup, rows)
        for log in Path(scratch).glob("*.log") if args.out else []:
            shutil.copy(log, args.out / log.name.replace(" ", "-"))
        if not args.skip_kernels:
            print(in_new_process(operations.table, setup["folder"]))


if __name__ == "__main__":
    main()
