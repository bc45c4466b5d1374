"""Each untrained model's loss, which is what a trial has to beat."""

import math
from dataclasses import asdict
from itertools import product
from typing import Any

from sweeper.errors import InputError, not_finite
from sweeper.folder import StudyFolder
from sweeper.knobs import TrialConfig
from sweeper.reporting.terminal import Terminal
from sweeper.search.setup import Setup
from sweeper.spec.domains import ends
from sweeper.trial import Baseline, OutOfMemory
from sweeper.workers.messages import RunBaseline
from sweeper.workers.pool import Pool


def measure_baselines(setup: Setup, pool: Pool, folder: StudyFolder, terminal: Terminal) -> None:
    """This is also each model's first load, so a broken one is refused before any trial."""
    baselines = setup.manifest.baselines
    for name in reversed(list(setup.samples)):  # The first model then stays loaded.
        if name in baselines:
            continue
        terminal.status(f"Loading {name} and scoring it untrained")
        overflows = []
        for config in _least_quantized_first(setup, name):
            result = pool.call(RunBaseline(setup.job(config)))
            if isinstance(result, Baseline) and not math.isfinite(result.eval_loss):
                overflows.append(not_finite(name, config.precision, result.eval_loss))
                continue
            if isinstance(result, Baseline):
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
    folder.write_manifest(setup.manifest)


def _least_quantized_first(setup: Setup, model: str) -> list[TrialConfig]:
    domains = setup.spec.domains
    quantizations = [q for q in ("none", "int8", "nf4") if q in ends(domains["quantization"])]
    configs = []
    for quantization, precision in product(quantizations, ends(domains["precision"])):
        # A new adapter changes nothing, and unlike `full` it leaves the base loaded for the trials.
        point: dict[str, Any] = {"model": model, "method": "lora", "lora_rank": 1}
        point |= {"quantization": quantization, "precision": precision}
        point |= {"batch_size": min(ends(domains["batch_size"])), "effective_batch_size": 2**16}
        if config := setup.rules.resolve(point):
            configs.append(config)
    return configs
