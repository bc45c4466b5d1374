"""Start a study: the quick checks and the lock first, and only then the slow libraries."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from sweeper.data.texts import check_first_rows
from sweeper.files import locked
from sweeper.folder import StudyFolder
from sweeper.reporting.stored import open_study
from sweeper.reporting.terminal import Terminal
from sweeper.spec.schema import Spec, dated
from sweeper.tracking.location import tracking_uri
from sweeper.workers.stopping import StopSwitch

if TYPE_CHECKING:
    from sweeper.search.study import Ending


def launch(
    spec: Spec, out: Path | None, warm_start: Path | None = None
) -> tuple[StudyFolder, "Ending"]:
    check_first_rows(spec.data)
    tracking_uri(spec)
    first = [trial.config for trial in open_study(warm_start).frontier] if warm_start else []
    out = out or Path("reports", re.sub(r'[\\/:*?"<>|]|^\.', "_", spec.name))
    folder, switch = StudyFolder(Path(dated(str(out))).expanduser()), StopSwitch(spec.budget.time)
    folder.check_usable()
    with switch.listening(), locked(folder.path), Terminal() as terminal:
        from sweeper.search.study import run_study

        return folder, run_study(spec, folder, switch, terminal, first)
