"""A worker's two ways to score a finished model: a study's kept weights, or a saved folder."""

from dataclasses import replace

from sweeper.core.errors import InputError
from sweeper.core.files import Json
from sweeper.core.knobs import TrialConfig
from sweeper.core.models import ModelFacts
from sweeper.core.outcomes import Progress
from sweeper.data.held_out import Rows
from sweeper.data.split import summarise
from sweeper.devices.device import Device
from sweeper.models.adapters import make_trainable
from sweeper.scoring.passes import Scoring
from sweeper.scoring.saved import score_saved
from sweeper.scoring.served import score_served
from sweeper.serving.tools import find
from sweeper.spec.domains import Choice
from sweeper.spec.rules import Rules
from sweeper.training import checkpoints
from sweeper.training.preparation import Prepared, has_pairs, prepare, prepare_other
from sweeper.training.state import TrainingState
from sweeper.training.trainer import Trainer
from sweeper.workers.base_cache import BaseCache
from sweeper.workers.messages import Evaluate, OnProgress, ScoreTest

_OF_THE_DEVICE = ("precision", "attention", "kernels")


def score_test(request: ScoreTest, data: Prepared, bases: BaseCache, report: OnProgress) -> Json:
    job = request.job
    assert job.folder
    state = TrainingState.read(job.folder)
    weights = state.checkpoint(job.folder, state.best_step(job.metric, len(job.sample.eval)))
    checkpoints.verify(weights)
    rows = data.parted(request.sizes).final
    scoring = Scoring(rows, data.tokenizer, job.metric, report, job.scorer)

    def built(config: TrialConfig) -> Trainer:
        report(Progress("load", 0))
        model = make_trainable(bases.base(job.source, config), config, job.seed, job.source)
        return scoring.trainer(model, config, bases.device, job.source)

    def trained() -> Trainer:
        trainer = built(job.config)
        trainer.parallelism.load(trainer, weights)
        return trainer

    return scoring.run(lambda: built(replace(job.config, lora_init="default")), trained)


def evaluate(request: Evaluate, device: Device, report: OnProgress) -> Json:
    report(Progress("load", 0, activity="Tokenizing the data"))
    seen = 0
    if request.other:
        facts, tokenizer, part, seen = prepare_other(
            request.tokenization, request.other, request.has_own_files
        )
        rows = Rows(part, "file")
    else:
        data = prepare(request.tokenization)
        if summarise(data.train, data.held_out).digest != request.digest:
            raise InputError(
                "The data has changed since the training, so its test rows are no longer known. "
                "Put the old file back, or name the rows to score with --data."
            )
        facts, tokenizer, rows = data.facts, data.tokenizer, data.parted(request.sizes).final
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
