"""Escapes values for a URL, so that no value can inject syntax into an OData key or query.

Percent-encoding alone is not enough, because a server decodes it before it parses OData.
"""

import re
from collections.abc import Callable
from urllib.parse import quote, unquote_plus

from meshmq.templates.bodies import unusable

SLOT = "\0"  # Marks the place of a value in the text of a URL.

Write = Callable[[str], str]

_APOSTROPHE = re.compile(r"(?<=\w)'(?=\w)")
_EXPRESSION = re.compile(r"\$(filter|expand|apply|compute|orderby)=(?!\0\Z)|@\w+=", re.IGNORECASE)
_COMPARISON = re.compile(r" (eq|ne|gt|ge|lt|le) {1,8}\Z")
_LIST_START = re.compile(r" in ?\( ?\Z")
_OPERATOR_CHARACTERS_MAX = 11
_TIME = r"\d\d:\d\d(:\d\d(\.\d+)?)?"
_LITERAL = re.compile(
    r"true|false|[+-]?\d+(\.\d+)?(e[+-]?\d+)?[dflm]?"
    r"|[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}"
    rf"|\d{{4}}-\d\d-\d\d(T{_TIME}(Z|[+-]\d\d:\d\d)?)?|{_TIME}"
    r"|(guid|datetime|datetimeoffset|time|duration|binary|X)?'([^']|'')*'",
    re.IGNORECASE | re.ASCII,
)
_LITERALS = re.compile(rf"({_LITERAL.pattern})(, ?({_LITERAL.pattern}))*", _LITERAL.flags)


def writers_in_path(path: str) -> list[Write]:
    """Return the escaping function for each SLOT, in order."""
    return [write for each in _without_literals(path).split("/") for write in _in_segment(each)]


def writers_in_query(query: str) -> list[Write]:
    """Return the escaping function for each SLOT, in order."""
    return [write for each in query.split("&") for write in _in_parameter(_without_literals(each))]


def _in_segment(text: str) -> list[Write]:
    opens_at = text.find("(") if text.endswith(")") else -1
    return _writers(text, lambda at: _as_literal if 0 <= opens_at < at else _percent_encode)


def _in_parameter(text: str) -> list[Write]:
    is_expression = _EXPRESSION.match(text)

    def outside_quotes(at: int) -> Write:
        before = text[max(at - _OPERATOR_CHARACTERS_MAX, 0) : at]
        if _LIST_START.search(before):
            return _as_literals
        # OData 4.01 lets a query leave out the `$` of `$filter`.
        return _as_literal if is_expression or _COMPARISON.search(before) else _percent_encode

    return _writers(text, outside_quotes)


def _without_literals(written: str) -> str:
    """Decode the text, and replace each quoted literal by one quote for each SLOT inside it."""
    decoded = SLOT.join(unquote_plus(each).replace(SLOT, " ") for each in written.split(SLOT))
    if decoded.count("'") % 2:
        decoded = _APOSTROPHE.sub("", decoded, count=1)
    # An escaped (doubled) quote is read as ending one literal and starting another, which gives the
    # same result.
    pieces = decoded.split("'")
    pieces[1:-1:2] = ["'" * literal.count(SLOT) for literal in pieces[1:-1:2]]
    return "".join(pieces)


def _writers(text: str, outside_quotes: Callable[[int], Write]) -> list[Write]:
    return [
        _in_literal if found[0] == "'" else outside_quotes(found.start())
        for found in re.finditer("['\0]", text)
    ]


def _percent_encode(value: str) -> str:
    return quote(value, safe="")


def _in_literal(value: str) -> str:
    return _percent_encode(value.replace("'", "''"))


def _as_literals(value: str) -> str:
    return _as_literal(value, _LITERALS)


def _as_literal(value: str, shape: re.Pattern[str] = _LITERAL) -> str:
    if value and not shape.fullmatch(value):
        message = (
            "A value outside quotes in an OData key or query is not a number, a boolean, a date, "
            "a time or a GUID, so it could change the query. For text, put its ${...} in quotes."
        )
        raise unusable("bad-target", message)
    return _percent_encode(value)
