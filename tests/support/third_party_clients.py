"""Third-party clients, each behind the same two calls: publish messages, and consume them.

A ClientMessage is a message as that client shows it. Nothing here uses the broker's own mapping.
"""

import asyncio
import contextlib
import json
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import PIPE
from urllib.parse import quote, unquote

from meshmq_node.tools.local import LocalNode
from tests.support.admin import put_queue
from tests.support.meshes import connect

SCRIPTS = Path(__file__).parent.parent / "clients" / "pairing"


@dataclass
class ClientMessage:
    body: bytes
    content_type: str | None = None
    properties: dict[str, object] = field(default_factory=dict)


async def run(*command: object, given: bytes = b"") -> bytes:
    async with running(*command) as process:
        output, _ = await process.communicate(given)
    assert process.returncode == 0, (command, output)
    return output


@contextlib.asynccontextmanager
async def running(*command: object) -> AsyncIterator[asyncio.subprocess.Process]:
    process = await asyncio.create_subprocess_exec(*map(str, command), stdin=PIPE, stdout=PIPE)
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
            await process.communicate()


async def lines_of(*command: object) -> AsyncIterator[str]:
    async with running(*command) as process:
        async for line in process.stdout:
            yield line.decode().removesuffix("\n")
        raise AssertionError(f"{command} ended with status {await process.wait()}")


class Native:
    name, attribute_prefix = "native", "ce_"

    async def publish(self, node: LocalNode, topic: str, messages: list[ClientMessage]) -> None:
        async with connect(node) as client:
            for each in messages:
                await client.publish(
                    topic, each.body, content_type=each.content_type, properties=each.properties
                )

    async def consume(
        self, node: LocalNode, topic: str, role="consume"
    ) -> AsyncIterator[ClientMessage]:
        await put_queue(node, f"{topic}/native", topic)
        async with connect(node) as client, client.consume(f"{topic}/native") as consumer:
            async for message in consumer:
                await message.ack()
                if role == "respond" and message.reply_to:
                    await message.reply(b"native:" + message.body)
                yield ClientMessage(message.body, message.content_type, message.properties)


class Curl:
    """curl over REST. A message's properties are whole header names, less the usual prefix."""

    name, attribute_prefix = "curl", "ce-"
    command = "curl", "--silent", "--show-error", "--fail", "--noproxy", "*", "--globoff"
    prefix = "Solace-User-Property-"

    async def publish(self, node: LocalNode, topic: str, messages: list[ClientMessage]) -> None:
        for message in messages:
            headers = {"Content-Type": message.content_type}
            for name, value in message.properties.items():
                headers[name if name.startswith("ce-") else self.prefix + quote(name)] = value
            await self.post(node, f"/TOPIC/{quote(topic)}", message.body, headers)

    async def post(self, node: LocalNode, path: str, body=b"", headers=None) -> tuple[dict, bytes]:
        options = [f"-H{name}: {value}" for name, value in (headers or {}).items()]
        url = node.http_url + path
        output = await run(*self.command, "-i", *options, "--data-binary", "@-", url, given=body)
        head, _, body = output.partition(b"\r\n\r\n")
        lines = (line.partition(": ") for line in head.decode("ascii").split("\r\n")[1:])
        return {name: value for name, _, value in lines}, body

    async def consume(
        self, node: LocalNode, topic: str, role="consume"
    ) -> AsyncIterator[ClientMessage]:
        queue = f"{topic}/curl"
        await put_queue(node, queue, topic)
        while True:
            headers, body = await self.post(node, f"/PULL/{quote(queue)}")
            if "MeshMQ-Receipt" not in headers:
                continue
            await self.post(node, f"/ACK/{headers['MeshMQ-Receipt']}")
            if role == "respond" and (path := headers.get("Solace-Reply-To-Destination")):
                echoed = {"Solace-Correlation-ID": headers["Solace-Correlation-ID"]}
                await self.post(node, path, b"curl:" + body, echoed)
            properties = {
                unquote(name.removeprefix(self.prefix)): unquote(value)
                for name, value in headers.items()
                if name.startswith((self.prefix, "ce-"))
            }
            yield ClientMessage(body, headers["Content-Type"], properties)


class Mosquitto:
    attribute_prefix = ""

    def __init__(self, version: str) -> None:
        self.name, self._version = f"mosquitto-{version}", version

    def options(self, node: LocalNode, topic: str) -> list[object]:
        return ["-h", node.host, "-p", node.mqtt_port, "-V", self._version, "-q", 1, "-t", topic]

    async def publish(self, node: LocalNode, topic: str, messages: list[ClientMessage]) -> None:
        for message in messages:
            options = self.options(node, topic)
            if message.content_type:
                options += "-D", "publish", "content-type", message.content_type
            for name, value in message.properties.items():
                options += "-D", "publish", "user-property", name, value
            await run("mosquitto_pub", *options, "-s", given=message.body)

    async def consume(self, node: LocalNode, topic: str) -> AsyncIterator[ClientMessage]:
        command = "mosquitto_sub", *self.options(node, topic), "-F", "%x|%C|%P"
        async with contextlib.aclosing(lines_of(*command)) as lines:
            async for line in lines:
                body, content_type, pairs = line.split("|")
                properties = dict(pair.split(":", 1) for pair in pairs.split())
                yield ClientMessage(bytes.fromhex(body), content_type or None, properties)


@dataclass
class Script:
    """A program in tests/clients/pairing, which reads and prints messages as JSON."""

    name: str
    file: str
    port: str
    attribute_prefix: str = ""
    address_prefix: str = ""

    def _command(self, role: str, node: LocalNode, topic: str) -> list[object]:
        program = "node" if self.file.endswith(".js") else sys.executable
        where = node.host, getattr(node, self.port), self.address_prefix + topic
        return [program, SCRIPTS / self.file, role, *where]

    async def publish(self, node: LocalNode, topic: str, messages: list[ClientMessage]) -> None:
        documents = [vars(message) | {"body": message.body.hex()} for message in messages]
        await run(*self._command("publish", node, topic), given=json.dumps(documents).encode())

    async def consume(
        self, node: LocalNode, topic: str, role="consume"
    ) -> AsyncIterator[ClientMessage]:
        async with contextlib.aclosing(lines_of(*self._command(role, node, topic))) as lines:
            async for line in lines:
                document = json.loads(line)
                yield ClientMessage(**document | {"body": bytes.fromhex(document["body"])})


NATIVE, CURL, MOSQUITTO, MOSQUITTO_3 = Native(), Curl(), Mosquitto("5"), Mosquitto("311")
PAHO = Script("paho", "with_paho.py", "mqtt_port")
MQTT_JS = Script("mqtt.js", "with_mqtt.js", "http_port")
PROTON = Script("proton", "with_proton.py", "amqp_port", "cloudEvents_", "topic://")
PIKA = Script("pika", "with_pika.py", "amqp_port", "ce-")
RHEA = Script("rhea", "with_rhea.js", "amqp_port", "cloudEvents_", "topic://")
