"""A queue consumer: it receives and settles messages, and tracks whether it is the active one."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from meshmq import topics, wire
from meshmq.client.encoding import Time, check_id, check_selector, time_ms
from meshmq.client.incoming import QueueBuffer
from meshmq.client.message import Publish
from meshmq.client.session import CLOSED, GetSession
from meshmq.client.streams import Stream
from meshmq.errors import StaleEpoch, error_for, invalid, stale_epoch
from meshmq.spans import joined

OnActivity = Callable[[bool], object]


@dataclass(frozen=True, slots=True, kw_only=True)
class Replay:
    """Which logged messages to replay when a consumer binds. By default, all of them.

    The replay starts at `from_time` or after the message `after_id`, and ends at `until_time`. A
    time is a datetime with a zone, or RFC 3339 text. The queue is emptied first, unless
    `keep_existing`.
    """

    from_time: Time | None = None
    after_id: str | None = None
    until_time: Time | None = None
    keep_existing: bool = False

    def _request(self) -> wire.ReplayRequest:
        if self.after_id is not None:
            check_id(self.after_id)
            if self.from_time is not None:
                raise invalid("setting", "A replay starts at from_time or after_id, and not both.")
        start, end = time_ms(self.from_time, "from_time"), time_ms(self.until_time, "until_time")
        return wire.ReplayRequest(start, self.after_id, end, bool(self.keep_existing))


class Consumer(Stream):
    """A stream of a queue's messages. Each stays in the queue until it is acknowledged.

    Get one from `Client.consume`. Enter it with `async with`, and read it with `async for`.
    """

    _needs_quorum = True
    _messages: QueueBuffer

    def __init__(
        self,
        get_session: GetSession,
        publish: Publish,
        queue: str,
        create: wire.QueueDeclaration | None,
        credit: int,
        selector: str | None,
        replay: Replay | bool,
        on_activity: OnActivity | None,
    ) -> None:
        topics.check_queue_name(queue)
        if not isinstance(credit, int) or not 1 <= credit <= wire.CREDIT_MAX:
            message = f"The credit must be a whole number from 1 to {wire.CREDIT_MAX:,}."
            raise invalid("setting", message)
        if not isinstance(replay, Replay | bool | None):
            raise invalid("setting", "The replay must be True, or a meshmq.Replay.")
        if on_activity is not None and not callable(on_activity):
            raise invalid("setting", "on_activity must be a function that takes a boolean.")
        selector = "" if selector is None else selector
        check_selector(selector)
        super().__init__(get_session, publish)
        self.queue = queue
        self.epoch = 0
        """The epoch that this consumer is active in, or 0 while it stands by."""
        replaying = (Replay() if replay is True else replay)._request() if replay else None
        self._first_bind = wire.Consume(
            self._number, queue, int(credit), selector, replaying, create
        )
        self._on_activity = on_activity
        self._messages = QueueBuffer(self, self._changed.set)

    @property
    def active(self) -> bool:
        """Whether the queue delivers to this consumer now. If not, it stands by."""
        return self.epoch != 0

    @property
    def address(self) -> str:
        """The topic that sends a message straight to this queue, for use as a `reply_to`."""
        return topics.queue_topic(self.queue)

    async def wait_active(self, timeout: float | None = None) -> int:
        """Wait until this consumer is active, and return its epoch.

        Raises TimeoutError after `timeout` seconds, or ClientClosed if the consumer has ended.
        """
        async with asyncio.timeout(timeout):
            while not self.epoch:
                if self._ended:
                    raise error_for(self._problem or CLOSED)
                self._check_entered()
                await self._wait()
        return self.epoch

    async def wait_inactive(self, timeout: float | None = None) -> None:
        """Wait until the present epoch is over, even if a new one has begun since.

        Returns at once if the consumer stands by. Raises TimeoutError after `timeout` seconds.
        """
        epoch = self.epoch
        async with asyncio.timeout(timeout):
            while epoch and self.epoch == epoch:
                await self._wait()

    def _opening_frame(self) -> wire.Frame:
        first = self._first_bind
        if not self._started:
            return first
        # A reconnection must not replay again, nor hide a lost queue behind a new and empty one.
        is_stored = first.create is not None and self.queue.startswith(topics.ENDPOINT_PREFIX)
        selector = "" if is_stored else first.selector
        return wire.Consume(self._number, self.queue, first.credit, selector)

    def _closing_frame(self, request: int) -> wire.Frame:
        spans, last = joined(sorted(self._messages.seen)), wire.RANGES_PER_FRAME_MAX - 1
        if len(spans) > last:
            # The last span grows to cover the gaps, which are mostly messages that are settled.
            spans[last:] = [(spans[last][0], spans[-1][1])]
        return wire.Cancel(request, self._number, spans)

    def _forget(self, epoch: int, sequences: list[int]) -> None:
        """Note that a transaction has settled these messages."""
        if epoch == self.epoch:
            self._messages.seen.difference_update(sequences)

    def _rewind(self, epoch: int) -> None:
        """Keep the messages that were fetched ahead from overtaking those just given back."""
        kept = joined(sorted(self._messages.seen))
        # An application that holds so many scattered messages is not working in order.
        if epoch == self.epoch and len(kept) <= wire.RANGES_PER_FRAME_MAX:
            self._messages.pause()
            self._session.outgoing.send(wire.Rewind(self._number, epoch, kept))

    def _on_rewound(self, frame: wire.Rewound) -> None:
        if frame.epoch == self.epoch:
            self._messages.resume(is_taken_back=frame.is_taken_back)

    def _on_disconnect(self) -> None:
        self._enter_epoch(0)

    def _enter_epoch(self, epoch: int) -> None:
        # The queue takes back the buffered messages, and may give them to another consumer at once.
        self._messages.clear()
        before, self.epoch = self.epoch, epoch
        self._changed.set()
        if self._on_activity is not None and epoch != before:
            if before:
                self._session.notify(self._on_activity, False)
            if epoch:
                self._session.notify(self._on_activity, True)

    def _settle(
        self, epoch: int, disposition: wire.MessageDisposition, start: int, end: int, confirm: bool
    ) -> "asyncio.Future[Any] | None":
        """Queue a disposition for the sequences from `start` to `end`.

        With `confirm`, return a future for the node's answer.
        """
        session = self._session
        if epoch != self.epoch:
            if confirm:
                raise StaleEpoch(stale_epoch(self.queue, epoch))
            return None
        if end > start:
            self._messages.seen.discard(start)
        if not confirm:
            session.outgoing.settle(self._number, epoch, disposition, start, end)
            return None
        request = session.next_number()
        session.outgoing.send(
            wire.Settle(request, self._number, epoch, disposition, [(start, end)])
        )
        return session.expect(request)
