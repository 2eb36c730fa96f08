"""Where a link's messages come from: a queue, a browse of one, or a direct subscription."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Protocol

from meshmq import wire
from meshmq.envelope import Stamp, StampedRun
from meshmq.errors import Problem, Refused
from meshmq.wire import MessageDisposition, QueueDeclaration
from meshmq_node.base.selectors import compile_selector
from meshmq_node.delivery.binding import Binding, Finished
from meshmq_node.delivery.scanning.browsing import Page, Query
from meshmq_node.protocols.amqp.connection import Connection
from meshmq_node.protocols.amqp.performatives import Source
from meshmq_node.statemachine import problems
from meshmq_node.statemachine.effects import DeliveryHistory
from meshmq_node.statemachine.queues.ranges import Range

Drained = Callable[[], None]
Message = tuple[bytes, Stamp, DeliveryHistory]

_PAGE_MESSAGES_MAX = 1000
_DIRECT_BYTES_MAX = 16 * 2**20  # For a whole connection. Beyond this, direct messages are dropped.
_DIRECT_OVERHEAD_BYTES = 300
_DIRECT_RUN_MAX = 64
_WAITING_NS = 1000
_NO_HISTORY = DeliveryHistory()


class FeedLink(Protocol):
    """What a feed needs of the link that it supplies. `OutboundLink` implements this."""

    connection: Connection
    name: str
    credit: int
    is_attached: bool
    is_stopped: bool

    @property
    def has_room(self) -> bool: ...

    @property
    def is_leaving(self) -> bool:
        """Whether the client has itself detached the link, or ended its session or connection."""

    def accept(self, source: Source) -> None: ...

    def send(self, messages: list[Message], epoch: int = 0, sequence: int = 0) -> None: ...

    def tick(self) -> None: ...

    def fail(self, problem: Problem) -> None: ...


class Feed:
    """The base class. It supplies no messages, and serves a link until its feed is chosen."""

    def __init__(self, link: FeedLink) -> None:
        self._link = link
        self._connection = link.connection
        self._gateway = link.connection.gateway
        self._drained: Drained | None = None

    @property
    def binding(self) -> Binding | None:
        """The consumer whose messages the link's outcomes settle, if they settle any."""
        return None

    def set_credit(self, credit: int, drained: Drained | None) -> None:
        """Take the link's new credit, and call `drained` once there is nothing more to send."""
        self._drained = drained
        self.tick()

    def tick(self) -> None:
        """Send what is waiting, since the link may have room again."""

    def settle(
        self, epoch: int, disposition: MessageDisposition, span: Range, done: Finished | None
    ) -> None:
        if done is not None:
            done(None)

    def close(self, done: Finished | None, *, is_closed: bool, counts_as_failure: bool) -> None:
        """Stop the feed. With `is_closed`, the link will never be resumed.

        With `counts_as_failure`, the messages that the client left unsettled count as failed
        deliveries.
        """
        if done is not None:
            done(None)

    def _finish_drain(self) -> None:
        drained, self._drained = self._drained, None
        if drained is not None:
            drained()


class QueueFeed(Feed):
    """A consumer that is bound to a queue. The link's outcomes settle the queue's messages."""

    def __init__(
        self,
        link: FeedLink,
        source: Source,
        queue: str,
        selector: str = "",
        create: QueueDeclaration | None = None,
        *,
        is_subscription: bool = False,
    ) -> None:
        """With `is_subscription`, a closing detach deletes the queue. Raises Refused."""
        super().__init__(link)
        connection = self._connection
        self._accept = partial(link.accept, source)
        self._is_subscription = is_subscription
        self._subscribes = create is not None
        self._reply_queue = connection.reply_queues.get(queue)
        if selector:
            compile_selector(selector)  # Check it now, before a reply queue is handed over.
        if self._reply_queue is not None:
            if self._reply_queue.has_consumer:
                raise Refused(problems.queue_in_use(queue, "its one consumer"))
            self._reply_queue.hand_over(link.fail)
        self._binding = self._gateway.queues.bind(
            connection.login,
            queue,
            wire.CREDIT_MAX,
            self,
            selector=selector,
            owner=connection.owner,
            create=create,
            is_metered=True,
        )
        connection.has_used_log = True
        connection.consumers += 1
        connection.bindings.add(self._binding)

    @property
    def binding(self) -> Binding | None:
        return self._binding

    @property
    def has_room(self) -> bool:
        return self._link.has_room

    def started(self) -> None:
        if self._subscribes:
            self._gateway.reach_sites(self._accept)
        else:
            self._accept()

    def epoch_changed(self, epoch: int) -> None:
        """Do nothing, as AMQP cannot report this. A standby consumer simply gets no messages."""

    def deliver(
        self, runs: list[StampedRun], epoch: int, sequence: int, history: DeliveryHistory
    ) -> None:
        messages = [
            (each, stamp.skip(offset), history)
            for stamp, envelopes in runs
            for offset, each in enumerate(envelopes)
        ]
        self._link.send(messages, epoch, sequence)

    def ended(self, problem: Problem) -> None:
        self._link.fail(problem)

    def set_credit(self, credit: int, drained: Drained | None) -> None:
        self._gateway.queues.allow(self._binding, credit, drained)

    def settle(
        self, epoch: int, disposition: MessageDisposition, span: Range, done: Finished | None
    ) -> None:
        answered = done and self._connection.awaiting(done)
        self._gateway.queues.settle(self._binding, epoch, disposition, [span], answered)

    def close(self, done: Finished | None, *, is_closed: bool, counts_as_failure: bool) -> None:
        connection, binding = self._connection, self._binding
        connection.consumers -= 1
        connection.bindings.discard(binding)
        seen: list[Range] | None = None if counts_as_failure else []
        answered = done and connection.awaiting(done)
        is_orderly = self._link.is_leaving
        # A link that never attached must not delete the subscription, which may be another
        # client's.
        if is_closed and self._is_subscription and self._link.is_attached:
            self._gateway.queues.unbind(binding, seen=seen)
            self._gateway.queues.delete_endpoint(connection.login, binding.queue, answered)
        else:
            is_final = self._reply_queue is None
            self._gateway.queues.unbind(
                binding, answered, seen=seen, is_final=is_final, is_orderly=is_orderly
            )
        if self._reply_queue is not None:
            self._reply_queue.take_back()


class BrowsingFeed(Feed):
    """Copies of a queue's messages, oldest first, and then of those that arrive."""

    def __init__(self, link: FeedLink, source: Source, queue: str, selector: str) -> None:
        """Raises Refused."""
        super().__init__(link)
        self._source = source
        self._queue = queue
        self._selector = compile_selector(selector) if selector else None
        self._cursor = 0
        self._is_reading = False
        self._read(0)  # An empty page shows whether the queue can be browsed.

    def tick(self) -> None:
        if self._link.has_room and not self._is_reading:
            end = self._end()
            if self._drained is not None or end is None or end > self._cursor:
                self._read(min(self._link.credit, _PAGE_MESSAGES_MAX))

    def _end(self) -> int | None:
        return self._gateway.queries.arrived_end(self._connection.login.tenant, self._queue)

    def _read(self, limit: int) -> None:
        query = Query(self._cursor, limit, selector=self._selector if limit else None)
        done = partial(self._send, self._end() or 0, self._drained)
        self._gateway.queues.browse(self._connection.login, self._queue, query, done)
        self._is_reading = True
        self._connection.pending_answers += 1

    def _send(self, end: int, drained: Drained | None, page: Page | Problem) -> None:
        link, self._is_reading = self._link, False
        self._connection.pending_answers -= 1
        if isinstance(page, Problem):
            link.fail(page)
        elif not link.is_attached:
            link.accept(self._source)
        # Without room, the page is dropped and is read again later.
        elif link.has_room and not link.is_stopped:
            fitting = page.messages[: link.credit]
            self._cursor = fitting[-1].sequence + 1 if fitting else self._cursor
            if due := [each for each in fitting if each.stage != "scheduled"]:
                link.send([(each.envelope, each.stamp, each.history) for each in due])
            if len(fitting) == len(page.messages):
                self._cursor = max(
                    self._cursor, end if page.next_cursor is None else page.next_cursor
                )
                if page.next_cursor is None and drained is self._drained:
                    self._finish_drain()
            link.tick()


class DirectFeed(Feed):
    """A direct subscription, whose messages wait in memory and are delivered at most once."""

    def __init__(self, link: FeedLink, source: Source, subscription: str) -> None:
        """Raises Refused."""
        super().__init__(link)
        self._waiting: deque[Message] = deque()
        login, accept = self._connection.login, partial(link.accept, source)
        self._subscriber = self._gateway.subscribe(login, [subscription], self, accept)

    def offer(self, stamp: Stamp, envelopes: list[bytes]) -> bool:
        if (
            self._connection.direct_bytes > _DIRECT_BYTES_MAX
            or not self._connection.socket.has_memory
        ):
            return False
        for at, each in enumerate(envelopes):
            self._waiting.append((each, stamp.skip(at), _NO_HISTORY))
        self._connection.count_direct(sum(_cost(each) for each in envelopes))
        self._gateway.count_delivery(len(envelopes) * _WAITING_NS)
        self._link.tick()
        return True

    def tick(self) -> None:
        link, waiting = self._link, self._waiting
        while waiting and link.has_room:
            run = [
                waiting.popleft() for _ in range(min(len(waiting), link.credit, _DIRECT_RUN_MAX))
            ]
            self._connection.count_direct(-sum(_cost(envelope) for envelope, _, _ in run))
            link.send(run)
        if not waiting:
            self._finish_drain()

    def close(self, done: Finished | None, *, is_closed: bool, counts_as_failure: bool) -> None:
        self._gateway.unsubscribe(self._subscriber)
        self._connection.count_direct(-sum(_cost(envelope) for envelope, _, _ in self._waiting))
        self._waiting.clear()
        super().close(done, is_closed=is_closed, counts_as_failure=counts_as_failure)


def _cost(envelope: bytes) -> int:
    return len(envelope) + _DIRECT_OVERHEAD_BYTES
