"""The process that runs the proofs. It prints a line for plain PyTorch, and then one for each part.

Each line is the fault in JSON, or a blank string. A failed launch can leave the card unusable for
the rest of the process, so an error ends it.
"""

import json
import os
import sys
import traceback

from sweeper.core.errors import first_line
from sweeper.devices.opening import backend_of, open_device
from sweeper.devices.parts import Part


def main(device_type: str, parts: list[str], faults: dict[str, str]) -> None:
    results = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever a library prints must not enter the results.
    try:
        device = open_device(device_type).without(faults)
        backend = backend_of(device)

        import torch

        from sweeper.proof.cases import PROOFS, allocate
        from sweeper.proof.comparing import Disagreement

        backend.use_proven_parts(device.without({Part.EXPANDABLE_SEGMENTS: "not yet proved"}))
        allocate(device)
        print(json.dumps(""), file=results)
        for part in map(Part, parts):
            torch.manual_seed(0)
            backend.release()
            backend.use_proven_parts(device)
            try:
                PROOFS[part](device)
                backend.synchronize()
            except Disagreement as disagreement:
                device = device.without({part: str(disagreement)})
            print(json.dumps(device.faults.get(part, "")), file=results)
        backend.release()
    except Exception as error:  # noqa: BLE001 - any failure is the finding
        traceback.print_exc()
        print(json.dumps(f"{type(error).__name__}: {first_line(error)}"), file=results)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
