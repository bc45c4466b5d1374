"""What a worker does for each request."""

import gc
import traceback
from collections.abc import Callable

from sweeper.data.example import Sample
from sweeper.data.split import draw_sample, split
from sweeper.errors import InputError
from sweeper.training.base_cache import BaseCache
from sweeper.training.exhaustion import explain, is_out_of_memory
from sweeper.training.loading import examine, load_tokenizer
from sweeper.training.measure import Measurement
from sweeper.training.prediction.predictor import Predictor
from sweeper.trial import Device, ModelFacts, Progress
from sweeper.workers.messages import Examine, Predict, Prepare, Reply, RunBaseline, RunTrial


class Handler:
    def __init__(self, device: Device, report: Callable[[Progress], None]) -> None:
        self._bases, self._report = BaseCache(device), report
        self._predictor = Predictor()
        gc.freeze()  # Collecting after each trial then skips the libraries' million objects.

    def handle(self, request: Examine | Prepare | Predict | RunTrial | RunBaseline) -> Reply:
        if isinstance(request, Examine):
            return Reply(examine(request.source))
        if isinstance(request, Prepare):
            return Reply(_prepare(request))
        if isinstance(request, Predict):
            return Reply(self._predictor.predict(**vars(request)))
        measurement = Measurement(request.job, self._bases, self._report)
        value: object
        try:
            value = measurement.trial() if isinstance(request, RunTrial) else measurement.baseline()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            traceback.print_exc(limit=-1)
            value = explain(error, measurement.phase, request.job.memory_limit_bytes)
        # The traceback references every activation, so memory is freed only after that block.
        return Reply(value, healthy=self._bases.tidy())


def _prepare(request: Prepare) -> tuple[ModelFacts, Sample]:
    facts = examine(request.source)
    tokenizer, name = load_tokenizer(facts.source), request.source.name
    parts = split(request.spec, tokenizer)
    longest = max(part.corpus.lengths.max() for part in parts)
    if facts.max_positions and longest > facts.max_positions:
        raise InputError(
            f"{name} takes at most {facts.max_positions} tokens, and a row has {longest}. "
            f"Set data.max_length to {facts.max_positions} or less."
        )
    if max(part.corpus.largest_token for part in parts) >= facts.vocabulary_size:
        raise InputError(
            f"The tokenizer of {name} yields tokens that the model has no embedding for. "
            "Save the model with its own tokenizer."
        )
    return facts, draw_sample(request.spec, *parts, tokenizer, request.timed_steps)
