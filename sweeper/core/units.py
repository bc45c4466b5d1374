"""Sizes and durations as people write them."""

import math
import re

_BYTES = {"b": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _BYTES |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}
    _BYTES |= {_prefix: 1024**_power, f"{_prefix}i": 1024**_power}

_SECONDS = {
    word: seconds
    for words, seconds in [
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
    ]
    for word in words.split()
}
_AMOUNT = r"(\d+(?:\.\d+)?|\.\d+)\s*([a-z]+)\s*"


def parse_size(value: object) -> int:
    """Bytes. A bare number under 100,000 is refused: it may well mean GiB or MiB."""
    text = str(value).strip().lower()
    if text.isdecimal() and int(text) >= 100_000:
        return int(text)
    match = re.fullmatch(_AMOUNT, text)
    if not match or match[2] not in _BYTES or not float(match[1]):
        raise ValueError(f"must be a size with a unit, such as 6GiB or 500 MB, not {value!r}")
    return int(float(match[1]) * _BYTES[match[2]])


def parse_duration(value: object) -> float:
    """Seconds, from text such as `90m` or `1h 30m`."""
    text = str(value).strip().lower()
    parts = re.findall(_AMOUNT, text) if re.fullmatch(f"(?:{_AMOUNT})+", text) else []
    known = all(unit in _SECONDS for _, unit in parts)
    seconds = sum([float(n) * _SECONDS[unit] for n, unit in parts if known])
    if not seconds:
        raise ValueError(f"must be a time with a unit, such as 45s, 90m or 2h, not {value!r}")
    return seconds


def format_size(n_bytes: float) -> str:
    if n_bytes >= 2**30:
        return f"{n_bytes / 2**30:.2f} GiB"
    return f"{n_bytes / 2**20:.{0 if n_bytes >= 100 * 2**20 else 1}f} MiB"


def format_need(n_bytes: float) -> str:
    """Rounded up, so that the figure is enough when it is typed as a limit."""
    unit, digits = (2**30, 2) if n_bytes >= 2**30 else (2**20, 0 if n_bytes >= 100 * 2**20 else 1)
    last_digit = unit / 10**digits
    return format_size(math.ceil(n_bytes / last_digit - 1e-9) * last_digit)


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
