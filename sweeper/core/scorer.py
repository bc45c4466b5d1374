"""The user's own scorer. It travels as source text, since a worker may be on another machine."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from types import ModuleType

from sweeper.core.errors import InputError
from sweeper.core.files import Json

_MODULE = "sweeper_scorer"


@dataclass(frozen=True)
class Scorer:
    path: Path
    function: str
    source: bytes

    @classmethod
    def read(cls, path: Path, function: str) -> "Scorer":
        return cls(path, function, path.read_bytes())

    @property
    def digest(self) -> str:
        return sha256(self.source + self.function.encode()).hexdigest()[:16]

    def scores(self, rows: Sequence[Json], answers: Sequence[str]) -> list[float]:
        found, doing = [], "on loading"
        try:
            function = self._load()
            for row, answer in zip(rows, answers, strict=True):
                doing = f"on the answer {answer!r:.200} to the row {row!r:.200}"
                if not math.isfinite(score := float(function(row, answer))):
                    raise ValueError(f"it returned {score}")
                found.append(score)
        except Exception as error:  # noqa: BLE001 - the user's code may raise anything
            raise InputError(
                f"{self.path.name}:{self.function} failed {doing}: {type(error).__name__}: {error}"
            ) from None
        return found

    def _load(self) -> Callable[[Json, str], float]:
        if str(self.path.parent) not in sys.path:
            sys.path.append(str(self.path.parent))  # so that it can import the files beside it
        module = sys.modules[_MODULE] = ModuleType(_MODULE)
        module.__file__ = str(self.path)
        exec(compile(self.source, self.path, "exec"), vars(module))
        return getattr(module, self.function)
