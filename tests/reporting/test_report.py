import random
import shlex
from itertools import combinations

import pytest

from sweeper.core.outcomes import OutOfMemory, Stopped
from sweeper.reporting.report.page import write_report
from sweeper.study.folder import StudyFolder, open_study
from sweeper.study.status import Status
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
@pytest.mark.slow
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
        assert "memory limit" in page.text_content(".legend")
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


LONG_REASON = "asked for 1.5 GiB with 22.1 GiB of 23.0 GiB allocated, " * 6


def crowded(made_up):
    """Trials that share a speed and a peak lie on one dot of the speed chart."""
    trials = [
        trial(50 * batch, 100 * batch, loss, batch_size=batch, learning_rate=rate)
        for batch in (1, 2, 4)
        for rate, loss in ((1e-4, 1.5), (1e-3, 1 + batch / 100), (3e-4, 1.2))
    ]
    trials.append(
        (dict(batch_size=1, learning_rate=1e-2), Stopped("diverged: the loss is nan", [9.0]))
    )
    trials.append((dict(batch_size=8, learning_rate=1e-3), OutOfMemory("forward", LONG_REASON)))
    folder = StudyFolder(made_up(trials, {1: 0.9}, SPACE))
    Status("stopped").write(folder.path)
    write_report(folder, with_picture=False)
    return folder


@pytest.mark.slow
def test_each_dot_claim_filter_and_curve_names_the_right_trial(made_up):
    folder = crowded(made_up)
    frontier = open_study(folder.path).frontier
    with browser_page() as (page, faults):
        page.set_viewport_size({"width": 1920, "height": 1080})
        page.goto(folder.report.as_uri())
        assert "stopped early, after 11 of" in page.inner_text("#progress")
        for chart in ("#speed", "#loss"):
            page.locator(chart).scroll_into_view_if_needed()
            dots = page.locator(f"{chart} .scatterlayer .trace").nth(1).locator(".point")
            assert dots.count() == len(frontier) == 3
            for dot, due in zip(dots.all(), frontier, strict=True):
                box = dot.bounding_box()
                page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
                assert page.inner_text("#tip").startswith(f"#{due.number} ")
            labels = [each.bounding_box() for each in page.locator(f"{chart} .textpoint").all()]
            assert not any(overlap(a, b) for a, b in combinations(labels, 2))

        assert "33% lower loss (#1 against #0)" in page.inner_text("#effects")
        assert page.locator("#rates .scatterlayer .trace").last.locator(".point").count() == 1
        legend = page.locator("#curves + .legend li")
        assert all(
            title in " ".join(legend.all_inner_texts())
            for title in ("Balanced", "Fastest", "Smallest")
        )
        colours = [each.get_attribute("style") for each in legend.locator("i").all()]
        assert len(colours) == len(set(colours))

        reason, table = (page.locator(each).last.bounding_box() for each in (".reason", ".scroll"))
        assert page.locator(".reason").last.inner_text().endswith(LONG_REASON.strip())
        assert reason["x"] + reason["width"] <= table["x"] + table["width"]
        assert "It ran out of memory." in page.inner_text("#states")

        page.fill("[name=memory]", "250")
        page.get_by_label("batch_size").select_option("2")
        assert (
            page.inner_text("#shown")
            == "3 of 11 trials. Trial 4 has the best eval loss among them."
        )
        page.locator("button.command:visible").nth(1).click()
        command = shlex.split(page.inner_text("#trials pre:visible"))
        assert command == ["sweeper", "train", str(folder.path), "--trial", "4", "--out", "model-4"]
    assert not faults


def overlap(a, b):
    sides = (("x", "width"), ("y", "height"))
    return all(a[at] < b[at] + b[size] and b[at] < a[at] + a[size] for at, size in sides)


@pytest.mark.slow
def test_a_phone_in_dark_mode_can_read_it(made_up):
    folder = crowded(made_up)
    phone = dict(viewport={"width": 380, "height": 800}, has_touch=True, is_mobile=True)
    with browser_page(color_scheme="dark", **phone) as (page, faults):
        page.goto(folder.report.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        assert page.evaluate("trials.parentNode.scrollWidth <= trials.parentNode.clientWidth")
        cell = "document.querySelector('#trials [data-value]')"
        assert page.evaluate(f"getComputedStyle({cell}, '::before').content") == '"tokens/s"'
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(18, 22, 29)"
        assert page.evaluate("[speed.layout.dragmode, speed.layout.font.color]") == [
            False,
            "#e3e7ee",
        ]
    assert not faults
