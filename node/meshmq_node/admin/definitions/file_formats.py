"""Turns a file of definitions into a document and back, as YAML, JSON or TOML."""

import datetime
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from meshmq_node.admin.definitions import file_errors
from meshmq_node.admin.definitions.file_errors import FileSyntaxError, KeyPath
from meshmq_node.admin.services import request_bodies
from meshmq_node.admin.services.request_bodies import BYTES_MAX, LEVELS_MAX
from meshmq_node.base import pasted_text

FORMATS = ("yaml", "json", "toml")

_WIDE = (f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be"))
_ENCODINGS = "utf-8", "utf-8-sig", *_WIDE, "cp1252"
_NOT_ASCII = re.compile(rb"[\x80-\xff]")
_TOML_NULL = {"null": True}
_TOML_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_TOML_KEY = rf"{_TOML_PART}(?:[ \t]*+\.[ \t]*+{_TOML_PART})*+"
_TOML_LINE = re.compile(rf"[ \t]*+(?:\[++[ \t]*+({_TOML_KEY})[ \t]*+\]|({_TOML_KEY})[ \t]*+=)")
_TOML_DEEP = re.compile(rf"(?:\.[ \t]*+{_TOML_PART}[ \t]*+){{{LEVELS_MAX}}}")
_JSON_TOKEN = re.compile(r'("(?:[^"\\]|\\.)*+")(\s*+:)?|[][{}]')
_FIRST_LINE = re.compile(r"^[ \t]*+([^#\s].*)", re.MULTILINE)

Lines = Callable[[], Iterator[tuple[KeyPath, int]]]


class Source(NamedTuple):
    document: dict[str, Any]
    lines: Lines  # Finds the line of each key. It is called only to report an error.
    guessed_line: int | None  # The first line that was read as Windows-1252, if any was.

    def line_of(self, key: KeyPath) -> int | None:
        """Return the line of the key or, if the file lacks that key, of its nearest parent."""
        best, found = 0, None
        for each, line in self.lines():
            shared = min(len(each), len(key))
            if shared > best and each[:shared] == key[:shared]:
                best, found = shared, line
        return found


def read(content: bytes, form: str | None = None) -> Source:
    """Parse a file. With no `form`, the format is guessed from the first line.

    Raises BadText, whose message never repeats a value, because that might be a secret.
    """
    if len(content) > BYTES_MAX:
        raise FileSyntaxError(
            f"It is over {BYTES_MAX // 2**20} MiB.", "Split it into several files."
        )
    text, guessed_line = decode(content)
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a\0")
    readers = {"yaml": _read_yaml, "json": _read_json, "toml": _read_toml}
    try:
        document, lines = readers[form or _form_of(text)](text) if text.strip() else (None, None)
    except FileSyntaxError as error:
        raise _explained(error, text) from None
    if not isinstance(document, dict) or lines is None or not document:
        remedy = "See what `meshmq export` writes. For no queues at all, write queues: {}."
        raise FileSyntaxError("It holds no definitions.", remedy)
    return Source(document, lines, guessed_line)


def _explained(error: FileSyntaxError, text: str) -> FileSyntaxError:
    if not error.line or not error.problem.message.startswith("This is not"):
        return error
    line = "".join(text.split("\n", error.line)[error.line - 1 :][:1])
    if found := pasted_text.fault_in(line):
        return file_errors.pasted_text_error(found, error.line)
    return error


def decode(content: bytes) -> tuple[str, int | None]:
    """Return the text and, if it was guessed to be Windows-1252, its first non-ASCII line."""
    import chardet  # Imported here, so that an idle node does not hold it in memory.

    found = chardet.detect(
        content, include_encodings=_ENCODINGS, max_bytes=BYTES_MAX, compat_names=False
    )
    encoding = found["encoding"] or "utf-8"  # chardet gives None for control characters.
    if encoding == "cp1252" and not content.decode(errors="ignore").isascii():
        encoding = "utf-8"  # Part of it is UTF-8, whose names Windows-1252 would garble.
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = len((error.object[: error.start] + b".").splitlines())
        fault = "This is not text in UTF-8, UTF-16 or Windows-1252."
        raise FileSyntaxError(fault, "Save it as UTF-8.", line) from None
    guessed = _NOT_ASCII.search(content) if encoding == "cp1252" else None
    return text, len(content[: guessed.end()].splitlines()) if guessed else None


def write(document: dict[str, Any], form: str) -> str:
    if form == "json":
        return json.dumps(document, indent=2, ensure_ascii=False) + "\n"
    if form == "toml":
        import tomli_w

        return tomli_w.dumps(_mapped(document, lambda each: _TOML_NULL if each is None else each))
    from meshmq_node.admin.definitions import yaml_format

    return yaml_format.write(document)


def _form_of(text: str) -> str:
    first = found[1] if (found := _FIRST_LINE.search(text)) else ""
    if re.match(r'\{\s*("|$)', first):
        return "json"
    return "toml" if _TOML_LINE.match(first) else "yaml"


def _read_yaml(text: str) -> tuple[object, Lines]:
    from meshmq_node.admin.definitions import yaml_format

    document, lines = yaml_format.read(text)
    return document, lambda: iter(lines.items())


def _parsed(parse: Callable[[str], object], text: str) -> object:
    """Parse JSON or TOML.

    Raise BadText for a limit of the parser, and let syntax errors through.
    """
    import tomllib  # Here and below, so that an idle node does not hold it in memory.

    try:
        document = parse(text)
    except (json.JSONDecodeError, tomllib.TOMLDecodeError):
        raise
    except ValueError:
        raise FileSyntaxError("A number has too many digits.", "Shorten it.") from None
    except RecursionError:
        raise file_errors.too_deep() from None
    if request_bodies.is_too_deep(document):
        raise file_errors.too_deep()
    return document


def _read_json(text: str) -> tuple[object, Lines]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(made := dict(pairs)) < len(pairs):
            raise KeyError
        return made

    try:
        document = _parsed(partial(json.loads, object_pairs_hook=without_repeats), text)
    except json.JSONDecodeError as error:
        if text[error.pos : error.pos + 1] == "\t":
            fault = "This line has a tab inside quotes, which JSON forbids."
            raise FileSyntaxError(fault, "Remove it, or write \\t.", error.lineno) from None
        remedy = "JSON takes no comments, and no comma before a closing bracket."
        raise FileSyntaxError(f"This is not JSON: {error.msg}.", remedy, error.lineno) from None
    except KeyError:
        raise _repeat_in(text) from None
    return document, partial(_json_lines, text)


def _repeat_in(text: str) -> FileSyntaxError:
    seen = set()
    for key, line in _json_lines(text):
        if key in seen:
            return file_errors.duplicate(key, line)
        seen.add(key)
    return file_errors.too_deep()


def _json_lines(text: str) -> Iterator[tuple[KeyPath, int]]:
    path: list[str] = []
    line, offset = 1, 0
    for token in _JSON_TOKEN.finditer(text):
        if token[0] in ("{", "["):
            if path and path[-1].isdigit() and token[0] == "{" and text[offset] != '"':
                path[-1] = str(int(path[-1]) + 1)  # The next object of a list.
            path.append("0")
            if len(path) > LEVELS_MAX:
                return
        elif token[0] in ("}", "]"):
            path.pop()
        elif token[2]:
            path[-1] = json.loads(token[1])
        line, offset = line + text.count("\n", offset, token.start()), token.start()
        if token[2]:
            yield tuple(path), line


def _read_toml(text: str) -> tuple[object, Lines]:
    import tomllib

    if found := _TOML_DEEP.search(text):  # tomllib's cost is quadratic in a key's length.
        raise file_errors.too_deep(file_errors.line_at(text, found.start()))
    try:
        document = _parsed(tomllib.loads, text)
    except tomllib.TOMLDecodeError as error:
        fault, _, place = str(error).rpartition(" (at ")
        line = int(numbers[0]) if (numbers := re.findall(r"\d+", place)) else text.count("\n") + 1
        remedy = 'Write key = "text", and a name with odd characters in quotes.'
        raise FileSyntaxError(f"This is not TOML: {fault}.", remedy, line) from None
    return _mapped(document, _from_toml), partial(_toml_lines, text)


def _from_toml(value: object) -> object:
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return None if value == _TOML_NULL else value


def _toml_lines(text: str) -> Iterator[tuple[KeyPath, int]]:
    table: KeyPath = ()
    lengths = Counter[KeyPath]()  # Of the lists that are written as repeated [[tables]].
    for number, line in enumerate(text.split("\n"), 1):
        if found := _TOML_LINE.match(line):
            key = tuple(map(_unquoted, re.findall(_TOML_PART, found[1] or found[2])))
            if line.lstrip().startswith("[["):
                lengths[key] += 1
                key = *key, str(lengths[key] - 1)
            table = key if found[1] else table
            yield key if found[1] else table + key, number


def _unquoted(part: str) -> str:
    import tomllib

    try:
        return next(iter(tomllib.loads(f"{part} = 0"))) if part[0] in "\"'" else part
    except ValueError:
        return part  # This was a line inside a multi-line string, and not a key.


def _mapped(value: Any, change: Callable[[object], object]) -> Any:
    if isinstance(value, dict):
        value = {key: _mapped(each, change) for key, each in value.items()}
    elif isinstance(value, list):
        value = [_mapped(each, change) for each in value]
    return change(value)
