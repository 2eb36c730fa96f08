"""The blocking client. Every method takes the arguments of its namesake in `meshmq.Client`."""

import asyncio
import atexit
import contextlib
import functools
import ssl
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Concatenate, Self, Unpack

from meshmq.client import client, consumer
from meshmq.client.commit import Receipt
from meshmq.client.credentials import OnRefused, Secret
from meshmq.client.encoding import Body, PublishOptions, RequestOptions
from meshmq.client.settings import Settings
from meshmq.client.topic_template import TopicTemplate
from meshmq.errors import ClientClosed
from meshmq.sync.management import Exchange, Queue, ReplayLog, TopicEndpoint
from meshmq.sync.runner import Arguments, Runner, Wrapper, blocking
from meshmq.sync.streams import Consumer, Message, Subscription
from meshmq.sync.transaction import Transaction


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
    """Connect, as `meshmq.connect` does, and return a client that any thread may use.

    The arguments are those of `meshmq.connect`. Close the client with `with` or `close`.

    Raises ConnectionFailed if no node answers, LoginFailed if the login is refused, or NotFound if
    the tenant does not exist.
    """
    login = token, password, on_refused, retry_refused
    settings = Settings(url, client_id, timeout, heartbeat_timeout, window, ssl_context, *login)
    inner = client.Client(settings)
    runner = Runner()
    if on_refused is not None:
        settings.on_refused = runner.off_loop(on_refused)
    try:
        runner.run(inner.__aenter__)
    except BaseException:
        runner.stop()
        raise
    return Client(runner, inner)


def _consuming(
    method: Callable[Concatenate[Any, Arguments], consumer.Consumer],
) -> Callable[Concatenate["Client", Arguments], Consumer]:
    @functools.wraps(method)
    def call(
        self: "Client", /, *arguments: Arguments.args, **keywords: Arguments.kwargs
    ) -> Consumer:
        async def bind() -> consumer.Consumer:
            inner = method(self._inner, *arguments, **keywords)
            if inner._on_activity is not None:
                inner._on_activity = self._runner.off_loop(inner._on_activity)
            return await inner.__aenter__()

        return Consumer(self._runner, self._runner.run(bind))

    return call


class Client(Wrapper[client.Client]):
    """A connection to a site. Make one with `connect`, and close it with `with`."""

    def __init__(self, runner: Runner, inner: client.Client) -> None:
        super().__init__(runner, inner)
        self.client_id = inner.client_id
        atexit.register(self.close)  # A script that just ends still sends what it had queued.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Wait for outstanding receipts, commit the acknowledgements, and disconnect."""
        atexit.unregister(self.close)
        try:
            with contextlib.suppress(ClientClosed):
                self._runner.run(self._inner.close)
        finally:
            self._runner.stop()

    @property
    def node(self) -> str | None:
        """The name of the node that the client is connected to, or None between connections."""
        return self._inner.node

    flush = blocking(client.Client.flush)
    publish = blocking(client.Client.publish)
    queues = blocking(client.Client.queues)
    exchanges = blocking(client.Client.exchanges)
    topic_endpoints = blocking(client.Client.topic_endpoints)
    topic_template = blocking(client.Client.topic_template)
    consume = _consuming(client.Client.consume)
    consume_temporary = _consuming(client.Client.consume_temporary)
    consume_endpoint = _consuming(client.Client.consume_endpoint)

    def publish_nowait(
        self,
        topic: str | TopicTemplate,
        body: Body = b"",
        *,
        persistent: bool = True,
        mandatory: bool = False,
        **options: Unpack[PublishOptions],
    ) -> Future[Receipt]:
        """Like `publish`, but return a future at once. Messages keep the order of the calls.

        The future's callbacks must not block. Raises InvalidInput, or WindowFull when too many
        earlier messages are unanswered.
        """
        receipt: Future[Receipt] = Future()
        receipt.set_running_or_notify_cancel()  # A message cannot be withdrawn.

        def pass_on(answer: "asyncio.Future[Receipt]") -> None:
            if error := answer.exception():
                receipt.set_exception(error)
            else:
                receipt.set_result(answer.result())

        def send() -> None:
            self._inner.publish_nowait(
                topic, body, persistent=persistent, mandatory=mandatory, **options
            ).add_done_callback(pass_on)

        self._runner.call(send)
        return receipt

    def transaction(self) -> Transaction:
        """Start a transaction. Leaving its `with` block commits it, and an exception rolls back."""
        return Transaction(self._runner, self._runner.call(self._inner.transaction))

    def request(
        self,
        topic: str,
        body: Body = b"",
        *,
        timeout: float = 10.0,
        persistent: bool = False,
        **options: Unpack[RequestOptions],
    ) -> Message:
        """Publish a message with a reply address, and return the first reply. Raises NoReply."""
        ask = functools.partial(self._inner.request, timeout=timeout, persistent=persistent)
        return Message(self._runner, self._runner.run(lambda: ask(topic, body, **options)))

    def subscribe(self, subscription: str, *more: str) -> Subscription:
        """Subscribe, and return a stream of the messages whose topics match.

        Each message comes at most once, and only while the client is connected.
        """
        inner = self._runner.run(lambda: self._inner.subscribe(subscription, *more).__aenter__())
        return Subscription(self._runner, inner)

    def queue(self, name: str) -> Queue:
        """Return a handle with which to make, change, browse or replay a queue."""
        return Queue(self._runner, self._inner.queue(name))

    def topic_endpoint(self, name: str) -> TopicEndpoint:
        """Return a handle with which to make, change or replay a topic endpoint."""
        return TopicEndpoint(self._runner, self._inner.topic_endpoint(name))

    def exchange(self, name: str) -> Exchange:
        """Return a handle with which to make, change or bind an exchange."""
        return Exchange(self._runner, self._inner.exchange(name))

    def replay_log(self) -> ReplayLog:
        """Return a handle with which to make, browse or trim the tenant's replay log."""
        return ReplayLog(self._runner, self._inner.replay_log())
