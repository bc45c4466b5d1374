"""Keep the secrets in URLs, and codes for the terminal, out of all that is printed or stored."""

import re
from contextlib import suppress
from urllib.parse import urlsplit

MASK = "***"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_URL = re.compile(r"(?<![\w+])[A-Za-z][\w+]*://\S+")
# Libraries also quote a URL's path and query without its host, so this is looked for anywhere.
_SECRET_PARAMETER = re.compile(
    r"(?i)([?&;][\w.%-]*(?:password|passwd|pwd|token|secret|(?<!share)key|sig|signature|credential"
    r"|odbc_connect)=)[^\s&]+"
)


def printable(text: str) -> str:
    """With its control characters spelt out, since a terminal would obey them."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def redact(text: str) -> str:
    """The text without the password or token of any URL in it."""
    text = _URL.sub(lambda found: _without_credentials(found[0]), text)
    return _SECRET_PARAMETER.sub(rf"\1{MASK}", text)


def redact_url(url: str) -> str:
    """For a value that is one URL, whose password may therefore hold spaces."""
    return redact(_without_credentials(url))


def _without_credentials(url: str) -> str:
    scheme, _, rest = url.partition("://")
    authority = rest
    with suppress(ValueError):  # A bracket in a password reads as a broken IPv6 address.
        authority = urlsplit(f"//{rest}").netloc
    if ":" in authority:  # Databases take a password with a / ? or # that ends the authority early.
        authority = rest
    credentials = authority.rpartition("@")[0]
    user, _, password = credentials.partition(":")
    after = rest[len(credentials) :]
    if password and password != "x-oauth-basic":
        return f"{scheme}://{user}:{MASK}{after}"
    if user and scheme.lower().startswith("http"):  # There, a name on its own is a token.
        return f"{scheme}://{MASK}{after}"
    return url
