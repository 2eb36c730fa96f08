"""The client's public face."""

import asyncio
import contextlib
import os
from collections.abc import Generator
from typing import Any, Self

from meshmq import envelope, topics, wire
from meshmq.addresses import parse_url
from meshmq.client.inbox import Inbox
from meshmq.client.message import Message
from meshmq.client.producer import Producer, Receipt
from meshmq.client.session import CLOSED, Session
from meshmq.client.streams import Consumer, Subscription
from meshmq.envelope import Header, Properties
from meshmq.errors import (
    ClientClosed,
    InvalidInput,
    NoReply,
    OutcomeUnknown,
    Problem,
    WindowFull,
    body_too_large,
    invalid,
    quoted,
)

_WINDOW_BYTES_MAX = 256 * 2**20


def connect(
    url: str = "meshmq://localhost",
    *,
    client_id: str | None = None,
    timeout: float = 30.0,
    heartbeat_timeout: float | None = None,
    window: int = 250_000,
) -> "Client":
    """Return a client, to be entered with `async with`. It reconnects and resends by itself.

    Args:
        url: `meshmq://[user:password@]host[:port][,host...][/tenant]`, naming nodes of one site.
        client_id: A label that operators and consumers see.
        timeout: Seconds to wait for an answer, across reconnections, before giving up.
        heartbeat_timeout: Seconds for which this client may be silent, or block its event loop,
            before its consumers are replaced. By default, the node's setting.
        window: How many messages may wait for their receipts.

    Entering raises ConnectionFailed if no node answers, LoginFailed, or NotFound for a tenant.
    """
    return Client(url, client_id, timeout, heartbeat_timeout, window)


class Client:
    """A connection to a site. Make one with `connect`."""

    def __init__(
        self,
        url: str,
        client_id: str | None,
        timeout: float,
        heartbeat_timeout: float | None,
        window: int,
    ) -> None:
        if timeout <= 0 or window < 1:
            raise invalid("setting", "The timeout and the window must be above zero.")
        if heartbeat_timeout is not None and not 1 <= heartbeat_timeout <= 3600:
            raise invalid("setting", "The heartbeat_timeout must be from 1 to 3600 seconds.")
        self.client_id = client_id or f"python-{os.urandom(4).hex()}"
        if len(self.client_id) > wire.NAME_CHARACTERS_MAX or not self.client_id.isprintable():
            limit = wire.NAME_CHARACTERS_MAX
            raise invalid("setting", f"The client_id must be at most {limit} printable characters.")
        self._url = parse_url(url)
        self._timeout = timeout
        self._heartbeat_timeout_ms = int((heartbeat_timeout or 0) * 1000)
        self._window = window
        self._session: Session | None = None
        self._inbox: Inbox | None = None

    @property
    def node(self) -> str | None:
        """The name of the node that the client is connected to, or None between connections."""
        session = self._session
        return (
            session.welcome.node if session and session.is_connected and session.welcome else None
        )

    async def __aenter__(self) -> Self:
        if self._session is None:
            url, producer = self._url, Producer(self._window, _WINDOW_BYTES_MAX)
            hello = wire.Hello(
                self.client_id,
                producer.id,
                url.tenant,
                url.user,
                url.password,
                self._heartbeat_timeout_ms,
            )
            session = Session(url.addresses, hello, producer, self._timeout)
            await session.open()
            self._session = session
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        """`client = await meshmq.connect(...)` connects too. Call `close` when done."""
        return self.__aenter__().__await__()

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Wait for outstanding receipts, commit the acknowledgements, and disconnect."""
        session = self._session
        if session is None:
            return
        try:
            if session.failure is None:
                with contextlib.suppress(OutcomeUnknown):
                    await self.flush()
            await asyncio.gather(*(stream.close() for stream in list(session.streams.values())))
        finally:
            self._session = None
            await session.close()

    async def flush(self) -> None:
        """Wait until every message so far has its outcome, and the node has dealt with the rest.

        Raises OutcomeUnknown if the connection is lost meanwhile.
        """
        session = self._open_session()
        while session.producer:
            await self._progress(session)
        if session.is_connected:
            request = session.next_number()
            session.send(wire.Flush(request))
            await session.expect(request)

    async def publish(
        self,
        topic: str,
        body: bytes = b"",
        *,
        persistent: bool = True,
        mandatory: bool = False,
        properties: Properties | None = None,
        key: str | None = None,
        reply_to: str | None = None,
        correlation_id: str | None = None,
        content_type: str | None = None,
    ) -> Receipt:
        """Publish a message, and wait until most of the site's nodes have it on disk.

        A direct message (`persistent=False`) waits only until it is sent. With `mandatory`, a
        message that matches no queue, here or at another site, is refused. To send straight to a
        queue, publish to `meshmq.queue_topic(name)`.

        Raises Refused if the message is stored nowhere, and OutcomeUnknown after the time-out.
        """
        session = self._open_session()
        while session.producer.is_full:
            await self._progress(session)
        return await self.publish_nowait(
            topic,
            body,
            persistent=persistent,
            mandatory=mandatory,
            properties=properties,
            key=key,
            reply_to=reply_to,
            correlation_id=correlation_id,
            content_type=content_type,
        )

    def publish_nowait(
        self,
        topic: str,
        body: bytes = b"",
        *,
        persistent: bool = True,
        mandatory: bool = False,
        properties: Properties | None = None,
        key: str | None = None,
        reply_to: str | None = None,
        correlation_id: str | None = None,
        content_type: str | None = None,
    ) -> "asyncio.Future[Receipt]":
        """Like `publish`, but return a future at once. Messages keep the order of the calls.

        Raises InvalidInput, or WindowFull when too many earlier messages are unanswered.
        """
        session = self._open_session()
        if not isinstance(body, bytes):
            body = _as_bytes(body)
        if session.welcome and len(body) > session.welcome.body_bytes_max:
            raise InvalidInput(body_too_large(len(body), session.welcome.body_bytes_max))
        if mandatory and not persistent:
            raise invalid("setting", "A direct message gets no answer, so it cannot be mandatory.")
        header = b""
        texts = key, reply_to, correlation_id, content_type
        if properties or texts != (None, None, None, None):
            if not all(text is None or isinstance(text, str) for text in texts):
                message = "The key, reply_to, correlation_id and content_type must be text."
                raise invalid("header", message)
            header = envelope.encode_header(Header(envelope.property_pairs(properties), *texts))
        packed = envelope.pack(topics.encode_topic(topic), header, body)
        if session.producer.is_full:
            message = f"{len(session.producer):,} messages are unanswered. This one was not sent."
            remedy = "Await earlier receipts, or use publish(), which waits for room."
            raise WindowFull(Problem("window-full", message, remedy))
        future: asyncio.Future[Receipt] = session.loop.create_future()
        mode = bool(persistent), bool(mandatory)
        session.producer.add(packed, mode, future, session.loop.time())
        session.send_soon()
        return future

    async def request(
        self,
        topic: str,
        body: bytes = b"",
        *,
        timeout: float = 10.0,
        persistent: bool = False,
        properties: Properties | None = None,
        key: str | None = None,
        correlation_id: str | None = None,
        content_type: str | None = None,
    ) -> Message:
        """Publish a message with a reply address, and return the first reply, from any site.

        The responder calls `message.reply`. Raises NoReply after `timeout` seconds.
        """
        if not timeout > 0:
            raise invalid("setting", "The timeout must be above zero.")
        if self._inbox is None or self._inbox._ended:
            self._inbox = Inbox(self)
        inbox = self._inbox
        try:
            async with asyncio.timeout(timeout):
                await inbox._listening()
                with inbox._expecting() as (address, reply):
                    await self.publish(
                        topic,
                        body,
                        persistent=persistent,
                        properties=properties,
                        key=key,
                        reply_to=address,
                        correlation_id=correlation_id,
                        content_type=content_type,
                    )
                    return await reply
        except TimeoutError:
            message = f"The request on {quoted(topic)} got no reply within {timeout:g} s."
            remedy = "It may have been received. `meshmq trace --topic` shows who would get it."
            raise NoReply(Problem("no-reply", message, remedy)) from None

    def subscribe(self, subscription: str, *more: str) -> Subscription:
        """Return a stream of the direct messages that match. A message that matches two comes once.

        Entering it returns once every node of the site knows of the subscription.
        """
        subscriptions = [subscription, *more]
        if len(subscriptions) > wire.PATTERNS_PER_FRAME_MAX:
            message = f"One stream takes at most {wire.PATTERNS_PER_FRAME_MAX} subscriptions."
            raise invalid("subscription", message, "Call subscribe() more than once.")
        for each in subscriptions:
            topics.check_subscription(each)
        return Subscription(self, subscriptions)

    def consume(self, queue: str, *, credit: int = 1000) -> Consumer:
        """Return a stream of a queue's messages, of which `credit` may be unacknowledged at once.

        Entering it returns once the consumer is bound, active or not, and raises NotFound.
        """
        topics.check_queue_name(queue)
        if not isinstance(credit, int) or not 1 <= credit <= wire.CREDIT_MAX:
            message = f"The credit must be a whole number from 1 to {wire.CREDIT_MAX:,}."
            raise invalid("setting", message)
        return Consumer(self, queue, int(credit))

    def _open_session(self) -> Session:
        if self._session is None:
            raise ClientClosed(CLOSED)
        self._session.check_open()
        return self._session

    @staticmethod
    async def _progress(session: Session) -> None:
        session.progress.clear()
        await session.progress.wait()


def _as_bytes(body: object) -> bytes:
    """The length of a view counts its items, which need not be bytes."""
    if isinstance(body, bytearray | memoryview):
        return bytes(body)
    message = f"A body must be bytes, not {type(body).__name__}."
    raise invalid("body", message, "Encode text with .encode().")
