"""What a worker does for each request."""

import gc
import traceback
from collections.abc import Callable

from sweeper.data.pretokenized import write_pretokenized
from sweeper.data.sample import draw_sample
from sweeper.data.survey import survey, write_dump
from sweeper.data.texts import open_source
from sweeper.devices.device import Device
from sweeper.training.base_cache import BaseCache
from sweeper.training.exhaustion import explain, out_of_memory_message
from sweeper.training.loading import examine, load_tokenizer
from sweeper.training.measure import Measurement
from sweeper.training.prediction.predictor import Predictor
from sweeper.training.preparation import prepare
from sweeper.trial import Progress
from sweeper.workers.messages import (
    Examine,
    Glance,
    Predict,
    Prepare,
    Reply,
    RunTrial,
    TakeSurvey,
    Task,
    WriteTokens,
)


class Handler:
    def __init__(self, device: Device, report: Callable[[Progress], None]) -> None:
        self._bases, self._report = BaseCache(device), report
        self._predictor = Predictor()
        gc.freeze()  # Collecting after each trial then skips the libraries' million objects.

    def handle(self, request: Task) -> Reply:
        if isinstance(request, Examine):
            return Reply(examine(request.source))
        if isinstance(request, Glance | Prepare | TakeSurvey | WriteTokens):
            return Reply(_read_data(request))
        if isinstance(request, Predict):
            return Reply(self._predictor.predict(**vars(request)))
        measurement = Measurement(request.job, self._bases, self._report)
        value: object
        try:
            value = measurement.trial() if isinstance(request, RunTrial) else measurement.baseline()
        except Exception as error:
            if not (message := out_of_memory_message(error)):
                raise
            traceback.print_exc(limit=-1)
            limit_bytes = request.job.memory_limit_bytes
            value = explain(message, measurement.phase, limit_bytes, self._bases.backend)
        # The traceback references every activation, so memory is freed only after that block.
        return Reply(value, healthy=self._bases.tidy())


def _read_data(request: Glance | Prepare | TakeSurvey | WriteTokens) -> object:
    spec = request.spec
    if isinstance(request, Glance):
        shape, _ = open_source(spec.data.train[0], spec.data)
        return shape, bool(load_tokenizer(request.source).chat_template)
    data = prepare(spec, request.source, isinstance(request, WriteTokens) or request.read_weights)
    parts = data.train, data.held_out
    if isinstance(request, Prepare):
        return data.facts, draw_sample(spec, *parts, data.tokenizer, request.timed_steps)
    if isinstance(request, TakeSurvey):
        if request.dump:
            write_dump(data.train, data.tokenizer, request.dump)
        return survey(*parts, data.tokenizer)
    write_pretokenized(*parts, request.folder)
    return None
