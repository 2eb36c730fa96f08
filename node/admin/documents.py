"""Reads the JSON body of a request into typed settings, naming whatever is wrong."""

import json
from typing import TypeVar

import msgspec
from msgspec import Struct

from meshmq.errors import Problem, invalid, nearest, quoted

BYTES_MAX = 4 * 2**20

Settings = TypeVar("Settings", bound=Struct)

_SHOWN_CHARACTERS_MAX = 80
_EXPECTED = {
    "access": '"exclusive" or "non-exclusive"',
    "max_bytes": "a whole number above 0, or null",
    "max_messages": "a whole number above 0, or null",
    "outbox_max_bytes": "a whole number above 0, or null",
    "outbox_max_messages": "a whole number above 0, or null",
    "compress": "true or false",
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


def parse(body: bytes, shape: type[Settings], read_only: frozenset[str]) -> Settings:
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
            msgspec.convert({key: value}, shape)  # Alone, so that a fault is surely this key's.
        except (msgspec.ValidationError, UnicodeError):
            message = f"The setting {key!r} cannot be {_shown(value)}. Nothing was changed."
            remedy = f"It must be {_EXPECTED.get(key, 'a list of strings')}."
            raise invalid("setting", message, remedy) from None
    return msgspec.convert(given, shape)


def _shown(value: object) -> str:
    try:
        text = json.dumps(value)
    except RecursionError:
        return "nested so deeply"
    return text if len(text) <= _SHOWN_CHARACTERS_MAX else f"{text[:_SHOWN_CHARACTERS_MAX]}..."
