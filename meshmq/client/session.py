"""A client's session: the publishes, requests and streams that outlive one connection."""

import asyncio
import inspect
import itertools
import logging
import random
import time
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from meshmq import futures, wire
from meshmq.client.connection import Connection
from meshmq.client.credentials import FUNCTION_FAILED_CODES, OnRefused
from meshmq.client.dialler import PATIENCE_S, Dialler
from meshmq.client.incoming import MessageBuffer
from meshmq.client.outgoing import Outgoing
from meshmq.client.producer import Producer
from meshmq.errors import (
    MeshMQError,
    OutcomeUnknown,
    Problem,
    Refused,
    error_for,
    invalid,
    outcome_unknown,
)

Document = dict[str, Any]
Value = TypeVar("Value")

log = logging.getLogger("meshmq")

CLOSED = Problem(
    "client-closed",
    "The client is not open, so nothing was sent.",
    "Use it inside `async with meshmq.connect(...)`.",
)
_BACK_OFF_MAX_S = 1.0
_REFUSED_PAUSE_S_MAX = 5.0  # Each refusal is audited, and each attempt may ask a token's issuer.
_QUORUM_PATIENCE_S = 2.0
_TARGET_CHARACTERS_MAX = 16_000


class OpenStream(Protocol):
    """What a session needs from each subscription, consumer or reply inbox that is open on it."""

    _needs_quorum: bool  # Whether the stream stalls on a node that has no quorum.

    async def close(self) -> None: ...

    def _opening_frame(self) -> wire.Frame:
        """Return the frame that opens the stream. It is sent on every new connection."""

    def _enter_epoch(self, epoch: int) -> None:
        """The node has made the consumer active in this epoch or, with 0, has let it stand by."""

    def _on_done(self, problem: Problem | None) -> None:
        """The node has opened the stream or, with a problem, has refused or ended it."""

    def _on_rewound(self, frame: wire.Rewound) -> None: ...

    def _on_disconnect(self) -> None: ...

    def _end(self, problem: Problem | None) -> None:
        """End the stream for good. `problem` is None if the application closed it."""


class Session:
    """Keeps the client connected, and resends or reopens its work on each new connection."""

    def __init__(
        self,
        dialler: Dialler,
        producer: Producer,
        timeout: float,
        on_refused: OnRefused | None,
        retry_refused: bool,
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.producer = producer
        self.timeout = timeout
        self.streams: dict[int, OpenStream] = {}
        self.buffers: dict[int, MessageBuffer] = {}  # Those of the open streams.
        self.welcome: wire.Welcome | None = None
        self.failure: Problem | None = None
        self.refusal: Problem | None = None  # Why the last attempt to log in again failed.
        self.progress = asyncio.Event()  # Set on connecting, and when messages leave the window.
        self.outgoing = Outgoing(producer, self.progress)
        self._dialler = dialler
        self._on_refused = on_refused
        self._retry_refused = retry_refused
        self._callback_tasks: set[asyncio.Future[object]] = set()
        self._connection: Connection | None = None
        self._requests: dict[int, tuple[asyncio.Future[Document], float]] = {}
        self._managing = 0
        # The last message was refused for lack of the standby, which may since have been promoted.
        self._was_turned_away = False
        self._numbers = itertools.count(1)
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def is_connected(self) -> bool:
        return self._connection is not None

    async def open(self) -> None:
        connection = await self._dialler.dial_first(self._new_connection)
        self._attach(connection)
        self._tasks = [
            asyncio.create_task(self._stay_connected(connection)),
            asyncio.create_task(self._run_timers()),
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
        """Call /api/v1. Only a GET is repeated if its connection is lost."""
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
                self.outgoing.send(wire.Manage(request, method, target, body))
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
        raise self.not_sent()

    def not_sent(self) -> Refused:
        """The error for a request that found no connection in time."""
        message = f"{self._why_unanswered()}. Nothing was changed."
        remedy = (
            self.refusal and self.refusal.remedy
        ) or "Check that the site is up, and try again."
        return Refused(Problem("not-sent", message, remedy))

    async def progressed(self) -> None:
        self.progress.clear()
        await self.progress.wait()

    def _receive(self, frame: wire.NodeFrame) -> None:
        match frame:
            case wire.Receipts():
                self.outgoing.answer(frame.outcomes)
                problem = frame.outcomes[-1].problem if frame.outcomes else None
                self._was_turned_away = problem is not None and problem.code == wire.NO_STANDBY_CODE
            case wire.Done(request=0):
                log.warning("The node dropped direct messages: %s", frame.problem)
            case wire.Done() if frame.request in self._requests:
                self._answer(frame.request, frame.problem or frame.document or {})
            case wire.Done() if frame.request in self.streams:
                self.streams[frame.request]._on_done(frame.problem)
            case wire.Activity() if frame.stream in self.streams:
                self.streams[frame.stream]._enter_epoch(frame.epoch)
            case wire.Rewound() if frame.stream in self.streams:
                self.streams[frame.stream]._on_rewound(frame)

    def _answer(self, request: int, answer: Problem | Document) -> None:
        future, _ = self._requests.pop(request)
        if isinstance(answer, Problem):
            futures.fail(future, error_for(answer))
        else:
            futures.resolve(future, answer)

    def _new_connection(self) -> Connection:
        return Connection(self.buffers, self._receive, self.outgoing.send_soon)

    def _attach(self, connection: Connection) -> None:
        self._connection, self.refusal = connection, None
        self.welcome = connection.welcomed.result()
        self.outgoing.attach(connection, self.welcome.body_bytes_max)
        for stream in self.streams.values():
            self.outgoing.send(stream._opening_frame())

    def _detach(self, cause: str) -> None:
        if self._connection is not None:
            self._connection.drop(cause)
        self._connection = None
        self.outgoing.detach()
        for request in list(self._requests):
            self._answer(request, outcome_unknown(cause))
        for stream in self.streams.values():
            stream._on_disconnect()

    async def _stay_connected(self, connection: Connection) -> None:
        while True:
            connected_at = self.loop.time()
            goodbye = await asyncio.shield(connection.closed)
            if not (goodbye.retry or self._may_log_in_again(goodbye.problem)):
                return self._fail(goodbye.problem, "The node ended the connection")
            log.warning("Lost the connection (%s); reconnecting.", goodbye.problem.message)
            self._detach("The connection was lost before the node answered")
            # Retry at once only if the connection had lasted a while.
            pause = 0.0 if self.loop.time() - connected_at > _BACK_OFF_MAX_S else 0.02
            try:
                connection = await self._reconnect(pause)
            except MeshMQError as error:
                return self._fail(error.problem, "The client could not log in again")
            self._attach(connection)

    def _may_log_in_again(self, problem: Problem) -> bool:
        credential = self._dialler.credential
        if problem.code != "login-failed" or credential.has_expired():
            return False
        return self._retry_refused or callable(credential.source)

    async def _reconnect(self, pause: float) -> Connection:
        """Dial until a node accepts. Raises MeshMQError only if no later attempt could work."""
        logged: Problem | None = None
        while True:
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            try:
                return await self._dialler.dial_each(self._new_connection)
            except MeshMQError as error:
                if error.code == "connection-failed":
                    self.refusal, pause = None, min(pause * 2 + 0.02, _BACK_OFF_MAX_S)
                    continue
                # A function that returns nothing usable may be reading a file as it is rewritten.
                is_local_fault = error.code in (*FUNCTION_FAILED_CODES, "invalid-setting")
                if not (
                    is_local_fault
                    or (self._retry_refused and self._may_log_in_again(error.problem))
                ):
                    raise
                self.refusal, pause = error.problem, min(pause * 2 + 0.05, _REFUSED_PAUSE_S_MAX)
                if error.problem != logged:
                    logged = error.problem
                    log.warning("Could not log in again (%s); still trying.", logged.message)
                if self._on_refused is not None:
                    self.notify(self._on_refused, error)

    def notify(self, callback: Callable[[Value], object], value: Value) -> None:
        """Schedule one of the application's callbacks, which may be plain or async.

        It runs in a loop turn of its own, so an error in it is logged and spares the connection.
        """
        self.loop.call_soon(self._run_callback, callback, value)

    def _run_callback(self, callback: Callable[[Value], object], value: Value) -> None:
        if inspect.isawaitable(result := callback(value)):
            self._callback_tasks.add(task := asyncio.ensure_future(result))
            task.add_done_callback(self._callback_tasks.discard)

    def _why_unanswered(self) -> str:
        if self.refusal is not None:
            return f"The client could not log in again ({self.refusal.message.rstrip('.')})"
        silence = f"No node answered within {self.timeout:g} s"
        if self._connection is not None and (problem := self._connection.quorum_problem):
            return f"{silence} ({problem.message.rstrip('.')})"
        return silence

    async def _run_timers(self) -> None:
        while True:
            await asyncio.sleep(wire.HEARTBEAT_INTERVAL_S)
            now = self.loop.time()
            self.producer.expire(time.monotonic(), self.timeout, self._why_unanswered())
            self.progress.set()
            for request, (_, deadline) in list(self._requests.items()):
                if now >= deadline:
                    cause = f"The node did not answer within {self.timeout:g} s"
                    self._answer(request, outcome_unknown(cause))
            if self._connection is not None and self.welcome is not None:
                self._check_connection(self._connection, self.welcome.heartbeat_timeout_ms / 1000)

    def _check_connection(self, connection: Connection, patience_s: float) -> None:
        connection.beat()
        has_choice = self._dialler.address_count > 1
        if connection.silent_s > (min(patience_s, PATIENCE_S) if has_choice else patience_s):
            connection.drop("the node fell silent")
        elif has_choice and connection.quorumless_s > _QUORUM_PATIENCE_S and self._needs_quorum():
            connection.drop("the node has no quorum")

    def _needs_quorum(self) -> bool:
        if self.producer.awaits_receipts or self._managing or self._was_turned_away:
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


# Returns the client's present session, or raises if the client is not open.
GetSession = Callable[[], Session]
