"""Reads a secret from a file. The encoding is never guessed, as that could change the secret."""

from collections.abc import Iterable
from pathlib import Path

_BYTES_MAX = 64 * 2**10
_STANDARD_INPUT = Path("/dev/stdin")  # Windows has no such file.


def read(path: Path, *, is_optional: bool = False) -> str:
    """An optional file may be empty or missing. Raises ValueError, which never shows the text."""
    is_input = path == _STANDARD_INPUT
    try:
        with open(0 if is_input else path, "rb", closefd=not is_input) as file:
            content = file.read(_BYTES_MAX + 1)
    except OSError as error:
        if is_optional and isinstance(error, FileNotFoundError):
            return ""
        raise ValueError(f"{path} cannot be read: {error.strerror}.") from None
    if len(content) > _BYTES_MAX:
        raise ValueError(f"{path} is over 64 KiB. Check that it is the right file.")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeError:
        raise _not_utf8(path) from None
    # Space at either end is an accident: `echo secret > file` on Windows leaves some.
    text = text.strip().replace("\r\n", "\n")
    if any(character < " " and character not in "\t\n" for character in text):
        raise _not_utf8(path)  # UTF-16 with no byte-order mark has zeros.
    if not text and not is_optional:
        raise ValueError(f"{path} is empty. Put the secret in it.")
    return text


def _not_utf8(path: Path) -> ValueError:
    return ValueError(
        f"{path} is not text in UTF-8. Save it as UTF-8, and not as UTF-16 (which `>` writes in "
        "Windows PowerShell) or ANSI. Or make a secret with `openssl rand -hex 32`."
    )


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
