"""Bring MLflow up to date with the study's records, from whatever state it is in."""

from collections.abc import Iterator, Sequence
from typing import Any

from sweeper.folder import Manifest, StudyFolder
from sweeper.frontier import frontier
from sweeper.knobs import label
from sweeper.record import NUMBERS, Record
from sweeper.reporting.words import describe
from sweeper.spec.schema import Spec
from sweeper.tracking.client import connect, experiment_id, run_name
from sweeper.tracking.view import save_view

# MLflow has no status for a pruned run. The `state` tag tells the kinds apart.
_STATUS = {"complete": "FINISHED", "failed": "FAILED"}
_METRICS = (
    *NUMBERS,
    *("tokens_per_second_error", "bits_per_byte"),
    *("predicted_peak_memory_bytes", "reserved_memory_bytes"),
    *("uncorrected_tokens_per_second", "yardstick_seconds"),
)
_TAGS = ("state", "pareto", "reason", "loss_from_trial", "speed_from_trial")
_ALL_RUNS = 3  # mlflow.entities.ViewType.ALL: a run that the user deleted is not sent again
_RunKey = tuple[str, int]  # the tag that marks a child run, and its value


class Tracker:
    def __init__(self, uri: str, spec: Spec, manifest: Manifest, folder: StudyFolder) -> None:
        self._client, self._manifest, self._folder = connect(uri), manifest, folder
        self._searched = list(spec.searched)
        self._experiment = experiment_id(self._client, uri, spec.experiment)
        self._runs: dict[_RunKey, str] = {}
        self._pareto: dict[_RunKey, bool] = {}  # of the trials that MLflow has whole
        self._deleted: set[_RunKey] = set()
        self._parent = self._find_runs() or self._create(manifest.name, {})
        self._log_study()
        save_view(self._client, self._experiment, manifest, self._searched, self._parent)

    def deliver(self, records: Sequence[Record], finalists: Sequence[Record]) -> None:
        on_frontier = frontier(records, self._manifest.loss_name)
        for record in records:
            self._deliver(("trial", record.number), record, record.number in on_frontier)
        for record in finalists:
            if record.state != "failed":  # It is tried again, and a run's results cannot change.
                self._deliver(("finalist_of", record.number), record, pareto=False)

    def _deliver(self, key: _RunKey, record: Record, pareto: bool) -> None:
        if key in self._deleted:
            return
        if key not in self._pareto:
            self._log_trial(key, record, pareto)
        elif self._pareto[key] != pareto:
            self._client.set_tag(self._runs[key], "pareto", label(pareto))
        self._pareto[key] = pareto

    def finish(self, status: str) -> None:
        self._client.set_terminated(self._parent, status)
        folder = self._folder
        for path in (
            folder.trials,
            folder.frontier,
            folder.finalists,
            folder.space,
            folder.report,
            folder.picture,
        ):
            if path.exists():
                self._client.log_artifact(self._parent, str(path))

    def _find_runs(self) -> str | None:
        parent = None
        for run in self._search():
            deleted = run.info.lifecycle_stage == "deleted"
            tags = run.data.tags
            key = next(
                ((tag, int(tags[tag])) for tag in ("trial", "finalist_of") if tag in tags), None
            )
            if key is None:
                parent = parent if deleted else run.info.run_id
                continue
            self._runs[key] = run.info.run_id
            if deleted:
                self._deleted.add(key)
            elif run.info.status != "RUNNING":
                self._pareto[key] = tags["pareto"] == "true"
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
        return self._client.create_run(self._experiment, start_ms, tags, run_name(name)).info.run_id

    def _log_study(self) -> None:
        manifest = self._manifest
        params = {"device": manifest.device["name"], "seed": manifest.space["seed"]}
        params |= {"memory_limit_bytes": manifest.memory_limit_bytes}
        params |= {f"model.{step}": name for step, name in enumerate(manifest.models)}
        params |= {f"version.{name}": version for name, version in manifest.versions.items()}
        metrics = [
            (f"baseline_{key}", baseline[key], step)
            for step, name in enumerate(manifest.models)
            if (baseline := manifest.baselines.get(name))
            for key in ("eval_loss", "bits_per_byte")
        ]
        self._client.update_run(self._parent, "RUNNING")
        self._log(self._parent, params, metrics, {}, time_ms=0)

    def _log_trial(self, key: _RunKey, record: Record, pareto: bool) -> None:
        finalist, start_ms = key[0] == "finalist_of", int(record.started * 1000)
        end_ms = start_ms + int(record.seconds * 1000)
        if key not in self._runs:
            knobs = describe(record.config, self._searched)
            name = f"{'finalist ' * finalist}#{record.number} {knobs}"
            family = {"mlflow.parentRunId": self._parent, key[0]: str(record.number)}
            self._runs[key] = self._create(name, family, start_ms)
        results = vars(record.outcome) | record.row(pareto)
        metrics = [(name, results[name], 0) for name in _METRICS if results.get(name) is not None]
        metrics += [("train_loss", v, n) for n, v in enumerate(results.get("train_losses", []), 1)]
        tags = {name: results[name] for name in _TAGS} | ({"state": "finalist"} if finalist else {})
        self._log(self._runs[key], record.config.values(), metrics, tags, end_ms)
        self._client.set_terminated(self._runs[key], _STATUS.get(record.state, "KILLED"), end_ms)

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
