"""`sweeper report`."""

from sweeper.cli import options
from sweeper.study.folder import StudyFolder, open_study


def report(folder: options.Study) -> None:
    """Write the study's report again."""
    open_study(folder)

    from sweeper.reporting.report.page import write_report

    files = StudyFolder(folder.expanduser())
    write_report(files)
    print(files.report)
