"""An AMQP client that does only what a test tells it, but for heartbeats."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import aiohttp

from meshmq_node.protocols.amqp import composites, frames, sections, values
from meshmq_node.protocols.amqp import performatives as amqp
from meshmq_node.protocols.amqp.value_types import Described, Map, Symbol
from meshmq_node.tools.local import LocalNode
from tests.support.waiting import DEADLINE_S

WIDE = 2**31 - 1


def begin(window=WIDE):
    return amqp.Begin(next_outgoing_id=0, incoming_window=window, outgoing_window=WIDE)


def flow(seen, window, handle=None, count=None, credit=None, drain=False, echo=False):
    session = {"next_incoming_id": seen, "incoming_window": window, "next_outgoing_id": 0}
    link = {"handle": handle, "delivery_count": count, "link_credit": credit, "drain": drain}
    return amqp.Flow(outgoing_window=WIDE, echo=echo, **session, **link)


def selector(text):
    described = Described(Symbol("apache.org:selector-filter:string"), text)
    return Map([(Symbol("selector"), described)])


def message(body=b"", *, properties=None, durable=False, **fields):
    pieces = list(map(composites.encode, (sections.Header(durable), sections.Properties(**fields))))
    if properties:
        pieces.append(sections.encode(sections.APPLICATION_PROPERTIES, Map(properties.items())))
    return b"".join([*pieces, sections.encode(sections.DATA, body)])


def request(body):
    """The message that asks a coordinator to declare or to discharge."""
    return values.encode_descriptor(sections.VALUE) + composites.encode(body)


class Delivery(NamedTuple):
    id: int
    handle: int
    is_settled: bool
    payload: bytes

    @property
    def sections(self):
        return sections.split(self.payload)

    @property
    def body(self):
        return b"".join(self.payload[start:end] for start, end in self.sections.body)


def bodies(deliveries):
    return [each.body for each in deliveries]


def cause(carrier):
    """The condition and the stable code of the error in a close, a detach or a rejection."""
    return carrier.error.condition.removeprefix("amqp:"), carrier.error.info.get("code")


class Client:
    def __init__(self, write, read):
        self.write, self.read = write, read
        self.inbox: list[Any] = []  # Whole deliveries, and the bodies of other frames.
        self.transfers = 0  # Counts transfer frames, not deliveries.
        self.heartbeats = 0
        self.window = WIDE
        self._reader = frames.Reader()
        self._counts: dict[int, int] = {}
        self._partial = b""
        self._handles, self._ids = itertools.count(), itertools.count()

    def send(self, body, payload=b"", channel=0, type=frames.AMQP):
        self.write(frames.encode(body, channel, type, payload))

    async def header(self) -> bytes:
        while (header := self._reader.take_header()) is None:
            await self._fill()
        return header

    async def _fill(self):
        async with asyncio.timeout(DEADLINE_S):
            data = await self.read()
        assert data, f"the node hung up after {self.inbox}"
        self._reader.feed(data)

    async def read_frame(self):
        while (frame := self._reader.take()) is None:
            await self._fill()
        body = frame.body
        if body is None:
            self.heartbeats += 1
        elif isinstance(body, amqp.Transfer):
            self.transfers += 1
            self._partial += frame.payload
            if not body.more:
                self.inbox.append(
                    Delivery(body.delivery_id, body.handle, body.settled, self._partial)
                )
                self._counts[body.handle] += 1
                self._partial = b""
        else:
            if isinstance(body, amqp.Flow) and body.handle in self._counts:
                self._counts[body.handle] = body.delivery_count
            self.inbox.append(body)

    async def expect(self, kind, **fields) -> Any:
        """Return the first of this kind that has these fields. The rest stay in the inbox."""
        at = 0
        async with asyncio.timeout(DEADLINE_S):
            while True:
                while at == len(self.inbox):
                    await self.read_frame()
                each = self.inbox[at]
                if isinstance(each, kind) and all(getattr(each, k) == fields[k] for k in fields):
                    return self.inbox.pop(at)
                assert not isinstance(each, amqp.Close), each
                at += 1

    async def sasl(self, mechanism="PLAIN", response=b"") -> int:
        self.write(frames.SASL_HEADER)
        assert await self.header() == frames.SASL_HEADER
        self.send(amqp.SaslInit(mechanism, response), type=frames.SASL)
        return (await self.expect(amqp.SaslOutcome)).code

    async def open(self, container="raw", window=WIDE, **fields):
        self.window = window
        self.write(frames.AMQP_HEADER)
        self.send(amqp.Open(container, **fields))
        self.send(begin(window))
        assert await self.header() == frames.AMQP_HEADER
        return await self.expect(amqp.Open)

    async def attach(self, role, name=None, **fields) -> amqp.Attach:
        handle = next(self._handles)
        if role == amqp.RECEIVER:
            self._counts[handle] = 0
        self.send(amqp.Attach(name or f"link{handle}", handle, role, **fields))
        return await self.expect(amqp.Attach, handle=handle)

    async def sender(self, address=None, **fields) -> int:
        target = amqp.Target(address, **fields)
        answer = await self.attach(amqp.SENDER, target=target, initial_delivery_count=0)
        assert answer.target is not None, await self.expect(amqp.Detach)
        await self.expect(amqp.Flow, handle=answer.handle)
        return answer.handle

    async def receiver(self, address=None, credit=0, name=None, mode=amqp.MIXED, **fields) -> int:
        source = amqp.Source(address, **fields)
        answer = await self.attach(amqp.RECEIVER, name, source=source, snd_settle_mode=mode)
        assert answer.source is not None, await self.expect(amqp.Detach)
        if credit:
            self.credit(answer.handle, credit)
        return answer.handle

    async def refusal(self, role, **fields) -> amqp.Detach:
        answer = await self.attach(role, **fields)
        assert answer.source is answer.target is None
        detach = await self.expect(amqp.Detach, handle=answer.handle)
        self.send(amqp.Detach(answer.handle, True))
        return detach

    async def detach(self, handle, closed=True) -> amqp.Detach:
        self.send(amqp.Detach(handle, closed))
        return await self.expect(amqp.Detach, handle=handle)

    def transfer(self, handle, payload, *, settled=False, piece_bytes=60_000, state=None) -> int:
        number = next(self._ids)
        for at in range(0, len(payload), piece_bytes):
            more = at + piece_bytes < len(payload)
            first = amqp.Transfer(handle, number, b"tag", 0, settled, more, state=state)
            body = amqp.Transfer(handle, more=more) if at else first
            self.send(body, payload[at : at + piece_bytes])
        return number

    async def publish(self, handle, *payloads, **options) -> list[Any]:
        """Return each message's outcome."""
        outcomes = dict.fromkeys(self.transfer(handle, each, **options) for each in payloads)
        left = len(outcomes)
        while left:
            answer = await self.expect(amqp.Disposition, role=amqp.RECEIVER, settled=True)
            for number in range(answer.first, (answer.last or answer.first) + 1):
                assert outcomes[number] is None
                outcomes[number], left = answer.state, left - 1
        return list(outcomes.values())

    async def store(self, address, *contents):
        outcomes = await self.publish(await self.sender(address), *map(message, contents))
        assert outcomes == [amqp.Accepted()] * len(contents)

    async def coordinator(self) -> int:
        answer = await self.attach(amqp.SENDER, target=amqp.Coordinator(), initial_delivery_count=0)
        await self.expect(amqp.Flow, handle=answer.handle)
        return answer.handle

    async def ask(self, coordinator, body) -> Any:
        """Return the outcome of a declare or a discharge."""
        number = self.transfer(coordinator, request(body))
        return (await self.expect(amqp.Disposition, role=amqp.RECEIVER, first=number)).state

    def credit(self, handle, count, **options):
        self.send(flow(self.transfers, self.window, handle, self._counts[handle], count, **options))

    async def take(self, count, **fields) -> list[Delivery]:
        return [await self.expect(Delivery, **fields) for _ in range(count)]

    async def drain(self, handle, count=1000) -> list[Delivery]:
        """Return all that the link has been sent, once the node says that there is no more."""
        self.credit(handle, count, drain=True)
        await self.expect(amqp.Flow, handle=handle, link_credit=0, drain=True)
        count = sum(isinstance(each, Delivery) and each.handle == handle for each in self.inbox)
        return await self.take(count, handle=handle)

    def settle(self, deliveries, state=None, *, settled=True):
        for each in deliveries:
            self.send(amqp.Disposition(amqp.RECEIVER, each.id, None, settled, state))

    async def close(self) -> amqp.Close:
        self.send(amqp.Close())
        return await self.expect(amqp.Close)


@contextlib.asynccontextmanager
async def dialled(node: LocalNode) -> AsyncIterator[Client]:
    reader, writer = await asyncio.open_connection(node.host, node.amqp_port)
    try:
        yield Client(writer.write, lambda: reader.read(2**20))
    finally:
        writer.transport.abort()


@contextlib.asynccontextmanager
async def dialled_over_websocket(node: LocalNode, path: str) -> AsyncIterator[Client]:
    unsent: list[bytes] = []

    async def read() -> bytes:
        while unsent:
            await socket.send_bytes(unsent.pop(0))
        return await socket.receive_bytes()

    async with (
        aiohttp.ClientSession() as session,
        session.ws_connect(node.http_url + path, protocols=["amqp"]) as socket,
    ):
        yield Client(unsent.append, read)


@contextlib.asynccontextmanager
async def opened(node: LocalNode, container="raw", **options) -> AsyncIterator[Client]:
    async def beat():
        while True:
            await asyncio.sleep(1)
            client.write(frames.HEARTBEAT)

    async with dialled(node) as client:
        await client.open(container, **options)
        heart = asyncio.create_task(beat())
        try:
            yield client
        finally:
            heart.cancel()
