"""Tries a site's addresses in turn until a node accepts the client's login."""

import asyncio
import itertools
import logging
import random
import ssl
from collections.abc import Callable

from msgspec.structs import replace

from meshmq import tls, wire
from meshmq.addresses import Address
from meshmq.client.connection import Connection
from meshmq.client.credentials import FUNCTION_FAILED_CODES, Credential
from meshmq.errors import ConnectionFailed, InvalidInput, Problem, error_for

log = logging.getLogger("meshmq")

# With other nodes to turn to, there is no reason to wait out the whole heartbeat time-out.
PATIENCE_S = 3.0
_DIAL_TIMEOUT_S = 5.0
_DEFERRED_PAUSE_S_MAX = 2.0


class _LoginDeferred(ConnectionFailed):
    """A node answered, but cannot check the login just now."""


class Dialler:
    def __init__(
        self,
        addresses: tuple[Address, ...],
        hello: wire.Hello,
        credential: Credential,
        trust: tls.Files | ssl.SSLContext | None,
        timeout: float,
    ) -> None:
        self.credential = credential
        self.address_count = len(addresses)
        self._addresses = itertools.cycle(addresses)
        self._hello = hello
        self._trust = trust
        self._context = trust if isinstance(trust, ssl.SSLContext) else None
        self._timeout = timeout

    async def dial_first(self, new_connection: Callable[[], Connection]) -> Connection:
        """Like `dial_each`, but retry a temporary failure of the login, up to the time-out."""
        loop, pause = asyncio.get_running_loop(), 0.05
        deadline, logged = loop.time() + self._timeout, ""
        while True:
            try:
                return await self.dial_each(new_connection)
            except ConnectionFailed as error:
                is_temporary = (
                    isinstance(error, _LoginDeferred) or error.code in FUNCTION_FAILED_CODES
                )
                if not is_temporary or loop.time() + pause >= deadline:
                    raise ConnectionFailed(error.problem) from error.__cause__
                if error.problem.message != logged:
                    log.warning("%s Trying again.", logged := error.problem.message)
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(pause * 2, _DEFERRED_PAUSE_S_MAX)

    async def dial_each(self, new_connection: Callable[[], Connection]) -> Connection:
        """Try every address once. Raises ConnectionFailed, or the node's reason for refusing."""
        reasons, remedy = [], "Check the URL, and that a node is running there (`meshmq serve`)."
        failure = ConnectionFailed
        await self._read_tls_files()
        hello = replace(self._hello, password=await self.credential.fetch(self._timeout))
        for address in itertools.islice(self._addresses, self.address_count):
            connection = new_connection()
            try:
                timeout = _DIAL_TIMEOUT_S if self.address_count == 1 else PATIENCE_S
                await connection.open(address, hello, timeout, self._context)
            except asyncio.CancelledError:
                connection.drop("cancelled")
                raise
            if not connection.closed.done():
                return connection
            goodbye = connection.closed.result()
            if not goodbye.retry:
                raise error_for(goodbye.problem)
            reasons.append(f"{address} ({goodbye.problem.message})")
            if goodbye.problem.code == "tls-failed":
                remedy = "Check the URL's scheme and host, and its ?ca=FILE&cert=FILE&key=FILE."
            elif goodbye.problem.code == "limit-reached":
                remedy = goodbye.problem.remedy or "Close some connections, or use another node."
            elif goodbye.problem.code in wire.PASSING_LOGIN_CODES:
                failure, remedy = _LoginDeferred, "Try again later. The node's log may say more."
        message = f"Could not connect to {', '.join(reasons)}."
        raise failure(Problem("connection-failed", message, remedy))

    async def _read_tls_files(self) -> None:
        """Read the files for each dial, so that a running client picks up a renewed certificate."""
        if isinstance(self._trust, tls.Files):
            try:
                self._context = await asyncio.to_thread(tls.client_context, self._trust)
            except InvalidInput:
                # Otherwise keep the old context: a renewal may be half done.
                if self._context is None:
                    raise
