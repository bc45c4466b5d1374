"""`sweeper status`."""

import time
from contextlib import suppress

from sweeper.cli import options
from sweeper.core.errors import InputError, NoResultError
from sweeper.core.knobs import describe
from sweeper.core.units import format_duration
from sweeper.reporting.reasons import reasons
from sweeper.reporting.words import counts, how_far, result
from sweeper.study.folder import StudyFolder, open_study
from sweeper.study.pick import Pick
from sweeper.study.status import Status


def status(folder: options.LatestStudy = None) -> None:
    """Show what a study is doing, from any other terminal."""
    if not (folder := options.or_latest(folder)):
        raise InputError("There is no study under reports/. Name a study's folder.")
    now = Status.read(folder)
    if now and not StudyFolder(folder).trials.exists():
        print(f"{folder}: {now.state}, before its first trial.")
    else:
        study = open_study(folder)
        print(f"{folder}: {how_far(study, now.state if now else None)}")
        print(f"Trials: {counts(study) or 'none yet'}")
        with suppress(NoResultError):
            pick = Pick().of(study)
            outcome = result(pick, study.manifest.metric)
            if study.manifest.goal:
                outcome = ": ".join(next(iter(reasons(study, Pick()).items())))
            knobs = describe(pick.config, study.varied)
            print(f"The pick so far: #{pick.number} {knobs} -> {outcome}")
    if now and now.state == "running":
        print(f"As of {format_duration(max(0, time.time() - now.updated))} ago:")
        print("\n".join(f"  {line}" for line in now.doing or ["Starting"]))
