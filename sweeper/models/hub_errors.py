"""Turn transformers' errors about a model into what the user should do."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RevisionNotFoundError,
)

from sweeper.core.errors import InputError
from sweeper.core.models import ModelSource
from sweeper.models.out_of_memory import out_of_memory_message


def _hub_error(error: BaseException | None) -> BaseException | None:
    """transformers and the hub's client each wrap the hub's answer as "couldn't connect"."""
    while error and not isinstance(error, HfHubHTTPError | HFValidationError):
        error = error.__cause__
    return error


@contextmanager
def explained(source: ModelSource) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        if out_of_memory_message(error):
            raise
        cause, name = _hub_error(error), source.name
        response = getattr(cause, "response", None)
        status = response.status_code if response is not None else 0
        if isinstance(cause, GatedRepoError):
            advice = (
                f"{name} is gated. Accept its terms at https://huggingface.co/{name}, "
                "then run `hf auth login` or set HF_TOKEN."
            )
        elif isinstance(cause, RevisionNotFoundError):
            advice = f"{name} has no revision {source.revision}. Correct or remove `revision`."
        elif status == HTTPStatus.FORBIDDEN:
            advice = (
                f"The hub forbids access to {name} (403). Give your token permission to read it, "
                "and gated repositories if it is one, at https://huggingface.co/settings/tokens."
            )
        elif status == HTTPStatus.TOO_MANY_REQUESTS:
            advice = (
                f"The hub has had too many requests from here, and will not serve {name} (429). "
                "Wait a few minutes. The limit is higher after `hf auth login` or with HF_TOKEN."
            )
        elif status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            advice = f"The hub is down, and cannot serve {name} ({status}). Try again later."
        elif cause:
            advice = (
                f"{name} is neither a folder nor a model that the hub will serve. Check the "
                "spelling; if it is private or gated, run `hf auth login` or set HF_TOKEN."
            )
        elif "trust_remote_code" in str(error):
            advice = (
                f"{name} needs to run code from its own repository. If you have read that code "
                "and trust it, add `trust_remote_code: true` to the space."
            )
        else:
            advice = f"{name} cannot be loaded as a causal language model: {error}"
        raise InputError(advice.split("\n")[0]) from error
