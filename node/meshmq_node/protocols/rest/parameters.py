"""Parses and checks the query parameters of a request."""

from functools import cache

from aiohttp import web

from meshmq import units
from meshmq.errors import InvalidInput, invalid, quoted

_fixed_ms = cache(units.parse_duration_ms)  # Only for the few durations that the code names.


def _refusal(request: web.Request, name: str, remedy: str) -> InvalidInput:
    return invalid("setting", f"{quoted(request.query[name])} is not a value for {name}.", remedy)


def flag(request: web.Request, name: str) -> bool:
    value = request.query.get(name, "false").lower()
    if value not in ("true", "false"):
        raise _refusal(request, name, "Use true or false.")
    return value == "true"


def count(request: web.Request, name: str, most: int) -> int | None:
    if (text := request.query.get(name)) is None:
        return None
    if text.isascii() and text.isdigit() and len(text) < 10 and 1 <= int(text) <= most:
        return int(text)
    raise _refusal(request, name, f"Use a whole number from 1 to {most:,}.")


def seconds(request: web.Request, name: str, default: str, least: str, most: str) -> float:
    try:
        text = request.query.get(name)
        duration_ms = _fixed_ms(default) if text is None else units.parse_duration_ms(text)
    except ValueError as error:
        raise _refusal(request, name, str(error)) from None
    if not _fixed_ms(least) <= duration_ms <= _fixed_ms(most):
        raise _refusal(request, name, f"Use a duration from {least} to {most}.")
    return duration_ms / 1000
