"""Find the source's lines that only a GPU reaches, and those of them that no run has reached."""

import ast
from pathlib import Path

import coverage

import sweeper
import sweeper_kernels
from sweeper.devices.cuda.description import CudaGpu

_WHOLE_FILES = ("devices/cuda/", "models/offload.py", "models/attention.py")
_DATA_SHEETS = "cards.py"  # for planning, with no card at hand
# Whatever a GPU says yes to, and the name under which the kernels get one of those answers.
_ABILITIES = {name for name, it in vars(CudaGpu).items() if it is True or isinstance(it, property)}
_ABILITIES |= {"widening"}


def unreached(data_folder):
    """The text of each such line, with its place."""
    reached = coverage.CoverageData(no_disk=True)
    for path in data_folder.iterdir():
        part = coverage.CoverageData(str(path))
        part.read()
        reached.update(part)
    found = {}
    for package in (sweeper, sweeper_kernels):
        for path in Path(package.__file__).parent.rglob("*.py"):
            lines, ran = path.read_text().splitlines(), set(reached.lines(str(path)) or ())
            for statement in _gpu_statements(path):
                if not ran & set(range(statement.lineno, statement.end_lineno + 1)):
                    found[lines[statement.lineno - 1].strip()] = f"{path.name}:{statement.lineno}"
    return found


def _gpu_statements(path):
    whole = any(part in path.as_posix() for part in _WHOLE_FILES) and path.name != _DATA_SHEETS
    for node in ast.walk(ast.parse(path.read_text())):
        if whole or (isinstance(node, ast.If) and _asks_for_an_ability(node.test)):
            for statement in node.body if isinstance(getattr(node, "body", None), list) else ():
                is_text = isinstance(getattr(statement, "value", None), ast.Constant)
                if not (isinstance(statement, ast.Expr) and is_text):
                    yield statement


def _asks_for_an_ability(test):
    if isinstance(test, ast.BoolOp):
        return any(map(_asks_for_an_ability, test.values))
    return getattr(test, "attr", getattr(test, "id", None)) in _ABILITIES
