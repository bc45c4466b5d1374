"""Every causal architecture in the installed transformers, at a tiny size, against its own pass."""

import argparse
import logging
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from sweeper.core.errors import InputError
from sweeper.devices.device import Device
from sweeper.devices.opening import open_device
from sweeper.models.general.loss import GeneralLoss
from tests import families

_TOLERANCE = 1e-3  # of the loss, and of each gradient


def verdict(architecture: str, device: Device) -> tuple[list[str], str]:
    """What to count it under, and the details."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            families.save_model(Path(folder), architecture)
        except families.DoesNotBuild as cause:
            return ["does not build"], str(cause)
        try:
            trainer = families.trainer_for(folder, device, checkpointing=True)
            worst = max(families.errors(folder, trainer))
        except InputError as refusal:
            return ["refused"], str(refusal)
        except Exception as error:  # noqa: BLE001 - this is what is counted
            return ["CRASHED"], f"{type(error).__name__}: {error}"
    if not worst < _TOLERANCE:
        return ["WRONG"], f"{worst:.1e}"
    if not isinstance(trainer.loss, GeneralLoss):
        return ["right", "chunked loss", "flat row", "fused MLPs"], "fused layers"
    parts = trainer.loss.parts
    on = {"chunked loss": parts.head, "flat row": parts.flat, "fused MLPs": parts.mlps}
    return ["right", *(name for name, part in on.items() if part)], str(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="some values of model_type; default: all")
    names = parser.parse_args().only or [*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "mistral3"]
    transformers.logging.disable_progress_bar()
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    device, counts = open_device("auto"), Counter[str]()
    for name in names:
        kinds, details = verdict(name, device)
        counts.update(kinds)
        print(f"{name}: {kinds[0]}. {' '.join(details.split())[:160]}", flush=True)
    print(f"Of {len(names)} in transformers {transformers.__version__}: {dict(counts)}")


if __name__ == "__main__":
    main()
