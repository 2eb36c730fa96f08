"""The base class of the client's message streams, and the direct subscription."""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from typing import Any, Self

from meshmq import wire
from meshmq.client.incoming import DirectBuffer, MessageBuffer
from meshmq.client.message import Message, Publish
from meshmq.client.session import CLOSED, GetSession
from meshmq.errors import OutcomeUnknown, Problem, Refused, error_for

_TURN_S = 0.01


class Stream(ABC):
    """A stream of messages that survives reconnections.

    Enter it with `async with`, and read it with `async for` or `receive`.
    """

    _needs_quorum = False
    _messages: MessageBuffer

    def __init__(self, get_session: GetSession, publish: Publish) -> None:
        self._publish = publish
        self._session = session = get_session()
        self._number = session.next_number()
        self._changed = asyncio.Event()
        self._yield_at = 0.0
        self._started = False
        self._ended = False
        self._problem: Problem | None = None

    async def __aenter__(self) -> Self:
        session = self._session
        session.check_open()
        if self._started or self._ended:
            raise RuntimeError(f"A {type(self).__name__} can be entered only once.")
        self._open()
        try:
            async with asyncio.timeout(session.timeout):
                while not (self._started or self._ended):
                    await self._wait()
        except BaseException as error:
            self._cancel()
            if not isinstance(error, TimeoutError):
                raise
            if session.refusal is not None:
                raise session.not_sent() from None
            message = f"The site did not answer within {session.timeout:g} s, so nothing started."
            remedy = "Check that most of the site's nodes are up, and try again."
            raise Refused(Problem("no-quorum", message, remedy)) from None
        if not self._started:
            raise error_for(self._problem or CLOSED)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """End the stream, once the acknowledgements before it are committed."""
        if (request := self._cancel()) and self._session.is_connected:
            # With no answer the node is gone, and the site returns what was not acknowledged.
            with contextlib.suppress(OutcomeUnknown):
                await self._session.expect(request)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        if time.monotonic() >= self._yield_at:
            # While messages are waiting, a reader would never yield to the event loop. Heartbeats
            # and acknowledgements could not be sent, and the node would replace the consumer while
            # it was working.
            await asyncio.sleep(0)
            self._yield_at = time.monotonic() + _TURN_S
        while (message := self._messages.take()) is None:
            if self._problem is not None:
                raise error_for(self._problem)
            if self._ended:
                raise StopAsyncIteration
            self._check_entered()
            await self._wait()
        return message

    async def receive(self, timeout: float | None = None) -> Message:
        """Return the next message.

        Raises TimeoutError after `timeout` seconds, or ClientClosed once the stream has ended.
        """
        try:
            async with asyncio.timeout(timeout):
                return await anext(self)
        except StopAsyncIteration:
            raise error_for(CLOSED) from None

    def _check_entered(self) -> None:
        if self._number not in self._session.streams:
            raise RuntimeError(f"Enter the {type(self).__name__} with `async with` first.")

    def _open(self) -> None:
        session = self._session
        session.streams[self._number], session.buffers[self._number] = self, self._messages
        session.outgoing.send(self._opening_frame())

    async def _wait(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _cancel(self) -> int:
        """Tell the node to stop. Returns the request's number, or 0 if the stream is not open."""
        if self._number not in self._session.streams:
            return 0
        request = self._session.next_number()
        self._session.outgoing.send(self._closing_frame(request))
        self._end(None)
        return request

    def _closing_frame(self, request: int) -> wire.Frame:
        return wire.Cancel(request, self._number)

    def _end(self, problem: Problem | None) -> None:
        self._session.streams.pop(self._number, None)
        self._session.buffers.pop(self._number, None)
        self._ended, self._problem = True, problem
        self._on_disconnect()
        self._changed.set()

    def _on_done(self, problem: Problem | None) -> None:
        if problem is not None:
            self._end(problem)
        else:
            self._started = True
            self._changed.set()

    def _settle(
        self, epoch: int, disposition: wire.MessageDisposition, start: int, end: int, confirm: bool
    ) -> "asyncio.Future[Any] | None":
        """Only a queue's messages have anything to settle."""
        return None

    def _enter_epoch(self, epoch: int) -> None:
        """Only a queue's consumer has epochs."""
        return

    def _on_rewound(self, frame: wire.Rewound) -> None:
        """Only a queue's consumer asks to rewind."""
        return

    @abstractmethod
    def _opening_frame(self) -> wire.Frame: ...

    @abstractmethod
    def _on_disconnect(self) -> None: ...


class Subscription(Stream):
    """A stream of direct messages: at most once, and only while the client is connected.

    Get one from `Client.subscribe`. Enter it with `async with`, and read it with `async for`.
    """

    def __init__(self, get_session: GetSession, publish: Publish, subscriptions: list[str]) -> None:
        super().__init__(get_session, publish)
        self.subscriptions = subscriptions
        self.dropped = 0
        """How many messages were dropped here, because they came faster than they were read."""
        self._messages = DirectBuffer(self, self._changed.set, self._count_dropped)

    def _opening_frame(self) -> wire.Frame:
        return wire.Subscribe(self._number, self.subscriptions)

    def _count_dropped(self, count: int) -> None:
        self.dropped += count

    def _on_disconnect(self) -> None:
        """Keep the buffered messages readable, since no other client will be sent them."""
