"""Run a real study, and set each trial's predicted peak beside its measured one."""

import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import sweeper


def main(scratch: Path, out: Path) -> None:
    command = [sys.executable, "-m", "sweeper", "run", scratch / "space.yaml", "--out"]
    with subprocess.Popen([*command, scratch / "study"], stderr=subprocess.STDOUT) as study:
        with suppress(KeyboardInterrupt):
            study.wait()
        study.terminate()
    shutil.copytree(scratch / "study", out / "study", dirs_exist_ok=True)
    table = sweeper.load(scratch / "study").trials
    done = table[table.state == "complete"]
    errors = done.predicted_peak_memory_bytes / done.peak_memory_bytes - 1
    print(f"Predicted against measured peaks: {', '.join(f'{it:+.1%}' for it in errors)}")
    sys.exit(study.returncode or int((table.state == "failed").any()))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
