"""Reads a secret from a file, as any editor or shell may have saved it."""

import codecs
from collections.abc import Iterable
from pathlib import Path

_BYTES_MAX = 64 * 2**10
# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_ENCODING_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read(path: Path, *, is_optional: bool = False) -> str:
    """An optional file may be empty or missing. Raises ValueError, which never shows the text."""
    try:
        with path.open("rb") as file:
            content = file.read(_BYTES_MAX + 1)
    except OSError as error:
        if is_optional and isinstance(error, FileNotFoundError):
            return ""
        raise ValueError(f"{path} cannot be read: {error.strerror}.") from None
    if len(content) > _BYTES_MAX:
        raise ValueError(f"{path} is over 64 KiB. Check that it is the right file.")
    try:
        text = content.decode(encoding_of(content))
    except UnicodeError:
        text = content.decode("cp1252", "replace").replace("\ufffd", "\0")  # Windows' "ANSI".
    # Space at either end is an accident: `echo secret > file` on Windows leaves some.
    text = text.lstrip("\ufeff").strip().replace("\r\n", "\n")
    if any(character < " " and character not in "\t\n" for character in text):
        raise ValueError(f"{path} is not text. Make one with `openssl rand -hex 32`.")
    if not text and not is_optional:
        raise ValueError(f"{path} is empty. Put the secret in it.")
    return text


def read_by_site(files: Iterable[tuple[str, Path]]) -> dict[str, tuple[str, ...]]:
    """A site's first file has its secret, and a second may have its old one. Raises ValueError."""
    secrets: dict[str, tuple[str, ...]] = {}
    for site, path in files:
        if path.is_fifo():
            raise ValueError(f"{path} is a pipe. Give a file, which can be read again.")
        if secret := read(path, is_optional=site in secrets):
            secrets[site] = *secrets.get(site, ()), secret
        if len(secrets[site]) > 2:
            raise ValueError(f"Site {site} has over two secrets. Give it a new one and an old one.")
    return secrets


def marked_encoding(content: bytes) -> str | None:
    """The encoding that a byte-order mark names, unless that is UTF-8."""
    marked = (name for mark, name in _ENCODING_BY_MARK.items() if content.startswith(mark))
    return next(marked, None)


def encoding_of(content: bytes) -> str:
    if encoding := marked_encoding(content):
        return encoding
    # If the text starts with an ASCII character, a zero beside it means UTF-16 without its mark.
    if 0 in content[:2]:
        return "utf-16-be" if content[0] == 0 else "utf-16-le"
    return "utf-8"
