import pytest

from sweeper.core.errors import InputError, first_line
from sweeper.core.masking import redact, redact_url


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:SECRET@host/a", "https://me:***@host/a"),
        ("https://me@corp.example:SECRET@host", "https://me@corp.example:***@host"),
        ("https://SECRET@host:5000", "https://***@host:5000"),
        ("https://SECRET:@host", "https://***@host"),
        ("postgresql://me:SE/C?R#E@T[@host/db", "postgresql://me:***@host/db"),
        ("https://host/?a=1&access_token=SECRET&b=2", "https://host/?a=1&access_token=***&b=2"),
        ("postgresql://me@host/db?sslpassword=SECRET", "postgresql://me@host/db?sslpassword=***"),
        ("/api?X-Amz-Signature=SECRET", "/api?X-Amz-Signature=***"),
    ],
)
def test_a_secret_is_masked_wherever_it_stands(url, shown):
    assert redact_url(url) == redact_url(shown) == shown
    assert redact(f"Cannot reach {url} now") == f"Cannot reach {shown} now"
    assert str(InputError(url)) == shown


@pytest.mark.parametrize(
    "url",
    [
        "sqlite:////home/me@corp/mlflow.db?timeout=30",
        "postgresql://me@host:5432/db",
        "http://127.0.0.1:5000/#/experiments/1/runs?viewStateShareKey=abc",
        "https://huggingface.co/@me",
    ],
)
def test_a_url_with_no_secret_is_left_alone(url):
    assert redact(url) == url


def test_a_long_message_is_masked_before_it_is_cut():
    assert "SEC" not in first_line(ValueError(f"{'x' * 283} https://me:SECRETSECRET@host"))
