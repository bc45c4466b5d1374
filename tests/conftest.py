import functools
import os

import pytest
import torch

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("MLFLOW_TRACKING_URI", None)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny model of the named architecture."""
    from tests import tiny

    @functools.cache
    def folder(architecture="llama", **changes):
        return tiny.save_model(tmp_path_factory.mktemp(architecture), architecture, **changes)

    return folder


@pytest.fixture(scope="session")
def device():
    from sweeper.training.hardware import open_device

    return open_device("auto")
