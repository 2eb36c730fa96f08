"""The set of a node's client connections, which admits, ticks, flushes and resumes them."""

import asyncio
from collections.abc import Callable
from typing import cast

from meshmq.errors import Problem
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.transport.connection import Connection
from meshmq_node.transport.protocol_handler import TICK_S, ClientSocket, ProtocolHandler
from meshmq_node.transport.scheduler import LOOP_BUDGET_S
from meshmq_node.transport.throttles import NO_FILES, Throttles

CONNECTIONS_MAX = 50_000

STOPPING = Problem("node-stopping", "The node is stopping.", "Connect to another node.")
TOO_MANY = Problem("limit-reached", f"The node has {CONNECTIONS_MAX:,} connections already.")


HandlerFactory = Callable[[ClientSocket], ProtocolHandler]


class Sockets:
    """All the connections of a node's clients."""

    def __init__(self, gateway: Gateway, throttles: Throttles) -> None:
        self.gateway = gateway
        self.throttles = throttles
        self.connections: dict[Connection, None] = {}
        self.unflushed: list[Connection] = []
        self.paused: dict[Connection, None] = {}  # The one that has waited longest comes first.
        self.is_closed = False
        self._ticker = asyncio.create_task(self._tick())

    def acceptor(self, create_handler: HandlerFactory) -> Callable[[], asyncio.Protocol]:
        """Return a factory of connections, to be wrapped by `Throttles.acceptor`."""
        return lambda: cast(asyncio.Protocol, Connection(self, create_handler))

    def add(self, connection: Connection, *, is_spare: bool) -> Problem | None:
        """Record a new connection, and return why its client must be turned away, if it must."""
        self.connections[connection] = None
        if self.is_closed or is_spare:
            return STOPPING if self.is_closed else NO_FILES
        if len(self.connections) > CONNECTIONS_MAX:
            self.gateway.shed["connections"] += 1
            return TOO_MANY
        return None

    def flush(self) -> None:
        """Call this after each step of the core, so a client's output from it shares one write."""
        self.throttles.writes.serve()
        while self.unflushed:
            unflushed, self.unflushed = self.unflushed, []
            for connection in unflushed:
                connection.schedule_flush()

    def resume(self) -> None:
        """Call this after each step of the core, to restart paused clients that now have room."""
        for connection in [each for each in self.paused if each.may_resume()]:
            connection.defer()

    def close(self) -> None:
        self.is_closed = True
        self._ticker.cancel()
        for connection in list(self.connections):
            if not connection.handler.is_over:
                connection.handler.end(STOPPING, retry=True)

    async def _tick(self) -> None:
        timer = self.throttles.reads.timer
        while True:
            await asyncio.sleep(TICK_S)
            started_at = timer()
            for connection in list(self.connections):
                connection.tick()
                if timer() - started_at > LOOP_BUDGET_S:
                    await asyncio.sleep(0)
                    started_at = timer()
