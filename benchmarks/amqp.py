"""A minimal AMQP 1.0 load generator. A general client in Python would be the bottleneck."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import TypeVar

from benchmarks import site, traffic
from benchmarks.results import BenchmarkFailed
from benchmarks.subprocesses import WAIT_S_MAX
from meshmq_node.protocols.amqp import frames, sections
from meshmq_node.protocols.amqp import performatives as amqp
from meshmq_node.protocols.amqp.composites import Composite
from meshmq_node.tools.local import LocalNode

_WINDOW_MAX = 2**31 - 1
_TRANSFER = b"\x00\x53\x14"
_DATA = sections.encode(sections.DATA, traffic.body(0))[: -traffic.BODY_BYTES]

Expected = TypeVar("Expected", bound=Composite)


class _Link:
    """A connection with one session and one link."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.write = writer.write
        self._reader = reader
        self._unread = b""

    async def read(self) -> list[bytes]:
        """Return the whole frames that have come, except heartbeats."""
        if not (more := await self._reader.read(2**20)):
            raise BenchmarkFailed("The node closed an AMQP connection.")
        data, at, found = self._unread + more, 0, []
        while at + 4 <= len(data) and (end := at + int.from_bytes(data[at : at + 4])) <= len(data):
            if end - at > len(frames.HEARTBEAT):
                found.append(data[at:end])
            at = end
        self._unread = data[at:]
        return found

    async def expect(self, kind: type[Expected]) -> Expected:
        while True:
            for frame in await self.read():
                if isinstance(body := _decode(frame), kind):
                    return body


def _decode(frame: bytes) -> Composite | None:
    reader = frames.Reader()
    reader.feed(frame)
    body = decoded.body if (decoded := reader.take()) else None
    if isinstance(body, amqp.Detach | amqp.End | amqp.Close) and body.error:
        raise BenchmarkFailed(f"The node sent {body}.")
    return body


def count_accepted(frame: bytes) -> int:
    return _accepted_by(body) if isinstance(body := _decode(frame), amqp.Disposition) else 0


def _accepted_by(disposition: amqp.Disposition) -> int:
    if disposition.state != amqp.Accepted():
        raise BenchmarkFailed(f"Message {disposition.first:,} got {disposition.state}.")
    return (disposition.last or disposition.first) - disposition.first + 1


@contextlib.asynccontextmanager
async def attached(node: LocalNode, attach: amqp.Attach) -> AsyncIterator[_Link]:
    reader, writer = await asyncio.open_connection(node.host, node.amqp_port)
    with contextlib.closing(writer):
        begin = amqp.Begin(
            next_outgoing_id=0, incoming_window=_WINDOW_MAX, outgoing_window=_WINDOW_MAX
        )
        writer.write(frames.AMQP_HEADER)
        writer.writelines(map(frames.encode, (amqp.Open(attach.name), begin, attach)))
        await reader.readexactly(len(frames.AMQP_HEADER))
        yield _Link(reader, writer)


class _Workload:
    """Keeps a window of messages in flight, each until it has been both accepted and delivered."""

    def __init__(self, sender: _Link, receiver: _Link, credit: int, seconds: int) -> None:
        self.sent = self._accepted = self._delivered = 0
        self._sender, self._receiver = sender, receiver
        self._limit = credit
        self._stop_at = time.monotonic() + seconds
        self.ended = asyncio.Event()

    def fill(self) -> None:
        done = min(self._accepted, self._delivered)
        if time.monotonic() >= self._stop_at:
            if done == self.sent:
                self.ended.set()
            return
        numbers = range(self.sent, min(done + traffic.WINDOW, self._limit))
        size = len(_DATA) + traffic.BODY_BYTES
        self._sender.write(
            b"".join(
                frames.transfer_head(0, 0, number, False, False, size)
                + _DATA
                + traffic.body(number)
                for number in numbers
            )
        )
        self.sent += len(numbers)

    async def take_outcomes(self) -> None:
        while True:
            for body in map(_decode, await self._sender.read()):
                if isinstance(body, amqp.Disposition):
                    self._accepted += _accepted_by(body)
                elif isinstance(body, amqp.Flow) and body.link_credit is not None:
                    self._limit = (body.delivery_count or 0) + body.link_credit
            self.fill()

    async def take_deliveries(self) -> None:
        """Check and accept deliveries. The node numbers them from 0, so they need no decoding."""
        while True:
            first = self._delivered
            for frame in await self._receiver.read():
                if not frame.startswith(_TRANSFER, len(frames.HEARTBEAT)):
                    _decode(frame)
                elif frame.endswith(_DATA + traffic.body(self._delivered)):
                    self._delivered += 1
                else:
                    raise BenchmarkFailed(f"Message {self._delivered:,} was due, not {frame!r}.")
            if self._delivered > first:
                last = self._delivered - 1
                accept = amqp.Disposition(amqp.RECEIVER, first, last, True, amqp.Accepted())
                self._receiver.write(frames.encode(accept))
            self.fill()


async def rate(publish_on: LocalNode, consume_on: LocalNode, seconds: int) -> float:
    """Return the messages a second through the queue of `site.three_nodes`.

    The time runs until the last outcome is committed.
    """
    target, source = amqp.Target(f"topic://{site.TOPIC}"), amqp.Source(f"queue://{site.QUEUE}")
    sending = amqp.Attach("out", 0, amqp.SENDER, target=target, initial_delivery_count=0)
    async with (
        asyncio.timeout(seconds + WAIT_S_MAX),
        attached(publish_on, sending) as sender,
        attached(consume_on, amqp.Attach("in", 0, amqp.RECEIVER, source=source)) as receiver,
    ):
        credit = (await sender.expect(amqp.Flow)).link_credit or 0
        await receiver.expect(amqp.Attach)
        windows = {
            "incoming_window": _WINDOW_MAX,
            "outgoing_window": _WINDOW_MAX,
            "next_outgoing_id": 0,
        }
        grant = {
            "next_incoming_id": 0,
            "handle": 0,
            "delivery_count": 0,
            "link_credit": _WINDOW_MAX,
        }
        receiver.write(frames.encode(amqp.Flow(drain=False, echo=False, **windows, **grant)))
        started_at, workload = time.monotonic(), _Workload(sender, receiver, credit, seconds)
        workload.fill()
        await traffic.until_first(
            workload.ended.wait(), workload.take_outcomes(), workload.take_deliveries()
        )
        receiver.write(frames.encode(amqp.Close()))
        await receiver.expect(amqp.Close)
        return workload.sent / (time.monotonic() - started_at)
