"""A minimal AMQP 0-9-1 client, which counts methods and can leave a message unfinished."""

import asyncio
import struct
from collections import Counter
from typing import Self

from pamqp import frame
from pamqp.base import Frame
from pamqp.body import ContentBody
from pamqp.commands import Basic, Channel, Connection
from pamqp.common import FieldTable
from pamqp.header import ContentHeader, ProtocolHeader

from benchmarks.overload import clients
from benchmarks.results import BenchmarkFailed
from meshmq_node.tools.local import LocalNode

PIECE_BYTES = 2**16

_FRAME_HEAD = struct.Struct("!BHI")
_METHOD_FRAME = 1
_FAULTS = Connection.Close.index, Channel.Close.index, Basic.Nack.index


class Refused(BenchmarkFailed):
    """The node closed a channel or the connection, or refused a message."""


def announce(
    exchange: str, key: str, size: int, channel: int = 1, headers: FieldTable | None = None
) -> bytes:
    """Return the frames of a message that come before its body."""
    method = Basic.Publish(exchange=exchange, routing_key=key)
    header = ContentHeader(0, size, Basic.Properties(delivery_mode=2, headers=headers))
    return frame.marshal(method, channel) + frame.marshal(header, channel)


def pieces(body: bytes, channel: int = 1) -> bytes:
    starts = range(0, len(body), PIECE_BYTES)
    return b"".join(
        frame.marshal(ContentBody(body[at : at + PIECE_BYTES]), channel) for at in starts
    )


def publish(
    exchange: str, key: str, body: bytes, channel: int = 1, headers: FieldTable | None = None
) -> bytes:
    return announce(exchange, key, len(body), channel, headers) + pieces(body, channel)


class Amqp091(clients.CountingClient):
    """Counts methods by their `index`, and confirms by the message. It never acknowledges."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        super().__init__(reader, writer)
        self.channel_max = 0
        self._confirmed: Counter[int] = Counter()  # By channel.

    @classmethod
    async def connect(cls, node: LocalNode) -> Self:
        """Log in, and open channel 1."""
        client = cls(*await clients.dial(node, node.amqp_port))
        client.writer.write(ProtocolHeader().marshal())
        await client.until(Connection.Start.index, 1)
        client.send(Connection.StartOk(response="\0guest\0guest"), 0)
        await client.until(Connection.Tune.index, 1)
        client.send(Connection.TuneOk(client.channel_max, 2 * PIECE_BYTES, 0), 0)
        await client.call(Connection.Open(), channel=0)
        await client.call(Channel.Open())
        return client

    def send(self, method: Frame, channel: int = 1) -> None:
        self.writer.write(frame.marshal(method, channel))

    async def call(self, *methods: Frame, channel: int = 1) -> None:
        """Send all the methods at once, and wait for the reply to the last."""
        last = methods[-1].index
        # The index of each reply that is awaited here follows that of its request.
        wanted = self.counts[last + 1] + sum(each.index == last for each in methods)
        self.writer.write(b"".join(frame.marshal(each, channel) for each in methods))
        await self.until(last + 1, wanted)

    def _take(self, data: bytearray) -> int:
        start = 0
        while start + _FRAME_HEAD.size <= len(data):
            kind, channel, size = _FRAME_HEAD.unpack_from(data, start)
            at = start + _FRAME_HEAD.size
            if (end := at + size + 1) > len(data):
                break
            if kind == _METHOD_FRAME:
                self._count(int.from_bytes(data[at : at + 4]), channel, bytes(data[start:end]))
            start = end
        return start

    def _count(self, index: int, channel: int, encoded: bytes) -> None:
        count = 1
        if index in (*_FAULTS, Basic.Ack.index, Connection.Tune.index):
            match method := frame.unmarshal(encoded)[2]:
                case Connection.Tune():
                    self.channel_max = method.channel_max
                case Basic.Ack():
                    if method.multiple:
                        count = method.delivery_tag - self._confirmed[channel]
                    self._confirmed[channel] += count
                case Connection.Close() | Channel.Close():
                    raise Refused(f"The node answered: {method.reply_text}")
                case _:
                    raise Refused("The node refused a message.")
        self.counts[index] += count
