"""An MQTT client that does only what a test tells it, and so can stop at any step."""

import asyncio
import contextlib
from collections import deque
from itertools import count

from tests.support import mqtt_packets as packets
from tests.support.admin import call
from tests.support.mqtt_packets import (
    CONNACK,
    DISCONNECT,
    PUBACK,
    PUBCOMP,
    PUBLISH,
    PUBREC,
    PUBREL,
    SUBACK,
    UNSUBACK,
)
from tests.support.waiting import DEADLINE_S

NO_LOCAL, AS_PUBLISHED, RETAINED_IF_NEW, NO_RETAINED = 0x04, 0x08, 0x10, 0x20
LASTING = {"clean": False, "session_expiry": 3600}


class Mqtt:
    def __init__(self, reader, writer, version):
        self.version, self.writer, self.connack = version, writer, None
        self.unread = deque()  # What came while another kind of packet was awaited.
        self._reader, self._parser, self._ids = reader, packets.Parser(version), count()

    def send(self, *data):
        self.writer.write(b"".join(data))

    def next_id(self):
        return next(self._ids) % 65_535 + 1

    async def expect(self, *kinds):
        """Return the next packet of these kinds. Others stay in `unread`."""
        looked = 0
        while True:
            for at in range(looked, len(self.unread)):
                if (packet := self.unread[at]).kind in kinds:
                    del self.unread[at]
                    return packet
            looked = len(self.unread)
            assert await self._read(), f"the node hung up before {kinds}: {list(self.unread)[-3:]}"

    async def until_closed(self):
        """Return all that the node sends before it hangs up."""
        while await self._read():
            pass
        return list(self.unread)

    async def farewell(self):
        """Return the reason code of the DISCONNECT with which the node hangs up."""
        last = (await self.until_closed())[-1]
        assert last.kind == DISCONNECT
        return last.reason

    async def subscribe(self, *filters, options=1, **properties):
        pairs = [(text, options) for text in filters]
        self.send(packets.subscribe(self.version, self.next_id(), pairs, **properties))
        return await self.expect(SUBACK)

    async def unsubscribe(self, *filters):
        self.send(packets.unsubscribe(self.version, self.next_id(), filters))
        return await self.expect(UNSUBACK)

    def send_publish(self, topic, payload=b"", qos=1, **options):
        packet_id = options.pop("id", 0) or self.next_id()
        self.send(packets.publish(self.version, topic, payload, qos, packet_id, **options))
        return packet_id

    async def publish(self, topic, payload=b"", qos=1, **options):
        """Go through the whole exchange, which must succeed."""
        packet_id = self.send_publish(topic, payload, qos, **options)
        if qos:
            answer = await self.expect(PUBACK if qos == 1 else PUBREC)
            assert (answer.id, answer.reason) == (packet_id, 0), answer
        if qos == 2:
            self.send(packets.ack(PUBREL, packet_id))
            assert (await self.expect(PUBCOMP)).id == packet_id

    async def publish_all(self, messages, **options):
        """Publish (topic, payload) pairs at QoS 1, a thousand at a time."""
        messages = list(messages)
        for start in range(0, len(messages), 1000):
            ids = [self.send_publish(*each, **options) for each in messages[start : start + 1000]]
            for packet_id in ids:
                answer = await self.expect(PUBACK)
                assert (answer.id, answer.reason) == (packet_id, 0), answer

    async def receive(self):
        """Take a message, and go through its whole exchange."""
        message = await self.expect(PUBLISH)
        if message.qos:
            self.send(packets.ack(PUBACK if message.qos == 1 else PUBREC, message.id))
        if message.qos == 2:
            assert (await self.expect(PUBREL)).id == message.id
            self.send(packets.ack(PUBCOMP, message.id))
        return message

    async def receive_until(self, payload=b"end"):
        """Return the messages that come before a marker, which shows that there are no more."""
        messages = []
        while (message := await self.receive()).payload != payload:
            messages.append(message)
        return messages

    async def commit(self):
        """Return once all that was sent before is in the log."""
        await self.unsubscribe("never/subscribed")

    async def disconnect(self, reason=0, **properties):
        self.send(packets.disconnect(self.version, reason, **properties))
        await self.until_closed()

    async def _read(self):
        async with asyncio.timeout(DEADLINE_S):
            try:
                data = await self._reader.read(2**20)
            except ConnectionError:
                return False
        self.unread += self._parser.feed(data)
        return bool(data)


@contextlib.asynccontextmanager
async def dialled(node, version=5):
    """Leaving drops the connection with no DISCONNECT."""
    reader, writer = await asyncio.open_connection(node.host, node.mqtt_port)
    try:
        yield Mqtt(reader, writer, version)
    finally:
        writer.transport.abort()


@contextlib.asynccontextmanager
async def connected(node, client_id="", version=5, tenant="", **options):
    options |= {"login": [f"@{tenant}"]} if tenant else {}
    async with dialled(node, version) as client:
        client.send(packets.connect(version, client_id, **options))
        client.connack = await client.expect(CONNACK)
        assert client.connack.reason == 0, client.connack
        yield client


async def retained_at(node, text, **options):
    """Return the payloads, by topic, that a new subscription is given before a new message."""
    async with connected(node, **options) as client:
        await client.subscribe(text, "$end")
        await client.publish("$end", b"end")
        return {each.topic: each.payload for each in await client.receive_until()}


async def mqtt_facts(where, tenant="default"):
    facts = (await call(where, "GET", f"tenants/{tenant}"))["mqtt"]
    return facts | facts["counters"]


def payloads(messages):
    return [each.payload for each in messages]
