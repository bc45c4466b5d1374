"""One trial: probe and time it for its cost, then train and evaluate it for its loss."""

import json
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from sweeper.core.errors import InputError
from sweeper.core.files import Json
from sweeper.core.intervals import Ratio
from sweeper.core.measures import BITS_PER_BYTE, EVAL_LOSS, FORGETTING, MEASURES, SCORE, Cost, Loss
from sweeper.core.outcomes import Completed, Phase, Progress, Stopped, Untrained
from sweeper.core.scorer import Scorer
from sweeper.core.sharing import execution, shares_loss
from sweeper.core.stopping import StopSwitch
from sweeper.data.cache import cached, name_for
from sweeper.measure.probe import probe
from sweeper.measure.timing import time_by_the_clock, time_steps
from sweeper.models.adapters import make_trainable
from sweeper.models.general.loss import GeneralLoss
from sweeper.models.generation import Prompt, generate, room_for_answers
from sweeper.models.loading import load_tokenizer, resident_tensors
from sweeper.scoring.forgetting import ForgettingMeter
from sweeper.training.checkpoints import Damaged
from sweeper.training.memory import PeakMeter
from sweeper.training.run import Diverged, Schedule, TrainingRun
from sweeper.training.state import TrainingState
from sweeper.training.tasks.task import Ratios
from sweeper.training.trainer import Trainer
from sweeper.workers.base_cache import BaseCache
from sweeper.workers.job import Job

CHECKPOINT_SECONDS = 60
_FEWEST_STEPS = 4  # before a training is judged to be hopeless
_JUDGED_FROM, _JUDGED_UNTIL = 1 / 3, 0.8  # of the steps. After that, stopping saves little.
_LARGEST_WEIGHT = (
    1e6  # Beyond it every layer saturates, so the loss stays finite but means nothing.
)
_MARGIN = 0.1  # of the rival's loss


class TrialRun:
    """Runs one job. It raises whatever the device raises, and `phase` then says where."""

    def __init__(self, job: Job, bases: BaseCache, report: Callable[[Progress], None]) -> None:
        self._job = job
        self._bases = bases
        self._report = report
        self._progress = Progress("load", 0)
        self.phase: Phase = "load"

    def trial(self) -> Completed | Stopped:
        trainer = self._build()
        cost = self._job.cost or self._measure_cost(trainer)
        with TemporaryDirectory() as scratch:
            folder = self._job.folder or Path(scratch)
            loss = self._job.loss or self._measure_loss(trainer, cost, folder)
        return loss if isinstance(loss, Stopped) else Completed.of(cost, loss)

    def peak_bytes(self, trainer: Trainer | None = None) -> int:
        trainer = trainer or self._build()
        meter = PeakMeter(trainer, self._job.memory_limit_bytes)
        with meter.measuring():
            sample = self._job.sample
            probe(trainer, sample.longest, sample.eval, sample.general.probed)
        return meter.peak_bytes

    def untrained_loss(self) -> Untrained:
        trainer = self._build()
        with PeakMeter(trainer, self._job.memory_limit_bytes).measuring():
            trainer.tally(trainer.batch([max(self._job.sample.eval, key=len)]))
        if self._bases.yardstick:
            self._bases.yardstick.read()  # One more chance to see the machine at its best.
        trainer.prepare(self._job.sample.eval)
        loss = self._evaluate(trainer)
        if isinstance(trainer.loss, GeneralLoss):
            return Untrained(loss, str(trainer.loss.parts), trainer.loss.is_flat)
        return Untrained(loss)

    def _enter(self, phase: Phase) -> None:
        self.phase = phase
        self._report(replace(self._progress, phase=phase))

    def _build(self) -> Trainer:
        job = self._job
        self._enter("load")
        self._bases.backend.limit_memory(job.memory_limit_bytes)
        base = self._bases.base(job.source, job.config)
        with self._bases.backend.meter(resident_tensors(base), job.memory_limit_bytes):
            pass  # The weights alone may be over the limit.
        self._enter("adapters")
        model = make_trainable(base, job.config, job.seed, job.source)
        longest = len(job.sample.longest[0])
        device = self._bases.device
        known: Json = {"source": job.source, "held_tokens": job.sample.held_tokens}
        return Trainer(model, job.config, device, longest, self._enter, **known)

    def _measure_cost(self, trainer: Trainer) -> Cost:
        job = self._job
        peak = self.peak_bytes(trainer)
        reserved = trainer.backend.reserved_bytes()
        if yardstick := self._bases.yardstick:
            speed = time_steps(trainer, job.sample.timed, yardstick, job.yardstick_seconds)
        else:
            speed = time_by_the_clock(trainer, job.sample.timed)
        trainer.reset()
        return Cost(**vars(speed), peak_memory_bytes=peak, reserved_memory_bytes=reserved)

    def _measure_loss(self, trainer: Trainer, cost: Cost, folder: Path) -> Loss | Stopped:
        job = self._job
        trainer.prepare(job.sample.eval)
        untrained = self._quantized_untrained(trainer)
        meter = ForgettingMeter(trainer, job.sample, job.source)
        run = self._resumed(trainer, folder)
        losses = run.state.train_losses
        rivals = {
            n: rival
            for n, rival in job.rivals.items()
            if n in job.as_cheap or _is_as_cheap(rival, cost)
        }
        switch = StopSwitch(None)
        try:
            with switch.listening():  # A worker that is told to end writes a checkpoint first.
                for _ in run.steps(switch, CHECKPOINT_SECONDS):
                    done = len(losses) / (run.total_steps + 1)
                    self._progress = Progress(
                        "forward", done, len(losses), fmean(losses[-1:] or [0])
                    )
                    for number, rival in rivals.items():
                        if is_hopeless(losses, rival.train_losses):
                            step = f"step {len(losses)} of {run.total_steps}"
                            reason = f"hopeless against trial {number} at {step}"
                            return Stopped(reason, losses, diverged=False)
        except Diverged as cause:
            return Stopped(f"diverged: {cause}", losses)
        largest = max(float(each.detach().abs().max()) for each in trainer.parameters)
        if largest > _LARGEST_WEIGHT:
            return Stopped(f"diverged: a weight has grown to {largest:.0e}", losses)
        if job.is_full_length:
            run.return_to_best()
        if job.is_full_length or job.scorer:  # If the scorer fails, only it has to run again.
            run.keep_only_weights()
        forgetting = meter.measure()
        found = self._evaluate(trainer)
        if not math.isfinite(found.eval_loss):
            return Stopped(f"diverged: the eval loss is {found.eval_loss}", losses)
        if forgetting and math.isfinite(forgetting.value):
            found.metrics[FORGETTING.name] = forgetting.value
            if forgetting.low is not None and forgetting.high is not None:
                found.intervals[FORGETTING.name] = [forgetting.low, forgetting.high]
        return replace(found, train_losses=losses, untrained=untrained)

    def _quantized_untrained(self, trainer: Trainer) -> dict[str, float]:
        """The study has scored the plain base, and quantizing changes that."""
        job = self._job
        config = job.config
        if config.quantization == job.untrained_quantization:
            return {}

        def write(path: Path) -> None:
            score = trainer.evaluate(job.sample.eval)
            bits = score.total_nats / math.log(2) / job.sample.eval_bytes
            path.write_text(json.dumps(score.metrics | {BITS_PER_BYTE.name: bits}))

        model = job.source.revision, job.source.adapter_digest, job.source.new_tokens
        knobs = config.quantization, config.precision, config.dpo_loss, config.dpo_beta
        name = name_for("scored", *model, *knobs, job.sample.eval_digest)
        return json.loads(cached(f"{name}.json", write).read_text())

    def _resumed(self, trainer: Trainer, folder: Path) -> TrainingRun:
        """From the folder's checkpoint, if it is whole and is of this very training."""
        job = self._job
        schedule = Schedule(
            lambda start: iter(job.examples[start:]),
            len(job.examples),
            len(job.examples),
            job.seed,
            job.sample.eval if job.is_full_length else [],
            job.metric,
            lambda start, stop: job.retained[start:stop],
        )
        batching = None if shares_loss(job.config) else list(execution(job.config))
        settings = {"study": job.study_id, "batching": batching}
        try:
            state = TrainingState.kept_in(folder)
            if (settings | state.settings) == settings:
                state.settings = settings
                run = TrainingRun(trainer, schedule, state, folder)
                run.verify_checkpoints()
                return run
        except (Damaged, InputError) as fault:
            self._report(replace(self._progress, warning=f"{fault} It is trained anew."))
        return TrainingRun(trainer, schedule, TrainingState(settings), folder)

    def _evaluate(self, trainer: Trainer) -> Loss:
        job = self._job
        score = trainer.evaluate(job.sample.eval)
        examples = score.examples
        metrics = dict(score.metrics)
        if job.scorer and math.isfinite(score.loss):
            scores = self._scores(job.scorer, self._answers(trainer))
            examples = [
                own | {SCORE.name: (each, 1)} for own, each in zip(examples, scores, strict=True)
            ]
            metrics[SCORE.name] = fmean(scores)
        sums = {name: _by_group(examples, name, job.sample.eval_groups) for name in metrics}
        found = {
            measure.name: Ratio(sums[measure.name]).interval(measure)
            for measure in MEASURES
            if measure.name in sums and math.isfinite(metrics[measure.name])
        }
        metrics[BITS_PER_BYTE.name] = score.total_nats / math.log(2) / job.sample.eval_bytes
        ends = {
            k: [v.low, v.high] for k, v in found.items() if v.low is not None and v.high is not None
        }
        if ends.get(EVAL_LOSS.name) and score.loss:
            scale = metrics[BITS_PER_BYTE.name] / score.loss
            ends[BITS_PER_BYTE.name] = [end * scale for end in ends[EVAL_LOSS.name]]
        goal = [] if job.metric == EVAL_LOSS.name else sums.get(job.metric, [])
        usual_whole = fmean([whole for _, whole in goal] or [1])
        return Loss(
            metrics=metrics,
            intervals=ends,
            example_nats=[nats for nats, _ in sums[EVAL_LOSS.name]],
            example_scores=[part / usual_whole for part, _ in goal],
        )

    def _scores(self, scorer: Scorer, answers: list[str]) -> list[float]:
        score = scorer.loaded()
        scores = []
        for row, answer in zip(self._job.sample.eval_rows, answers, strict=True):
            self._enter("evaluation")  # A slow scorer is no hang, as long as each row ends.
            scores.append(score(row, answer))
        return scores

    def _answers(self, trainer: Trainer) -> list[str]:
        meter = PeakMeter(trainer, self._job.memory_limit_bytes)

        def within_limit() -> AbstractContextManager[None]:
            self._enter("evaluation")
            return meter.measuring()

        prompts = [Prompt.of(example) for example in self._job.sample.eval]
        tokenizer = load_tokenizer(self._job.source)
        room = room_for_answers(prompts)
        answers = generate(trainer.retire(), tokenizer, prompts, room, within_limit)
        return [answer.text for answer in answers]


def _by_group(examples: list[Ratios], name: str, groups: list[int]) -> list[tuple[float, float]]:
    """The sums of one metric's parts and wholes."""
    sums: dict[int, tuple[float, float]] = {}
    for group, ratios in zip(groups, examples, strict=True):
        part, whole = sums.get(group, (0, 0))
        sums[group] = part + ratios[name][0], whole + ratios[name][1]
    return list(sums.values())


def _is_as_cheap(rival: Cost, cost: Cost) -> bool:
    """Only a trial that is as fast and as small can keep another off the frontier."""
    is_as_fast = rival.tokens_per_second >= cost.tokens_per_second
    return rival.is_reliable and is_as_fast and rival.peak_memory_bytes <= cost.peak_memory_bytes


def is_hopeless(losses: Sequence[float], rival: Sequence[float]) -> bool:
    """Both curves are of the same examples in the same order, so they compare step by step.

    The gap between them is taken over the latest third of the steps done, and over the third
    before. Suppose that it goes on closing at that rate. The training is hopeless if it would then
    still end more than `_MARGIN` behind.
    """
    done = len(losses)
    steps = len(rival)
    if done < max(_FEWEST_STEPS, steps * _JUDGED_FROM) or done > steps * _JUDGED_UNTIL:
        return False
    span = max(2, done // 3)
    gaps = [ours - theirs for ours, theirs in zip(losses, rival, strict=False)]
    recent = fmean(gaps[-span:])
    closing = max(0.0, fmean(gaps[-2 * span : -span]) - recent) / span
    return recent - closing * (steps - done) > _MARGIN * fmean(rival[done - span : done])
