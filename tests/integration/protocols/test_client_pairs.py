"""Every client's messages reach every client, on another node and at another site."""

import asyncio
import contextlib
import json
import re
import uuid
from functools import partial

import pika
import pytest

from tests.support.admin import depth
from tests.support.meshes import connect
from tests.support.paths import ROOT
from tests.support.third_party_clients import (
    CURL,
    MOSQUITTO,
    MOSQUITTO_3,
    MQTT_JS,
    NATIVE,
    PAHO,
    PIKA,
    PROTON,
    RHEA,
    ClientMessage,
    run,
)
from tests.support.waiting import DEADLINE_S, eventually

pytestmark = [pytest.mark.system, pytest.mark.asyncio(loop_scope="module")]

CLIENTS = NATIVE, CURL, PAHO, MOSQUITTO, MOSQUITTO_3, MQTT_JS, PROTON, RHEA, PIKA
RESPONDERS = NATIVE, CURL, PAHO, PROTON, PIKA
PROBE = b"probe"
ATTRIBUTES = {
    "specversion": "1.0",
    "id": "№-1",
    "source": "/lager/köln",
    "type": "com.example.order.created",
    "time": "2026-03-01T14:30:00Z",
    "myextension": "€😀",
}


def sample_messages(author, reader) -> list[ClientMessage]:
    """A plain message, a binary event and a structured one, as the reader presents them."""
    body = author.name.encode() + bytes(range(256))
    event = json.dumps(ATTRIBUTES | {"data": author.name}, ensure_ascii=False).encode()
    # AMQP 0-9-1's headers are stored under their own names.
    prefix = (author if (author, reader) == (PIKA, NATIVE) else reader).attribute_prefix
    attributes = {prefix + name: text for name, text in ATTRIBUTES.items()}
    whole = [
        ClientMessage(body, "image/png", {"Größe": "日本語", "città": "São_Paulo_🌍"}),
        ClientMessage(body + b"event", "application/avro", attributes | {"Not-An-Attribute": "é"}),
        ClientMessage(event, "application/cloudevents+json; charset=utf-8"),
    ]
    if MOSQUITTO_3 not in (author, reader):
        return whole
    unnamed = "application/octet-stream" if reader is CURL else None
    return [ClientMessage(message.body, unnamed) for message in whole]


@contextlib.asynccontextmanager
async def consuming(topic, consumers, publishing_nodes):
    """Yield a growing list for each consumer, once all get what each of these nodes publishes."""
    received = {label: [] for label in consumers}
    probed = {label: set() for label in consumers}

    async def collect(label):
        async with contextlib.aclosing(consumers[label]) as stream:
            async for message in stream:
                if message.body.startswith(PROBE):
                    probed[label].add(message.body)
                else:
                    received[label].append(message)

    async def probe(node):
        body = PROBE + node.name.encode()
        async with connect(node) as client:
            while any(body not in bodies for bodies in probed.values()):
                await client.publish(topic, body, content_type="text/plain")
                await asyncio.sleep(0.25)

    try:
        async with asyncio.timeout(2 * DEADLINE_S), asyncio.TaskGroup() as group:
            tasks = [group.create_task(collect(label)) for label in consumers]
            await asyncio.gather(*map(probe, publishing_nodes))
            yield received
            for task in tasks:
                task.cancel()
    finally:
        print("probes that each consumer got:", probed)


def by_body(found: list[ClientMessage]) -> list[ClientMessage]:
    return sorted(found, key=lambda message: message.body)


async def test_every_client_reaches_every_client_across_nodes_and_sites(eu, us, name):
    topic, origin = f"{name}/città/注文", eu.nodes[0]
    readers = {
        (client.name, node.name): (client, node)
        for client in CLIENTS
        for node in (eu.nodes[1], us.nodes[0])
    }
    consumers = {label: client.consume(node, topic) for label, (client, node) in readers.items()}
    async with consuming(topic, consumers, [origin]) as received:
        await asyncio.gather(
            *(each.publish(origin, topic, sample_messages(each, each)) for each in CLIENTS)
        )
        await NATIVE.publish(origin, topic, [ClientMessage(b"last", "text/plain")])
        for found in received.values():
            await eventually(lambda found=found: found and found[-1].body == b"last")
    for label, (reader, _) in readers.items():
        wanted = [message for author in CLIENTS for message in sample_messages(author, reader)]
        assert by_body(received[label][:-1]) == by_body(wanted), label


async def test_what_a_protocol_cannot_carry_is_escaped_and_upsets_no_client(eu, name):
    text = "a\r\nb\0\ufeff\uffff"
    typed = {"count": 42, "ratio": 1.5, "urgent": True}
    readers = CURL, PAHO, MOSQUITTO, MQTT_JS, PROTON, RHEA, PIKA
    consumers = {client.name: client.consume(eu.nodes[1], name) for client in readers}
    async with consuming(name, consumers, eu.nodes[:1]) as received:
        properties = [("twice", "first"), ("line\n", text), *typed.items(), ("twice", "last")]
        await NATIVE.publish(eu.nodes[0], name, [ClientMessage(b"odd", "text/é", properties)])
        await eventually(lambda: all(received.values()))
    in_mqtt = {"line%0A": "a%0D%0Ab%00%EF%BB%BF%EF%BF%BF", "twice": "last"}
    in_mqtt |= {"count": "42", "ratio": "1.5", "urgent": "true"}
    in_http = {"count": "42; type=int64", "ratio": "1.5; type=double", "urgent": "true; type=bool"}
    whole = {"line\n": text, "twice": "last"}
    assert received == {
        "curl": [ClientMessage(b"odd", "text/%C3%A9", whole | in_http)],
        "paho": [ClientMessage(b"odd", "text/é", in_mqtt)],
        "mosquitto-5": [ClientMessage(b"odd", "text/é", in_mqtt)],
        "mqtt.js": [ClientMessage(b"odd", "text/é", in_mqtt | {"twice": ["first", "last"]})],
        "proton": [ClientMessage(b"odd", "text/%C3%A9", whole | typed)],
        "rhea": [ClientMessage(b"odd", "text/%C3%A9", whole | typed)],
        "pika": [ClientMessage(b"odd", "text/é", whole | typed)],
    }


async def ask_natively(node, topic) -> bytes:
    async with connect(node) as client:
        reply = await client.request(topic, b"?", correlation_id="é", timeout=DEADLINE_S)
    assert reply.correlation_id == "é"
    return reply.body


async def ask_with_curl(node, topic) -> bytes:
    asked = {"Solace-Reply-Wait-Time-In-ms": "60000", "Solace-Correlation-ID": "%C3%A9"}
    headers, body = await CURL.post(node, f"/TOPIC/{topic}", b"?", asked)
    assert headers["Solace-Correlation-ID"] == "%C3%A9"
    return body


async def ask_with_mosquitto(node, topic) -> bytes:
    options = "-e", f"{topic}/answers", "-D", "publish", "correlation-data", "\x01\x7f"
    where = MOSQUITTO.options(node, topic)
    output = await run("mosquitto_rr", *where, *options, "-m", "?", "-F", "%D%p", "-N")
    assert output.startswith(b"\x01\x7f")
    return output[2:]


async def ask_with_proton(node, topic) -> bytes:
    from proton import Message
    from proton.utils import BlockingConnection

    def ask() -> Message:
        connection = BlockingConnection(f"amqp://{node.host}:{node.amqp_port}", DEADLINE_S)
        try:
            answers = connection.create_receiver(None, dynamic=True, credit=1)
            request = Message(b"?", inferred=True, correlation_id=wanted)
            request.reply_to = answers.link.remote_source.address
            connection.create_sender(f"topic://{topic}").send(request)
            return answers.receive()
        finally:
            connection.close()

    wanted = uuid.UUID(int=2**100)
    reply = await asyncio.to_thread(ask)
    assert reply.correlation_id == wanted
    return bytes(reply.body)


async def ask_with_pika(node, topic, is_direct) -> bytes:
    def ask() -> bytes:
        with pika.BlockingConnection(pika.ConnectionParameters(node.host, node.amqp_port)) as link:
            channel, replies = link.channel(), []
            queue = "amq.rabbitmq.reply-to"
            if not is_direct:
                queue = channel.queue_declare("", exclusive=True).method.queue

            def take(_channel, _delivery, properties, body):
                replies.append((properties.correlation_id, body))
                channel.stop_consuming()

            channel.basic_consume(queue, take, auto_ack=True)
            asked = pika.BasicProperties(correlation_id="é", reply_to=queue)
            channel.basic_publish("amq.topic", topic, b"?", asked)
            link.call_later(DEADLINE_S, channel.stop_consuming)
            channel.start_consuming()
        ((correlation_id, body),) = replies
        assert correlation_id == "é"
        return body

    return await asyncio.to_thread(ask)


ASKS = (
    *(ask_natively, ask_with_curl, ask_with_mosquitto, ask_with_proton),
    *(partial(ask_with_pika, is_direct=each) for each in (False, True)),
)


@pytest.mark.parametrize("responder", RESPONDERS, ids=lambda client: client.name)
async def test_every_protocol_answers_the_requests_of_every_other(eu, name, responder):
    consumers = {"responder": responder.consume(eu.nodes[1], name, "respond")}
    async with consuming(name, consumers, eu.nodes[:1]):
        for ask in ASKS:
            assert await ask(eu.nodes[0], name) == f"{responder.name}:?".encode(), ask


async def test_the_first_example_of_the_rest_page_runs_as_printed(us, tmp_path):
    (node,) = us.nodes
    page = (ROOT / "docs" / "rest.md").read_text("utf-8")
    script = re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1].replace(
        "localhost:8080", node.http_url
    )
    output = await run("env", "-C", tmp_path, "no_proxy=*", "sh", "-ec", script)
    assert output.endswith(b'{"settled":1}\n') and (tmp_path / "message").read_bytes() == b"hello"
    assert await depth(node, "orders") == 0
