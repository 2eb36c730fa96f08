"""Reads and prints sizes, counts, durations and times. The word "none" stands for no limit."""

from collections.abc import Callable
from typing import Any

import click

from meshmq import units
from meshmq.errors import quoted
from meshmq_node.tools import output

UNLIMITED = "none"


class _Quantity(click.ParamType[int | str]):
    def __init__(self, name: str, read: Callable[[str], int], *, may_be_none: bool = True) -> None:
        self.name = name
        self._read = read
        self._may_be_none = may_be_none

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> int | str:
        text = str(value).strip()
        if self._may_be_none and text.lower() == UNLIMITED:
            return UNLIMITED
        try:
            return self._read(text)
        except ValueError as error:
            other = f" Or write '{UNLIMITED}'." if self._may_be_none else ""
            self.fail(f"{quoted(text)} cannot be read. {error}{other}", param, ctx)


def count_from(minimum: int, *, may_be_none: bool = True) -> click.ParamType[int | str]:
    def read(text: str) -> int:
        digits = text.replace("_", "")
        if not (digits.isdecimal() and len(digits) < 20 and int(digits) >= minimum):
            raise ValueError(f"Use a whole number, {minimum} or more.")
        return int(digits)

    return _Quantity("n", read, may_be_none=may_be_none)


def _time_ms(text: str) -> int:
    try:
        return units.parse_time_ms(text, local=False)
    except ValueError:
        time_ms = units.parse_time_ms(text, local=True)
    local = units.to_datetime(time_ms).astimezone().isoformat(sep=" ")
    output.note(f"Read {quoted(text)} as local time: {local}, or {units.format_time(time_ms)}.")
    return time_ms


SIZE = _Quantity("size", units.parse_size)
COUNT = count_from(1)
DURATION = _Quantity("duration", units.parse_duration_ms)
FINITE_SIZE = _Quantity("size", units.parse_size, may_be_none=False)
FINITE_DURATION = _Quantity("duration", units.parse_duration_ms, may_be_none=False)
TIME = _Quantity("time", _time_ms, may_be_none=False)


def settings(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the flags that were given, as the API takes them."""
    given = {key: value for key, value in flags.items() if value is not None}
    return {key: None if value == UNLIMITED else value for key, value in given.items()}


def shown(limit: int | None) -> str:
    return UNLIMITED if limit is None else f"{limit:,}"


def shown_size(size: int) -> str:
    """Return the size as it may be typed, such as `5GB`, with no rounding."""
    for unit, each in ("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 1000):
        if size and size % each == 0:
            return f"{size // each}{unit}"
    return f"{size}B"


def shown_duration(duration_ms: int | None) -> str:
    """Return the duration as it may be typed, such as `1h30m`."""
    if duration_ms is None:
        return UNLIMITED
    parts = []
    for unit, each_ms in ("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1):
        count, duration_ms = divmod(duration_ms, each_ms)
        parts.append(f"{count}{unit}" if count else "")
    return "".join(parts) or "0s"


def shown_age(age_ms: int | None) -> str:
    return "-" if age_ms is None else shown_duration(age_ms if age_ms < 1000 else round(age_ms, -3))
