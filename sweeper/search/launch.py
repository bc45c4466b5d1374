"""Start a study: the quick checks and the lock first, and only then the slow libraries."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from sweeper.core.files import locked
from sweeper.core.stopping import StopSwitch
from sweeper.data.texts import check_first_rows
from sweeper.reporting.terminal import Terminal
from sweeper.results.folder import StudyFolder
from sweeper.results.tables import open_study
from sweeper.spec.schema import Spec, dated
from sweeper.tracking.location import tracking_uri

if TYPE_CHECKING:
    from sweeper.search.run import RunEnd


def launch(
    spec: Spec, out: Path | None, warm_start: Path | None = None
) -> tuple[StudyFolder, "RunEnd"]:
    check_first_rows(spec.data)
    tracking_uri(spec.tracking.uri)
    first = [trial.config for trial in open_study(warm_start).frontier] if warm_start else []
    out = out or Path("reports", re.sub(r'[\\/:*?"<>|]|^\.', "_", spec.name))
    folder, switch = StudyFolder(Path(dated(str(out))).expanduser()), StopSwitch(spec.budget.time)
    folder.check_usable()
    with switch.listening(), locked(folder.path), Terminal() as terminal:
        from sweeper.search.run import run_study

        return folder, run_study(spec, folder, switch, terminal, first)
