"""Reads a body as JSON, in whatever encoding it marks or declares."""

import codecs
import re
from array import array
from encodings.aliases import aliases
from itertools import accumulate
from typing import Any

import msgspec

from meshmq.errors import InvalidInput, Problem, quoted

DEPTH_MAX = 64

# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_ENCODING_BY_MARK = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_MARKS = tuple(_ENCODING_BY_MARK)
# Python remembers every name that it is asked for, so it is asked only for these.
_ENCODINGS = frozenset(aliases.values())
_CHARSET = re.compile(r';\s*charset\s*=\s*"?([^\s";]*)', re.IGNORECASE)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_decode = msgspec.json.Decoder().decode


def unusable(reason: str, message: str) -> InvalidInput:
    """An event that can never be handled. Its dead letter gets the code, less `invalid-`."""
    return InvalidInput(Problem(f"invalid-{reason}", message))


def as_utf8(body: bytes, content_type: str | None) -> bytes:
    """A byte-order mark beats a declared charset. Raises InvalidInput."""
    if body.startswith(_MARKS):
        encoding = next(name for mark, name in _ENCODING_BY_MARK.items() if body.startswith(mark))
    elif content_type and ";" in content_type and (found := _CHARSET.search(content_type)):
        name = found[1].lower().replace("-", "_")
        if (encoding := aliases.get(name, name)) == "utf_8":
            return body
        if encoding not in _ENCODINGS:
            raise unusable("not-json", f"The body's charset, {quoted(found[1])}, is unknown.")
        if encoding in ("utf_16", "utf_32"):  # JSON starts in ASCII, which shows the byte order.
            encoding += "_le" if body[:1].strip(b"\0") else "_be"
    else:
        return body
    try:
        return body.decode(encoding).encode()
    except (UnicodeError, LookupError):
        raise unusable("not-json", f"The body is not text in {encoding}.") from None


def read_json(text: bytes) -> Any:
    """Raises InvalidInput."""
    if text.count(b"{") + text.count(b"[") > DEPTH_MAX and _depth(text) > DEPTH_MAX:
        raise unusable("too-deep", f"The body nests past {DEPTH_MAX} levels.")
    try:
        return _decode(text)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise unusable("not-json", f"The body is not JSON ({error}).") from None


def _depth(text: bytes) -> int:
    """Measured before parsing, and with no loop in Python, since a body may have megabytes."""
    structure = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    brackets = b"".join(structure.replace(b'""', b"").split(b'"')[::2])
    return max(accumulate(array("b", brackets.translate(_STEPS))), default=0)
