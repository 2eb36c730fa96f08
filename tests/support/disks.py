"""Nodes whose disks are small or faulty."""

import contextlib
from pathlib import Path

from tests.support.forking import FAULTY_DISK


def with_faulty_disk(node):
    """Start the node so that writing a word into the returned file changes what its disk does."""
    control = node.data.with_suffix(".fault")
    control.write_text("")
    node.command = [*FAULTY_DISK, str(control)]
    return control


def used_bytes(node) -> int:
    return sum(map(size_of, node.data.iterdir()))


def contents(node) -> list[bytes]:
    """Return the bytes of each file of a running node, which may rename or delete one meanwhile."""
    found = []
    for path in node.data.rglob("*"):
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            found.append(path.read_bytes())
    return found


def size_of(path: Path) -> int:
    """Return the file's size, or 0 once the node has deleted it."""
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
