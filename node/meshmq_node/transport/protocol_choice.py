"""Lets protocols share a port, by choosing a connection's handler from its first bytes."""

from collections.abc import Callable, Mapping

from meshmq.errors import Problem
from meshmq_node.cluster.admission import SITE, ClientKey
from meshmq_node.transport.protocol_handler import (
    LOGIN_S_MAX,
    TICK_S,
    ClientSocket,
    ProtocolHandler,
)

_Create = Callable[[ClientSocket], ProtocolHandler]


class ProtocolChoice:
    """A `ProtocolHandler` that stands in for the one that it has chosen, or has yet to choose."""

    def __init__(
        self, by_header: Mapping[bytes, _Create], otherwise: _Create, socket: ClientSocket
    ) -> None:
        """`otherwise` also gets a client that stays silent, or is turned away before it speaks."""
        self._by_header = by_header
        self._otherwise = otherwise
        self._socket = socket
        self._chosen: ProtocolHandler | None = None
        self._start = b""
        self._ticks = 0
        self._has_left = False

    @property
    def is_over(self) -> bool:
        return self._has_left if self._chosen is None else self._chosen.is_over

    @property
    def client(self) -> ClientKey:
        return SITE if self._chosen is None else self._chosen.client

    @property
    def input_bytes(self) -> tuple[int, int]:
        return (0, 0) if self._chosen is None else self._chosen.input_bytes

    def receive(self, data: bytes) -> None:
        if self._chosen is not None:
            self._chosen.receive(data)
            return
        start = self._start = self._start + data
        if known := next(filter(start.startswith, self._by_header), None):
            self._choose(self._by_header[known])
        elif not any(header.startswith(start) for header in self._by_header):
            self._choose(self._otherwise)

    def resume(self) -> None:
        if self._chosen is not None:
            self._chosen.resume()

    def tick(self, *, is_reading: bool) -> None:
        if self._chosen is not None:
            self._chosen.tick(is_reading=is_reading)
            return
        self._ticks += 1
        if self._ticks * TICK_S > LOGIN_S_MAX:
            self._choose(self._otherwise)

    def end(self, problem: Problem, *, retry: bool) -> None:
        (self._chosen or self._choose(self._otherwise)).end(problem, retry=retry)

    def disconnected(self) -> None:
        self._has_left = True
        if self._chosen is not None:
            self._chosen.disconnected()

    def _choose(self, create: _Create) -> ProtocolHandler:
        handler = self._chosen = create(self._socket)
        start, self._start = self._start, b""
        for _ in range(self._ticks):  # The time to log in runs from when the client connected.
            if not handler.is_over:
                handler.tick(is_reading=True)
        if start and not handler.is_over:
            handler.receive(start)
        return handler
