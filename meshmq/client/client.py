"""`connect` and `Client`: the public interface of the asyncio client."""

import asyncio
import contextlib
import os
import ssl
from collections.abc import Generator
from typing import Any, Self, Unpack
from urllib.parse import quote

from meshmq import topics, wire
from meshmq.client.commit import Receipt
from meshmq.client.consumer import Consumer, OnActivity, Replay
from meshmq.client.credentials import OnRefused, Secret
from meshmq.client.encoding import Body, PublishOptions, RequestOptions, compose, utf8
from meshmq.client.exchanges import Exchange
from meshmq.client.inbox import Inbox
from meshmq.client.management import Queue, ReplayLog, TopicEndpoint
from meshmq.client.message import Message
from meshmq.client.session import CLOSED, Document, Session
from meshmq.client.settings import Settings
from meshmq.client.streams import Subscription
from meshmq.client.topic_template import TopicTemplate, encode_topic
from meshmq.client.transaction import Transaction
from meshmq.errors import (
    ClientClosed,
    NoReply,
    OutcomeUnknown,
    Problem,
    invalid,
    quoted,
)


def connect(
    url: str = "meshmq://localhost",
    *,
    client_id: str | None = None,
    timeout: float = 30.0,
    heartbeat_timeout: float | None = None,
    window: int = 250_000,
    ssl_context: ssl.SSLContext | None = None,
    token: Secret | None = None,
    password: Secret | None = None,
    on_refused: OnRefused | None = None,
    retry_refused: bool = True,
) -> "Client":
    """Return a client, to be entered with `async with`. It reconnects and resends by itself.

    Args:
        url: `meshmq://[user:password@]host[:port][,host...][/tenant]`, naming nodes of one site.
            `meshmqs://` uses TLS, and takes `?ca=FILE` for a private authority, and
            `cert=FILE&key=FILE` for a client certificate.
        client_id: A label that operators and consumers see.
        timeout: Seconds to wait for an answer, across reconnections, before giving up.
        heartbeat_timeout: Seconds for which this client may be silent, or block its event loop,
            before its consumers are replaced. By default, the node's setting.
        window: How many messages may wait for their receipts.
        ssl_context: For a `meshmqs://` URL, in place of its files.
        token: An OAuth access token, in place of a password. Or a function, plain or async, that
            returns one: it is called for each connection, so the client outlives its tokens.
        password: The password of the URL's user, or such a function that returns it.
        on_refused: Called with the error each time that the client, having been connected, fails
            to log in again: the node refuses it, or its function fails. It may be async.
        retry_refused: Whether the client keeps trying after such a refusal. Otherwise it ends.

    Entering the client raises ConnectionFailed if no node answers, LoginFailed if the login is
    refused, or NotFound if the tenant does not exist.
    """
    login = token, password, on_refused, retry_refused
    return Client(Settings(url, client_id, timeout, heartbeat_timeout, window, ssl_context, *login))


class Client:
    """A connection to a site. Make one with `connect`."""

    def __init__(self, settings: Settings) -> None:
        self.client_id = settings.client_id
        self._settings = settings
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
            session = self._settings.new_session()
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
        """Wait until every publish so far has its outcome, and all acknowledgements are committed.

        Raises OutcomeUnknown if the connection is lost meanwhile.
        """
        session = self._get_session()
        while session.producer:
            await session.progressed()
        if session.is_connected:
            request = session.next_number()
            session.outgoing.send(wire.Flush(request))
            await session.expect(request)

    async def publish(
        self,
        topic: str | TopicTemplate,
        body: Body = b"",
        *,
        persistent: bool = True,
        mandatory: bool = False,
        **options: Unpack[PublishOptions],
    ) -> Receipt:
        """Publish a message, and wait until most of the site's nodes have it on disk.

        A direct message (`persistent=False`) waits only until it is sent. With `mandatory`, a
        message that matches no queue, here or at another site, is refused. To send straight to a
        queue, publish to `meshmq.queue_topic(name)`. The topic may be a `topic_template`.

        The body is bytes, text, or a value to send as JSON. The options are:

        - `properties`: a mapping, or pairs, of names and values, for selectors and consumers.
        - `key`, `reply_to`, `correlation_id`, `content_type`: text that travels with the message.
        - `priority`: 0 to 9, and 4 by default. Queues deliver the highest first.
        - `ttl_ms`: how long the message may wait in a queue, from when it is due.
        - `delay_ms` or `deliver_at`: queues hold the message for this long, or until this time.

        Raises Refused if the message is stored nowhere, and OutcomeUnknown after the time-out.
        """
        session = self._get_session()
        while session.producer.is_full:
            await session.progressed()
        return await self.publish_nowait(
            topic, body, persistent=persistent, mandatory=mandatory, **options
        )

    def publish_nowait(
        self,
        topic: str | TopicTemplate,
        body: Body = b"",
        *,
        persistent: bool = True,
        mandatory: bool = False,
        **options: Unpack[PublishOptions],
    ) -> "asyncio.Future[Receipt]":
        """Like `publish`, but return a future at once. Messages keep the order of the calls.

        Raises InvalidInput, or WindowFull when too many earlier messages are unanswered.
        """
        session = self._get_session()
        header = b""
        if options or not isinstance(body, bytes):
            header, body = compose(body, options)
        if mandatory and not persistent:
            raise invalid("setting", "A direct message gets no answer, so it cannot be mandatory.")
        encoded = encode_topic(topic, header, body)
        return session.outgoing.publish(encoded, header, body, bool(persistent), bool(mandatory))

    def transaction(self) -> Transaction:
        """Start a transaction, in which to publish and acknowledge. Enter it with `async with`.

        Leaving the block commits it, and then all of it takes effect or none does. An exception
        rolls it back. It holds at most 10,000 operations and 30 MB, for at most 5 minutes.
        """
        return Transaction(self._get_session())

    async def request(
        self,
        topic: str,
        body: Body = b"",
        *,
        timeout: float = 10.0,
        persistent: bool = False,
        **options: Unpack[RequestOptions],
    ) -> Message:
        """Publish a message with a reply address, and return the first reply, from any site.

        The responder calls `message.reply`. The body and the options are those of `publish`, except
        `reply_to`. The request is direct unless `persistent`, and is not repeated if no reply
        comes.

        Raises NoReply after `timeout` seconds.
        """
        if not timeout > 0:
            raise invalid("setting", "The timeout must be above zero.")
        if self._inbox is None or self._inbox._ended:
            self._inbox = Inbox(self._get_session, self.publish)
        inbox = self._inbox
        try:
            async with asyncio.timeout(timeout):
                await inbox._listening()
                with inbox._expecting() as (address, reply):
                    await self.publish(
                        topic, body, persistent=persistent, reply_to=address, **options
                    )
                    return await reply
        except TimeoutError:
            message = f"The request on {quoted(topic)} got no reply within {timeout:g} s."
            remedy = "It may have been received. `meshmq trace --topic` shows who would get it."
            raise NoReply(Problem("no-reply", message, remedy)) from None

    def subscribe(self, subscription: str, *more: str) -> Subscription:
        """Return a stream of the messages whose topics match any of the subscriptions.

        Each message comes at most once, even if it matches several, and only while the client is
        connected. Enter the stream with `async with`, which returns once every node of the site
        knows of the subscription.
        """
        subscriptions = _checked([subscription, *more], on_queue=False)
        return Subscription(self._get_session, self.publish, subscriptions)

    def consume(
        self,
        queue: str,
        *,
        credit: int = 1000,
        selector: str | None = None,
        replay: Replay | bool = False,
        on_activity: OnActivity | None = None,
    ) -> Consumer:
        """Return a stream of a queue's messages. Enter it with `async with`.

        At most `credit` messages are unacknowledged at once. With a `selector`, the consumer gets
        only the messages that match, and the rest stay in the queue. With `replay`, which is True
        or a `Replay`, the queue is first emptied and filled from the replay log. `on_activity`,
        which may be async, is called with True when the consumer becomes active, and with False
        when it ceases to be.

        Entering returns once the consumer is bound, whether it is active or stands by. It raises
        NotFound if the queue does not exist.
        """
        return Consumer(
            self._get_session, self.publish, queue, None, credit, selector, replay, on_activity
        )

    def consume_temporary(
        self,
        *subscriptions: str,
        grace_ms: int = 60_000,
        credit: int = 1000,
        selector: str | None = None,
        on_activity: OnActivity | None = None,
    ) -> Consumer:
        """Like `consume`, on a new queue that is deleted when the consumer is closed.

        The queue takes the messages that match `subscriptions`, and those sent to the consumer's
        `address`. It outlives a dropped connection by `grace_ms`. After that, reading raises
        NotFound.
        """
        if type(grace_ms) is not int or not 0 <= grace_ms <= wire.GRACE_MS_MAX:
            message = f"The grace_ms must be a whole number from 0 to {wire.GRACE_MS_MAX:,}."
            raise invalid("setting", message)
        create = wire.QueueDeclaration(
            tuple(_checked(list(subscriptions), on_queue=True)), grace_ms
        )
        queue = topics.TEMPORARY_PREFIX + os.urandom(12).hex()
        return Consumer(
            self._get_session, self.publish, queue, create, credit, selector, False, on_activity
        )

    def consume_endpoint(
        self,
        name: str,
        subscription: str | None = None,
        *,
        credit: int = 1000,
        selector: str | None = None,
        replay: Replay | bool = False,
        on_activity: OnActivity | None = None,
    ) -> Consumer:
        """Like `consume`, on a topic endpoint: a queue whose consumer may choose its subscription.

        With a `subscription`, this creates the endpoint, or replaces its subscription and its
        selector. Without one, the endpoint must exist.
        """
        topics.check_queue_name(name)
        create = None
        if subscription is not None:
            create = wire.QueueDeclaration(tuple(_checked([subscription], on_queue=True)))
        queue = topics.ENDPOINT_PREFIX + name
        return Consumer(
            self._get_session, self.publish, queue, create, credit, selector, replay, on_activity
        )

    def queue(self, name: str) -> Queue:
        """Return a handle with which to make, change, browse or replay a queue."""
        return Queue(self._get_session, name)

    def topic_endpoint(self, name: str) -> TopicEndpoint:
        """Return a handle with which to make, change or replay a topic endpoint."""
        return TopicEndpoint(self._get_session, name)

    def exchange(self, name: str) -> Exchange:
        """Return a handle with which to make, change or bind an exchange."""
        return Exchange(self._get_session, name)

    def replay_log(self) -> ReplayLog:
        """Return a handle with which to make, browse or trim the tenant's replay log."""
        return ReplayLog(self._get_session)

    async def topic_template(self, name: str) -> TopicTemplate:
        """Fetch a topic template, to give to `publish` in place of a topic. Raises NotFound."""
        session, path = self._get_session(), quote(utf8(name, "topic-template-name"), safe="")
        document = await session.manage("GET", f"topic-templates/{path}")
        user = (await session.manage("GET", "whoami"))["user"] or ""
        site = session.welcome.site if session.welcome else ""
        return TopicTemplate(document, site, user, self.client_id)

    async def queues(self) -> list[Document]:
        """Describe each of the tenant's queues, the broker's own included."""
        return list((await self._get_session().manage("GET", "queues"))["queues"])

    async def exchanges(self) -> list[Document]:
        """Describe each of the tenant's exchanges, the built-in ones included."""
        return list((await self._get_session().manage("GET", "exchanges"))["exchanges"])

    async def topic_endpoints(self) -> list[Document]:
        """Describe each of the tenant's topic endpoints."""
        answer = await self._get_session().manage("GET", "topic-endpoints")
        return list(answer["topic_endpoints"])

    def _get_session(self) -> Session:
        if (session := self._session) is None:
            raise ClientClosed(CLOSED)
        session.check_open()
        return session


def _checked(subscriptions: list[str], *, on_queue: bool) -> list[str]:
    if len(subscriptions) > wire.PATTERNS_PER_FRAME_MAX:
        message = f"One stream takes at most {wire.PATTERNS_PER_FRAME_MAX} subscriptions."
        raise invalid("subscription", message, "Open more than one.")
    for each in subscriptions:
        topics.check_subscription(each, on_queue=on_queue)
    return subscriptions
