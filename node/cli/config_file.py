"""Reads a TOML file as any editor or shell may have saved it."""

import codecs
import tomllib
from pathlib import Path
from typing import Any

from meshmq.errors import InvalidInput, invalid

_BYTES_MAX = 2**20
# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_ENCODING_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read(path: Path) -> dict[str, Any]:
    """Raises InvalidInput, which never repeats a value: the file may hold secrets."""
    try:
        with path.open("rb") as file:
            content = file.read(_BYTES_MAX + 1)
    except OSError as error:
        remedy = "Correct the path, or the file's permissions."
        raise _unusable(path, f"cannot be read: {error.strerror}", remedy) from None
    if len(content) > _BYTES_MAX:
        raise _unusable(path, "is over 1 MiB", "Check that it is the right file.")
    try:
        text = content.decode(_encoding_of(content)).lstrip("\ufeff")
    except UnicodeError:
        raise _unusable(path, "is not text in UTF-8 or UTF-16", "Save it as UTF-8.") from None
    try:
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except (ValueError, RecursionError) as error:
        remedy = 'Write each setting as key = "value".'
        raise _unusable(path, f"is not TOML: {error}", remedy) from None


def _encoding_of(content: bytes) -> str:
    for mark, encoding in _ENCODING_BY_MARK.items():
        if content.startswith(mark):
            return encoding
    # TOML starts with an ASCII character, so a zero beside it means UTF-16 without its mark.
    if 0 in content[:2]:
        return "utf-16-be" if content[0] == 0 else "utf-16-le"
    return "utf-8"


def _unusable(path: Path, fault: str, remedy: str) -> InvalidInput:
    return invalid("setting", f"The configuration file {path} {fault}.", remedy)
