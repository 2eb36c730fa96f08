"""Sends a client to another node when it needs the log, and this node has lost its quorum."""

from meshmq.errors import Problem
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.transport.protocol_handler import TICK_S

_NO_QUORUM_S_MAX = 5.0

_NO_QUORUM = Problem(
    "outcome-unknown",
    f"The node has had no quorum for {_NO_QUORUM_S_MAX:g} s. "
    "A message without an outcome may or may not have been stored.",
    "Connect to another node.",
)


class QuorumWatch:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._waited_s = 0.0

    def tick(self, *, needs_log: bool) -> Problem | None:
        """Return why the connection must end, once it must."""
        lacks_quorum = needs_log and not self._gateway.can_commit
        self._waited_s = self._waited_s + TICK_S if lacks_quorum else 0.0
        if self._waited_s <= _NO_QUORUM_S_MAX:
            return None
        cause = self._gateway.standby_problem
        if cause is None:
            return _NO_QUORUM
        return Problem(_NO_QUORUM.code, f"{cause.message} {_NO_QUORUM.message}", cause.remedy)
