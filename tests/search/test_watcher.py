import time

from sweeper.reporting.terminal import Terminal
from sweeper.search import watcher
from sweeper.study.status import Status
from tests.studies import wait_until


def test_a_long_silence_is_broken_by_a_line_about_what_is_going_on(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(watcher, "WRITTEN_EVERY_SECONDS", 0.01)
    terminal = Terminal()
    terminal.status("Loading the model")
    with watcher.Watcher(tmp_path, terminal, "").watching():
        wait_until(lambda: Status.read(tmp_path).doing == ["Loading the model"], 10)
        terminal.last_line = earlier = time.monotonic() - 55
        wait_until(lambda: terminal.last_line > earlier, 10)
    assert capsys.readouterr().err.count("Loading the model") == 2
