"""How much memory a node's process has used."""

import re
from pathlib import Path

import pytest

from meshmq_node.tools.local import LocalNode

needs_proc = pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs /proc")


def peak_megabytes(node: LocalNode) -> float:
    status = Path(f"/proc/{node.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) / 1000
