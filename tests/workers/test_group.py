from contextlib import closing

from sweeper.core.outcomes import Failed
from sweeper.core.stopping import StopSwitch
from sweeper.devices.cuda.description import CudaGpu
from sweeper.spec.load import spec_from_dict
from sweeper.workers import group
from sweeper.workers.pool import WorkerPool

GIB = 2**30


def test_each_visible_gpu_gets_a_worker_and_unlike_ones_stay_idle(monkeypatch, tmp_path):
    """No test machine has several GPUs, so here the processes are stand-ins."""
    gpus = {
        None: CudaGpu("A100", 80 * GIB, 79 * GIB, slots=4),
        "5": CudaGpu("T4", 16 * GIB, 15 * GIB),
        "6": CudaGpu("A100", 80 * GIB, 70 * GIB),
        "GPU-7": Failed("no driver"),
    }

    class StandIn:
        def __init__(self, device_type, log, hang_seconds, environment):
            self.gpu, self.alive = environment.get("CUDA_VISIBLE_DEVICES"), True

        def call(self, request, on_progress):
            return gpus[self.gpu]

        def close(self):
            self.alive = False

    monkeypatch.setattr(group, "LocalWorker", StandIn)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5,6,GPU-7")
    spec, warnings = spec_from_dict({"model": "m"}, needs_data=False), []
    with closing(WorkerPool(tmp_path / "log", StopSwitch(None))) as pool:
        started = group.start_workers(spec.device, None, 600, pool, None, warnings.append)
        assert [worker.gpu for worker in pool.workers] == [None, "6"]
    assert started.device.free_bytes == 70 * GIB
    for warning, words in zip(warnings, ["Leaving T4", "no driver", "10.00 GiB"], strict=True):
        assert words in warning
