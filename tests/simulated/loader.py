"""transformers' loading threads, at their fastest and in sight of the simulated allocator.

The allocator is a dispatch mode, which sees only the thread that entered it. On a real card the
threads copy weights there as fast as the disk allows, whatever the main thread is doing.
"""

from collections.abc import Callable
from concurrent.futures import Executor, Future

from torch import Tensor


class _AheadOfTheMainThread(Executor):
    def __init__(self, max_workers: int) -> None:
        pass

    def submit(self, read_weight: Callable[[], Tensor]) -> Future[Tensor]:
        future: Future[Tensor] = Future()
        future.set_result(
            read_weight().detach()
        )  # The allocator counts a weight as it is detached.
        return future


def install() -> None:
    from transformers import core_model_loading

    assert hasattr(core_model_loading, "ThreadPoolExecutor"), "transformers loads in another way"
    core_model_loading.ThreadPoolExecutor = _AheadOfTheMainThread
