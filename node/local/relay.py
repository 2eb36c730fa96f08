"""A TCP relay that can be cut, which stands for the network between two sites."""

import asyncio
import socket

from meshmq.addresses import Address
from node.local.ports import family_of

_CHUNK_BYTES = 256 * 1024
_CONNECTIONS_MAX = 256
_DIAL_S_MAX = 5.0


class Relay:
    """Listens from the moment it is made, which must be inside a running event loop."""

    def __init__(self, address: Address, target: Address) -> None:
        self.address = address
        self.target = target
        self.is_cut = False
        self.bytes_carried = 0
        self._connections: set[asyncio.Task[None]] = set()
        self._socket = socket.create_server(address, family=family_of(address.host))
        self._opening = asyncio.create_task(asyncio.start_server(self._accept, sock=self._socket))

    def cut(self) -> None:
        """Drop every connection, and each new one until `heal`."""
        self.is_cut = True
        for connection in self._connections:
            connection.cancel()

    def heal(self) -> None:
        self.is_cut = False

    async def close(self) -> None:
        self.cut()
        (await self._opening).close()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self.is_cut or len(self._connections) >= _CONNECTIONS_MAX:
            writer.transport.abort()
            return
        connection = asyncio.create_task(self._carry(reader, writer))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)
        connection.add_done_callback(lambda _: writer.transport.abort())

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            async with asyncio.timeout(_DIAL_S_MAX):
                far_reader, far_writer = await asyncio.open_connection(*self.target)
        except OSError:
            return
        try:
            await asyncio.gather(self._pump(reader, far_writer), self._pump(far_reader, writer))
        finally:
            far_writer.transport.abort()

    async def _pump(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while chunk := await reader.read(_CHUNK_BYTES):
                self.bytes_carried += len(chunk)
                writer.write(chunk)
                await writer.drain()
        except OSError:
            writer.transport.abort()
        else:
            writer.close()  # This also ends the pump that runs the other way.
