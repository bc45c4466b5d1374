"""The final training as one MLflow run, in its study's experiment."""

import time
from collections.abc import Callable
from typing import Any

from sweeper.errors import first_line
from sweeper.finetune.journal import Journal
from sweeper.knobs import label
from sweeper.reporting.chosen import Chosen
from sweeper.reporting.words import describe
from sweeper.tracking.client import connect, experiment_id, run_name
from sweeper.tracking.location import stored_uri


class TrainingRun:
    """Each `send` delivers whatever MLflow lacks, so an outage or a kill loses nothing."""

    def __init__(
        self, chosen: Chosen, training_id: str, warn: Callable[[str], None], active: bool
    ) -> None:
        self._chosen, self._id, self._warn, self._active = chosen, training_id, warn, active
        self._failing = False

    def send(self, journal: Journal, status: str) -> None:
        try:
            if self._active:
                self._deliver(journal, status)
            self._failing = False
        except Exception as error:  # noqa: BLE001 - whatever MLflow's stores raise
            if not self._failing:
                cause = first_line(error)
                self._warn(f"MLflow lacks this training until the same command runs again: {cause}")
            self._failing = True

    def _deliver(self, journal: Journal, status: str) -> None:
        from mlflow.entities import Metric, Param

        uri = stored_uri(self._chosen.whereabouts)
        client, now = connect(uri), int(time.time() * 1000)
        run = self._run(client, uri)
        sent = int(run.data.metrics.get("step", -1))
        values = [("train_loss", loss, step) for step, loss in enumerate(journal.train_losses, 1)]
        values += [
            (name, it[name], int(it["step"]))
            for it in journal.evaluations
            for name in ("eval_loss", "token_accuracy")
        ]
        if journal.step:
            values += [("tokens_per_second", journal.tokens / journal.seconds, journal.step)]
        if journal.peak_memory_bytes:
            values += [("peak_memory_bytes", journal.peak_memory_bytes, journal.step)]
        values += [("step", journal.step, journal.step)] * bool(journal.evaluations)
        metrics = [Metric(name, value, now, step) for name, value, step in values if step > sent]
        knobs = self._chosen.trial.config.values() | {"epochs": journal.settings["epochs"]}
        params = [Param(name, label(value)) for name, value in knobs.items() if value is not None]
        client.log_batch(run.info.run_id, metrics, params)
        if status == "FINISHED":
            client.log_dict(run.info.run_id, journal.samples, "samples.json")
        if status == "RUNNING":
            client.update_run(run.info.run_id, status)
        else:
            client.set_terminated(run.info.run_id, status)

    def _run(self, client: Any, uri: str) -> Any:
        study, trial = self._chosen.study, self._chosen.trial
        name = study.manifest.tracking.get("experiment", self._chosen.spec.experiment)
        experiment = experiment_id(client, uri, name)
        if found := client.search_runs([experiment], f"tags.training_id = '{self._id}'"):
            return found[0]
        tags = {"training_id": self._id, "state": "training"}
        tags |= {"from_study": study.manifest.id, "from_trial": str(trial.number)}
        title = f"train #{trial.number} {describe(trial.config, study.searched)}"
        return client.create_run(experiment, tags=tags, run_name=run_name(title))
