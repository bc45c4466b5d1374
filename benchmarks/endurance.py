"""Over many tiny trials: does memory, or the time that each trial costs, grow?"""

import argparse
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil

from tests import tiny
from tests.studies import optuna_study, start, write_space

SPACE = {
    "batch_size": [1, 2],
    "effective_batch_size": 2,
    "lora_rank": [2, 4],
    "learning_rate": {"low": 1e-4, "high": 1e-2, "log": True},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500)
    budget = {"trials": parser.parse_args().trials, "train_examples": 2, "eval_examples": 1}
    with tempfile.TemporaryDirectory() as name:
        folder, samples = Path(name), []
        write_space(folder, tiny.save_model(folder / "model", "llama"), SPACE, budget)
        process = start(folder, "run", "space.yaml")
        while process.poll() is None:
            with suppress(psutil.Error, IndexError):
                coordinator = psutil.Process(process.pid)
                sizes = (
                    it.memory_info().rss / 2**20 for it in (coordinator, coordinator.children()[0])
                )
                samples.append((time.time(), *sizes))
            time.sleep(0.5)
        assert process.returncode == 0, (folder / "output.txt").read_text()
        records = pd.DataFrame(trial.user_attrs["record"] for trial in optuna_study(folder).trials)
    memory = pd.DataFrame(samples, columns=["started", "coordinator MiB", "worker MiB"])
    table = pd.merge_asof(records[["number", "started", "seconds"]], memory, on="started")
    table["whole trial, s"] = -table.started.diff(-1)
    table["outside the worker, s"] = table["whole trial, s"] - table.seconds
    hundreds = table.groupby((table.number // 100 * 100).rename("from trial"))
    print(hundreds.mean().drop(columns=["number", "started", "seconds"]).round(2).to_string())


if __name__ == "__main__":
    main()
