"""A minimal AMQP 1.0 load generator. A general client in Python would be the bottleneck.

It sends business events as Qpid Proton encodes them. Each publisher has a connection with one
anonymous sender, every message has a topic of its own, and each queue takes one sales organisation.
"""

import asyncio
import contextlib
import random
import re
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple, TypeVar

from benchmarks import site
from benchmarks.results import BenchmarkFailed
from benchmarks.subprocesses import WAIT_S_MAX
from meshmq_node.protocols.amqp import frames, sections
from meshmq_node.protocols.amqp import performatives as amqp
from meshmq_node.protocols.amqp.fields import Composite
from meshmq_node.tools.local import LocalNode

PUBLISHERS = 100
QUEUES = 10
WINDOW = 1000  # The publishers share it evenly.
BODY_BYTES = 200, 1200

_ACTIONS = "Created", "Updated", "Blocked", "Released"
_KINDS = 4099  # How many pairs of a topic's start and a size are drawn before the clock starts.
_MARK_BYTES = 8  # A body ends with its message's number in six bytes, and its publisher's in two.
_READ_BYTES = 2**20
_WINDOW_MAX = 2**31 - 1
_FRAME_HEAD_BYTES = len(frames.HEARTBEAT)
_TRANSFER = b"\x00\x53\x14"
_DURABLE = b"\x00\x53\x70\xc0\x02\x01\x41"
_ID = rb"(?:[\x40\x43]|\x52(.)|\x70(....))"
_ACCEPTED = re.compile(
    rb"\x00\x53\x15\xc0.\x05\x41%b%b\x41\x00\x53\x24\x45" % (_ID, _ID), re.DOTALL
)

Expected = TypeVar("Expected", bound=Composite)


def _whole_frames(data: bytes) -> tuple[list[bytes], bytes]:
    """Return the whole frames, except heartbeats, and the bytes after them."""
    at, found, size = 0, [], len(data)
    while at + 4 <= size and (end := at + int.from_bytes(data[at : at + 4])) <= size:
        if end - at > _FRAME_HEAD_BYTES:
            found.append(data[at:end])
        at = end
    return found, data[at:]


class _Link:
    """A connection with one session and one link."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.transport = writer.transport
        self.write = writer.transport.write
        self.unread = b""
        self._reader = reader

    async def read(self) -> list[bytes]:
        if not (more := await self._reader.read(_READ_BYTES)):
            raise BenchmarkFailed("The node closed an AMQP connection.")
        found, self.unread = _whole_frames(self.unread + more)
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
    return len(_accepted_by(frame))


def _accepted_by(frame: bytes) -> range:
    """Return the ids of the deliveries that a frame accepts. Any other outcome is a failure."""
    if found := _ACCEPTED.fullmatch(frame, _FRAME_HEAD_BYTES):
        first = int.from_bytes(found[1] or found[2] or b"")
        return range(first, (int.from_bytes(found[3] or found[4] or b"") or first) + 1)
    if not isinstance(body := _decode(frame), amqp.Disposition):
        return range(0)
    if body.state != amqp.Accepted():
        raise BenchmarkFailed(f"Message {body.first:,} got {body.state}.")
    return range(body.first, (body.last or body.first) + 1)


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


def bare_message(order: bytes, address: bytes, data_section: bytes) -> bytes:
    """Encode what a consumer must get unchanged: a message-id, a `to` and a body."""
    fields = b"\x03\xa1%c%b\x40\xa1%c%b" % (len(order), order, len(address), address)
    return b"\x00\x53\x73\xc0%c%b%b" % (len(fields), fields, data_section)


def transfer(number: int, bare: bytes) -> bytes:
    """Frame a durable, unsettled message. Its delivery id is `number`, and so is its tag."""
    if number > 255:
        delivery_id = b"\x70" + number.to_bytes(4)
    elif number:
        delivery_id = b"\x52%c" % number
    else:
        delivery_id = b"\x43"
    tag = b"%d" % number
    fields = b"\x04\x43%b\xa0%c%b\x43" % (delivery_id, len(tag), tag)
    rest = b"\x02\x00\x00\x00\x00\x53\x14\xc0%c%b%b%b" % (len(fields), fields, _DURABLE, bare)
    return (4 + len(rest)).to_bytes(4) + rest


class _Kind(NamedTuple):
    queue: int
    address: bytes  # It lacks the order's number.
    data_section: bytes  # It lacks the mark.


def _kinds(run: str) -> list[_Kind]:
    draw, kinds = random.Random(0), []
    for _ in range(_KINDS):
        queue, action, channel = draw.randrange(QUEUES), draw.choice(_ACTIONS), draw.randint(10, 17)
        address = f"topic://{run}/Sales/SalesOrder/{action}/v1/org{queue}/{channel}/"
        section = sections.encode(sections.DATA, draw.randbytes(draw.randint(*BODY_BYTES)))
        kinds.append(_Kind(queue, address.encode(), section[:-_MARK_BYTES]))
    return kinds


class _Listener(asyncio.BufferedProtocol):
    """Takes over a link's socket, since waking a task for each read costs more than a message."""

    _buffer = memoryview(bytearray(_READ_BYTES))

    def __init__(
        self, link: _Link, take: Callable[[list[bytes]], None], ended: asyncio.Future[None]
    ) -> None:
        self._link, self._take, self._ended = link, take, ended

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        found, self._link.unread = _whole_frames(self._link.unread + self._buffer[:nbytes])
        self._take(found)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._ended.done():
            self._ended.set_exception(exc or BenchmarkFailed("The node closed an AMQP connection."))


class _Publisher:
    """Keeps its share of the window in flight, each message until it is accepted and delivered."""

    def __init__(self, index: int, link: _Link, credit: int, kinds: Iterator[_Kind]) -> None:
        self.link = link
        self.sent = self.accepted = self.delivered = 0
        self.undelivered: list[deque[bytes]] = [deque() for _ in range(QUEUES)]
        self._index = index
        self._limit = credit
        self._kinds = kinds

    def fill(self) -> None:
        index, number, burst = self._index, self.sent, []
        end = min(min(self.accepted, self.delivered) + WINDOW // PUBLISHERS, self._limit)
        for queue, address, section in islice(self._kinds, end - number):
            order = b"%d-%d" % (index, number)
            mark = (number << 16 | index).to_bytes(_MARK_BYTES)
            bare = bare_message(order, address + order, section + mark)
            self.undelivered[queue].append(bare)
            burst.append(transfer(number, bare))
            number += 1
        if burst:
            self.sent = number
            self.link.write(b"".join(burst))

    def take(self, frame: bytes) -> None:
        if accepted := _accepted_by(frame):
            if accepted.start != self.accepted or accepted.stop > self.sent:
                raise BenchmarkFailed(f"Outcome {self.accepted:,} was due, not {accepted}.")
            self.accepted = accepted.stop
        elif isinstance(body := _decode(frame), amqp.Flow) and body.link_credit is not None:
            self._limit = (body.delivery_count or 0) + body.link_credit


class _Workload:
    """Checks each delivery for loss, repetition, its publisher's order, its address and body."""

    def __init__(self, publishers: list[_Publisher], receivers: list[_Link], seconds: int) -> None:
        self._publishers, self._receivers = publishers, receivers
        self._delivered = [0] * len(receivers)
        self._ready = set(publishers)  # Those that may have room to send.
        self._loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[None] = self._loop.create_future()
        self._stop_at = time.monotonic() + seconds

    async def run(self) -> None:
        takers = [(each.link, partial(self._take_outcomes, each)) for each in self._publishers]
        takers += [
            (link, partial(self._take_deliveries, queue))
            for queue, link in enumerate(self._receivers)
        ]
        with contextlib.ExitStack() as stack:
            for link, take in takers:
                stack.callback(link.transport.set_protocol, link.transport.get_protocol())
                link.transport.set_protocol(_Listener(link, take, self._ended))
            self._fill()
            await self._ended

    def _fill(self) -> None:
        ready, self._ready = self._ready, set()
        if self._ended.done():
            return
        if time.monotonic() < self._stop_at:
            for publisher in ready:
                publisher.fill()
        elif all(each.sent == each.accepted == each.delivered for each in self._publishers):
            self._ended.set_result(None)

    def _fill_soon(self) -> None:
        """Fill once, after all the sockets that are readable now have been read."""
        if not self._ready:
            self._loop.call_soon(self._fill)

    def _take_outcomes(self, publisher: _Publisher, found: list[bytes]) -> None:
        self._fill_soon()
        self._ready.add(publisher)
        for frame in found:
            publisher.take(frame)

    def _take_deliveries(self, queue: int, found: list[bytes]) -> None:
        """Check and accept deliveries. The node numbers them from 0, so they need no decoding."""
        self._fill_soon()
        first = end = self._delivered[queue]
        for frame in found:
            if not frame.startswith(_TRANSFER, _FRAME_HEAD_BYTES):
                _decode(frame)
                continue
            publisher = self._publishers[(frame[-2] << 8 | frame[-1]) % PUBLISHERS]
            due = publisher.undelivered[queue]
            if not due or not frame.endswith(due.popleft()):
                raise BenchmarkFailed(f"Queue {queue} sent a message that was not due: {frame!r}.")
            publisher.delivered += 1
            self._ready.add(publisher)
            end += 1
        if end > first:
            self._delivered[queue] = end
            accept = amqp.Disposition(amqp.RECEIVER, first, end - 1, True, amqp.Accepted())
            self._receivers[queue].write(frames.encode(accept))


@contextlib.asynccontextmanager
async def _receiving(node: LocalNode, run: str, queue: int) -> AsyncIterator[_Link]:
    """Make one organisation's queue and consume it. On leaving, check that it is empty."""
    name, pattern = f"{run}-org{queue}", f"{run}/Sales/SalesOrder/*/v1/org{queue}/>"
    await site.ask(node, "PUT", f"queues/{name}", {"subscriptions": [pattern], "max_bytes": None})
    source = amqp.Source(f"queue://{name}")
    async with attached(node, amqp.Attach("in", 0, amqp.RECEIVER, source=source)) as link:
        await link.expect(amqp.Attach)
        windows = {"incoming_window": _WINDOW_MAX, "outgoing_window": _WINDOW_MAX}
        ids = {"next_incoming_id": 0, "next_outgoing_id": 0}
        grant = {"handle": 0, "delivery_count": 0, "link_credit": _WINDOW_MAX}
        fields: dict[str, Any] = windows | ids | grant
        link.write(frames.encode(amqp.Flow(**fields)))
        yield link
    if depth := (await site.ask(node, "GET", f"queues/{name}"))["depth"]:
        raise BenchmarkFailed(f"Queue {queue} still has {depth:,} messages.")
    await site.ask(node, "DELETE", f"queues/{name}")


async def rate(publish_on: LocalNode, consume_on: LocalNode, seconds: int) -> float:
    """Return the messages a second through queues that are made for this run.

    The time runs until the last outcome is committed.
    """
    run = f"r{secrets.token_hex(4)}"
    kinds = cycle(_kinds(run))
    sending = amqp.Attach("out", 0, amqp.SENDER, target=amqp.Target(), initial_delivery_count=0)
    async with asyncio.timeout(seconds + WAIT_S_MAX), contextlib.AsyncExitStack() as stack:
        enter, publishers = stack.enter_async_context, []
        receivers = [await enter(_receiving(consume_on, run, each)) for each in range(QUEUES)]
        for index in range(PUBLISHERS):
            link = await enter(attached(publish_on, sending))
            credit = (await link.expect(amqp.Flow)).link_credit or 0
            publishers.append(_Publisher(index, link, credit, kinds))
        started_at = time.monotonic()
        await _Workload(publishers, receivers, seconds).run()
        for link in receivers:
            link.write(frames.encode(amqp.Close()))
        for link in receivers:
            await link.expect(amqp.Close)
        return sum(each.sent for each in publishers) / (time.monotonic() - started_at)
