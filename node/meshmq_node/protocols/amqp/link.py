"""What links share in both directions: attaching, and detaching from either end."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from meshmq.errors import Problem
from meshmq_node.delivery.binding import Finished
from meshmq_node.protocols.amqp.channel import Channel
from meshmq_node.protocols.amqp.performatives import SENDER, Attach, Detach, Flow


class Link(ABC):
    """One link. The node uses the same handle number for it as the client does."""

    def __init__(self, channel: Channel, asked: Attach, forget: Callable[["Link"], None]) -> None:
        """`forget` frees the link's handle, and is called once both ends have detached."""
        self.channel = channel
        self.connection = channel.connection
        self.handle = asked.handle
        self.name = asked.name
        self.role = not asked.role
        self.is_attached = False  # Whether the node has sent its attach.
        self.is_stopped = False
        self.has_client_detached = False  # Whether the client has sent its detach.
        self._forget = forget
        self._has_detached = False
        self._is_closed = True

    @abstractmethod
    def open(self, asked: Attach) -> None:
        """Answer the attach, now or later. Raises Refused."""

    @abstractmethod
    def flow(self, flow: Flow) -> None: ...

    @abstractmethod
    def _release(self, done: Finished | None, *, is_closed: bool) -> None:
        """Free the link's resources, and call `done` once the client's actions are committed."""

    def tick(self) -> None:
        return

    def attach(self, answer: Attach) -> None:
        self.is_attached = True
        self.channel.send(answer)

    def stop(self, done: Finished | None = None, *, is_closed: bool = False) -> None:
        if not self.is_stopped:
            self.is_stopped = True
            self._release(done, is_closed=is_closed)
        elif done is not None:
            done(None)

    def fail(self, problem: Problem, condition: str = "") -> None:
        """Refuse or end the link. Frames on it are ignored until the client detaches too."""
        if not self.is_stopped:
            self.stop()
            self.answer_detach(problem, condition)

    def detach(self, detach: Detach) -> None:
        self.has_client_detached, self._is_closed = True, detach.closed
        # A client that closes because of an error of its own does not mean to unsubscribe.
        self.stop(self.answer_detach, is_closed=detach.closed and detach.error is None)

    def answer_detach(self, problem: Problem | None, condition: str = "") -> None:
        if not self._has_detached:
            self._has_detached = True
            if not self.is_attached:
                count = 0 if self.role == SENDER else None
                self.attach(Attach(self.name, self.handle, self.role, initial_delivery_count=count))
            error = self.connection.error(problem, condition)
            self.channel.send(Detach(self.handle, self._is_closed, error))
        if self.has_client_detached:
            self._forget(self)
