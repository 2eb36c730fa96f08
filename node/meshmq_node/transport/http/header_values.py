"""Text and typed values in HTTP headers, by the rules of docs/mapping.md. No I/O."""

import base64
import contextlib
import re
from urllib.parse import unquote_to_bytes

from meshmq.envelope import PropertyValue
from meshmq.errors import InvalidInput, invalid, quoted
from meshmq_node.base.mapping import escape, value_text

_UNSAFE_IN_VALUE = re.compile(r"[^ -$&-~]+|\A | \Z")
_UNSAFE_IN_ATTRIBUTE = re.compile(r"[^ !#$&-~]+|\A | \Z")
_UNSAFE_IN_NAME = re.compile(r"[^0-9A-Za-z!#$&'*+.^_`|~-]+")
_TYPE = re.compile(r"[ \t]*type[ \t]*=[ \t]*([a-z0-9]+)", re.IGNORECASE | re.ASCII)
_INTEGER = re.compile(r"[+-]?[0-9]{1,20}")
_QUOTED_PAIR = re.compile(r"\\(.)")

_RANGE_BY_TYPE = {
    **{f"int{bits}": range(-(2 ** (bits - 1)), 2 ** (bits - 1)) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": range(2**bits) for bits in (8, 16, 32, 64)},
}
_TYPES = ("string", "wchar", "bool", *_RANGE_BY_TYPE, "float", "double", "bytes", "null")
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def refusal(header: str, fault: str, remedy: str = "Correct it.") -> InvalidInput:
    message = f"The header {quoted(header)} {fault}. The message was stored nowhere."
    return invalid("header", message, remedy)


def read_text(header: str, written: str) -> str:
    """Undo the escapes. Bytes that are not UTF-8 come as aiohttp gives them, as surrogates."""
    if written.isascii() and "%" not in written:
        return written
    try:
        return unquote_to_bytes(written.encode(errors="surrogateescape")).decode()
    except UnicodeError:
        raise refusal(header, "is not UTF-8", "Send UTF-8, and write '%' as %25.") from None


def write_text(text: str) -> str:
    return escape(text, _UNSAFE_IN_VALUE)


def write_name(name: str) -> str:
    return escape(name, _UNSAFE_IN_NAME)


def read_attribute(header: str, written: str) -> str:
    """CloudEvents' HTTP binding lets a sender quote a value."""
    if len(written) > 1 and written[0] == written[-1] == '"':
        written = _QUOTED_PAIR.sub(r"\1", written[1:-1])
    return read_text(header, written)


def write_attribute(value: PropertyValue) -> str:
    return escape(value_text(value), _UNSAFE_IN_ATTRIBUTE)


def read_boolean(header: str, written: str) -> bool:
    if written.lower() not in _BOOLEANS:
        raise refusal(header, f"is {quoted(written)}", "Use true or false.")
    return _BOOLEANS[written.lower()]


def read_property(header: str, written: str) -> PropertyValue:
    """Read `text`, or `42; type=int32`."""
    before, semicolon, after = written.rpartition(";")
    if not (semicolon and (found := _TYPE.fullmatch(after))):
        return read_text(header, written)
    kind, text = found[1].lower(), read_text(header, before.rstrip(" \t"))
    if kind not in _TYPES:
        remedy = f"Use one of {', '.join(_TYPES)}. In text, write ';' as %3B."
        raise refusal(header, f"has the unknown type {quoted(kind)}", remedy)
    with contextlib.suppress(ValueError):
        return _convert(kind, text)
    raise refusal(header, f"holds {quoted(text)}, which is not of type {kind}")


def is_typed(written: str) -> bool:
    _, semicolon, after = written.rpartition(";")
    return bool(semicolon and _TYPE.fullmatch(after))


def _convert(kind: str, text: str) -> PropertyValue:
    if kind == "string" or (kind == "wchar" and len(text) == 1):
        return text
    if kind == "bool" and text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    if kind in _RANGE_BY_TYPE and _INTEGER.fullmatch(text) and int(text) in _RANGE_BY_TYPE[kind]:
        return int(text)
    if kind in ("float", "double") and text.isascii() and "_" not in text:
        return float(text)
    if kind == "bytes":
        return base64.b64decode(text, validate=True)
    if kind == "null" and not text:
        return None
    raise ValueError(text)


def write_property(value: PropertyValue) -> str:
    if isinstance(value, str):
        written = write_text(value)
        before, semicolon, after = written.rpartition(";")
        return f"{before}%3B{after}" if semicolon and _TYPE.fullmatch(after) else written
    kind = "null"
    if isinstance(value, bool):
        kind = "bool"
    elif isinstance(value, int):
        kind = "int64" if value < 2**63 else "uint64"
    elif isinstance(value, float):
        kind = "double"
    elif isinstance(value, bytes):
        kind = "bytes"
    return f"{value_text(value)}; type={kind}"
