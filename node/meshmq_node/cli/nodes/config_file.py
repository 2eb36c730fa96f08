"""Reads a TOML file as any editor or shell may have saved it."""

import json
import re
from pathlib import Path
from typing import Any

from meshmq.errors import InvalidInput, invalid
from meshmq_node.base import pasted_text

_BYTES_MAX = 2**20


def read(path: Path) -> dict[str, Any]:
    """Raises InvalidInput, which never repeats a value: the file may hold secrets."""
    import tomllib  # Imported here, so that a node with no file does not hold it in memory.

    try:
        with path.open("rb") as file:
            content = file.read(_BYTES_MAX + 1)
    except OSError as error:
        remedy = "Correct the path, or the file's permissions."
        raise _unusable(path, f"cannot be read: {error.strerror}", remedy) from None
    if len(content) > _BYTES_MAX:
        raise _unusable(path, "is over 1 MiB", "Check that it is the right file.")
    try:
        text = content.decode(json.detect_encoding(content))  # UTF-8, UTF-16 or UTF-32.
    except UnicodeError:
        raise _unusable(path, "is not text in UTF-8 or UTF-16", "Save it as UTF-8.") from None
    lines = re.split("\r\n?|\n", text)
    try:
        return tomllib.loads("\n".join(lines))
    except (ValueError, RecursionError) as error:
        number = int(place[1]) if (place := re.search(r"\(at line (\d+)", str(error))) else 0
        if found := pasted_text.fault_in(lines[number - 1]):
            raise _unusable(path, f"{found[0]} in line {number or len(lines)}", found[1]) from None
        remedy = 'Write each setting as key = "value".'
        raise _unusable(path, f"is not TOML: {error}", remedy) from None


def _unusable(path: Path, fault: str, remedy: str) -> InvalidInput:
    return invalid("setting", f"The configuration file {path} {fault}.", remedy)
