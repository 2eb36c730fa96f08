"""Where the replies to this node's HTTP requests come in."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from meshmq.envelope import Stamp, topic_of
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.gateway.security.login import Login
from meshmq_node.statemachine.access.users import ADMIN


@dataclass(slots=True)
class PendingReply:
    address: str  # The request's own, so that a responder need echo nothing.
    arrived: Callable[[], None]
    reply: tuple[Stamp, bytes] | None = None


class _Inbox:
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.pending: dict[bytes, PendingReply] = {}

    def offer(self, stamp: Stamp, envelopes: list[bytes]) -> bool:
        for offset, packed in enumerate(envelopes):
            pending = self.pending.pop(topic_of(packed), None)  # Of several, the first counts.
            if pending is not None:
                pending.reply = stamp.skip(offset), packed
                pending.arrived()
        return True


class Replies:
    """A tenant keeps one subscription, since each new one empties its cache of matches."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._inboxes: dict[str, _Inbox] = {}

    @contextlib.contextmanager
    def expecting(self, login: Login, arrived: Callable[[], None]) -> Iterator[PendingReply]:
        """The tenant must exist. Raises Refused."""
        if (inbox := self._inboxes.get(login.tenant)) is None:
            # It serves all of the tenant's users, so it is the node's, with a mark that none has.
            own = Login(login.tenant, "#rest", "", ADMIN, is_operator=True)
            inbox = _Inbox(self._gateway.inbox_prefix(own))
            self._gateway.subscribe(own, [f"{inbox.prefix}*"], inbox, lambda: None)
            self._inboxes[login.tenant] = inbox
        pending = PendingReply(inbox.prefix + os.urandom(12).hex(), arrived)
        inbox.pending[pending.address.encode()] = pending
        try:
            yield pending
        finally:
            inbox.pending.pop(pending.address.encode(), None)
