"""Errors that say where in a file of definitions the fault is."""

import re

from meshmq.errors import InvalidInput, Problem, quoted
from meshmq_node.admin.services.request_bodies import LEVELS_MAX

KeyPath = tuple[str, ...]  # The keys that lead to a value, from the top of the file.


class LocatedProblem(Problem, frozen=True):
    """A problem with the path of the key at fault, so that a client can find the line."""

    key: KeyPath = ()
    line: int | None = None  # In the body of the request.


class FileSyntaxError(InvalidInput):
    """A fault in the text itself, found before the file has been parsed into keys."""

    def __init__(self, fault: str, remedy: str, line: int | None = None) -> None:
        super().__init__(Problem("invalid-definitions", f"{fault} Nothing was changed.", remedy))
        self.line = line


def error_at(key: KeyPath, problem: Problem) -> InvalidInput:
    message = f"{format_key_path(key)}: {problem.message}" if key else problem.message
    is_told = "Nothing was" in message
    message += "" if is_told else " Nothing was changed."
    writable = tuple(each.encode(errors="replace").decode() for each in key)
    return InvalidInput(LocatedProblem(problem.code, message, problem.remedy, writable))


def invalid_at(key: KeyPath, message: str, remedy: str = "") -> InvalidInput:
    return error_at(key, Problem("invalid-definitions", message, remedy))


def in_file(name: str, line: int | None, problem: Problem) -> Problem:
    return Problem(problem.code, f"{place_of(name, line)}: {problem.message}", problem.remedy)


def place_of(name: str, line: int | None) -> str:
    return f"{name}, line {line}" if line else name


def format_key_path(key: KeyPath) -> str:
    return ".".join(each if re.fullmatch(r"[\w-]{1,250}", each) else quoted(each) for each in key)


def line_at(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def duplicate(key: KeyPath, line: int | None) -> FileSyntaxError:
    return FileSyntaxError(f"{format_key_path(key)} is given twice.", "Keep one of them.", line)


def pasted_text_error(found: tuple[str, str], line: int) -> FileSyntaxError:
    has, remedy = found
    return FileSyntaxError(f"This line {has}.", remedy, line)


def too_deep(line: int | None = None) -> FileSyntaxError:
    return FileSyntaxError(f"This nests over {LEVELS_MAX} levels deep.", "Flatten it.", line)
