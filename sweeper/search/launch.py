"""Start a study: the quick checks and the lock first, and only then the slow libraries."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from sweeper.core.files import locked
from sweeper.core.masking import redact_url
from sweeper.core.stopping import StopSwitch
from sweeper.data.texts import check_first_rows
from sweeper.reporting.terminal import Terminal
from sweeper.search.warm_start import WarmStart
from sweeper.search.watcher import Watcher
from sweeper.spec.schema import Spec, dated
from sweeper.study.folder import StudyFolder
from sweeper.study.tables import open_study
from sweeper.tracking.location import tracking_uri

if TYPE_CHECKING:
    from sweeper.search.run import RunEnd


def study_folder(name: str, out: Path | None) -> StudyFolder:
    out = out or Path("reports", re.sub(r'[\\/:*?"<>|]|^\.', "_", name))
    return StudyFolder(Path(dated(str(out))).expanduser())


def launch(
    spec: Spec, out: Path | None, warm_start: Path | None = None
) -> tuple[StudyFolder, "RunEnd"]:
    check_first_rows(spec.data)
    uri = redact_url(tracking_uri(spec.tracking.uri))
    passed_on = WarmStart.of(open_study(warm_start)) if warm_start else WarmStart()
    folder, switch = study_folder(spec.name, out), StopSwitch(spec.budget.time)
    folder.check_usable()
    with (
        switch.listening(),
        locked(folder.path),
        Terminal() as terminal,
        Watcher(folder.path, terminal, uri).watching() as watcher,
    ):
        from sweeper.search.run import run_study

        return folder, run_study(spec, folder, switch, terminal, watcher, passed_on)
