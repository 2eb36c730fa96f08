"""Reads a body as JSON, in the encoding that its byte-order mark or its content type gives."""

import json
import re
from array import array
from encodings.aliases import aliases
from itertools import accumulate
from typing import Any

import msgspec

from meshmq.errors import InvalidInput, Problem, quoted

DEPTH_MAX = 64

# Python caches every codec name that it is asked for, so only these known names are looked up.
_ENCODINGS = frozenset(aliases.values())
_CHARSET = re.compile(r';\s*charset\s*=\s*"?([^\s";]*)', re.IGNORECASE)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_decode = msgspec.json.Decoder().decode


def unusable(reason: str, message: str) -> InvalidInput:
    """Return the error for an event that can never be handled. `reason` goes in its dead letter."""
    return InvalidInput(Problem(f"invalid-{reason}", message))


def as_utf8(body: bytes, content_type: str | None) -> bytes:
    """Convert a body to UTF-8. A byte-order mark overrides a charset. Raises InvalidInput."""
    encoding: str = json.detect_encoding(body)
    if encoding == "utf-8" and (encoding := _charset_of(content_type)) == "utf_8":
        return body
    try:
        return body.decode(encoding).encode()
    except (UnicodeError, LookupError):
        raise unusable("not-json", f"The body is not text in {encoding}.") from None


def _charset_of(content_type: str | None) -> str:
    if not (content_type and ";" in content_type and (found := _CHARSET.search(content_type))):
        return "utf_8"
    name = found[1].lower().replace("-", "_")
    if (encoding := aliases.get(name, name)) not in _ENCODINGS:
        raise unusable("not-json", f"The body's charset, {quoted(found[1])}, is unknown.")
    return encoding


def read_json(text: bytes) -> Any:
    """Raises InvalidInput."""
    if text.count(b"{") + text.count(b"[") > DEPTH_MAX and _depth(text) > DEPTH_MAX:
        raise unusable("too-deep", f"The body nests past {DEPTH_MAX} levels.")
    try:
        return _decode(text)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise unusable("not-json", f"The body is not JSON ({error}).") from None


def _depth(text: bytes) -> int:
    """Return how deeply JSON nests, with no loop in Python, since a body may have megabytes."""
    structure = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    brackets = b"".join(structure.replace(b'""', b"").split(b'"')[::2])
    return max(accumulate(array("b", brackets.translate(_STEPS))), default=0)
