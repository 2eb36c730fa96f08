"""The state that the channels of one open connection share."""

import secrets
from collections.abc import Callable
from typing import Final

from pamqp import commands

from meshmq_node.base.memory import Account
from meshmq_node.delivery.binding import Finished
from meshmq_node.gateway.gateway import Gateway, Login
from meshmq_node.protocols.amqp091 import methods
from meshmq_node.protocols.amqp091.errors import Reply, Violation, violation
from meshmq_node.protocols.amqp091.handshake import Handshake
from meshmq_node.transport.protocol_handler import ClientSocket

UNACKED_MAX: Final = 2**18
# About what each takes of the node's memory. A getter counts as a consumer.
CHANNEL_BYTES: Final = 2400
CONSUMER_BYTES: Final = 4000
# A connection may always have this much of those, so that others cannot lock a plain client out.
_FREE_BYTES: Final = 2 * (CHANNEL_BYTES + CONSUMER_BYTES)
_UNWRITTEN_BYTES_MAX: Final = 2**20  # Beyond this, a queue's messages wait on disk.

# Closes a channel or a connection. The number is that of the method at fault: see `index_of`.
Fail = Callable[[Violation, int], None]


class Connection:
    def __init__(
        self,
        gateway: Gateway,
        socket: ClientSocket,
        login: Login,
        handshake: Handshake,
        fail: Fail,
        resume_soon: Callable[[], None],
    ) -> None:
        self.gateway = gateway
        self.socket = socket
        self.login = login
        self.handshake = handshake
        self.frame_bytes_max: int = handshake.frame_bytes_max
        self.fail = fail
        self.resume_soon = resume_soon  # Call this when a channel has stopped waiting.
        self.owner = secrets.token_bytes(16)  # Identifies it as its exclusive queues' owner.
        self.is_over = False
        self.has_used_log = False  # While this is false, closing needs no quorum.
        self.has_written = False  # Whether anything was written since the last tick.
        self.waiting_channels = 0
        self.channel_errors = 0
        self.unanswered = 0  # Published messages that wait for their outcomes.
        self.consumers = 0  # Those that are bound to queues, and a channel's gets from each queue.
        self.unacked = 0
        self.partial_bytes = 0  # What has come of the messages that are not yet published.
        self.announced_bytes = 0  # What those messages will take in all.
        self._blocked: dict[int, Callable[[], None]] = {}  # By channel.
        self._is_blocked = False
        self._account = Account(gateway.memory.channels, login.tenant)
        self._charged_bytes = 0

    @property
    def has_room(self) -> bool:
        socket = self.socket
        return socket.unwritten_bytes < _UNWRITTEN_BYTES_MAX and socket.has_memory

    def check_memory(self, size: int) -> None:
        """Raise Violation unless there is room for another channel or consumer of this size."""
        if self._charged_bytes + size > _FREE_BYTES and size > self._account.room:
            message = "The tenant's channels and consumers hold all they may of this node's memory."
            remedy = "Close some, or use another node. Its operator can raise --memory-budget."
            raise violation(Reply.RESOURCE_ERROR, message, remedy, "overloaded")

    def charge(self, size: int) -> None:
        """A negative size gives memory back."""
        self._charged_bytes += size
        self._account.add(max(self._charged_bytes - _FREE_BYTES, 0) - self._account.held)

    def end(self) -> None:
        self.is_over = True
        self._account.close()

    def is_user(self, name: str) -> bool:
        """Whether a message may give this as its `user_id`."""
        # With a token or a certificate, the name that the client gave has not been checked.
        is_given_name_good = self.login.method not in ("token", "certificate")
        return name == self.login.user or (is_given_name_good and name == self.handshake.user)

    def write(self, data: bytes) -> None:
        if not self.is_over:
            self.has_written = True
            self.socket.write(data)

    def after_commit(self, done: Finished) -> None:
        """Call back once all that the client has sent so far has taken effect."""
        if self.has_used_log:
            self.gateway.flush(self.login, done)
        else:
            done(None)

    def block(self, channel: int, reason: str, unblocked: Callable[[], None]) -> None:
        """Tell the client that it cannot publish, and call back once no disk is full."""
        self._blocked[channel] = unblocked
        if not self._is_blocked:
            self._is_blocked = True
            self.gateway.slowed["disk"] += 1
            if self.handshake.has_capability("connection.blocked"):
                self.write(methods.encode(0, commands.Connection.Blocked, reason=reason))

    def tick(self) -> None:
        if self._is_blocked and self.gateway.node_with_full_disk is None:
            blocked, self._blocked, self._is_blocked = self._blocked, {}, False
            if self.handshake.has_capability("connection.blocked"):
                self.write(methods.encode(0, commands.Connection.Unblocked))
            for unblocked in blocked.values():
                unblocked()
