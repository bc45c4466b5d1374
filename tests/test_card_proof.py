"""`benchmarks.card` tells a stage that is wrong from one that ran out of time."""

import io
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.card import checks
from benchmarks.card.__main__ import Outcome, Stage, conclude, run
from benchmarks.card.sweep import record_new_trials

RECORD = "from benchmarks.card.checks import record; record('a', {!r}, speed=7)"
HANG = "import time; time.sleep(600)"
PASSED = Outcome(0, Counter(passed=1))
CUT_SHORT = Outcome(None, Counter(passed=1))
NOT_REACHED = Outcome(None, Counter())
WRONG = Outcome(None, Counter(passed=9, wrong=1))


def run_stage(folder: Path, *arguments: object) -> Outcome:
    with (folder / "log.txt").open("w") as log:
        return run(Stage("stage", 1, list(arguments)), 120, folder, io.StringIO(), log)


@pytest.mark.parametrize(
    ("code", "verdict"),
    [
        (RECORD.format("passed"), "passed"),
        (RECORD.format("skipped"), "not reached"),
        (RECORD.format("passed") + "; 1 / 0", "wrong"),
    ],
)
def test_a_stage_that_ends_is_judged_by_its_checks_and_its_exit_code(
    tmp_path: Path, code: str, verdict: str
) -> None:
    assert run_stage(tmp_path, "-c", code).verdict == verdict


@pytest.mark.parametrize(("found", "verdict"), [("passed", "cut short"), ("wrong", "wrong")])
def test_a_stage_that_runs_out_of_time_keeps_its_figures(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, found: checks.Verdict, verdict: str
) -> None:
    wait = subprocess.Popen.wait

    def run_out_after_the_check(process: subprocess.Popen[str], timeout: float = 0) -> int:
        monkeypatch.undo()
        while process.poll() is None and not checks.read(tmp_path / "stage.jsonl"):
            time.sleep(0.01)
        return wait(process, 0)

    monkeypatch.setattr(subprocess.Popen, "wait", run_out_after_the_check)
    assert run_stage(tmp_path, "-c", f"{RECORD.format(found)}; {HANG}").verdict == verdict
    assert checks.read(tmp_path / "stage.jsonl") == [checks.Check("a", found, {"speed": 7})]


@pytest.mark.parametrize(
    ("outcomes", "exit_code"),
    [
        ([PASSED, PASSED, PASSED], 0),
        ([PASSED, CUT_SHORT, NOT_REACHED], 0),
        ([PASSED, PASSED, WRONG], 1),
        ([Outcome(1, Counter()), NOT_REACHED, NOT_REACHED], 1),
        ([PASSED, NOT_REACHED, NOT_REACHED], 3),
    ],
)
def test_a_run_passes_if_something_was_reached_and_nothing_was_wrong(
    outcomes: list[Outcome], exit_code: int
) -> None:
    named = dict(zip(["set-up", "kernels", "sweep"], outcomes, strict=True))
    assert conclude(named)[0] == exit_code


def test_a_failed_trial_is_wrong_and_one_out_of_memory_is_not(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv(checks.FILE_VARIABLE, str(tmp_path / "sweep.jsonl"))
    header = "trial,state,tokens_per_second,peak_memory_bytes,predicted_peak_memory_bytes,eval_loss"
    lines = [header, "0,complete,5,100,101,2.5", "1,oom,,,900,", "2,failed,,,,"]
    recorded: set[str] = set()
    for count in (2, 4):
        (tmp_path / "trials.csv").write_text("\n".join(lines[:count]))
        record_new_trials(tmp_path / "trials.csv", recorded)
    found = checks.read(tmp_path / "sweep.jsonl")
    assert [check.verdict for check in found] == ["passed", "skipped", "wrong"]
    assert found[0].figures["eval_loss"] == 2.5


@pytest.mark.parametrize("processes", [0, 1])
def test_every_test_gets_a_triton_case_first_and_is_recorded_once(
    tmp_path: Path, processes: int, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # The inner pytest is no worker.
    (tmp_path / "test_some.py").write_text(
        "import pytest\n"
        "each = pytest.mark.parametrize('ops', ['torch', 'triton'])\n"
        "@each\n"
        "def test_a(ops): pass\n"
        "@each\n"
        "def test_b(ops): assert ops == 'torch'\n"
    )
    pytest_options = ["-p", "benchmarks.card.pytest_plugin", "-n", processes, "--rootdir", tmp_path]
    assert run_stage(tmp_path, "-m", "pytest", *pytest_options, tmp_path).verdict == "wrong"
    found = [(it.name.split("::")[1], it.verdict) for it in checks.read(tmp_path / "stage.jsonl")]
    assert found == [
        ("test_a[triton]", "passed"),
        ("test_b[triton]", "wrong"),
        ("test_a[torch]", "passed"),
        ("test_b[torch]", "passed"),
    ]
