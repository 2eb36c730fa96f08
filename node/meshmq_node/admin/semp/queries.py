"""Parses and applies SEMP's query parameters `select`, `where`, `count` and `cursor`."""

import operator
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from meshmq.errors import InvalidInput, invalid, quoted
from meshmq_node.admin.semp.attributes import Values

PARAMETERS = "select", "where", "count", "cursor"
COUNT_DEFAULT = 10
COUNT_MAX = 1000

_TERMS_MAX = 200
_CONDITIONS_MAX = 16
_CONDITION = re.compile(r"([\w.]+)(==|!=|<=|>=|<|>)(.*)", re.DOTALL)
_NUMBER = re.compile(r"-?[0-9]{1,20}")
_CURSOR_PREFIX = b"after:"
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
}


def _bad(parameter: str, text: str, remedy: str) -> InvalidInput:
    return invalid("parameter", f"{quoted(text)} is not a value for {parameter}.", remedy)


def _terms(parameter: str, text: str, maximum: int) -> list[str]:
    if len(terms := text.split(",") if text else []) > maximum:
        raise _bad(parameter, text, f"List at most {maximum}.")
    return terms


def _matches(pieces: list[str], text: str) -> bool:
    """Match a pattern, given as the pieces between its stars, without ever backtracking."""
    if len(pieces) == 1:
        return text == pieces[0]
    at = len(pieces[0]) if text.startswith(pieces[0]) else -1
    for piece in pieces[1:-1]:
        if at < 0 or (at := text.find(piece, at)) < 0:
            return False
        at += len(piece)
    return 0 <= at <= len(text) - len(pieces[-1]) and text.endswith(pieces[-1])


def _pieces(pattern: str) -> list[str]:
    return re.split(r"\*+", pattern)


class Selection:
    def __init__(self, text: str | None, known: Collection[str], *, is_strict: bool) -> None:
        """`known` lists a nested attribute as `parent.child`. Raises InvalidInput.

        Monitoring tools ask for many statistics that MeshMQ lacks. Without `is_strict`, those are
        left out of the response, provided that at least one known attribute was asked for.
        """
        terms = ["*"] if text is None else _terms("select", text, _TERMS_MAX)
        is_all = bool(terms) and all(term.startswith("-") for term in terms)
        wanted, unwanted = set(known if is_all else ()), set[str]()
        unknown = []
        for term in terms:
            pieces = _pieces(term.strip().removeprefix("-"))
            found = {
                name
                for name in known
                if _matches(pieces, name) or _matches(pieces, name.partition(".")[0])
            }
            if not found and term != "*":
                unknown.append(term)
            (unwanted if term.strip().startswith("-") else wanted).update(found)
        if unknown and (is_strict or not wanted):
            raise _bad("select", unknown[0], "It names no attribute that MeshMQ has here.")
        self._chosen = wanted - unwanted

    def __contains__(self, name: str) -> bool:
        return name in self._chosen

    def of(self, values: Values, prefix: str = "") -> Values:
        chosen = {}
        for name, value in values.items():
            if prefix + name in self._chosen and value is not None:
                chosen[name] = value
            elif isinstance(value, dict) and not prefix and (inner := self.of(value, f"{name}.")):
                chosen[name] = inner
        return chosen


class Conditions:
    def __init__(self, text: str, known: Collection[str]) -> None:
        """Raises InvalidInput."""
        self._conditions = []
        for term in _terms("where", text, _CONDITIONS_MAX):
            if not (found := _CONDITION.fullmatch(term)):
                raise _bad(
                    "where", term, "Write an attribute, one of == != < > <= >=, and a value."
                )
            if found[1] not in known:
                raise _bad("where", term, "It names no attribute that MeshMQ has here.")
            if found[2] not in ("==", "!=") and not _NUMBER.fullmatch(found[3]):
                raise _bad("where", term, "Only whole numbers are greater or less.")
            self._conditions.append((found, _pieces(found[3])))

    def __bool__(self) -> bool:
        return bool(self._conditions)

    def hold(self, values: Values) -> bool:
        """Raises InvalidInput."""
        return all(_holds(found, pieces, values) for found, pieces in self._conditions)


def _holds(found: re.Match[str], pieces: list[str], values: Values) -> bool:
    (name, _, inner), sign, text = found[1].partition("."), found[2], found[3]
    value = values.get(name, {}).get(inner) if inner else values.get(name)
    if value is None:
        return False
    if type(value) is int and _NUMBER.fullmatch(text):
        return _COMPARISONS[sign](value, int(text))
    if sign in ("==", "!="):
        if isinstance(value, str):
            return _matches(pieces, value) == (sign == "==")
        if isinstance(value, bool) and text in ("true", "false"):
            return _COMPARISONS[sign](value, text == "true")
    raise _bad("where", found[0], f"That comparison does not suit the type of {found[1]}.")


def count_in(query: Mapping[str, str]) -> int:
    """Return the page size.

    A count over the maximum is lowered, and the rest are on later pages.
    """
    text = query.get("count", str(COUNT_DEFAULT))
    if not _NUMBER.fullmatch(text) or int(text) < 1:
        raise _bad("count", text, "Use a whole number above 0.")
    return min(int(text), COUNT_MAX)


def cursor_after(name: str) -> str:
    return (_CURSOR_PREFIX + name.encode()).hex()


def bad_cursor(text: str) -> InvalidInput:
    return _bad("cursor", text, "Use a page's cursorQuery.")


def name_before(query: Mapping[str, str]) -> str:
    if not (text := query.get("cursor", "")):
        return ""
    try:
        if (raw := bytes.fromhex(text)).startswith(_CURSOR_PREFIX):
            return raw.removeprefix(_CURSOR_PREFIX).decode()
    except ValueError:
        pass
    raise bad_cursor(text)
