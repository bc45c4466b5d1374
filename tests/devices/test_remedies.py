"""A command that replaces torch also replaces what was compiled against the old one."""

import shlex
import sys
from pathlib import Path

import pytest

from sweeper.devices.cuda import installation
from sweeper.doctor.remedies import remedy


@pytest.mark.parametrize("check", ["gpu", "torch", "triton"])
@pytest.mark.parametrize("installed", [[], ["torchvision"], ["torchvision", "torchaudio"]], ids=str)
def test_torch_is_reinstalled_with_the_companions_that_are_there(
    check: str, installed: list[str], tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    for name in installed:
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
    driver = installation.Driver("535.104", (12, 2), "T4", 7.5)
    with monkeypatch.context() as patch:
        patch.setattr(installation, "read_driver", lambda: driver)
        patch.setattr(sys, "path", [str(tmp_path)])
        command = remedy(check, "").partition(", which")[0]
    packages = command.partition("--force-reinstall")[2].partition("--index-url")[0]
    assert shlex.split(packages) == [*installed, "torch<2.15" if check == "gpu" else "torch"]
