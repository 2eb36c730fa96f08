"""A raw AMQP 0-9-1 client, which can send what no library would."""

import asyncio
import contextlib

from tests.support import amqp091_wire as wire
from tests.support.waiting import DEADLINE_S

_CAPABILITIES = dict.fromkeys(("consumer_cancel_notify", "connection.blocked"), True)


class Closed(Exception):
    """The node closed a channel or the connection, where something else was expected."""

    def __init__(self, command):
        self.code, self.text = command.fields["reply_code"], command.fields["reply_text"]
        self.ends = command.name.partition(".")[0]
        super().__init__(self.ends, self.code, self.text)


def method(name, channel=1, **fields):
    return wire.method_frame(channel, name, **fields)


def message(key, body=b"", exchange="", channel=1, mandatory=False, **properties):
    address = {"exchange": exchange, "routing_key": key, "mandatory": mandatory}
    content = wire.content_frames(channel, properties, body)
    return b"".join([method("basic.publish", channel, **address), *content])


def bodies(commands):
    return [each.body for each in commands]


def tags(commands):
    return [each.fields["delivery_tag"] for each in commands]


class Client:
    def __init__(self, reader, writer):
        self.inbox = []  # What has been read, and not yet expected.
        self.write = writer.write
        self._stream, self._reader = reader, wire.Reader()

    def send(self, name, channel=1, **fields):
        self.write(method(name, channel, **fields))

    async def read(self):
        async with asyncio.timeout(DEADLINE_S):
            data = await self._stream.read(2**20)
        self.inbox += self._reader.read(data)
        return data

    async def expect(self, *names, channel=None):
        """Return the first command that has one of these names. Raises Closed."""
        while True:
            for at, each in enumerate(self.inbox):
                if each.name in names and channel in (None, each.channel):
                    return self.inbox.pop(at)
                if each.name in ("channel.close", "connection.close"):
                    raise Closed(self.inbox.pop(at))
            assert await self.read(), f"the node hung up before {names}"

    async def refusal(self):
        try:
            await self.expect()
        except Closed as closed:
            return closed

    async def call(self, name, channel=1, **fields):
        self.send(name, channel, **fields)
        return (await self.expect(f"{name}ok", channel=channel)).fields

    async def open(
        self, user="guest", password="guest", vhost="/", client=None, login=None, **tune
    ):
        """Log in, and open channel 1. `login` replaces the fields that PLAIN would send."""
        self.write(wire.PROTOCOL_HEADER)
        self.started = (await self.expect("connection.start")).fields
        properties = {"capabilities": _CAPABILITIES} | (client or {})
        login = login or {"response": f"\0{user}\0{password}"}
        self.send("connection.startok", 0, client_properties=properties, **login)
        await self.expect("connection.tune")
        self.send("connection.tuneok", 0, **{"frame_max": wire.FRAME_BYTES_MAX} | tune)
        await self.call("connection.open", 0, virtual_host=vhost)
        await self.call("channel.open")

    async def close(self, channel=0):
        name = "channel.close" if channel else "connection.close"
        await self.call(name, channel, reply_code=200, class_id=0, method_id=0)

    async def declare(self, queue, channel=1, **fields):
        return await self.call("queue.declare", channel, queue=queue, **fields)

    async def waiting(self, queue, channel=1):
        """Count the messages that no consumer holds, after all that the channel has sent."""
        return (await self.declare(queue, channel, passive=True))["message_count"]

    async def fill(self, queue, count, **fields):
        """Declare a queue, and publish numbered messages to it."""
        await self.declare(queue, **fields)
        self.write(b"".join(message(queue, b"%d" % each) for each in range(count)))
        assert await self.waiting(queue) == count

    async def consume(self, queue, channel=1, **fields):
        return (await self.call("basic.consume", channel, queue=queue, **fields))["consumer_tag"]

    async def take(self, count):
        return [await self.expect("basic.deliver") for _ in range(count)]

    async def get(self, queue, channel=1, **fields):
        self.send("basic.get", channel, queue=queue, **fields)
        answer = await self.expect("basic.getok", "basic.getempty", channel=channel)
        return answer if answer.name == "basic.getok" else None

    async def confirms(self, count, first=1):
        """Return whether each of the next messages was accepted."""
        found = []
        while len(found) < count:
            answer = await self.expect("basic.ack", "basic.nack")
            covered = answer.fields["delivery_tag"] - first - len(found) + 1
            assert covered == 1 or (covered > 1 and answer.fields["multiple"])
            found += [answer.name == "basic.ack"] * covered
        return found


@contextlib.asynccontextmanager
async def dialled(node, context=None):
    reader, writer = await asyncio.open_connection(node.host, node.amqp_port, ssl=context)
    try:
        yield Client(reader, writer)
    finally:
        writer.transport.abort()


@contextlib.asynccontextmanager
async def opened(node, *login, context=None, **options):
    async with dialled(node, context) as client:
        await client.open(*login, **options)
        yield client
