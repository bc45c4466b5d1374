import random

import pytest

from sweeper.core.outcomes import OutOfMemory
from sweeper.reporting.report.page import write_report
from sweeper.results.folder import StudyFolder
from sweeper.results.tables import open_study
from tests.reporting.made_up import trial
from tests.services import browser_page

SPACE = dict(batch_size=[1, 2, 4, 8], learning_rate={"low": 1e-4, "high": 1e-2})


def random_trials(count):
    rng = random.Random(0)
    for number in range(count):
        batch, light = 2 ** (number % 4), rng.random() < 0.5
        knobs = dict(batch_size=batch, checkpointing=light, learning_rate=rng.uniform(1e-4, 1e-2))
        numbers = rng.uniform(50, 99) * batch, 200 * batch / (1 + light), rng.uniform(1, 2)
        too_large = knobs, OutOfMemory("forward", "<img src=x onerror=alert(1)>")
        yield too_large if batch == 8 else trial(*numbers, **knobs)


@pytest.mark.parametrize("count", [5, 500])
def test_the_report_draws_and_sorts_offline(made_up, count):
    folder = StudyFolder(made_up(random_trials(count), space=SPACE))
    write_report(folder)
    assert folder.picture.read_bytes().startswith(b"\x89PNG")
    complete = open_study(folder.path).complete
    with browser_page() as (page, faults):
        page.goto(folder.report.as_uri())
        page.wait_for_selector("#curves .js-line", state="attached")
        assert "Use trial" in page.inner_text("#answer")
        rings = len(set(page.locator(".card .quiet").all_inner_texts()))
        for chart in ("#speed", "#loss"):
            assert page.locator(f"{chart} .scatterlayer .point").count() == len(complete) + rings
        assert "memory limit" in page.text_content("#speed .legend")
        assert page.locator("#fit .oom").count() > 0
        assert "<img src=x" in page.inner_text("#trials")
        page.get_by_role("button", name="peak memory").click()
        page.get_by_role("button", name="peak memory").click()
        first = int(page.inner_text("#trials tbody td"))
        peaks = {it.number: it.result.peak_memory_bytes for it in complete}
        assert peaks[first] == max(peaks.values())
    assert not faults


def test_a_study_with_no_result_has_a_report_that_says_so(made_up):
    folder = StudyFolder(made_up([({}, OutOfMemory("load", "too large"))]))
    write_report(folder)
    assert "No trial has completed" in folder.report.read_text(encoding="utf-8")
