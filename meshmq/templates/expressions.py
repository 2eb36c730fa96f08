"""JMESPath expressions, checked when they are written and limited in work when they run.

The jmespath library parses every expression, and interprets most kinds. Paths and plain conditions,
which are most of what rules use, are compiled to closures here, and run several times as fast.
"""

import json
from collections.abc import Callable
from typing import Any, cast

import jmespath
from jmespath.exceptions import JMESPathError, JMESPathTypeError
from jmespath.functions import Functions
from jmespath.visitor import TreeInterpreter

from meshmq.errors import InvalidInput, invalid, nearest, quoted
from meshmq.templates.bodies import unusable

CHARACTERS_MAX = 2000
STEPS_MAX = 200_000  # For all the expressions of one event: about a fifth of a second.

_DEPTH_MAX = 48
_CHARACTERS_PER_STEP = 64
_FUNCTIONS: dict[str, Any] = cast(Any, Functions).FUNCTION_TABLE
_COMPARATORS: dict[str, Callable[[Any, Any], Any]] = cast(Any, TreeInterpreter).COMPARATOR_FUNC
# Only these kinds of node can return more data than they were given.
_AMPLIFIERS = ("multi_select_list", "multi_select_dict", "literal")
_ORDERED = (int, float, str)
_SIZED = (list, dict, str)
# The library checks the type of each item for these, which is as slow as a step.
_OVER_ITEMS = ("avg", "join", "max", "min", "sort", "sum")

Node = dict[str, Any]
Search = Callable[[Any], Any]


class Effort:
    """Counts evaluation steps, so that a caller that may not read a clock can limit its work."""

    steps = 0
    left = STEPS_MAX  # The steps that the present event may still take.

    def renew(self) -> None:
        """Reset the allowance. Call this before each event."""
        self.left = STEPS_MAX


def is_true(value: object) -> bool:
    """To JMESPath, 0 is true."""
    return bool(value) or type(value) in (int, float)


def compile_expression(text: str, effort: Effort) -> Search:
    """Raises InvalidInput, and so does the function that it returns."""
    return _compile(_parse(text), text, effort)


def path_of(text: str) -> list[str]:
    """Return the names in an expression such as `data.Country`. Raises InvalidInput."""
    if (names := _names(_parse(text))) is None:
        remedy = 'To compute a value, give the fields as an object: {"name": "expression"}.'
        raise invalid("expression", f"{quoted(text)} is not a path of names.", remedy)
    return names


def _parse(text: str) -> Node:
    if len(text) > CHARACTERS_MAX:
        raise _refusal(text, f"it has over {CHARACTERS_MAX:,} characters")
    try:
        tree = cast(Node, jmespath.compile(text).parsed)
    except RecursionError:
        raise _refusal(text, "it nests too deeply") from None
    except (JMESPathError, ValueError, KeyError, IndexError) as error:
        at = getattr(error, "lex_position", getattr(error, "lexer_position", None))
        if at is None or at >= len(text):
            raise _refusal(text, "it is incomplete") from None
        raise _refusal(text, f"the fault is at position {at + 1}") from None
    _check(tree, text, 0)
    return tree


def _check(node: Node, text: str, depth: int, *, is_argument: bool = False) -> None:
    """Refuse now the mistakes that the library would report only when it evaluates a message."""
    if depth > _DEPTH_MAX:
        raise _refusal(text, "it nests too deeply")
    if node["type"] == "expref" and not is_argument:
        raise _refusal(text, "a single & may only start a function's argument")
    if node["type"] == "slice":
        if node["children"][2] == 0:
            raise _refusal(text, "a slice has a step of 0")
        return
    try:
        json.dumps(node.get("value"), ensure_ascii=False).encode()
    except UnicodeError:
        raise _refusal(text, "an escape stands for half of a character") from None
    except RecursionError:
        raise _refusal(text, "it nests too deeply") from None
    if node["type"] == "function_expression":
        name, count = str(node["value"]), len(node["children"])
        if name not in _FUNCTIONS:
            raise _refusal(text, f"it has no {name}(), but has {nearest(name, _FUNCTIONS)}()")
        wanted = _FUNCTIONS[name]["signature"]
        if count < len(wanted) or (count > len(wanted) and not wanted[-1].get("variadic")):
            raise _refusal(text, f"{name}() is given {count} arguments, and takes {len(wanted)}")
    for child in node["children"]:
        is_argument = node["type"] == "function_expression"
        _check(child, text, depth + 1, is_argument=is_argument)


def _refusal(text: str, fault: str) -> InvalidInput:
    remedy = "Write text as 'BR', a number as `100`, and equality as ==."
    return invalid("expression", f"{quoted(text)} is not JMESPath: {fault}.", remedy)


def _names(node: Node) -> list[str] | None:
    if node["type"] == "field":
        return [node["value"]]
    parts = list(map(_names, node["children"])) if node["type"] == "subexpression" else [None]
    return None if None in parts else [name for part in parts for name in part or ()]


def _compile(node: Node, text: str, effort: Effort) -> Search:
    kind = node["type"]
    if (names := _names(node)) is not None:
        return _follower(names)
    if kind == "literal":
        constant = node["value"]
        return lambda value: constant
    # A comparison is sure to be quick only if one side is written out.
    is_quick = kind == "comparator" and any(each["type"] == "literal" for each in node["children"])
    if not is_quick and kind not in ("and_expression", "or_expression"):
        return _Interpreter(node, text, effort).search
    left, right = (_compile(child, text, effort) for child in node["children"])
    if kind == "and_expression":
        return lambda value: right(value) if is_true(first := left(value)) else first
    if kind == "or_expression":
        return lambda value: first if is_true(first := left(value)) else right(value)
    name = node["value"]
    return lambda value: _compare(name, left(value), right(value), text)


def _follower(names: list[str]) -> Search:
    def follow(value: Any) -> Any:
        for name in names:
            if type(value) is not dict:
                return None
            value = value.get(name)
        return value

    return follow


def _compare(name: str, left: Any, right: Any, text: str) -> Any:
    """Raises InvalidInput for text ordered against a number, since null would hide the fault."""
    if name in ("eq", "ne"):
        is_equal = left == right and (type(left) is bool) == (type(right) is bool)
        return is_equal == (name == "eq")
    if type(left) in _ORDERED and type(right) in _ORDERED:
        if (type(left) is str) != (type(right) is str):
            raise _failure(text, "orders text against a number. Convert the text with to_number()")
        return _COMPARATORS[name](left, right)
    return None


def _failure(text: str, fault: str) -> InvalidInput:
    return unusable("expression-failed", f"The expression {quoted(text)} {fault}.")


class _Interpreter(TreeInterpreter):
    """An interpreter that counts every step, as a short expression can double its input often."""

    def __init__(self, tree: Node, text: str, effort: Effort) -> None:
        super().__init__()
        self._tree = tree
        self._text = text
        self._effort = effort
        self._call = Functions().call_function
        self._left = 0

    def search(self, value: Any) -> Any:
        self._left = self._effort.left
        try:
            return self.visit(self._tree, value)
        except InvalidInput:
            raise
        except JMESPathTypeError as error:  # The library's message quotes the whole value.
            raise self._failure(f"gave {error.function_name}() a value of the wrong type") from None
        except (ValueError, TypeError, ArithmeticError, AttributeError, RecursionError):
            raise self._failure("cannot be worked out for this body") from None
        finally:
            spent = self._effort.left - max(self._left, 0)
            self._effort.steps += spent
            self._effort.left -= spent

    def visit(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        result = super().visit(node, *args)
        if node["type"] in _AMPLIFIERS:
            self._pay_for(result)
        self._pay(1 + len(result) // _CHARACTERS_PER_STEP if type(result) in _SIZED else 1)
        return result

    def visit_comparator(self, node: Any, value: Any) -> Any:
        left, right = (self.visit(child, value) for child in node["children"])
        if type(left) is type(right) and type(left) in (list, dict) and len(left) == len(right):
            self._pay_for(left)
        return _compare(node["value"], left, right, self._text)

    def visit_function_expression(self, node: Any, value: Any) -> Any:
        arguments = [self.visit(child, value) for child in node["children"]]
        sizes = [len(each) if type(each) in (list, str) else 0 for each in arguments]
        if node["value"] in _OVER_ITEMS:
            self._pay(sizes[-1])
        if node["value"] == "join":
            self._pay(sizes[0] * sizes[1] // _CHARACTERS_PER_STEP)
        elif node["value"] == "to_string" or (
            node["value"] == "contains" and type(arguments[1]) in (list, dict)
        ):
            self._pay_for(arguments)
        return self._call(node["value"], arguments)

    def _pay_for(self, value: Any) -> None:
        waiting = [value]
        while waiting:
            if type(each := waiting.pop()) is str:
                self._pay(len(each) // _CHARACTERS_PER_STEP)
            elif type(each) in (list, dict):
                self._pay(len(each))
                waiting += each if type(each) is list else (*each, *each.values())

    def _pay(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise self._failure(f"takes this event past {STEPS_MAX:,} steps")

    def _failure(self, fault: str) -> InvalidInput:
        return _failure(self._text, fault)
