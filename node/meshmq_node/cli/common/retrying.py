"""Repeats a request across a failover, for long work whose steps are safe to repeat."""

import time
from collections.abc import Callable

from meshmq.errors import MeshMQError
from meshmq_node.tools import output
from meshmq_node.tools.api_client import TRANSIENT_CODES, Document

_PATIENCE_S = 30.0
_PAUSE_S = 0.5
_CODES = (*TRANSIENT_CODES, "deadline-passed", "node-stopping")


def through_failover(ask: Callable[[], Document]) -> tuple[Document, bool]:
    """Return the answer, and whether earlier attempts failed, which may still have had effects."""
    give_up_at: float | None = None
    while True:
        try:
            return ask(), give_up_at is not None
        except MeshMQError as error:
            if error.code not in _CODES or (give_up_at and time.monotonic() > give_up_at):
                raise
            if give_up_at is None:
                give_up_at = time.monotonic() + _PATIENCE_S
                output.note(f"{error.problem.message} Trying again for {_PATIENCE_S:g} s.")
        time.sleep(_PAUSE_S)
