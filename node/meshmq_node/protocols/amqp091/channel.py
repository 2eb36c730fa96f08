"""What the parts of one channel share: its output, and its wait for the answer to a method."""

from collections.abc import Callable
from typing import Any, TypeVar

from pamqp.base import Frame as Method

from meshmq.errors import MeshMQError, Problem
from meshmq_node.protocols.amqp091 import methods
from meshmq_node.protocols.amqp091.connection import Connection, Fail
from meshmq_node.protocols.amqp091.errors import Reply, violation
from meshmq_node.protocols.amqp091.refusals import as_violation, refusal

Value = TypeVar("Value")


class Channel:
    def __init__(self, connection: Connection, number: int, fail: Fail) -> None:
        self.connection = connection
        self.gateway = connection.gateway
        self.number = number
        self.fail = fail
        self.method = 0  # The method that is being served: see `content.index_of`.
        self.last_queue = ""  # The one that was last declared here.
        self.inbox: str | None = None  # The topic of its direct replies, while it consumes them.
        self.is_waiting = False  # While this is true, the channel's later frames are kept back.
        self.is_silent = False  # The node has closed it, and its number may be another's by now.
        self._waits = 0  # Numbers the waits, so that the answer to an abandoned one is ignored.

    def write(self, data: bytes) -> None:
        if not self.is_silent:
            self.connection.write(data)

    def send(self, method: type[Method], **fields: Any) -> None:
        self.write(methods.encode(self.number, method, **fields))

    def queue_name(self, given: str) -> str:
        """An empty name stands for the queue that the channel last declared."""
        if not (given or self.last_queue):
            message = "No queue is named, and this channel has declared none."
            raise violation(Reply.NOT_FOUND, message, "Name one.", "queue-not-found")
        return given or self.last_queue

    def waiting(self, then: Callable[[Value], None]) -> Callable[[Value | Problem], None]:
        """Keep later frames back until the returned callback is called, which may be at once.

        A problem closes the channel, and so does an error that `then` raises.
        """
        self.is_waiting = True
        self.connection.waiting_channels += 1
        self._waits += 1
        wait, method = self._waits, self.method

        def answered(result: Value | Problem) -> None:
            if wait != self._waits:
                return
            self.stop_waiting()
            try:
                if isinstance(result, Problem):
                    raise refusal(result)
                then(result)
            except MeshMQError as error:
                self.fail(as_violation(error), method)

        return answered

    def replying(
        self, method: type[Method], *, nowait: bool = False, **fields: Any
    ) -> Callable[[Problem | None], None]:
        """Like `waiting`, for a method whose reply is known beforehand."""

        def reply(_: None) -> None:
            if not nowait:
                self.send(method, **fields)

        return self.waiting(reply)

    def reply_paced(self, method: type[Method], *, is_costly: bool) -> None:
        """After much work, reply only at the log's pace. One read could hold hundreds of these."""
        if is_costly:
            self.connection.after_commit(self.replying(method))
        else:
            self.send(method)

    def stop_waiting(self) -> None:
        if self.is_waiting:
            self.is_waiting = False
            self._waits += 1
            self.connection.waiting_channels -= 1
            self.connection.resume_soon()
