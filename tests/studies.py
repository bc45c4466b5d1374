"""Run the real command on a tiny model, and read what it leaves."""

import operator
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import optuna
import pandas as pd
import pytest
from ruamel.yaml import YAML

from tests import tiny, warm

COMMAND = [sys.executable, "-m", "sweeper"]


def write_space(folder, model, space=None, budget=None, **sections):
    """A space.yaml and its data. Its study lands in reports/space.

    It has a goal, as the space that `init` writes has, unless it is given `goal=None`.
    """
    sections = {name: it for name, it in ({"goal": {}} | sections).items() if it is not None}
    tiny.write_sums(folder / "sums.jsonl")
    written = {
        "model": [str(it) for it in model] if isinstance(model, list) else str(model),
        "data": {"train": "sums.jsonl", "eval": 0.2},
        "budget": {"trials": 50, "train_examples": 16, "eval_examples": 6} | (budget or {}),
        "space": {"effective_batch_size": 8, "precision": "fp32", "learning_rate": 0.003}
        | (space or {}),
    }
    YAML().dump(written | sections, folder / "space.yaml")
    return folder / "space.yaml"


def sweeper(folder, *arguments, expect=0, env=None):
    with tempfile.TemporaryDirectory() as scratch:
        stdout, stderr = Path(scratch, "stdout"), Path(scratch, "stderr")
        code = _launch(folder, arguments, stdout, stderr, env).wait()
        done = subprocess.CompletedProcess(arguments, code, stdout.read_text(), stderr.read_text())
    assert done.returncode == expect, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def verdict_lines(output):
    """The last paragraph that `run` prints."""
    return output.rpartition("\n\n")[2].splitlines()


def start(folder, *arguments):
    (output := folder / "output.txt").touch()
    return _launch(folder, arguments, output, output, None)


def _launch(folder, arguments, stdout, stderr, env):
    """conftest.py asks for warm starts where forking is safe. Benchmarks start as users do."""
    arguments = list(map(str, arguments))
    is_warm = os.environ.get("WARM_STARTS") and (not env or "SIMULATED_MACHINE" in env)
    env = os.environ | (env or {})
    with Path(os.devnull).open() as nothing, stdout.open("a") as out, stderr.open("a") as errors:
        if is_warm:
            streams = [stream.fileno() for stream in (nothing, out, errors)]
            return warm.Fork(["-m", "sweeper", *arguments], folder, env, streams)
        return subprocess.Popen(
            [*COMMAND, *arguments],
            cwd=folder,
            stdout=out,
            stderr=errors,
            env=env,
            preexec_fn=warm.undo_nohup if os.name == "posix" else None,
        )


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def trials(folder, name="trials.csv"):
    path = folder / "reports/space" / name
    return pd.read_csv(path) if path.exists() else pd.DataFrame()


def optuna_study(folder, url=None):
    url = url or f"sqlite:///{folder}/reports/space/optuna.db"
    name = min(optuna.get_all_study_names(url), key=len)
    return optuna.load_study(study_name=name, storage=url)


def mlflow_runs(uri):
    """The client, the parent run, and the children in order of trial."""
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("space").experiment_id])
    (parent,) = [run for run in runs if "state" not in run.data.tags]
    children = [run for run in runs if "trial" in run.data.tags]
    assert all(run.data.tags["mlflow.parentRunId"] == parent.info.run_id for run in children)
    return client, parent, sorted(children, key=lambda run: int(run.data.tags["trial"]))


def assert_all_agree(folder, mlflow_uri=None, optuna_url=None):
    """trials.csv, Optuna and MLflow tell of the same trials, none of them still running."""
    table, study = trials(folder), optuna_study(folder, optuna_url)
    _, parent, runs = mlflow_runs(mlflow_uri or f"sqlite:///{folder}/mlflow.db")
    assert parent.info.status != "RUNNING"
    # A kill between asking for a trial and storing it leaves a failed one that stands for nothing.
    told = [it for it in study.trials if it.user_attrs or it.state.name != "FAIL"]
    # Before format 4, the longer trainings were in this study too.
    short = [it for it in told if it.user_attrs.get("trial", {}).get("parent") is None]
    assert list(table.trial) == [it.number for it in short]
    states = {"complete": "COMPLETE", "failed": "FAIL", "interrupted": "FAIL"}
    numbers = ["tokens_per_second", "peak_memory_bytes", "eval_loss"]
    for row, trial, run in zip(table.to_dict("records"), short, runs, strict=True):
        assert trial.state.name == states.get(row["state"], "PRUNED")
        assert (trial.constraints.get("memory", 0) > 0) == row["state"].endswith("oom")
        assert run.info.status != "RUNNING"
        assert run.data.tags["state"] == row["state"]
        assert run.data.tags["pareto"] == str(row["pareto"]).lower()
        assert run.data.params["batch_size"] == str(row["batch_size"])
        assert run.data.tags.get("loss_from_trial", "nan") == f"{row['loss_from_trial']:.0f}"
        assert trial.params.get("batch_size", row["batch_size"]) == row["batch_size"]
        if row["state"] == "complete":
            # pandas 2 may misread a number's last digit.
            exact = {
                n: pytest.approx(row[n], rel=1e-14, abs=0) for n in (*numbers, "bits_per_byte")
            }
            assert [run.data.metrics[name] for name in numbers] == [exact[n] for n in numbers]
            assert trial.values[:2] == [exact[name] for name in numbers[:2]]
            assert trial.values[2] in (exact["eval_loss"], exact["bits_per_byte"])
    complete = table[table.state == "complete"]
    points = {
        row["trial"]: (-row[numbers[0]], row[numbers[1]], row[study.metric_names[2]])
        for row in complete.to_dict("records")
    }
    best = [
        number
        for number, own in points.items()
        if not any(other != own and all(map(operator.le, other, own)) for other in points.values())
    ]
    assert [it.number for it in study.best_trials] == best
    assert list(trials(folder, "frontier.csv").trial) == list(table[table.pareto].trial) == best
