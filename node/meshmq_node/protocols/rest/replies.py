"""Receives the replies for HTTP requests that wait for one."""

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
    address: str  # Unique to the request, so that a responder need not echo an id.
    arrived: Callable[[], None]
    reply: tuple[Stamp, bytes] | None = None


class _Inbox:
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.pending: dict[bytes, PendingReply] = {}

    def offer(self, stamp: Stamp, envelopes: list[bytes]) -> bool:
        for offset, packed in enumerate(envelopes):
            pending = self.pending.pop(topic_of(packed), None)  # Only the first reply counts.
            if pending is not None:
                pending.reply = stamp.skip(offset), packed
                pending.arrived()
        return True


class Replies:
    """Keeps one subscription per tenant, because each new one would empty the cache of matches."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._inboxes: dict[str, _Inbox] = {}

    @contextlib.contextmanager
    def expecting(self, login: Login, arrived: Callable[[], None]) -> Iterator[PendingReply]:
        """The tenant must exist. Raises Refused."""
        if (inbox := self._inboxes.get(login.tenant)) is None:
            # The inbox serves all of the tenant's users, so it belongs to the node, under a user
            # name that no real user can have.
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
