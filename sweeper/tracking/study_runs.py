"""Bring MLflow up to date with a study: one parent run, and a child run for each trial."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from sweeper.core.errors import NoResultError
from sweeper.core.knob import label
from sweeper.core.knobs import describe
from sweeper.core.measures import BITS_PER_BYTE, EVAL_LOSS, MEASURES
from sweeper.reporting.reasons import as_json, gain_over_baseline, headline, reasons
from sweeper.reporting.words import labelled_numbers
from sweeper.study.folder import StudyFolder
from sweeper.study.pick import Pick
from sweeper.study.running import RunningTrial
from sweeper.study.study import Study
from sweeper.study.trial import Trial, key_of
from sweeper.tracking.client import connect, experiment_id, log, run_name
from sweeper.tracking.view import save_view, search_filter

if TYPE_CHECKING:
    from mlflow.entities import Run

# MLflow has no status for a pruned run. The `state` tag tells the kinds apart.
_STATUS = {"complete": "FINISHED", "failed": "FAILED"}
_METRICS = [*(measure.name for measure in MEASURES), "predicted_peak_memory_bytes"]
_TAGS = ("state", "pareto", "reason", "loss_from_trial", "speed_from_trial")
_ALL_RUNS = 3  # mlflow.entities.ViewType.ALL: a run that the user deleted is not sent again
_RunKey = tuple[str, str]  # the tag that marks a child run, and its trial's `key`


class StudyRuns:
    """It remembers what MLflow has, and reads that back after any delivery that failed."""

    def __init__(self, uri: str, folder: StudyFolder) -> None:
        self._uri, self._folder, self._is_current = uri, folder, False

    def deliver(
        self, study: Study, status: str | None = None, running: Sequence[RunningTrial] = ()
    ) -> None:
        """`status` is the parent run's, once the study has stopped."""
        is_current, self._is_current = self._is_current, False
        if not is_current:
            self._open(study)
        for trial in study.trials:
            self._deliver(("trial", trial.key), trial, trial.number in study.frontier_numbers)
        for trial in study.finalists:
            if trial.state != "failed":  # It is tried again, and a run's results cannot change.
                self._deliver(("finalist_of", trial.key), trial, pareto=False)
        for live in running:
            self._log_live(live)
        if status:
            self._abandon_unfinished()
            self._mark_pick(study)
            self._client.set_terminated(self._parent, status)
            for path in filter(Path.exists, self._folder.artifacts):
                self._client.log_artifact(self._parent, str(path))
        self._is_current = True

    def _mark_pick(self, study: Study) -> None:
        """The parent run leads with the default pick, and that trial's own run is tagged."""
        try:
            pick, found = Pick().of(study), Pick().recommendation(study)
        except NoResultError:
            return
        title = headline(study, found) if found else f"The balanced pick is trial {pick.number}"
        facts = reasons(study, found) if found else labelled_numbers(study, pick)
        lines = [
            *filter(None, [gain_over_baseline(study, pick)]),
            title,
            "",
            *(f"{name}: {text}" for name, text in facts.items()),
        ]
        # MLflow shows this as Markdown, where indented lines stay plain text.
        tags = {"mlflow.note.content": "\n".join(f"    {line}" for line in lines)}
        tags["picked_trial"] = str(pick.number)
        numbers = as_json(study, found) if found else {}
        numbers |= {f"pick_{each.name}": each.of(pick.result) for each in study.manifest.objectives}
        metrics = [(name, n, 0) for name, n in numbers.items() if not isinstance(n, str)]
        log(self._client, self._parent, int(time.time() * 1000), {}, metrics, tags)
        picked = self._runs.get(("trial", pick.key))
        for run in self._client.search_runs(
            [self._experiment], f"{search_filter(self._manifest)} and tags.pick = 'true'"
        ):
            if run.info.run_id != picked:
                self._client.delete_tag(run.info.run_id, "pick")
        if picked and ("trial", pick.key) not in self._deleted:
            self._client.set_tag(picked, "pick", "true")

    def _open(self, study: Study) -> None:
        self._client, self._manifest = connect(self._uri), study.manifest
        self._searched = list(study.varied)
        self._experiment = experiment_id(self._client, self._uri, study.manifest.experiment)
        self._runs: dict[_RunKey, str] = {}
        self._pareto: dict[_RunKey, bool] = {}  # of the trials that MLflow has whole
        self._deleted: set[_RunKey] = set()
        self._live_steps: dict[_RunKey, set[int]] = defaultdict(set)  # whose losses MLflow has
        self._parent = self._find_runs() or self._create(study.manifest.name, {})
        self._log_study()
        save_view(self._client, self._experiment, study.manifest, self._searched, self._parent)

    def _deliver(self, key: _RunKey, trial: Trial, pareto: bool) -> None:
        if key in self._deleted:
            return
        if key not in self._pareto:
            self._log_trial(key, trial, pareto)
        elif self._pareto[key] != pareto:
            self._client.set_tag(self._runs[key], "pareto", label(pareto))
        self._pareto[key] = pareto

    def _find_runs(self) -> str | None:
        parent = None
        for run in self._search():
            deleted = run.info.lifecycle_stage == "deleted"
            tags = run.data.tags
            share = f" {tags['share_of_goal']}" if "share_of_goal" in tags else ""
            kinds = (tag for tag in ("trial", "finalist_of") if tag in tags)
            key = next(((tag, tags[tag] + share) for tag in kinds), None)
            if key is None:
                parent = parent if deleted or "state" in tags else run.info.run_id
                continue
            self._runs[key] = run.info.run_id
            if deleted:
                self._deleted.add(key)
            elif run.info.status != "RUNNING":
                self._pareto[key] = tags["pareto"] == "true"
        return parent

    def _search(self) -> Iterator["Run"]:
        query, token = search_filter(self._manifest), None
        while True:
            page = self._client.search_runs([self._experiment], query, _ALL_RUNS, page_token=token)
            yield from page
            if not (token := page.token):
                return

    def _create(self, name: str, tags: dict[str, str], start_ms: int | None = None) -> str:
        tags = tags | {"study_id": self._manifest.id, "study": self._manifest.name}
        return self._client.create_run(self._experiment, start_ms, tags, run_name(name)).info.run_id

    def _log_study(self) -> None:
        manifest = self._manifest
        params = {"device": manifest.device["name"], "seed": manifest.space["seed"]}
        params |= {"memory_limit_bytes": manifest.memory_limit_bytes}
        params |= {f"model.{step}": name for step, name in enumerate(manifest.models)}
        params |= {f"version.{name}": version for name, version in manifest.versions.items()}
        metrics = [
            (f"baseline_{loss.name}", baseline[loss.name], step)
            for step, name in enumerate(manifest.models)
            if (baseline := manifest.baselines.get(name))
            for loss in (EVAL_LOSS, BITS_PER_BYTE)
        ]
        self._client.update_run(self._parent, "RUNNING")
        log(self._client, self._parent, 0, params, metrics)

    def _run_of(self, key: _RunKey, trial: Trial | RunningTrial) -> str:
        if key not in self._runs:
            name = f"#{trial.number} {describe(trial.config, self._searched)}"
            tags = {"mlflow.parentRunId": self._parent, key[0]: str(trial.number)}
            tags |= (
                {"share_of_goal": str(float(trial.share_of_goal))} if trial.share_of_goal else {}
            )
            is_finalist = key[0] == "finalist_of"
            tags |= {"state": "finalist" if is_finalist else "running", "pareto": "false"}
            name = f"finalist {name}" if is_finalist else name
            self._runs[key] = self._create(name, tags, int(trial.started * 1000))
        return self._runs[key]

    def _log_live(self, trial: RunningTrial) -> None:
        key = (
            "finalist_of" if trial.is_longer else "trial",
            key_of(trial.number, trial.share_of_goal),
        )
        if key not in self._pareto and key not in self._deleted:
            new = {
                s: loss for s, loss in dict(trial.losses).items() if s not in self._live_steps[key]
            }
            metrics = [("train_loss", loss, step) for step, loss in new.items()]
            now = int(time.time() * 1000)
            log(self._client, self._run_of(key, trial), now, trial.config.values(), metrics)
            self._live_steps[key].update(new)

    def _abandon_unfinished(self) -> None:
        """A longer training that was cut short starts anew, so its run stands for it no more."""
        for key in self._runs.keys() - self._pareto.keys() - self._deleted:
            if key[0] == "finalist_of":
                self._client.delete_tag(run := self._runs.pop(key), key[0])
                self._client.set_terminated(run, "KILLED")

    def _log_trial(self, key: _RunKey, trial: Trial, pareto: bool) -> None:
        is_finalist, end_ms = key[0] == "finalist_of", int((trial.started + trial.seconds) * 1000)
        self._run_of(key, trial)
        results = vars(trial.outcome) | trial.to_row(pareto)
        metrics = [(name, results[name], 0) for name in _METRICS if results.get(name) is not None]
        losses, sent = enumerate(trial.train_losses, 1), self._live_steps.pop(key, set())
        metrics += [("train_loss", loss, step) for step, loss in losses if step not in sent]
        tags = {name: results[name] for name in _TAGS} | (
            {"state": "finalist"} if is_finalist else {}
        )
        log(self._client, self._runs[key], end_ms, trial.config.values(), metrics, tags)
        self._client.set_terminated(self._runs[key], _STATUS.get(trial.state, "KILLED"), end_ms)
