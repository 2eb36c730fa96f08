"""Reads and writes YAML.

The reader works from the parser's events, so that limits are checked before aliases are expanded.
Plain values are read as in YAML 1.2, and keys are always text, so `no` and `1.10` are valid names.
"""

import re
from collections.abc import Iterator
from math import isfinite
from typing import Any, NamedTuple

import yaml

from meshmq_node.admin.definitions import file_errors
from meshmq_node.admin.definitions.file_errors import FileSyntaxError, KeyPath
from meshmq_node.admin.services.request_bodies import BYTES_MAX, LEVELS_MAX
from meshmq_node.base import pasted_text

_WORDS = {"~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9_]{0,30}(?<!_))")
_FRACTION = re.compile(r"[-+]?[0-9]{1,30}\.[0-9]{1,30}([eE]([-+][0-9]?)?[0-9]{1,2})?")
_LOST_TO_COMMENT = re.compile(r"[ \t]+#[^\s#]")
_KEY_LOST_TO_COMMENT = re.compile(r"[ \t]+#")  # A binding's key is often "#" alone.
# Pasted spaces and curly quotes would become part of a name, without its author seeing them.
_PASTED = re.compile(
    rf"^{pasted_text.ODD_SPACE}|{pasted_text.ODD_SPACE}($|#)|^[\u2018\u201c][^\u2018\u201c]*[\u2019\u201d]$"
)
_SPOILT_SYNTAX = re.compile(f"[:-]{pasted_text.ODD_SPACE}")
_TEXT_TAG = "tag:yaml.org,2002:str"
_QUOTE = "Put quotes round text that starts with one of ! * # > & or holds ': '."
_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class _Value(NamedTuple):
    value: Any
    size: int  # The size with all aliases expanded.
    levels: int


def read(text: str) -> tuple[Any, dict[KeyPath, int]]:
    """Returns the document, and the line of each key. Raises BadText."""
    try:
        return _Reader(text).read()
    except yaml.MarkedYAMLError as error:
        # The parser's full message is not used, because it quotes a line that may hold a secret.
        mark = error.problem_mark or error.context_mark
        if error.context_mark and "expected ':'" in (error.problem or ""):
            mark = error.context_mark
        remedy = f"Check its indentation. {_QUOTE}"
        line = mark.line + 1 if mark else None
        # The scanner reads ahead, so it can reach its own limit on depth before `_Reader` does.
        if "nesting depth" in (error.problem or ""):
            raise file_errors.too_deep(line) from None
        if line and _has_stray_tab(text.split("\n", line)[line - 1 :][:1], error):
            fault = "This line has a tab where YAML takes only spaces."
            raise FileSyntaxError(fault, "Replace it with spaces.", line) from None
        raise FileSyntaxError(f"This is not YAML: {error.problem}.", remedy, line) from None
    except yaml.reader.ReaderError:
        found = yaml.reader.Reader.NON_PRINTABLE.search(text)
        line = file_errors.line_at(text, found.start()) if found else None
        raise FileSyntaxError(
            "YAML cannot hold this control character.", "Remove it.", line
        ) from None


def _has_stray_tab(lines: list[str], error: yaml.MarkedYAMLError) -> bool:
    column = error.problem_mark.column if error.problem_mark else 0
    return any(re.match(r" *\t", line) or line[column : column + 1] == "\t" for line in lines)


def _check_plain(event: Any, text: str) -> None:
    if event.style or event.value.isascii():
        return
    start, end = event.start_mark, event.end_mark
    # No key or list item can start after a key on its line, so a colon or a dash there is prose.
    is_prose = start.line == end.line and text.endswith(": ", 0, start.index)
    is_pasted = _PASTED.search(event.value) or (not is_prose and _SPOILT_SYNTAX.search(event.value))
    if is_pasted and (found := pasted_text.fault_in(event.value)):
        raise file_errors.pasted_text_error(found, _line_of(event))


class _Reader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._events: Iterator[Any] = iter(yaml.parse(text, _Loader))
        self._anchors: dict[str, _Value] = {}
        self._lines: dict[KeyPath, int] = {}
        self._size = 0

    def read(self) -> tuple[Any, dict[KeyPath, int]]:
        document = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                found = self._node(event, (), 1).value or None
                if document is not None and found is not None:
                    raise _fault(event, "A second document starts here.", "Join the two.")
                document = document if found is None else found
        return document, self._lines

    def _node(self, event: Any, key: KeyPath, level: int) -> _Value:
        before = self._size
        if isinstance(event, yaml.AliasEvent):
            if (found := self._anchors.get(event.anchor or "")) is None:
                raise _fault(event, "This alias has no finished anchor above it.", _QUOTE)
            self._grow(event, found.size, level + found.levels - 1)
            return found
        if event.tag not in (None, _TEXT_TAG):
            raise _fault(event, "A value that starts with '!' is a tag, and none is known.", _QUOTE)
        if isinstance(event, yaml.ScalarEvent):
            self._grow(event, len(event.value) + 1, 0)
            value, levels = self._scalar(event, key), 0
        else:
            self._grow(event, 2, level)
            is_mapping = isinstance(event, yaml.MappingStartEvent)
            value, levels = self._mapping(key, level) if is_mapping else self._list(key, level)
        found = _Value(value, self._size - before, levels)
        if event.anchor is not None:
            self._anchors[event.anchor] = found
        return found

    def _grow(self, event: Any, size: int, level: int) -> None:
        self._size += size
        if self._size > BYTES_MAX:
            fault = f"With its aliases written out, this is over {BYTES_MAX // 2**20} MiB."
            raise _fault(event, fault, "Split it into several files.")
        if level > LEVELS_MAX:
            raise file_errors.too_deep(_line_of(event))

    def _scalar(self, event: Any, key: KeyPath) -> object:
        text: str = event.value
        _check_plain(event, self._text)
        if event.style or event.tag:
            return text
        lost = _KEY_LOST_TO_COMMENT if key[-1:] == ("key",) else _LOST_TO_COMMENT
        if not text and lost.match(self._text, event.end_mark.index):
            raise _fault(event, "YAML takes what follows '#' for a comment.", _QUOTE)
        if not text:
            # An empty value is not read as null, because null would discard messages or lift a
            # limit.
            return {}
        if text.lower() in _WORDS:
            return _WORDS[text.lower()]
        if _INTEGER.fullmatch(text):
            return int(text.replace("_", ""))
        return float(text) if _FRACTION.fullmatch(text) and isfinite(float(text)) else text

    def _list(self, key: KeyPath, level: int) -> tuple[list[Any], int]:
        items: list[Any] = []
        levels = 0
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            item = self._node(event, (*key, str(len(items))), level + 1)
            items.append(item.value)
            levels = max(levels, item.levels)
        return items, levels + 1

    def _mapping(self, key: KeyPath, level: int) -> tuple[dict[str, Any], int]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        levels = 0
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent) or event.tag not in (None, _TEXT_TAG):
                raise _fault(event, "A key must be text.", _QUOTE)
            _check_plain(event, self._text)
            name, line = event.value, _line_of(event)
            if name in own:
                raise file_errors.duplicate((*key, name), line)
            self._grow(event, len(name) + 1, 0)
            self._lines[*key, name] = line
            item = self._node(next(self._events), (*key, name), level + 1)
            levels = max(levels, item.levels)
            if name != "<<" or event.style:
                own[name] = item.value
                continue
            for each in reversed(item.value) if isinstance(item.value, list) else [item.value]:
                if not isinstance(each, dict):
                    raise _fault(event, "Only mappings can be merged.", "Write <<: *anchor.")
                merged |= each
        return merged | own, levels + 1


def _fault(event: Any, fault: str, remedy: str) -> FileSyntaxError:
    return FileSyntaxError(fault, remedy, _line_of(event))


def _line_of(event: Any) -> int:
    return int(event.start_mark.line) + 1


def write(document: object) -> str:
    # PyYAML quotes what YAML 1.1 would misread. `text` also quotes what `read` would misread, such
    # as `true` in mixed case.
    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: object) -> bool:
            return True

    def text(dumper: Dumper, value: str) -> yaml.Node:
        is_odd = value.lower() in _WORDS or _FRACTION.fullmatch(value) or not value.isprintable()
        is_odd = is_odd or bool(_PASTED.search(value))
        return dumper.represent_scalar(_TEXT_TAG, value, '"' if is_odd else None)

    Dumper.add_representer(str, text)
    return yaml.dump(document, Dumper=Dumper, allow_unicode=True, sort_keys=False, width=2**30)
