"""The operators of selectors: SQL's three-valued logic, JMS's types, and Java's arithmetic."""

import math
import operator
from collections.abc import Callable
from typing import Any

from meshmq_node.base.selectors.fields import Candidate, Evaluate, Term

COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "<>": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
EQUALITIES = "=", "<>"

_NUMBERS = int, float  # Tested with type(), because Python counts a boolean as an integer.
_MISMATCH = object()  # The result of arithmetic on a non-number. Every comparison with it is false.


def as_long(number: int) -> int:
    """Wrap around at 64 bits."""
    return (number + 2**63) % 2**64 - 2**63


def constant(value: object) -> Evaluate:
    return lambda _: value


def junction(parts: list[Evaluate], *, decisive: bool) -> Evaluate:
    """Join conditions by OR if `decisive` is True, and by AND if it is False."""

    def evaluate(message: Candidate) -> bool | None:
        result: bool | None = not decisive
        for part in parts:
            value: object = part(message)
            if value is decisive:
                return decisive
            if type(value) is not bool:
                result = None
        return result

    return evaluate


def negation(part: Evaluate) -> Evaluate:
    return lambda message: not value if type(value := part(message)) is bool else None


def is_null(part: Evaluate) -> Evaluate:
    return lambda message: part(message) is None


def text_test(part: Evaluate, test: Callable[[str], bool]) -> Evaluate:
    def evaluate(message: Candidate) -> bool | None:
        value = part(message)
        return None if value is None else type(value) is str and test(value)

    return evaluate


def _compare(symbol: str, left: Any, right: Any) -> bool | None:
    if left is None or right is None:
        return None
    kind = type(left)
    if kind is type(right):
        comparable = kind in _NUMBERS or (kind in (str, bool) and symbol in EQUALITIES)
        return comparable and COMPARISONS[symbol](left, right)
    if kind in _NUMBERS and type(right) in _NUMBERS:
        return COMPARISONS[symbol](float(left), float(right))
    return False


def comparison(symbol: str, left: Evaluate, right: Evaluate) -> Evaluate:
    return lambda message: _compare(symbol, left(message), right(message))


def equality(symbol: str, left: Term, right: Term) -> Evaluate:
    """Text is compared with text as it is written, so '007' is not '7'."""
    left_coerced, right_coerced = left.coerced, right.coerced

    def evaluate(message: Candidate) -> bool | None:
        one, other = left.evaluate(message), right.evaluate(message)
        if type(one) is str and type(other) is not str:
            one = left_coerced(message)
        elif type(other) is str and type(one) is not str:
            other = right_coerced(message)
        return _compare(symbol, one, other)

    return evaluate


def between(part: Evaluate, low: Evaluate, high: Evaluate, *, negated: bool) -> Evaluate:
    if negated:  # Not the negation of BETWEEN: for text, both are false.
        return junction([comparison("<", part, low), comparison(">", part, high)], decisive=True)
    return junction([comparison(">=", part, low), comparison("<=", part, high)], decisive=False)


def _divide(left: float, right: float) -> float | None:
    if type(left) is int and type(right) is int:
        if not right:
            return None
        return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)
    # Python refuses to divide by zero. Multiplying by infinity gives what IEEE 754 asks for.
    return left / right if right else left * math.copysign(math.inf, right)


_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
}


def arithmetic(first: Evaluate, steps: list[tuple[str, Evaluate]]) -> Evaluate:
    """Evaluate a whole chain of operators in one loop, so that a long one needs no recursion."""

    def evaluate(message: Candidate) -> object:
        total = first(message)
        for symbol, part in steps:
            if total is None or (value := part(message)) is None:
                return None
            if type(total) in _NUMBERS and type(value) in _NUMBERS:
                total = _ARITHMETIC[symbol](total, value)
                total = as_long(total) if type(total) is int else total
            else:
                total = _MISMATCH
        return total

    return evaluate
