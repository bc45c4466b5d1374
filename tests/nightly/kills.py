"""SIGKILL a study with a goal at seeded random moments, and check that nothing is lost."""

import os
import random
import time
from pathlib import Path

import psutil
from ruamel.yaml import YAML
from safetensors.torch import load_file

from tests.studies import assert_all_agree, start, sweeper, trials, wait_until, write_space

SPACE = {"lora_rank": [2, 8], "learning_rate": {"low": 1e-4, "high": 1e-2, "log": True}}
SPACE |= {"lora_dropout": 0.1}
TABLES = ("trials.csv", "finalists.csv")
KEPT = ["trial", "state", "learning_rate", "lora_rank", "share_of_goal", "eval_loss", "seconds"]


def write_study(folder: Path, model: Path, seed: int, epochs: int) -> None:
    folder.mkdir(exist_ok=True)
    path = write_space(folder, model, SPACE, seed=seed, goal={"epochs": epochs})
    written = YAML(typ="safe").load(path)
    YAML().dump(written | {"budget": {"full_trainings": 4, "eval_examples": 6}}, path)


def ended(folder: Path) -> list[tuple[object, ...]]:
    tables = [table[KEPT].fillna(0) for name in TABLES if len(table := trials(folder, name))]
    rows = [row for table in tables for row in table.itertuples(index=False)]
    return [tuple(row) for row in rows if row.state != "interrupted"]


def progress(folder: Path) -> set[object]:
    """It changes with each trial that ends, and with each checkpoint."""
    return {*ended(folder), *folder.glob("reports/space/full-trainings/*/checkpoint-*")}


def survive(folder: Path, model: Path, seed: int, kills: int, epochs: int = 8) -> int:
    """One study from its first start. Returns how many kills found it still running."""
    rng = random.Random(seed)
    calm = folder / "calm"
    write_study(calm, model, seed, epochs)
    write_study(folder, model, seed, epochs)
    snapshots = []
    for kill in range(kills):
        process = start(folder, "run", "space.yaml")
        if kill < kills * 0.3:  # while the databases are being made, or recovered
            time.sleep(rng.uniform(0.3, 4 if os.environ.get("WARM_STARTS") else 12))
        for _ in range(rng.randint(1, 5) if kill >= kills * 0.3 else 0):
            known = progress(folder)
            wait_until(lambda k=known, p=process: progress(folder) - k or p.poll() is not None)
            time.sleep(rng.uniform(0, 0.2))
        if process.poll() is not None:
            assert process.wait() == 0, (folder / "output.txt").read_text()
            break
        workers = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        process.wait()
        wait_until(lambda workers=workers: not any(map(is_running, workers)), seconds=20)
        snapshots.append(ended(folder))

    for home in (folder, calm):
        sweeper(home, "run", "space.yaml")
        sweeper(home, "train", "reports/space", "--out", "model")
    assert all(set(earlier) <= set(ended(folder)) for earlier in snapshots), "a trial changed"
    results = [[row[1:-1] for row in ended(home)] for home in (folder, calm)]
    assert results[0] == results[1], "a trial was lost or repeated"
    ours, theirs = (load_file(it / "model/adapter_model.safetensors") for it in (folder, calm))
    assert all(ours[name].equal(theirs[name]) for name in theirs), "the weights differ"
    assert_all_agree(folder)
    return len(snapshots)


def is_running(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
