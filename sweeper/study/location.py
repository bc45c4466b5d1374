"""Whether a study still lies where it was made, and where its files are if it does not."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from sweeper.study.folder import StudyFolder
from sweeper.study.manifest import Manifest

_LEVELS = 3  # above the study's folder, in which to look for a file by the end of its old path


@dataclass(frozen=True)
class StudyLocation:
    """A study's folder as it lies now, with what the study remembers of its place."""

    folder: Path  # absolute
    manifest: Manifest

    @classmethod
    def of(cls, folder: StudyFolder) -> "StudyLocation":
        return cls(folder.path.resolve(), folder.manifest())

    @property
    def is_where_made(self) -> bool:
        """A folder that was unpacked under the same path on another machine has another inode."""
        if self.manifest.home:
            return self.manifest.home == StudyFolder(self.folder).home()
        # Format 1 kept no record. Its data, model or MLflow database must still lie beside it.
        space, database = self.manifest.space, self.manifest.tracking.get("uri", "")
        names = [*listed(space["model"]), *listed(space["data"]["train"])]
        paths = map(Path, [*names, re.sub(r"^sqlite:///", "", database)])
        return any(
            path.is_absolute() and path.exists() and path.parent in self.folder.parents[:-1]
            for path in paths
        )

    def find(self, stored: Path) -> Path | None:
        """A file that the study names. A copy of the project uses its own, not the original's."""
        candidates = [stored]
        if self.manifest.home:
            relative = os.path.relpath(stored, self.manifest.home["path"])
            candidates.insert(0, Path(os.path.normpath(self.folder / relative)))
        else:
            ends = [stored.parts[start:] for start in range(1, len(stored.parts))]
            above = self.folder.parents[:_LEVELS]
            candidates += [parent.joinpath(*end) for end in ends for parent in above]
        return next((path for path in candidates if path.exists()), None)


def listed(value: object) -> list[str]:
    return [str(item) for item in (value if isinstance(value, list) else [value])]
