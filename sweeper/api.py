"""The Python interface. Slow libraries are imported only once they are needed."""

import signal
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sweeper.core.errors import InputError
from sweeper.core.output import surviving_lost_output
from sweeper.core.units import parse_size
from sweeper.reporting import reasons
from sweeper.results.pick import Pick
from sweeper.results.study import Study
from sweeper.results.tables import open_study
from sweeper.results.trial import COLUMNS, Trial
from sweeper.search.launch import launch
from sweeper.spec.load import load_spec, spec_from_dict

if TYPE_CHECKING:
    import pandas as pd


class Result:
    """A study, as it stood when it was opened."""

    def __init__(self, folder: Path) -> None:
        self._study = open_study(folder)
        self.folder = folder

    @property
    def trials(self) -> "pd.DataFrame":
        """The rows of trials.csv."""
        return _table(self._study, self._study.trials)

    @property
    def frontier(self) -> "pd.DataFrame":
        """The rows of frontier.csv."""
        return _table(self._study, self._study.frontier)

    def best(
        self,
        prefer: str | None = None,
        *,
        max_memory: int | str | None = None,
        max_loss: float | None = None,
        trial: int | None = None,
    ) -> "pd.Series[Any]":
        """The row that `sweeper best` picks. `max_memory` is in bytes, or text such as "6GiB"."""
        import pandas as pd

        try:
            limit = parse_size(max_memory) if isinstance(max_memory, str) else max_memory
        except ValueError as error:
            raise InputError(f"max_memory {error}") from None
        study, pick = self._study, Pick(trial, prefer, limit, max_loss)
        row, found = study.row(pick.of(study)), pick.recommendation(study)
        return pd.Series(row | (reasons.as_json(study, found) if found else {}))

    def __repr__(self) -> str:
        counts = f"{len(self._study.trials)} trials, {len(self._study.frontier)} on the frontier"
        return f"<sweeper study in {self.folder}: {counts}>"


def run(space: str | Path | Mapping[str, Any], out: str | Path | None = None) -> Result:
    """Run the study, or go on with the one in `out`. A dict's paths start from the working one."""
    spec = spec_from_dict(space) if isinstance(space, Mapping) else load_spec(Path(space))
    with surviving_lost_output():
        folder, ending = launch(spec, Path(out) if out else None)
    if ending.signal:
        signal.raise_signal(ending.signal)  # The results are safe, so the caller's handler is next.
    ending.raise_failure()
    return Result(folder.path)


def load(dir: str | Path) -> Result:
    """Open the study in that folder."""
    return Result(Path(dir))


def _table(study: Study, trials: list[Trial]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame([study.row(trial) for trial in trials], columns=list(COLUMNS))
