"""The final training from end to end: settle it, run it, save it, and try what was saved."""

import gc
import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from transformers import PreTrainedModel

from sweeper.core.errors import InputError, NoResultError, ScorerError, not_finite
from sweeper.core.files import Json
from sweeper.core.knob import label
from sweeper.core.knobs import TrialConfig
from sweeper.core.measures import FORGETTING
from sweeper.core.models import holds_adapter
from sweeper.core.scorer import Scorer
from sweeper.core.stopping import Stop, StopSwitch
from sweeper.core.units import format_size
from sweeper.data.cache import name_for
from sweeper.data.example import Sample
from sweeper.data.labels import labels_of
from sweeper.devices.device import Device
from sweeper.devices.kinds import HOST
from sweeper.devices.opening import backend_of
from sweeper.finetune import merging, model_folder, saving
from sweeper.finetune.evaluation import PREDICTIONS, origin
from sweeper.finetune.model_card import write_card
from sweeper.finetune.shipping import Shipping
from sweeper.finetune.trying import Tryout
from sweeper.models.adapters import make_trainable
from sweeper.models.general.loss import GeneralLoss
from sweeper.models.loading import load_base
from sweeper.models.multimodal import is_multimodal
from sweeper.models.out_of_memory import out_of_memory_message
from sweeper.models.precision import weight_dtype
from sweeper.reporting.terminal import Terminal
from sweeper.reporting.trained import show_step
from sweeper.scoring.forgetting import ForgettingMeter
from sweeper.scoring.passes import Scoring
from sweeper.scoring.saved import score_saved
from sweeper.serving.tools import Tools
from sweeper.spec.domains import Choice
from sweeper.spec.rules import Rules
from sweeper.study.picked import PickedTrial
from sweeper.tracking.background import BackgroundLogger
from sweeper.tracking.training_run import deliver_training
from sweeper.training import checkpoints
from sweeper.training.memory import PeakMeter
from sweeper.training.parallel.processes import ProcessGroup
from sweeper.training.parallel.replicated import Replicated
from sweeper.training.parallel.sharded import Sharded, sharding, with_fixed_batches
from sweeper.training.preparation import prepare
from sweeper.training.run import Diverged, Schedule, TrainingRun
from sweeper.training.state import TrainingState
from sweeper.training.trainer import Trainer

_MLFLOW_FAILED = "it lacks this training until the same command runs again"


@dataclass(frozen=True)
class TrainingOptions:
    """What the command asks for."""

    picked: PickedTrial
    folder: Path
    epochs: float
    merge: bool | None  # None merges only if an adapter alone would not answer as trained
    checkpoint_seconds: float
    keep_best: bool
    gguf: Sequence[str] = ()  # types


class FinalTraining:
    """Making one tokenizes the data and checks the settings. `run` does the rest."""

    def __init__(
        self,
        options: TrainingOptions,
        state: TrainingState,
        group: ProcessGroup,
        device: Device,
        terminal: Terminal,
    ) -> None:
        self._options, self._state, self._group = options, state, group
        self._device, self._terminal, spec = device, terminal, options.picked.spec
        terminal.status("Tokenizing the data")
        self._data = data = prepare(options.picked.tokenization)
        self._source, self._sharding = data.facts.source, self._choose_sharding()
        sizes = replace(
            spec.sample_sizes(),
            mixes=spec.mixes or bool(options.picked.changes.get("retain_share")),
        )
        sample = data.sample(sizes)
        self._config = config = self._settle_config(sample)
        self._sample = sample.mixing(config.retain_share)
        scorer = Scorer.read(*spec.goal.scorer) if spec.goal and spec.goal.scorer else None
        self._tryout = Tryout(data.tokenizer, sample, scorer)
        examples = max(1, round(options.epochs * len(data.train)))
        self._schedule = Schedule(
            lambda start: data.train.stream(spec.seed, start, examples),
            examples,
            len(data.train),
            spec.seed,
            sample.eval,
            options.picked.study.manifest.metric.name if options.keep_best else None,
            partial(data.to_mix_in, sizes),
        )

        for note in sample.notes:
            terminal.warn(note)
        is_same_data = sample.summary.digest == options.picked.data["digest"]
        self._is_as_studied = (
            is_same_data and self._source.revision == options.picked.source.revision
        )
        if data.facts.source.adapter_digest != options.picked.study.manifest.models[
            config.model
        ].get("adapter"):
            terminal.warn("The adapter to go on from has changed since the study.")
            self._is_as_studied = False
        if not is_same_data:
            terminal.warn("The data gives other tokens than in the study, so the peak may differ.")
        if self._source.revision != options.picked.source.revision:
            terminal.warn(f"{self._source.name} has changed since the study.")
        settings = {"revision": self._source.revision, "data digest": sample.summary.digest}
        settings |= {"precision": config.precision}
        if config.retain_share:
            settings["data.retain digest"] = sample.general.mixed_digest
            studied = options.picked.study.manifest.models[config.model].get("general", {})
            self._is_as_studied &= sample.general.mixed_digest == studied.get("mixed")
        if not state.saved:
            settings["sharding"] = self._sharding and f"{self._sharding} over {group.size}"
        state.require_same(settings, options.folder)
        self._shipping = Shipping(
            data, options.picked.tokenization.data, sample, options.folder, terminal
        )
        if options.gguf and not state.saved and group.is_main:
            terminal.status("Checking that llama.cpp takes this model")
            self._shipping.rehearse(Tools.find())

    def _choose_sharding(self) -> str | None:
        if sharding() == "FSDP" and not self._device.runs_fsdp:
            self._terminal.warn("accelerate runs FSDP on GPUs only, so this is data-parallel.")
            return None
        return sharding()

    def _settle_config(self, sample: Sample) -> TrialConfig:
        picked, device = self._options.picked, self._device
        pairs = sample.has_pairs
        point = picked.point(device)
        if device.name != (measured_on := picked.study.manifest.device["name"]):
            self._terminal.warn(f"The study ran on {measured_on}, and this is {device.name}.")
        if picked.changes:
            self._terminal.warn(
                "The study did not measure these settings, so its numbers may not hold."
            )
        if self._sharding and pairs:
            raise InputError(
                "Preference training is not sharded. Launch it with plain data parallelism."
            )
        if self._sharding:
            if point["quantization"] != "none":
                raise InputError(
                    f"Trial {picked.trial.number} is quantized, and sweeper does not shard that. "
                    "Launch it with plain data parallelism, or pick an unquantized trial."
                )
            self._terminal.warn(
                f"{self._sharding} needs the stock layers, so the study's speed and memory do "
                "not hold."
            )
            point["kernels"] = "none"
            if not self._data.facts.fused and point["attention"] == "flash":
                point["attention"] = "auto"
        for knob, (value, cause) in self._data.facts.fixed.items():
            if picked.changes.get(knob, value) != value:
                raise InputError(f"--set cannot change {knob}: it is {label(value)}, as {cause}.")
        usual_tokens = {(self._source.name, point["prompt_template"]): sample.usual_tokens}
        rules = Rules(device, {self._source.name: self._data.facts}, pairs, usual_tokens)
        rules.review({name: Choice((value,)) for name, value in point.items()})
        for note in rules.switched_off():
            self._terminal.warn(note)
        config = rules.resolve(point)
        assert config is not None
        longest = len(sample.mixing(config.retain_share).longest[0])
        return with_fixed_batches(config, longest) if self._sharding else config

    def run(self, switch: StopSwitch) -> None:
        options, state = self._options, self._state
        logger = BackgroundLogger(self._terminal.warn, _MLFLOW_FAILED)

        def publish(status: str = "RUNNING") -> None:
            if self._group.is_main:
                logger.send(partial(deliver_training, options.picked, deepcopy(state), status))
                logger.wait(switch)

        status = "FAILED"
        try:
            if not state.saved:
                self._train(switch, publish)
            self._group.leave()
            if self._group.is_main:
                self._finish()
            status = "FINISHED"
        except Stop:
            status = "KILLED"
            raise
        except ScorerError as cause:
            kept = (
                f"\nThe model is saved in {options.folder}. The same command only scores it again."
            )
            raise ScorerError(f"{cause}{kept if state.saved else ''}") from None
        except Diverged as cause:
            raise NoResultError(
                f"The training diverged: {cause}. Short trials favour high learning rates, so pick "
                "a trial with a lower one."
            ) from None
        except (RuntimeError, OSError, MemoryError) as error:
            if not (message := out_of_memory_message(error)):
                raise
            needed = format_size(options.picked.trial.result.peak_memory_bytes)
            raise NoResultError(
                f"Out of memory, where the study measured {needed}. If another process holds "
                f"some, free it, and the same command goes on.\n{message}"
            ) from None
        finally:
            publish(status)
            logger.close(switch)

    def _train(self, switch: StopSwitch, publish: Callable[[], None]) -> None:
        options, state, group, config = self._options, self._state, self._group, self._config
        self._terminal.status(f"Loading {self._source.name}")
        dtype = weight_dtype(config.precision)
        base = load_base(self._source, config.quantization, dtype, group.device)
        if group.is_main and not state.samples:
            self._terminal.status("Sampling the untrained model")
            state.samples = self._tryout.questions()
            started_from = self._source.adapter and replace(config, lora_dropout=0)
            self._try(
                make_trainable(base, started_from, 0, self._source) if started_from else base,
                "before",
            )
            state.write(options.folder)
        model = make_trainable(base, config, options.picked.spec.seed, self._source)
        started = saving.starting_adapters(model, config)
        sharded = bool(self._sharding)
        parallelism = Sharded(group, self._terminal.warn) if sharded else Replicated(group)
        trainer = Trainer(
            model,
            config,
            self._device,
            len(self._sample.longest[0]),
            stock_optimizer=sharded,
            parallelism=parallelism,
            source=self._source,
            held_tokens=self._sample.held_tokens,
        )
        if isinstance(trainer.loss, GeneralLoss):
            self._terminal.say(str(trainer.loss.parts))
        meter = None
        if self._device.counts_memory or not sharded:  # A CPU's meter cannot see into shards.
            meter = PeakMeter(trainer, peak_bytes=state.peak_memory_bytes, heaviest=state.heaviest)
        run = TrainingRun(trainer, self._schedule, state, options.folder, meter)
        forgetting = None if sharded else ForgettingMeter(trainer, self._sample, self._source)
        if not self._adopt(run):
            self._step_through(run, switch, publish)
            run.return_to_best()
        if forgetting and (found := forgetting.measure()):
            state.forgetting = found.as_json(FORGETTING.name)

        weights = parallelism.weights(trainer)
        if group.is_main:
            self._terminal.status(f"Saving to {options.folder}")
            if config.method == "full":
                saving.save_whole(weights, self._source, config, options.folder)
            else:
                saving.save_adapter(model, weights, started, self._source, options.folder)
            self._data.tokenizer.save_pretrained(options.folder)
            state.usage = self._usage(model)
            # Neither an end token nor a larger vocabulary is among an adapter's settings.
            is_lacking = "eos_token_id" in state.usage or bool(self._source.new_tokens)
            state.usage["needs_merging"] = is_lacking
            state.saved = True
            state.write(options.folder)

    def _step_through(
        self, run: TrainingRun, switch: StopSwitch, publish: Callable[[], None]
    ) -> None:
        state = self._state
        terminal = self._terminal
        try:
            run.verify_checkpoints()
        except checkpoints.Damaged as fault:
            terminal.warn(f"{fault} It is trained anew.")
            state.take_progress(TrainingState())
        terminal.say(
            f"Training trial {self._options.picked.trial.number} on {self._schedule.examples:,} "
            f"examples in {run.total_steps:,} steps, on {self._group.size} x {self._device.name}"
        )
        if state.step:
            terminal.say(f"Going on from step {state.step:,} of {run.total_steps:,}")
        with switch.listening():
            for has_saved in run.steps(switch, self._options.checkpoint_seconds):
                show_step(terminal, state, run.total_steps)
                if not math.isfinite(loss := state.evaluations[0]["eval_loss"]):
                    raise InputError(not_finite(self._config.model, self._config.precision, loss))
                if has_saved:
                    publish()

    def _adopt(self, run: TrainingRun) -> bool:
        """Take the search's own weights, if it has run this very training."""
        picked = self._options.picked
        if self._state.step or self._sharding or not self._is_as_studied or not picked.spec.goal:
            return False
        picked.folder.migrate_trainings(picked.study)
        folder = picked.folder.training(replace(self._config, epochs=self._options.epochs), 1)
        try:
            is_adopted = run.adopt(TrainingState.kept_in(folder), folder)
        except (checkpoints.Damaged, InputError) as fault:
            self._terminal.warn(f"{fault} It is trained anew.")
            return False
        if is_adopted:
            self._terminal.say("The search has run this very training, so its weights are used.")
        return is_adopted

    def _usage(self, model: PreTrainedModel) -> Json:
        data = self._options.picked.tokenization.data
        usage: Json = {"prompt_template": data.prompt_template, "chat": data.chat}
        usage["scored_on_trained"] = self._data.train.is_also_scored
        return usage | {"multimodal": is_multimodal(model.config)} | self._tryout.stops(model)

    def _finish(self) -> None:
        folder, state = self._options.folder, self._state
        checkpoints.delete_all_but([], folder)
        gc.collect()
        backend_of(self._device).release()
        model_folder.point_at_base(folder, self._source.location)
        # A sharding library may still hold its share of the GPU.
        where = HOST if self._sharding else self._group.device
        if any("after" not in sample for sample in state.samples):
            self._terminal.status("Sampling the saved model")
            model = saving.load_saved(self._source, self._config, folder, where)
            self._try(model, "after")
            del model
            state.write(folder)
        merge_into = partial(
            merging.merge, self._source, self._config, self._schedule.scored, where
        )
        if self._is_to_merge and holds_adapter(folder):
            self._terminal.status("Merging")
            state.usage["merged_eval_loss"] = merge_into(merging.keep_adapter(folder), folder)
            state.write(folder)
            merging.remove_adapter(folder)
        gc.collect()
        backend_of(self._device).release()
        self._shipping.write_settings(folder, state.usage.get("eos_token_id"))
        state.usage |= self._shipping.usage
        saving.copy_processor(self._source, folder)
        model_folder.share_weights(folder)
        scoring = self._score_saved()
        try:
            if kinds := self._options.gguf:
                self._shipping.write_gguf(
                    Tools.find(), kinds, state, partial(merge_into, folder), scoring
                )
        finally:
            self._shipping.write_modelfile(state)
            write_card(folder, self._source, self._config, state)

    @property
    def _is_to_merge(self) -> bool:
        asked = self._options.merge
        if asked is not None:
            return asked
        if is_needed := self._state.usage.get("needs_merging", False) and holds_adapter(
            self._options.folder
        ):
            self._terminal.say(
                "An adapter alone cannot carry this model's new tokens or its end token, so it is "
                "merged. --no-merge keeps only the adapter."
            )
        return bool(is_needed)

    def _score_saved(self) -> Scoring:
        options = self._options
        state = self._state
        folder = options.folder
        picked = options.picked
        rows = self._data.parted(picked.spec.sample_sizes()).final
        state.origin = origin(picked, self._source, self._config, self._device.name, folder)
        state.origin["stop"] = self._data.stop
        digest = name_for(rows.digest, holds_adapter(folder))
        if state.test.get("digest") != digest or not (folder / model_folder.GROUP_SUMS).exists():
            state.test = {}
            state.served = {}
            own_rows = self._data.train.where("NOT is_repeat")
            state.labels = labels_of(own_rows.examples(), self._data.tokenizer)
        state.write(folder)
        scoring = Scoring(
            rows,
            self._data.tokenizer,
            picked.study.manifest.metric.name,
            self._terminal.show_scoring,
            self._tryout.scorer,
            state.labels,
            folder / PREDICTIONS,
            folder / model_folder.GROUP_SUMS,
        )
        if self._sharding:
            self._terminal.say("One device may not hold it. `sweeper eval` gives its test score.")
        elif not state.test:
            state.test = self._scores(scoring) | {"digest": digest}
            state.write(folder)
        return scoring

    def _scores(self, scoring: Scoring) -> Json:
        """A merged model is not quantized, so it may not fit where its training did."""
        folder = self._options.folder
        adapter = folder / model_folder.KEPT_ADAPTER
        known = self._source, self._config, self._device, True
        try:
            return score_saved(scoring, folder, *known)
        except (RuntimeError, MemoryError) as error:
            if not (out_of_memory_message(error) and holds_adapter(adapter)):
                raise
        gc.collect()
        backend_of(self._device).release()
        return score_saved(scoring, adapter, *known) | {"before_merging": True}

    def _try(self, model: PreTrainedModel, when: str) -> None:
        if self._tryout.scorer:
            self._state.scores[when] = self._tryout.score(model)
        for sample, answer in zip(self._state.samples, self._tryout.answers(model), strict=False):
            sample[when] = answer
