"""Study folders with chosen numbers, written by the product's own writers."""

from dataclasses import replace
from pathlib import Path

from sweeper.core.knobs import TrialConfig
from sweeper.core.outcomes import Completed
from sweeper.study.folder import StudyFolder
from sweeper.study.study import Study
from sweeper.study.trial import Trial

STORED = StudyFolder(Path(__file__).parents[1] / "stored/format-1/reports/space")


def trial(speed, mebibytes, loss, error=0.1, **knobs):
    return knobs, Completed(
        tokens_per_second=speed,
        tokens_per_second_error=error,
        peak_memory_bytes=round(mebibytes * 2**20),
        metrics={"eval_loss": loss, "bits_per_byte": loss},
        example_nats=[loss * n for n in (0.9, 1, 1.1)],
        train_losses=[loss + 1 / step for step in (1, 2)],
    )


def write_study(path, trials, finalists=None, space=None):
    """Each trial is its knobs and its outcome. `finalists` gives a loss by trial."""
    path.mkdir(parents=True)
    folder, manifest = StudyFolder(path), STORED.read_manifest()
    (model,) = manifest.models
    manifest.memory_limit_bytes = 2**30
    manifest.space["space"] |= space or {}
    folder.write_manifest(manifest)
    records = [
        Trial(number, TrialConfig(model, **knobs), outcome, 0, 1)
        for number, (knobs, outcome) in enumerate(trials)
    ]
    longer = [
        replace(
            records[parent],
            outcome=replace(records[parent].outcome, metrics={"eval_loss": loss}),
            fraction=4,
            longer=number,
        )
        for number, (parent, loss) in enumerate((finalists or {}).items())
    ]
    folder.write(Study(manifest, records + longer))
    return path
