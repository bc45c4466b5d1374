"""Check each predicted peak against the measured one, as soon as it is measured."""

from benchmarks.card import checks
from sweeper.devices.opening import open_device
from tests.training.peaks import measured_errors

_CONFIGURATIONS_PER_ARCHITECTURE = 6


def main() -> None:
    device = open_device("auto")
    allowed = 0.1 if device.accelerator else 0.03
    for name, error in measured_errors(device, _CONFIGURATIONS_PER_ARCHITECTURE):
        if abs(error) < allowed:
            checks.record(name, "passed", error=error)
        else:
            checks.record(name, "wrong", error=error)
            print(f"WRONG: that prediction should be within {allowed:.0%}.")


if __name__ == "__main__":
    main()
