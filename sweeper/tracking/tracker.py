"""Bring MLflow up to date with the study's records, from whatever state it is in."""

from collections.abc import Iterator, Sequence
from typing import Any

from sweeper.folder import Manifest, StudyFolder
from sweeper.frontier import frontier
from sweeper.knobs import label
from sweeper.record import Record
from sweeper.reporting.words import describe
from sweeper.spec.schema import Spec
from sweeper.tracking.client import connect, experiment_id

# MLflow has no status for a pruned run. The `state` tag tells the kinds apart.
_STATUS = {"complete": "FINISHED", "failed": "FAILED"}
_ALL_RUNS = 3  # mlflow.entities.ViewType.ALL: a run that the user deleted is not sent again


class Tracker:
    def __init__(self, uri: str, spec: Spec, manifest: Manifest, folder: StudyFolder) -> None:
        self._client, self._manifest, self._folder = connect(uri), manifest, folder
        self._searched = list(spec.searched)
        self._experiment = experiment_id(self._client, uri, spec.tracking.experiment or spec.name)
        self._runs: dict[int, str] = {}
        self._pareto: dict[int, bool] = {}  # of the trials that MLflow has whole
        self._deleted: set[int] = set()
        self._parent = self._find_runs() or self._create(manifest.name, {})
        self._log_study()

    def deliver(self, records: Sequence[Record]) -> None:
        on_frontier = frontier(records)
        for record in records:
            number, pareto = record.number, record.number in on_frontier
            if number in self._deleted:
                continue
            if number not in self._pareto:
                self._log_trial(record, pareto)
            elif self._pareto[number] != pareto:
                self._client.set_tag(self._runs[number], "pareto", label(pareto))
            self._pareto[number] = pareto

    def finish(self, stopped: bool) -> None:
        for path in (self._folder.trials, self._folder.frontier, self._folder.space):
            self._client.log_artifact(self._parent, str(path))
        self._client.set_terminated(self._parent, "KILLED" if stopped else "FINISHED")

    def _find_runs(self) -> str | None:
        parent = None
        for run in self._search():
            deleted = run.info.lifecycle_stage == "deleted"
            if "trial" not in run.data.tags:
                parent = parent if deleted else run.info.run_id
                continue
            number = int(run.data.tags["trial"])
            self._runs[number] = run.info.run_id
            if deleted:
                self._deleted.add(number)
            elif run.info.status != "RUNNING":
                self._pareto[number] = run.data.tags["pareto"] == "true"
        return parent

    def _search(self) -> Iterator[Any]:
        query, token = f"tags.study_id = '{self._manifest.id}'", None
        while True:
            page = self._client.search_runs([self._experiment], query, _ALL_RUNS, page_token=token)
            yield from page
            if not (token := page.token):
                return

    def _create(self, name: str, tags: dict[str, str], start_ms: int | None = None) -> str:
        tags = tags | {"study_id": self._manifest.id}
        return self._client.create_run(self._experiment, start_ms, tags, name).info.run_id

    def _log_study(self) -> None:
        manifest = self._manifest
        params = {"device": manifest.device["name"], "seed": manifest.space["seed"]}
        params |= {"memory_limit_bytes": manifest.memory_limit_bytes}
        params |= {f"version.{name}": version for name, version in manifest.versions.items()}
        metrics = [
            (f"baseline_{key}", baseline[key], step)
            for step, name in enumerate(manifest.models)
            if (baseline := manifest.baselines.get(name))
            for key in ("eval_loss", "bits_per_byte")
        ]
        self._client.update_run(self._parent, "RUNNING")
        self._log(self._parent, params, metrics, {}, time_ms=0)

    def _log_trial(self, record: Record, pareto: bool) -> None:
        number, start_ms = record.number, int(record.started * 1000)
        end_ms = start_ms + int(record.seconds * 1000)
        if number not in self._runs:
            name = f"#{number} {describe(record.config, self._searched)}".strip()
            family = {"mlflow.parentRunId": self._parent, "trial": str(number)}
            self._runs[number] = self._create(name, family, start_ms)
        results = vars(record.outcome)
        metrics = [(key, v, 0) for key, v in results.items() if isinstance(v, int | float)]
        metrics += [("train_loss", v, n) for n, v in enumerate(results.get("train_losses", []), 1)]
        tags = {"state": record.state, "pareto": pareto, "reason": record.reason}
        self._log(self._runs[number], record.config.values(), metrics, tags, end_ms)
        self._client.set_terminated(self._runs[number], _STATUS.get(record.state, "KILLED"), end_ms)

    def _log(
        self,
        run: str,
        params: dict[str, Any],
        metrics: list[tuple[str, float, int]],
        tags: dict[str, Any],
        time_ms: int,
    ) -> None:
        """Logging the same again changes nothing, since the time is the same too."""
        from mlflow.entities import Metric, Param, RunTag

        self._client.log_batch(
            run,
            metrics=[Metric(key, value, time_ms, step) for key, value, step in metrics],
            params=[Param(key, label(value)) for key, value in params.items() if value is not None],
            tags=[RunTag(key, label(value)) for key, value in tags.items() if value is not None],
        )
