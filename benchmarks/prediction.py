"""Predicted peaks against this trainer's measured ones, and against a published A100 table."""

import argparse
from pathlib import Path

import numpy as np

from sweeper.devices.opening import open_device
from tests.training.peaks import against_measured, against_table, speeds_against_table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--each", type=int, default=10, help="configurations per architecture")
    parser.add_argument("--table", type=Path, help="the published measurements, a CSV file")
    parser.add_argument("--shapes", type=Path, help="a folder of the table's models' configs")
    args = parser.parse_args()
    device = open_device("auto")
    if errors := np.abs(against_measured(device, args.each)).tolist():
        within = sum(error <= 0.03 for error in errors)
        print(f"{device.name}: {within} of {len(errors)} within 3%", end="; ")
        print(f"median {np.median(errors):.2%}, worst {max(errors):.2%}")
    if args.table:
        verdicts = [right for _, right in against_table(args.table, args.shapes)]
        print(f"{sum(verdicts)} of {len(verdicts)} verdicts right")
        speeds_against_table(args.table, args.shapes)


if __name__ == "__main__":
    main()
