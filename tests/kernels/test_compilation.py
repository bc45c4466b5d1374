import json
import os
import subprocess
import sys
from pathlib import Path

ARCHITECTURES = [70, 75, 80, 89, 90]


def test_every_kernel_compiles_for_every_gpu_without_spilling_registers():
    script = Path(__file__).with_name("compile_for.py")
    command = [sys.executable, script, *map(str, ARCHITECTURES)]
    report = json.loads(
        subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    )
    for arch in ARCHITECTURES:
        assert len({name for target, _, name, _ in report if target == arch}) == 7
    assert [row for row in report if row[3] > 0] == []
