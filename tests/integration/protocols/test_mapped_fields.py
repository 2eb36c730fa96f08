"""The rows of docs/mapping.md, between HTTP and real AMQP and MQTT clients."""

import asyncio
import uuid
from decimal import Decimal

import pika
import pytest
import pytest_asyncio

from tests.support.admin import put_queue, queue_reaches
from tests.support.rest import publish, pull, settle
from tests.support.third_party_clients import MOSQUITTO, run
from tests.support.waiting import DEADLINE_S

pytestmark = [pytest.mark.system, pytest.mark.asyncio(loop_scope="module")]

HOUR_MS = 3_600_000
HEADERS = {
    "Content-Type": "application/json",
    "Content-Encoding": "gzip",
    "Solace-Message-ID": "ID:AMQP_ULONG:7",
    "Solace-Correlation-ID": "%C3%A9",
    "Solace-Timestamp": "1700000000000",
    "Solace-Priority": "7",
    "Solace-Reply-To-Destination": "/QUEUE/answers",
    "MeshMQ-Key": "k",
}
FIELDS = {
    "content_type": "application/json",
    "content_encoding": "gzip",
    "id": 7,
    "correlation_id": "é",
    "creation_time": 1_700_000_000,
    "priority": 7,
    "reply_to": "queue://answers",
    "group_id": "k",
}
PIKA_FIELDS = {
    "content_type": "application/json",
    "content_encoding": "gzip",
    "message_id": "ID:AMQP_ULONG:7",
    "correlation_id": "é",
    "timestamp": 1_700_000_000,
    "priority": 7,
    "reply_to": "answers",
    "delivery_mode": 2,
}


@pytest.fixture
def proton():
    # Imported here, since `make test` collects this file without having the package.
    import proton.utils

    return proton


@pytest_asyncio.fixture(loop_scope="module")
async def node(eu, name):
    await put_queue(eu, name, name, access="non-exclusive")
    return eu.nodes[1]


async def over_amqp(proton, node, act):
    def connect_and_act():
        url = f"amqp://{node.host}:{node.amqp_port}"
        connection = proton.utils.BlockingConnection(url, DEADLINE_S)
        try:
            return act(connection)
        finally:
            connection.close()

    return await asyncio.to_thread(connect_and_act)


async def over_pika(node, act):
    def connect_and_act():
        with pika.BlockingConnection(pika.ConnectionParameters(node.host, node.amqp_port)) as link:
            return act(link.channel())

    return await asyncio.to_thread(connect_and_act)


async def take_with_pika(node, queue):
    def take(channel):
        return next(channel.consume(queue, inactivity_timeout=DEADLINE_S))

    return await over_pika(node, take)


def is_nearly_an_hour(milliseconds) -> bool:
    return HOUR_MS / 2 < float(milliseconds) <= HOUR_MS


async def test_from_http_to_amqp_and_mqtt(proton, node, name):
    sent = HEADERS | {"Solace-Time-To-Live-In-ms": str(HOUR_MS)}
    message_id = await publish(node, f"/TOPIC/{name}", b"body", sent)
    message = await over_amqp(proton, node, lambda amqp: amqp.create_receiver(name).receive())
    assert {field: getattr(message, field) for field in FIELDS} == FIELDS
    assert message.annotations["x-opt-meshmq-id"] == message_id
    assert message.durable and message.first_acquirer and is_nearly_an_hour(message.ttl * 1000)
    options = *MOSQUITTO.options(node, f"$queue/{name}"), "-C", 1, "-F", "%R %D %C %p %E"
    *fields, expiry_s = (await run("mosquitto_sub", *options)).decode().split()
    assert fields == ["$queue/answers", "é", "application/json", "body"]
    assert is_nearly_an_hour(int(expiry_s) * 1000)


async def test_from_amqp_to_http(proton, node, name):
    properties = {
        "small": proton.ubyte(5),
        "uuid": uuid.UUID(int=1),
        "bytes": b"\0\1",
        "when": proton.timestamp(1000),
        "cloudEvents:time": proton.timestamp(1000),
    }
    messages = [
        proton.Message(b"body", inferred=True, ttl=3600, properties=properties, **FIELDS),
        proton.Message("é"),
        proton.Message([1]),
        proton.Message("later", annotations={proton.symbol("x-opt-delivery-delay"): HOUR_MS}),
    ]
    await over_amqp(proton, node, lambda amqp: list(map(amqp.create_sender(name).send, messages)))
    await queue_reaches(node, name, depth=4, scheduled=1)
    whole, text, other = [await pull(node, name) for _ in range(3)]
    wanted = HEADERS | {
        "Solace-User-Property-small": "5; type=int64",
        "Solace-User-Property-uuid": str(uuid.UUID(int=1)),
        "Solace-User-Property-bytes": "AAE=; type=bytes",
        "Solace-User-Property-when": "1000; type=int64",
        "ce-time": "1970-01-01T00:00:01.000Z",
    }
    assert {header: whole.headers.get(header) for header in wanted} == wanted
    assert is_nearly_an_hour(whole.headers["Solace-Time-To-Live-In-ms"])
    assert (text.body.decode(), text.headers["Content-Type"]) == ("é", "text/plain; charset=utf-8")
    assert other.headers["Content-Type"] == "application/x-amqp-sections"
    assert other.body.startswith(b"\x00\x53\x77")  # The descriptor of an amqp-value.


async def test_from_mqtt_to_http_and_amqp(proton, node, name):
    async def send(*properties: tuple) -> None:
        options = [word for each in properties for word in ("-D", "publish", *each)]
        await run("mosquitto_pub", *MOSQUITTO.options(node, name), *options, "-m", "é")

    await send(("user-property", "meshmq-delay-ms", HOUR_MS))
    await send(
        ("user-property", "meshmq-key", "k"),
        ("user-property", "meshmq-priority", 7),
        ("response-topic", "$queue/answers"),
        ("correlation-data", "é"),
        ("message-expiry-interval", 3600),
        ("payload-format-indicator", 1),
    )
    await queue_reaches(node, name, depth=2, scheduled=1)
    answer = await pull(node, name)
    for header in ("MeshMQ-Key", "Solace-Priority", "Solace-Reply-To-Destination"):
        assert answer.headers[header] == HEADERS[header]
    assert is_nearly_an_hour(answer.headers["Solace-Time-To-Live-In-ms"])
    await settle(node, answer.receipt, "RELEASE")
    message = await over_amqp(proton, node, lambda amqp: amqp.create_receiver(name).receive())
    assert (message.body, message.correlation_id, message.first_acquirer) == ("é", "é", False)
    assert message.id == answer.headers["MeshMQ-ID"]


async def test_from_http_to_amqp_091(node, name):
    sent = HEADERS | {"Solace-Time-To-Live-In-ms": str(HOUR_MS)}
    await publish(node, f"/QUEUE/{name}", b"body", sent)
    delivery, properties, body = await take_with_pika(node, name)
    assert (delivery.exchange, delivery.routing_key, body) == ("", name, b"body")
    assert {field: getattr(properties, field) for field in PIKA_FIELDS} == PIKA_FIELDS
    assert is_nearly_an_hour(properties.expiration)


async def test_from_amqp_091_to_http_and_amqp_and_back(proton, node, name):
    headers = {"small": 5, "price": Decimal("12.5"), "list": [None]}
    sent = pika.BasicProperties(headers=headers, expiration=str(HOUR_MS), type="t", **PIKA_FIELDS)
    await over_pika(node, lambda channel: channel.basic_publish("amq.topic", name, b"body", sent))
    await queue_reaches(node, name, depth=1)
    answer = await pull(node, name)
    wanted = HEADERS | {
        "MeshMQ-Key": None,
        "Solace-User-Property-small": "5; type=int64",
        "Solace-User-Property-price": "12.5",
        "Solace-User-Property-list": "QQAAAAFW; type=bytes",
    }
    assert {header: answer.headers.get(header) for header in wanted} == wanted
    assert is_nearly_an_hour(answer.headers["Solace-Time-To-Live-In-ms"])
    await settle(node, answer.receipt, "RELEASE")
    message = await over_amqp(proton, node, lambda amqp: amqp.create_receiver(name).receive())
    assert {field: getattr(message, field) for field in FIELDS} == FIELDS | {"group_id": None}
    delivery, properties, _ = await take_with_pika(node, name)
    assert delivery.redelivered and properties == sent
