"""The hidden subscription that receives the replies to a client's requests."""

import asyncio
import contextlib
import itertools
import os
from collections.abc import Iterator

from meshmq import futures, wire
from meshmq.client.incoming import MessageBuffer
from meshmq.client.message import Message, Publish
from meshmq.client.session import CLOSED, GetSession
from meshmq.client.streams import Stream
from meshmq.errors import Problem, error_for


class Inbox(Stream):
    def __init__(self, get_session: GetSession, publish: Publish) -> None:
        super().__init__(get_session, publish)
        self._token = os.urandom(12).hex()
        self._requests = itertools.count(1)
        self._waiting: dict[str, asyncio.Future[Message]] = {}
        self._messages = MessageBuffer(self, self._pass_on_replies)
        self._open()

    async def _listening(self) -> None:
        """Wait until the node that the client is now connected to has the subscription."""
        while not self._started:
            if self._ended:
                raise error_for(self._problem or CLOSED)
            await self._wait()

    @contextlib.contextmanager
    def _expecting(self) -> Iterator[tuple[str, "asyncio.Future[Message]"]]:
        """Yield a unique reply address and its future, so a responder need not echo any id."""
        number = str(next(self._requests))
        self._waiting[number] = self._session.loop.create_future()
        try:
            yield f"{self._prefix}/{number}", self._waiting[number]
        finally:
            if (reply := self._waiting.pop(number)).done() and not reply.cancelled():
                reply.exception()  # Otherwise asyncio logs an exception that was never awaited.

    @property
    def _prefix(self) -> str:
        welcome = self._session.welcome
        return (welcome.inbox_prefix if welcome else "") + self._token

    def _opening_frame(self) -> wire.Frame:
        return wire.Subscribe(self._number, [f"{self._prefix}/*"])

    def _pass_on_replies(self) -> None:
        while (message := self._messages.take()) is not None:
            reply = self._waiting.get(message.topic.rpartition("/")[2])
            if reply is not None:
                futures.resolve(reply, message)  # Of several replies, the first counts.

    def _on_disconnect(self) -> None:
        self._started = False

    def _end(self, problem: Problem | None) -> None:
        super()._end(problem)
        for reply in self._waiting.values():
            futures.fail(reply, error_for(problem or CLOSED))
