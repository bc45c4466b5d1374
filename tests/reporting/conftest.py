import pytest

from tests.reporting.made_up import write_study


@pytest.fixture
def made_up(tmp_path):
    return lambda *args, **kwargs: write_study(tmp_path / "study", *args, **kwargs)
