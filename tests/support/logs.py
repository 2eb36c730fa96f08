"""Reading what local nodes have logged."""

import contextlib
from collections.abc import Iterator

from meshmq_node.tools.local import LocalMesh, LocalNode

_SHOWN_CHARACTERS = 6000


def log_of(node: LocalNode) -> str:
    return node.log_path.read_text("utf-8", "replace") if node.log_path.exists() else ""


@contextlib.contextmanager
def checked_logs(mesh: LocalMesh) -> Iterator[None]:
    """Print what is logged meanwhile, which pytest shows on a failure, and fail on a traceback."""
    starts = {node: len(log_of(node)) for node in mesh.nodes}
    yield
    logs = {node.name: log_of(node)[starts.get(node, 0) :] for node in mesh.nodes}
    for name, text in logs.items():
        print(f"--- log of {name} ---\n{text[-_SHOWN_CHARACTERS:]}")
    for name, text in logs.items():
        if (start := text.find("Traceback")) >= 0:
            raise AssertionError(f"{name} logged: {text[start : start + _SHOWN_CHARACTERS]}")
