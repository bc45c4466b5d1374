"""A worker's two ways to score a finished model: a study's kept weights, or a saved folder."""

import math

from sweeper.core.errors import InputError
from sweeper.core.files import Json
from sweeper.core.knobs import TrialConfig
from sweeper.core.models import ModelFacts
from sweeper.core.outcomes import Progress
from sweeper.core.stopping import StopSwitch
from sweeper.data.held_out import Rows
from sweeper.data.split import summarise
from sweeper.devices.device import Device
from sweeper.runs.finishing import Finishing
from sweeper.scoring.passes import Scoring
from sweeper.scoring.saved import score_saved
from sweeper.scoring.served import score_served
from sweeper.serving.tools import find
from sweeper.spec.domains import Choice
from sweeper.spec.rules import Rules
from sweeper.training import checkpoints
from sweeper.training.preparation import Prepared, has_pairs, prepare, prepare_other
from sweeper.training.state import TrainingState
from sweeper.workers.base_cache import BaseCache
from sweeper.workers.messages import Evaluate, Finish, OnProgress
from sweeper.workers.trial import TrialRun

_OF_THE_DEVICE = ("precision", "attention", "kernels")


def finish(request: Finish, data: Prepared, bases: BaseCache, report: OnProgress) -> Json:
    """It leaves the folder as `sweeper train` would, so that `train` only has to copy it."""
    job = request.job
    folder = job.folder
    assert folder
    state = TrainingState.read(folder)
    if not state.saved:
        run = TrialRun(job, bases, report).build()
        run.resume(state, folder)
        for _ in run.steps(StopSwitch(None), math.inf):
            pass  # They have all been taken, so this only loads the weights.
        run.save(data.tokenizer, folder)
        del run
    bases.drop()
    state.scores = request.scores
    finishing = Finishing(job, data, request.tokenization.data, state, bases.device, report)
    finishing.sample_answers()
    finishing.write_settings()
    finishing.record_rows(request.sizes)
    finishing.score(request.sizes)
    checkpoints.delete_all_but([], folder)
    return state.test


def evaluate(request: Evaluate, device: Device, report: OnProgress) -> Json:
    report(Progress("load", 0, activity="Tokenizing the data"))
    seen = 0
    if request.other:
        facts, tokenizer, part, unseen = prepare_other(
            request.tokenization, request.other, request.has_own_files
        )
        seen = part.file_rows - unseen.file_rows
        rows = Rows(unseen, "file") if len(unseen) else Rows(part, "trained")
    else:
        data = prepare(request.tokenization)
        if summarise(data.train, data.held_out).digest != request.digest:
            raise InputError(
                "The data has changed since the training, so its test rows are no longer known. "
                "Put the old file back, or name a file with --data, of which the rows that are new "
                "to the model are scored."
            )
        facts, tokenizer, rows = data.facts, data.tokenizer, data.parted(request.sizes).final
    found = {"revision": facts.source.revision, "adapter": facts.source.adapter_digest}
    if any(found[name] != due for name, due in request.base.items()):
        raise InputError(
            f"{facts.source.name}, or the adapter that the training went on from, has changed "
            "since then. On another base the weights are another model. Put it back as it was."
        )
    if has_pairs(rows.part) != request.config.is_for_pairs:
        kind = "preference pairs" if request.config.is_for_pairs else "rows with one answer"
        raise InputError(f"The model was trained on {kind}, and can be scored only on such rows.")
    report(Progress("load", 0, activity="Loading the model"))
    scoring = Scoring(
        rows, tokenizer, request.metric, report, request.scorer, request.labels, request.predictions
    )
    if request.gguf:
        scores, _ = score_served(scoring, find("llama-server"), request.gguf, has_pairs(rows.part))
    else:
        config = _settings_here(request, facts, device)
        scores = score_saved(scoring, request.folder, facts.source, config, device, False)
    return scores | ({"rows_in_training_file": seen} if request.other else {})


def _settings_here(request: Evaluate, facts: ModelFacts, device: Device) -> TrialConfig:
    """Those of the training, unless another device or a faulty one cannot run them."""
    if device.name == request.trained_on and not device.faults:
        return request.config
    point = vars(request.config) | dict.fromkeys(_OF_THE_DEVICE, "auto") | {"optimizer": "adamw"}
    rules = Rules(device, {request.config.model: facts}, request.config.is_for_pairs)
    rules.review({name: Choice((value,)) for name, value in point.items()}, "It cannot run here")
    config = rules.resolve(point)
    assert config is not None
    return config
