"""A run's progress and a study's result, as HTML in a notebook."""

from collections.abc import Iterable, Sequence
from html import escape
from importlib import import_module


class NotebookProgress:
    """One output that is replaced as the run goes on, so that the cell does not fill with lines."""

    _SHOWN_LINES = 6

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._display = import_module("IPython.display")
        self._handle = self._display.display(self._display.HTML(""), display_id=True)

    def add(self, line: str) -> None:
        self._lines.append(line)

    def show(self, doing: str, done: float, total: float | None, left: str) -> None:
        value = f'value="{done}" max="{total}"' if total else ""
        bar = f"<progress {value}></progress> {escape(left)} {escape(doing)}"
        self._update(bar + _block(self._lines[-self._SHOWN_LINES :]))

    def close(self) -> None:
        if self._lines:
            self._update(
                f"<details><summary>What was done</summary>{_block(self._lines)}</details>"
            )
        else:
            self._update("")

    def _update(self, html: str) -> None:
        self._handle.update(self._display.HTML(as_plain(html)))


def as_plain(html: str) -> str:
    """These classes keep MathJax from reading a user's dollar signs as formulas."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'


def _block(lines: Iterable[str]) -> str:
    text = escape("\n".join(lines))
    return f'<pre style="white-space: pre-wrap">{text}</pre>'


def html_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    body = "".join(row(cells, "td") for cells in rows)
    return f"<h4>{escape(title)}</h4><table><thead>{row(headings, 'th')}</thead>{body}</table>"
