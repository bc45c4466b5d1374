"""A grid of 8 speed-and-memory settings by 2 learning rates, with sharing and without."""

import tempfile
from pathlib import Path

from benchmarks import studies

KNOBS = {"batch_size": [2, 4, 8, 16], "checkpointing": [False, True], "learning_rate": [1e-4, 3e-4]}


def main() -> None:
    space = studies.TICKETS | {
        "budget": {"trials": 16, "train_examples": 128},
        "space": KNOBS | {"precision": "fp32"},
    }
    losses, seconds = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for share in (False, True):
            search = {"sampler": "grid", "stop_early": False, "share_training": share}
            trials, seconds[share] = studies.run(
                space | {"search": search}, Path(folder), str(share)
            )
            losses[share] = trials.set_index(list(KNOBS)).eval_loss
            print(
                f"share_training {share}: {len(trials)} trials in {seconds[share]:.0f} s",
                flush=True,
            )
    difference = (losses[True] - losses[False]).abs().max(skipna=False)
    print(
        f"{seconds[False] / seconds[True]:.1f}x sooner; losses differ by {difference:.1e} at most"
    )


if __name__ == "__main__":
    main()
