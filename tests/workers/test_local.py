import signal
from contextlib import closing

import psutil

from sweeper.core.outcomes import Completed, Failed, OutOfMemory
from sweeper.workers.local import LocalWorker
from sweeper.workers.messages import RunTrial
from tests.jobs import Bench


def signal_during(phase, number):
    def on_progress(progress):
        if progress.phase == phase:
            for child in psutil.Process().children():
                if "sweeper.workers.serve" in " ".join(
                    child.cmdline() if child.status() != "zombie" else []
                ):
                    child.send_signal(number)

    return on_progress


def test_a_dead_worker_costs_one_trial_and_the_hosts_kill_is_an_oom(device, tiny_model, tmp_path):
    bench = Bench(device, tiny_model(), tmp_path, train_examples=200)
    request = RunTrial(bench.job())
    with closing(LocalWorker("auto", tmp_path / "log")) as worker:
        first = worker.call(request).outcome
        assert isinstance(
            worker.call(request, signal_during("forward", signal.SIGKILL)), OutOfMemory
        )
        crashed = worker.call(request, signal_during("load", signal.SIGSEGV))
        assert isinstance(crashed, Failed)
        assert "Segmentation fault" in crashed.reason
        last = worker.call(request).outcome
    assert isinstance(last, Completed)
    assert last.peak_memory_bytes == first.peak_memory_bytes
    assert abs(last.eval_loss - first.eval_loss) < 1e-4
