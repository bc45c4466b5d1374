"""Each untrained model's loss, which is what a trial has to beat."""

import math
from dataclasses import asdict, replace
from itertools import product

from sweeper.core.errors import InputError, not_finite
from sweeper.core.files import Json
from sweeper.core.knobs import PAIR_KNOBS, TrialConfig
from sweeper.core.outcomes import OutOfMemory, UntrainedLoss
from sweeper.reporting.terminal import Terminal
from sweeper.search.setup import Setup
from sweeper.spec.domains import ends
from sweeper.study.folder import StudyFolder
from sweeper.workers.messages import ScoreUntrained
from sweeper.workers.pool import WorkerPool


def score_untrained(
    setup: Setup, pool: WorkerPool, folder: StudyFolder, terminal: Terminal
) -> None:
    """This is also each model's first load, so a broken one is refused before any trial."""
    baselines = setup.manifest.baselines
    for name in reversed(list(setup.rules.models)):  # The first model then stays loaded.
        if name in baselines:
            continue
        terminal.status(f"Loading {name} and scoring it untrained")
        overflows = []
        for config in _least_quantized_first(setup, name):
            result = pool.call(ScoreUntrained(replace(setup.job(config), scorer=setup.scorer)))
            if isinstance(result, UntrainedLoss) and not math.isfinite(result.eval_loss):
                overflows.append(not_finite(name, config.precision, result.eval_loss))
                continue
            if isinstance(result, UntrainedLoss):
                baselines[name] = asdict(result)
                terminal.say(f"Untrained {name}: eval loss {result.eval_loss:.4f}")
            if not isinstance(result, OutOfMemory):
                break
        if overflows and name not in baselines:
            raise InputError(overflows[0])
        for overflow in dict.fromkeys(overflows):
            terminal.warn(overflow)
        if name not in baselines:
            terminal.warn(f"{name} could not be scored untrained. See {folder.log}")
    for name, untrained in baselines.items():
        if untrained.get("path"):
            terminal.say(f"{name} trains on the general path. {untrained['path']}")
        if not untrained.get("flat", True):  # so that the tables show what really runs
            setup.rules.models[name] = replace(setup.rules.models[name], flat=False)
    folder.write_manifest(setup.manifest)


def _least_quantized_first(setup: Setup, model: str) -> list[TrialConfig]:
    domains = setup.domains
    quantizations = [q for q in ("none", "int8", "nf4") if q in ends(domains["quantization"])]
    configs = []
    for quantization, precision in product(quantizations, ends(domains["precision"])):
        # A new adapter changes nothing, and unlike `full` it leaves the base loaded for the trials.
        point: Json = {"model": model, "method": "lora", "lora_rank": 1}
        point |= {name: ends(domains[name])[0] for name in ("prompt_template", *PAIR_KNOBS)}
        point |= {"quantization": quantization, "precision": precision}
        point |= {"batch_size": min(ends(domains["batch_size"])), "effective_batch_size": 2**16}
        if config := setup.rules.resolve(point):
            configs.append(config)
    return configs
