"""Nodes whose disks are small or faulty."""

import contextlib
import sys
from pathlib import Path


def with_faulty_disk(node):
    """Start the node so that writing a word into the returned file changes what its disk does."""
    control = node.data.with_suffix(".fault")
    control.write_text("")
    script = Path(__file__).parent / "faulty_disk.py"
    node.command = [sys.executable, "-P", str(script), str(control)]
    return control


def used_bytes(node) -> int:
    used = 0
    for path in node.data.iterdir():
        with contextlib.suppress(FileNotFoundError):
            used += path.stat().st_size
    return used
