"""The final training from end to end: settle it, run it, save it, and try what was saved."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeper.data.sample import draw_sample
from sweeper.devices.device import Device
from sweeper.devices.kinds import HOST
from sweeper.devices.opening import backend_of
from sweeper.errors import InputError, NoResultError
from sweeper.finetune import merging, model_folder, samples, saving
from sweeper.finetune.journal import Journal
from sweeper.finetune.loop import Course, Loop
from sweeper.finetune.replicated import Replicated
from sweeper.finetune.sharded import Sharded, sharding
from sweeper.finetune.team import Team
from sweeper.knobs import TrialConfig
from sweeper.reporting.chosen import Chosen
from sweeper.reporting.terminal import Terminal
from sweeper.spec.domains import Choice
from sweeper.spec.rules import Rules
from sweeper.tracking.training_run import TrainingRun
from sweeper.training.adapters import make_trainable
from sweeper.training.exhaustion import out_of_memory_message
from sweeper.training.loading import load_base
from sweeper.training.precision import weight_dtype
from sweeper.training.preparation import prepare
from sweeper.training.trainer import Trainer
from sweeper.units import format_size
from sweeper.workers.stopping import Stop, StopSwitch


@dataclass(frozen=True)
class Order:
    chosen: Chosen
    folder: Path
    epochs: float
    merge: bool
    checkpoint_seconds: float


class FinalTraining:
    def __init__(
        self, order: Order, journal: Journal, team: Team, device: Device, terminal: Terminal
    ) -> None:
        self._order, self._journal, self._team = order, journal, team
        self._device, self._terminal, spec = device, terminal, order.chosen.spec
        terminal.status("Tokenizing the data")
        self._data = data = prepare(spec, order.chosen.source)
        self._source, self._sharding = data.facts.source, self._choose_sharding()
        self._config = config = self._settle_config()
        sample = draw_sample(spec, data.train, data.held_out, data.tokenizer)
        self._longest, self._prompts = len(sample.longest[0]), samples.prompts(sample.eval)
        examples = max(1, round(order.epochs * len(data.train)))
        step = config.effective_batch_size
        self._course = Course(data.train, sample.eval, examples, step, spec.seed)

        for note in sample.notes:
            terminal.warn(note)
        if sample.summary.digest != order.chosen.data["digest"]:
            terminal.warn("The data gives other tokens than in the study, so the peak may differ.")
        if self._source.revision != order.chosen.source.revision:
            terminal.warn(f"{self._source.name} has changed since the study.")
        settings = {"revision": self._source.revision, "data digest": sample.summary.digest}
        settings |= {"precision": config.precision}
        if not journal.saved:
            settings["sharding"] = self._sharding and f"{self._sharding} over {team.size}"
        journal.hold_to(settings, order.folder)

    def _choose_sharding(self) -> str | None:
        if sharding() == "FSDP" and not self._device.runs_fsdp:
            self._terminal.warn("accelerate runs FSDP on GPUs only, so this is data-parallel.")
            return None
        return sharding()

    def _settle_config(self) -> TrialConfig:
        chosen, device = self._order.chosen, self._device
        point = chosen.point(device.name)
        if device.name != (measured_on := chosen.study.manifest.device["name"]):
            self._terminal.warn(f"The study ran on {measured_on}, and this is {device.name}.")
        if self._sharding:
            if point["quantization"] != "none":
                raise InputError(
                    f"Trial {chosen.trial.number} is quantized, and sweeper does not shard that. "
                    "Launch it with plain data parallelism, or pick an unquantized trial."
                )
            self._terminal.warn(
                f"{self._sharding} needs the stock layers, so the study's speed and memory do "
                "not hold."
            )
            point["kernels"] = "none"
        rules = Rules(device, {self._source.name: self._data.facts})
        rules.review({name: Choice((value,)) for name, value in point.items()})
        config = rules.resolve(point)
        assert config is not None
        return config

    def run(self, switch: StopSwitch) -> None:
        order, journal = self._order, self._journal
        tracking = TrainingRun(order.chosen, journal.id, self._terminal.warn, self._team.leads)
        status = "FAILED"
        try:
            if not journal.saved:
                self._train(switch, lambda: tracking.send(journal, "RUNNING"))
            self._team.part()
            if self._team.leads:
                self._finish()
            status = "FINISHED"
        except Stop:
            status = "KILLED"
            raise
        except (RuntimeError, OSError, MemoryError) as error:
            if not (message := out_of_memory_message(error)):
                raise
            needed = format_size(order.chosen.trial.numbers["peak_memory_bytes"])
            raise NoResultError(
                f"Out of memory, where the study measured {needed}. If another process holds "
                f"some, free it, and the same command goes on.\n{message}"
            ) from None
        finally:
            tracking.send(journal, status)

    def _train(self, switch: StopSwitch, publish: Callable[[], None]) -> None:
        order, journal, team, config = self._order, self._journal, self._team, self._config
        self._terminal.status(f"Loading {self._source.name}")
        dtype = weight_dtype(config.precision)
        base = load_base(self._source, config.quantization, dtype, str(team.device))
        if team.leads and not journal.samples:
            self._terminal.status("Sampling the untrained model")
            decode = self._data.tokenizer.decode
            journal.samples = [
                {"prompt": decode(prompt), "expected": decode(expected), "before": answer}
                for (prompt, expected), answer in zip(
                    self._prompts, self._answers(base), strict=True
                )
            ]
            journal.write(order.folder)
        model = make_trainable(base, config, order.chosen.spec.seed)
        started = saving.starting_adapters(model, config)
        sharded = bool(self._sharding)
        trainer = Trainer(model, config, self._device, self._longest, stock_optimizer=sharded)
        engine = (
            Sharded(trainer, team, self._terminal.warn) if sharded else Replicated(trainer, team)
        )
        course = self._course
        self._terminal.say(
            f"Training trial {order.chosen.trial.number} on {course.examples:,} examples in "
            f"{course.steps:,} steps, on {team.size} x {self._device.name}"
        )
        loop = Loop(engine, team, course, journal, order.folder, self._terminal, publish)
        with switch.listening():
            loop.run(switch, order.checkpoint_seconds)

        weights = engine.weights()
        if team.leads:
            self._terminal.status(f"Saving to {order.folder}")
            if config.method == "full":
                saving.save_whole(weights, self._source, config, order.folder)
            else:
                saving.save_adapter(model, weights, started, self._source, order.folder)
            self._data.tokenizer.save_pretrained(order.folder)
            journal.usage = self._usage(model)
            journal.saved = True
            journal.write(order.folder)

    def _usage(self, model: Any) -> dict[str, Any]:
        data = self._order.chosen.spec.data
        usage: dict[str, Any] = {"prompt_template": data.prompt_template, "chat": data.chat}
        usual = model.generation_config.eos_token_id
        usual = set(usual if isinstance(usual, list) else [usual]) - {None}
        taught = samples.stop_tokens(self._data.tokenizer, *(it for _, it in self._prompts))
        return usage | ({} if usual >= set(taught) else {"eos_token_id": sorted({*usual, *taught})})

    def _finish(self) -> None:
        folder, journal = self._order.folder, self._journal
        gc.collect()
        backend_of(self._device).release()
        model_folder.point_at_base(folder, self._source.location)
        if not (folder / "tokenizer_config.json").exists():
            self._data.tokenizer.save_pretrained(folder)
        # A sharding library may still hold its share of the GPU.
        where = HOST if self._sharding else str(self._team.device)
        if any("after" not in sample for sample in journal.samples):
            self._terminal.status("Sampling the saved model")
            model = saving.load_saved(self._source, self._config, folder, where)
            for sample, answer in zip(journal.samples, self._answers(model), strict=True):
                sample["after"] = answer
            del model
            journal.write(folder)
        if self._order.merge and (folder / model_folder.ADAPTER_CONFIG).exists():
            self._terminal.status("Merging")
            losses = merging.merge(self._source, self._config, folder, self._course.scored, where)
            journal.usage["merged_eval_loss"] = losses
            journal.write(folder)
            merging.remove_adapter(folder)
        if stops := journal.usage.get("eos_token_id"):
            saving.set_stops(folder, stops)
        model_folder.share_weights(folder)

    def _answers(self, model: Any) -> list[str]:
        return [samples.answer(model, self._data.tokenizer, *it) for it in self._prompts]
