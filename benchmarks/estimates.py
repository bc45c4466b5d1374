"""`sweeper plan`'s estimates of speed against this machine's measured trials."""

import argparse
import tempfile
from pathlib import Path

import sweeper
from benchmarks import studies

_KNOBS = ["batch_size", "checkpointing"]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    knobs = dict(batch_size=[1, 2, 4, 8], checkpointing=[False, True], effective_batch_size=8)
    space = studies.TICKETS | {"space": knobs | {"precision": "fp32"}}
    space["budget"] = dict(train_examples=8, eval_examples=2)
    planned = sweeper.plan(space)
    with tempfile.TemporaryDirectory() as folder:
        measured, _ = studies.run(space, Path(folder), "study")
    for row in planned.merge(measured, on=_KNOBS).itertuples():
        estimate, speed = row.predicted_tokens_per_second, row.uncorrected_tokens_per_second
        print(
            f"batch {row.batch_size}, checkpointing {row.checkpointing}: estimated {estimate:,.0f} "
            f"tokens/s, measured {speed:,.0f} ({estimate / speed - 1:+.0%})"
        )


if __name__ == "__main__":
    main()
