"""What outlives a connection: the client's messages, requests and streams, and the reconnecting."""

import asyncio
import itertools
import logging
import random
import ssl
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from meshmq import tls, wire
from meshmq.addresses import Address
from meshmq.client.connection import Connection
from meshmq.client.producer import Producer
from meshmq.client.tokens import NO_TOKEN, Token, fetch
from meshmq.errors import (
    ConnectionFailed,
    InvalidInput,
    MeshMQError,
    OutcomeUnknown,
    Problem,
    Refused,
    error_for,
    invalid,
    outcome_unknown,
)

if TYPE_CHECKING:
    from meshmq.client.streams import Stream

Document = dict[str, Any]

log = logging.getLogger("meshmq")

CLOSED = Problem(
    "client-closed",
    "The client is not open, so nothing was sent.",
    "Use it inside `async with meshmq.connect(...)`.",
)
_DIAL_TIMEOUT_S = 5.0
_BACK_OFF_MAX_S = 1.0
# With other nodes to turn to, there is no reason to wait out the whole heartbeat time-out.
_PATIENCE_S = 3.0
_QUORUM_PATIENCE_S = 2.0
_TARGET_CHARACTERS_MAX = 16_000


class Session:
    def __init__(
        self,
        addresses: tuple[Address, ...],
        hello: wire.Hello,
        producer: Producer,
        timeout: float,
        trust: tls.Files | ssl.SSLContext | None = None,
        token: Token | None = None,
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.producer = producer
        self.timeout = timeout
        self.streams: dict[int, Stream] = {}
        self.welcome: wire.Welcome | None = None
        self.failure: Problem | None = None
        self.progress = asyncio.Event()  # Set on connecting, and when messages leave the window.
        self._addresses = itertools.cycle(addresses)
        self._address_count = len(addresses)
        self._hello = hello
        self._token = token
        self._trust = trust
        self._context = trust if isinstance(trust, ssl.SSLContext) else None
        self._connection: Connection | None = None
        self._frames: list[wire.Frame] = []
        self._requests: dict[int, tuple[asyncio.Future[Document], float]] = {}
        self._managing = 0
        self._numbers = itertools.count(1)
        self._send_scheduled = False
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def is_connected(self) -> bool:
        return self._connection is not None

    async def open(self) -> None:
        connection = await self._dial_each()
        self._tasks = [
            asyncio.create_task(self._stay_connected(connection)),
            asyncio.create_task(self._keep_time()),
        ]

    async def close(self) -> None:
        self._fail(CLOSED, "The client closed before the node answered")
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def check_open(self) -> None:
        if self.failure is not None:
            raise error_for(self.failure)

    def next_number(self) -> int:
        return next(self._numbers)

    def expect(self, request: int) -> "asyncio.Future[Document]":
        """Return a future for the answer to a request that was sent on this connection."""
        future: asyncio.Future[Document] = self.loop.create_future()
        self._requests[request] = future, self.loop.time() + self.timeout
        return future

    async def manage(self, method: str, target: str, body: bytes = b"") -> Document:
        """Ask /api/v1. Only a read is asked again when its connection is lost."""
        deadline = self.loop.time() + self.timeout
        self._managing += 1
        try:
            while True:
                connection = await self._connected(deadline)
                # A node would answer a frame that is too large by ending the whole session.
                room = connection.welcomed.result().body_bytes_max + wire.FRAME_OVERHEAD_BYTES
                if len(target) > _TARGET_CHARACTERS_MAX or len(body) > room - 2**15:
                    raise invalid("setting", "The request is too large. Nothing was sent.")
                request = self.next_number()
                self.send(wire.Manage(request, method, target, body))
                try:
                    return await self.expect(request)
                except OutcomeUnknown:
                    if method != "GET" or self._connection is connection:
                        raise
        finally:
            self._managing -= 1

    async def _connected(self, deadline: float) -> Connection:
        while self.loop.time() < deadline:
            self.check_open()
            if self._connection is not None:
                return self._connection
            await self.progressed()
        message = f"No node answered within {self.timeout:g} s. Nothing was changed."
        raise Refused(Problem("not-sent", message, "Check that the site is up, and try again."))

    async def progressed(self) -> None:
        self.progress.clear()
        await self.progress.wait()

    def send(self, frame: wire.Frame) -> None:
        """Queue a frame for this connection. With none, it is dropped."""
        if self._connection is not None:
            self._frames.append(frame)
            self.send_soon()

    def last_queued(self) -> wire.Frame | None:
        """The newest frame that is not yet written, and so may still be extended."""
        return self._frames[-1] if self._frames else None

    def send_soon(self) -> None:
        """Write at the end of this turn of the loop, so that all of its calls share one write."""
        if not self._send_scheduled:
            self._send_scheduled = True
            self.loop.call_soon(self._send_now)

    def _send_now(self) -> None:
        self._send_scheduled = False
        connection = self._connection
        if connection is None or self.welcome is None:
            return
        frames, self._frames = self._frames, []
        messages = self.producer.take_frames(self.welcome.body_bytes_max, self.loop.time())
        # Messages go first, as far as there is room. The rest must not hold up acknowledgements.
        while connection.has_room and not connection.closed.done():
            if (frame := next(messages, None)) is None:
                break
            connection.send([frame])
        connection.send(frames)
        self.progress.set()

    def _receive(self, frame: wire.NodeFrame) -> None:
        match frame:
            case wire.Receipts():
                for outcome in frame.outcomes:
                    self.producer.answer(outcome, self.loop.time())
                self.progress.set()
                if self.producer.has_unsent:
                    self.send_soon()
            case wire.Done(request=0):
                log.warning("The node dropped direct messages: %s", frame.problem)
            case wire.Done() if frame.request in self._requests:
                self._answer(frame.request, frame.problem or frame.document or {})
            case wire.Done() if frame.request in self.streams:
                self.streams[frame.request]._on_done(frame.problem)
            case wire.Deliver() | wire.Activity() if frame.stream in self.streams:
                self.streams[frame.stream]._on_frame(frame)

    def _answer(self, request: int, answer: Problem | Document) -> None:
        future, _ = self._requests.pop(request)
        if future.done():
            return
        if isinstance(answer, Problem):
            future.set_exception(error_for(answer))
        else:
            future.set_result(answer)

    async def _dial_each(self) -> Connection:
        """Try every address once. Raises ConnectionFailed, or the node's reason for refusing."""
        reasons, remedy = [], "Check the URL, and that a node is running there (`meshmq serve`)."
        await self._read_tls_files()
        if self._token is not None:
            self._hello = replace(self._hello, password=await fetch(self._token, self.timeout))
        for address in itertools.islice(self._addresses, self._address_count):
            connection = Connection(self._receive, self.send_soon)
            try:
                timeout = _DIAL_TIMEOUT_S if self._address_count == 1 else _PATIENCE_S
                await connection.open(address, self._hello, timeout, self._context)
            except asyncio.CancelledError:
                connection.drop("cancelled")
                raise
            if not connection.closed.done():
                self._attach(connection)
                return connection
            goodbye = connection.closed.result()
            if not goodbye.retry:
                raise error_for(goodbye.problem)
            reasons.append(f"{address} ({goodbye.problem.message})")
            if goodbye.problem.code == "tls-failed":
                remedy = "Check the URL's scheme and host, and its ?ca=FILE&cert=FILE&key=FILE."
        message = f"Could not connect to {', '.join(reasons)}."
        raise ConnectionFailed(Problem("connection-failed", message, remedy))

    async def _read_tls_files(self) -> None:
        """For each dial, so that a client outlives its certificate if the files are renewed."""
        if isinstance(self._trust, tls.Files):
            try:
                self._context = await asyncio.to_thread(tls.client_context, self._trust)
            except InvalidInput:
                if self._context is None:  # Otherwise they may be half way through a renewal.
                    raise

    def _attach(self, connection: Connection) -> None:
        self._connection = connection
        self.welcome = connection.welcomed.result()
        for stream in self.streams.values():
            self.send(stream._opening_frame())
        self.send_soon()

    def _detach(self, cause: str) -> None:
        if self._connection is not None:
            self._connection.drop(cause)
        self._connection = None
        self._frames.clear()
        self.producer.rewind()
        for request in list(self._requests):
            self._answer(request, outcome_unknown(cause))
        for stream in self.streams.values():
            stream._on_disconnect()

    async def _stay_connected(self, connection: Connection) -> None:
        while True:
            connected_at = self.loop.time()
            goodbye = await asyncio.shield(connection.closed)
            can_renew = callable(self._token) and goodbye.problem.code == "login-failed"
            if not (goodbye.retry or can_renew):
                return self._fail(goodbye.problem, "The node ended the connection")
            log.warning("Lost the connection (%s); reconnecting.", goodbye.problem.message)
            self._detach("The connection was lost before the node answered")
            # Only a connection that lasted earns an immediate retry.
            pause = 0.0 if self.loop.time() - connected_at > _BACK_OFF_MAX_S else 0.02
            while not self.is_connected:
                await asyncio.sleep(pause * random.uniform(0.5, 1))
                try:
                    connection = await self._dial_each()
                except ConnectionFailed as error:
                    if error.code == NO_TOKEN:
                        log.warning("%s", error.problem.message)
                    pause = min(pause * 2 + 0.02, _BACK_OFF_MAX_S)
                except MeshMQError as error:
                    return self._fail(error.problem, "The client could not log in again")

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(wire.HEARTBEAT_INTERVAL_S)
            now = self.loop.time()
            self.producer.expire(now, self.timeout)
            self.progress.set()
            for request, (_, deadline) in list(self._requests.items()):
                if now >= deadline:
                    cause = f"The node did not answer within {self.timeout:g} s"
                    self._answer(request, outcome_unknown(cause))
            if self._connection is not None and self.welcome is not None:
                self._watch(self._connection, self.welcome.heartbeat_timeout_ms / 1000)

    def _watch(self, connection: Connection, patience_s: float) -> None:
        connection.beat()
        has_choice = self._address_count > 1
        if connection.silent_s > (min(patience_s, _PATIENCE_S) if has_choice else patience_s):
            connection.drop("the node fell silent")
        elif has_choice and connection.quorumless_s > _QUORUM_PATIENCE_S and self._needs_quorum():
            connection.drop("the node has no quorum")

    def _needs_quorum(self) -> bool:
        if self.producer.awaits_receipts or self._managing:
            return True
        return any(stream._needs_quorum for stream in self.streams.values())

    def _fail(self, problem: Problem, cause: str) -> None:
        """End the session for good."""
        self.failure = self.failure or problem
        self._detach(cause)
        self.producer.abandon(cause if problem is CLOSED else f"{cause} ({problem.message})")
        self.progress.set()
        for stream in list(self.streams.values()):
            stream._end(None if problem is CLOSED else problem)
        for task in self._tasks:
            task.cancel()
