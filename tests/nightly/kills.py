"""SIGKILL studies at seeded random moments, and check that nothing is lost or run twice."""

import os
import random
import time
from pathlib import Path

import psutil

from tests.studies import assert_all_agree, start, sweeper, trials, wait_until, write_space

SPACE = {"batch_size": [2, 8], "learning_rate": {"low": 1e-4, "high": 1e-2, "log": True}}
KEPT = ["trial", "state", "learning_rate", "batch_size", "eval_loss", "seconds"]


def survive(folder: Path, model: Path, seed: int, kills: int) -> int:
    """One study from its first start. Returns how many trials the kills interrupted."""
    rng, snapshots = random.Random(seed), []
    write_space(folder, model, SPACE, {"trials": 10_000})
    for kill in range(kills):
        known, process = len(trials(folder)), start(folder, "run", "space.yaml")
        if kill < kills * 0.3:  # while the databases are being made, or recovered
            time.sleep(rng.uniform(0.3, 4 if os.environ.get("WARM_STARTS") else 12))
        else:  # among trials so short that much of the time goes to writing their results
            wait_until(lambda known=known: len(trials(folder)) > known + 1)
            time.sleep(rng.uniform(0, 1))
        assert process.poll() is None, (folder / "output.txt").read_text()
        workers = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        process.wait()
        wait_until(lambda workers=workers: not any(map(is_running, workers)), seconds=20)
        snapshots.append(trials(folder))

    budget = len(snapshots[-1]) + 3
    sweeper(folder, "run", "space.yaml", "--trials", budget)
    table = trials(folder)
    for earlier in filter(len, snapshots):
        assert table[KEPT][: len(earlier)].to_csv() == earlier[KEPT].to_csv(), "a trial changed"
    counted, interrupted = table[table.state != "interrupted"], table[table.state == "interrupted"]
    assert set(counted.state) <= {"complete", "stopped"}
    assert len(counted) == len(counted.drop_duplicates(list(SPACE))) == budget
    assert set(interrupted.learning_rate) <= set(counted.learning_rate), "a trial was not retried"
    assert_all_agree(folder)
    return len(interrupted)


def is_running(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
