"""Cuts a selector into tokens, and reads its literals."""

import math
import re
import struct
from typing import NamedTuple

from meshmq.errors import InvalidInput, invalid, quoted
from meshmq.wire import SELECTOR_BYTES_MAX
from meshmq_node.base.selectors.operators import as_long

_KEYWORDS = {"AND", "BETWEEN", "ESCAPE", "FALSE", "IN", "IS", "LIKE", "NOT", "NULL", "OR", "TRUE"}
# Fixed ranges, because what Python counts as a letter changes with its version of Unicode. They
# leave out the odd spaces and the curly quotes that come with pasted text.
_LETTERS = r"A-Za-z_$\u00a2-\u00a5\u00aa\u00b5\u00ba\u00c0-\u1fff\u2070-\u2fff\u3001-\U0010ffff"
_TOKEN = re.compile(
    rf"""(?P<space>[ \t\f\r\n]+)
    |(?P<text>'(?:[^']|'')*+')
    |(?P<quoted>"(?:[^"]|"")*+")
    |(?P<number>0[xX][{_LETTERS}0-9]*|\.?[0-9](?:[eE][+-]|[{_LETTERS}0-9.])*)
    |(?P<name>@?[{_LETTERS}][{_LETTERS}0-9]*)
    |(?P<symbol><>|<=|>=|=(?!=)|[<>()+*/,-])""",
    re.VERBOSE,
)
_WHOLE = re.compile(r"(?:0x(?P<hex>[0-9a-f]+)|(?P<octal>0[0-9]+)|(?P<decimal>[0-9]+))l?")
_APPROXIMATE = re.compile(r"(?P<digits>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?)[fd]?")
_REMEDY_BY_STRAY = {
    "'": "Close the text with another '.",
    '"': 'Close the name with another ".',
    "\xa0": "It is a no-break space. Replace it with an ordinary one.",
    "=": "Write = to compare.",
    "!": "Write <> or NOT.",
    "&": "Write AND.",
    "|": "Write OR.",
    ".": "Put a name that holds a dot in double quotes.",
}


class Token(NamedTuple):
    kind: str  # text, quoted, number, name or end; or else the keyword or the symbol itself
    source: str
    start: int

    @property
    def unquoted(self) -> str:
        quote = self.source[0]
        return self.source[1:-1].replace(quote * 2, quote)


def fault(start: int, cause: str, remedy: str = "Correct it and try again.") -> InvalidInput:
    return invalid("selector", f"The selector is wrong at position {start + 1}: {cause}.", remedy)


def tokenize(text: str) -> list[Token]:
    _check_size(text)
    tokens, start = [], 0
    while start < len(text):
        if not (found := _TOKEN.match(text, start)):
            stray = text[start]
            cause = "this quote is never closed" if stray in "'\"" else f"{stray!a} is unexpected"
            remedy = _REMEDY_BY_STRAY.get(stray, "Put text in straight single quotes.")
            raise fault(start, cause, remedy)
        kind, source = str(found.lastgroup), found.group()
        if kind == "symbol" or (source.isascii() and source.upper() in _KEYWORDS):
            kind = source.upper()
        if kind != "space":
            tokens.append(Token(kind, source, start))
        start = found.end()
    return [*tokens, Token("end", "", start)]


def _check_size(text: str) -> None:
    try:
        encoded = text[: SELECTOR_BYTES_MAX + 1].encode()
    except UnicodeEncodeError as error:
        raise fault(error.start, "this is not valid Unicode") from None
    if len(encoded) > SELECTOR_BYTES_MAX:
        fitting = len(encoded[:SELECTOR_BYTES_MAX].decode(errors="ignore"))
        cause = f"here it passes the limit of {SELECTOR_BYTES_MAX:,} bytes"
        raise fault(fitting, cause, "Shorten it.")


def number(token: Token, *, negative: bool) -> int | float:
    """Read one of Java's literals. The sign is needed, as a long reaches further below zero."""
    source, sign = token.source.lower(), -1 if negative else 1
    if whole := _WHOLE.fullmatch(source):
        if whole["octal"] and set(source) & {"8", "9"}:
            raise fault(token.start, "a number that starts with 0 is octal", "Drop the 0.")
        base = 16 if whole["hex"] else 8 if whole["octal"] else 10
        size = int(whole["hex"] or whole["octal"] or whole["decimal"], base)
        if size < (2**63 + negative if base == 10 else 2**64):
            return as_long(sign * size)
    elif approximate := _APPROXIMATE.fullmatch(source):
        value = float(approximate["digits"])
        if source.endswith("f"):
            value = struct.unpack("!f", struct.pack("!f", value))[0] if value < 3.4e38 else math.inf
        if value < math.inf:
            return sign * value
    else:
        raise fault(token.start, f"{quoted(token.source)} is not a number")
    raise fault(token.start, "this number is too large", "Use one that fits in 64 bits.")
