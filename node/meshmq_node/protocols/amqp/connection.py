"""The state that the sessions and links of one open AMQP connection share."""

import secrets
from collections.abc import Callable

from meshmq.errors import Problem
from meshmq_node.delivery.binding import Binding, Finished
from meshmq_node.gateway.gateway import Gateway, Login
from meshmq_node.protocols.amqp import conditions, frames
from meshmq_node.protocols.amqp.composites import name_of
from meshmq_node.protocols.amqp.dynamic import ReplyQueue
from meshmq_node.protocols.amqp.fields import Composite
from meshmq_node.protocols.amqp.performatives import Error
from meshmq_node.transport.protocol_handler import ClientSocket

_UNWRITTEN_BYTES_MAX = 2**20  # Beyond this, a queue's messages wait on disk.
_BLOCKED_BYTES_MAX = 32 * 2**20
_ERROR_OVERHEAD_BYTES = 200


class Connection:
    def __init__(
        self,
        gateway: Gateway,
        socket: ClientSocket,
        login: Login,
        frame_bytes_max: int,
        fail: Callable[[Problem], None],
    ) -> None:
        self.gateway = gateway
        self.socket = socket
        self.login = login
        self.frame_bytes_max = frame_bytes_max  # The largest frame that the node may send.
        self.fail = fail
        self.owner = secrets.token_bytes(16)  # Identifies it as its temporary queues' owner.
        self.reply_queues: dict[str, ReplyQueue] = {}
        self.is_over = False
        self.has_used_log = False  # While this is false, closing needs no quorum.
        self.has_written = False  # Whether anything was written since the last tick.
        self.has_coordinator = False  # Whether the client has ever asked for one.
        self.reads = 0  # Counts the pieces in which the client's bytes have come.
        self.links = 0
        self.consumers = 0
        self.bindings: set[Binding] = set()  # One for each link that consumes from a queue.
        self.pending_answers = 0  # How many requests still wait for an answer from the log.
        self.partial_bytes = 0  # Bytes of messages whose last transfer has not come.
        self.blocked_bytes = 0  # Bytes of messages that wait for a session's window.
        self.direct_bytes = 0  # Bytes of direct messages that wait for link credit.

    @property
    def has_room(self) -> bool:
        return (
            self.socket.unwritten_bytes < _UNWRITTEN_BYTES_MAX
            and self.blocked_bytes < _BLOCKED_BYTES_MAX
            # Direct messages that wait are counted already, and sending them frees their memory.
            and (
                self.socket.has_memory
                or (self.direct_bytes > 0 and not self.socket.unwritten_bytes)
            )
        )

    def create_reply_queue(
        self, name: str, ready: Callable[[], None], fail: Callable[[Problem], None]
    ) -> ReplyQueue:
        """Raises Refused."""
        queue = ReplyQueue(self.gateway, self.login, self.owner, name, ready, fail)
        self.reply_queues[name] = queue
        self.has_used_log = True
        self.consumers += 1
        return queue

    def delete_reply_queue(self, queue: ReplyQueue) -> None:
        del self.reply_queues[queue.name]
        self.consumers -= 1
        queue.delete()

    def count_blocked(self, size: int) -> None:
        self.blocked_bytes += size
        self.socket.hold_output(size)

    def count_direct(self, size: int) -> None:
        self.direct_bytes += size
        self.socket.hold_output(size)

    def write(self, data: bytes) -> None:
        if not self.is_over:
            self.has_written = True
            self.socket.write(data)

    def send(self, body: Composite, channel: int = 0) -> None:
        if len(frame := frames.encode(body, channel)) <= self.frame_bytes_max:
            self.write(frame)
        else:
            message = f"The {name_of(body)} that the client is owed takes {len(frame):,} bytes."
            self.fail(Problem("frame-size-too-small", message, "Raise its max-frame-size."))

    def error(self, problem: Problem | None, condition: str = "") -> Error | None:
        room = self.frame_bytes_max - _ERROR_OVERHEAD_BYTES
        return None if problem is None else conditions.error_of(problem, room, condition)

    def awaiting(self, done: Finished) -> Finished:
        """Wrap a callback that the log will answer, and count it in `pending_answers` meanwhile."""
        self.pending_answers += 1

        def answered(problem: Problem | None) -> None:
            self.pending_answers -= 1
            done(problem)

        return answered

    def after_commit(self, done: Finished) -> None:
        """Call back once all that the client has sent so far has taken effect."""
        if self.has_used_log:
            self.gateway.flush(self.login, self.awaiting(done))
        else:
            done(None)
