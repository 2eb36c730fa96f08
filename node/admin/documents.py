"""Reads the JSON body of a request into typed settings, naming whatever is wrong."""

import json
from typing import TypeVar

import msgspec
from msgspec import Struct

from meshmq import units
from meshmq.errors import Problem, invalid, nearest, quoted

BYTES_MAX = 4 * 2**20

Settings = TypeVar("Settings", bound=Struct)

_SHOWN_CHARACTERS_MAX = 80
_FLAGS = (
    "compress",
    "order_by_key",
    "publishing_paused",
    "delivery_paused",
    "keep_existing",
    "dry_run",
    "local",
)
_EXPECTED = {
    "access": '"exclusive" or "non-exclusive"',
    "max_bytes": "a whole number above 0, or null",
    "max_messages": "a whole number above 0, or null",
    "outbox_max_bytes": "a whole number above 0, or null",
    "outbox_max_messages": "a whole number above 0, or null",
    "max_redeliveries": "a whole number from 0 to 65,000, or null",
    "overflow": '"refuse" or "drop-oldest"',
    "last_value": '"none", "one" or "per-key"',
    "export": "a list of at most 1,000 patterns, or null",
    "export_to": "an object that gives sites, by name, a list of at most 1,000 patterns or null",
    "import": "a list of at most 1,000 patterns, or null",
    "relays": "a list of at most 1,000 sites, or null",
}


def too_large(size: int) -> Problem:
    message = f"A body of {size:,} bytes is over the API's limit of {BYTES_MAX:,}."
    return Problem(
        "body-too-large", f"{message} Nothing was changed.", "Send it in parts, by PATCH."
    )


def parse(body: bytes, shape: type[Settings], read_only: frozenset[str] = frozenset()) -> Settings:
    """Keys that only answers have are skipped, so that an answer can be edited and sent back."""
    try:
        # Unlike msgspec, this takes a byte-order mark and UTF-16, as Windows tools write them.
        document = json.loads(body) if body.strip() else {}
    except (ValueError, RecursionError) as error:
        reason = "it nests too deeply" if isinstance(error, RecursionError) else error
        raise invalid("json", f"The body is not JSON: {reason}. Nothing was changed.") from None
    if not isinstance(document, dict):
        raise invalid("json", "The body must be a JSON object. Nothing was changed.")
    given = {key: value for key, value in document.items() if key not in read_only}
    for key, value in given.items():
        if key not in shape.__struct_encode_fields__:
            message = f"There is no setting {quoted(key)}. Nothing was changed."
            raise invalid(
                "setting",
                message,
                f"Did you mean {nearest(key, shape.__struct_encode_fields__)!r}?",
            )
        try:
            given[key] = _in_numbers(key, value)
        except ValueError as error:
            message = f"The setting {key!r} cannot be {_shown(value)}. Nothing was changed."
            raise invalid("setting", message, str(error)) from None
        try:
            msgspec.convert(
                {key: given[key]}, shape
            )  # Alone, so that a fault is surely this key's.
        except (msgspec.ValidationError, UnicodeError):
            message = f"The setting {key!r} cannot be {_shown(value)}. Nothing was changed."
            remedy = f"It must be {_expected(key)}."
            raise invalid("setting", message, remedy) from None
    return msgspec.convert(given, shape)


def _in_numbers(key: str, value: object) -> object:
    """The end of a setting's name gives its unit. Raises ValueError."""
    if key.endswith("_time") and value is not None:
        return units.parse_time_ms(value if isinstance(value, str) else "", local=False)
    if isinstance(value, str) and key.endswith("_bytes"):
        return units.parse_size(value)
    if isinstance(value, str) and key.endswith("_ms"):
        return units.parse_duration_ms(value)
    return value


def _expected(key: str) -> str:
    if key.endswith("_ms"):
        return 'a whole number of milliseconds above 0, or a duration such as "30s"'
    if key in _FLAGS:
        return "true or false"
    return _EXPECTED.get(key, "a list of strings" if key.endswith("s") else "a string")


def _shown(value: object) -> str:
    try:
        text = json.dumps(value)
    except RecursionError:
        return "nested so deeply"
    return text if len(text) <= _SHOWN_CHARACTERS_MAX else f"{text[:_SHOWN_CHARACTERS_MAX]}..."
