"""AMQP 0-9-1 on an open mesh: publishing, consuming, transactions, replies and bad input."""

import asyncio

import pika
import pytest
import pytest_asyncio

from tests.support import amqp091_wire as wire
from tests.support import metrics, rest
from tests.support.admin import call, put_queue, queue_reaches
from tests.support.amqp091 import Closed, bodies, dialled, message, method, opened, tags
from tests.support.doc_examples import run_first_example
from tests.support.load import take
from tests.support.meshes import connect, subscribed
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

REPLY_TO = "amq.rabbitmq.reply-to"
REJECTS_SECOND = {"x-max-length": 1, "x-overflow": "reject-publish"}


@pytest_asyncio.fixture(loop_scope="module")
async def client(node):
    async with opened(node) as client:
        yield client


def numbers(commands):
    return [int(each.body) for each in commands]


def redelivered(commands):
    return [each.fields["redelivered"] for each in commands]


@pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated")
async def test_pika_declares_publishes_and_consumes(node, name):
    body = bytes(range(256)) * 2000

    def talk():
        with pika.BlockingConnection(pika.ConnectionParameters(node.host, node.amqp_port)) as made:
            channel = made.channel()
            channel.confirm_delivery()
            channel.exchange_declare(name, "topic")
            channel.queue_declare(name, durable=True)
            channel.queue_bind(name, name, "#.new")
            channel.basic_publish(name, "order.new", body, pika.BasicProperties(type="order"))
            with pytest.raises(pika.exceptions.UnroutableError):
                channel.basic_publish(name, "order.old", b"", mandatory=True)
            delivery, properties, received = next(channel.consume(name))
            channel.basic_ack(delivery.delivery_tag)
            return delivery.exchange, delivery.routing_key, properties.type, received

    assert await asyncio.to_thread(talk) == (name, "order.new", "order", body)
    assert (await call(node, "GET", f"queues/{name}"))["depth"] == 0


async def test_the_example_in_the_manual_runs(node):
    ours = f"{node.host}:{node.amqp_port}"
    process = await run_first_example("amqp-0-9-1.md", "127.0.0.1:5672", ours)
    assert (await process.communicate())[0] == b"b'2 chairs'\n" and process.returncode == 0


async def test_a_channel_s_methods_take_effect_in_order_without_waiting_for_answers(client, name):
    padding = bytes(1000)  # So that more is sent than the node keeps back for a channel.
    client.send("exchange.declare", exchange=name, type="direct", nowait=True)
    client.send("queue.declare", queue=name, nowait=True)
    client.send("queue.bind", queue="", exchange=name, routing_key="", nowait=True)
    client.write(b"".join(message(name, b"%d" % at + padding, name) for at in range(500)))
    got = await client.get("", no_ack=True)
    assert (got.body, got.fields["message_count"]) == (b"0" + padding, 499)
    assert (await client.call("queue.purge", queue=""))["message_count"] == 499
    assert await client.get(name) is None


async def test_a_close_waits_for_all_that_was_sent_before_it(eu, client, name):
    client.send("queue.declare", queue=name, nowait=True)
    client.write(message(name) * 3)
    client.send("queue.declare", queue=f"{name}-own", exclusive=True, nowait=True)
    await client.close()
    async with opened(eu.nodes[2]) as other:
        assert await other.waiting(name) == 3
        await other.declare(f"{name}-own", exclusive=True)


async def test_an_exchange_declared_through_another_node_can_be_used_at_once(eu, client, name):
    async with opened(eu.nodes[0]) as other:
        await client.call("confirm.select")
        for number in range(10):
            await other.call("exchange.declare", exchange=f"{name}-{number}")
            client.write(message("k", exchange=f"{name}-{number}"))
            assert await client.confirms(1, number + 1) == [True]


async def test_confirms_tell_accepted_from_refused_and_follow_returns(client, name):
    await client.declare(name, arguments=REJECTS_SECOND)
    await client.call("confirm.select")
    unroutable = message("none", b"back", mandatory=True, message_id="m")
    client.write(message(name) * 3 + unroutable + message("none") + message("k", b"", "amq.direct"))
    assert await client.confirms(6) == [True, False, False, True, True, True]
    (returned,) = client.inbox
    assert (returned.fields["reply_code"], returned.fields["routing_key"]) == (312, "none")
    assert (returned.properties, returned.body) == ({"message_id": "m"}, b"back")
    assert await client.waiting(name) == 1


@pytest.mark.parametrize("select", ["confirm.select", "tx.select"])
async def test_the_return_of_an_earlier_message_comes_before_a_select_is_answered(client, select):
    client.write(message("none", mandatory=True) + method(select))
    assert (await client.expect("basic.return", f"{select}ok")).name == "basic.return"


async def test_a_refusal_that_would_recur_closes_the_channel_after_its_nack(client, name):
    await client.call("exchange.declare", exchange=name, internal=True)
    await client.call("confirm.select")
    client.write(message(f"{REPLY_TO}.#P2P/EXC/{name}") + message("none"))
    assert await client.confirms(2) == [False, True]
    assert (await client.refusal()).code == 403


async def test_messages_before_an_error_are_confirmed_and_those_after_it_dropped(client, name):
    await client.declare(name)
    await client.call("confirm.select")
    client.write(message(name) * 2 + message("k", exchange="missing") + message(name))
    assert await client.confirms(2) == [True, True]
    assert (await client.refusal()).code == 404
    client.send("channel.closeok")
    await client.call("channel.open")
    assert await client.waiting(name) == 2


async def test_without_confirms_only_reject_publish_refuses_in_silence(eu, client, name):
    await client.declare(name, arguments=REJECTS_SECOND)
    client.write(message(name) * 2)
    assert await client.waiting(name) == 1
    await put_queue(eu, f"{name}-full", max_messages=1)
    await client.waiting(f"{name}-full")
    client.write(message(f"{name}-full") * 2)
    with pytest.raises(Closed, match="has no room") as closed:
        await client.close(1)
    assert (closed.value.ends, closed.value.code) == ("channel", 406)


async def test_amq_topic_is_the_topic_space(node, client, name):
    await client.declare(name)
    await client.call("queue.bind", queue=name, exchange="amq.topic", routing_key=f"{name}.in.*")
    async with subscribed(node, f"{name}/out/>") as direct, connect(node) as native:
        client.write(message(f"{name}.out.1", b"to native", "amq.topic"))
        await native.publish(f"{name}/in/1", "from native")
        assert [each.topic for each in await take(direct, 1)] == [f"{name}/out/1"]
    got = await client.get(name)
    assert (got.fields["routing_key"], got.body) == (f"{name}.in.1", b"from native")


async def test_acks_nacks_and_rejects_settle_one_or_many(node, client, name):
    await client.fill(name, 8, durable=True)
    await client.consume(name)
    assert tags(await client.take(8)) == list(range(1, 9))
    client.send("basic.ack", delivery_tag=2)
    client.send("basic.ack", delivery_tag=3, multiple=True)
    client.send("basic.reject", delivery_tag=4, requeue=False)
    client.send("basic.nack", delivery_tag=6, multiple=True, requeue=True)
    again = await client.take(2)
    assert (numbers(again), tags(again), redelivered(again)) == ([4, 5], [9, 10], [True, True])
    await client.call("basic.recover", requeue=True)
    assert numbers(await client.take(4)) == [4, 5, 6, 7]
    client.send("basic.ack", delivery_tag=0, multiple=True)
    await queue_reaches(node, name, depth=0)
    counters = (await call(node, "GET", f"queues/{name}"))["counters"]
    assert (counters["acknowledged"], counters["dead_lettered"]) == (7, 1)
    client.send("basic.ack", delivery_tag=14)
    assert "PRECONDITION_FAILED - unknown delivery tag 14" in (await client.refusal()).text


async def test_a_requeue_counts_as_a_failure_only_where_the_queue_limits_them(eu, client, name):
    for queue, settings, count in (name, {}, 9), (f"{name}-limit", {"max_redeliveries": 1}, 2):
        await put_queue(eu, queue, **settings)
        await client.waiting(queue)
        client.write(message(queue))
        for _ in range(count):  # A failure would delay the message after the second time.
            client.send("basic.reject", delivery_tag=tags([await client.get(queue)])[0])
        assert await client.waiting(queue) == (0 if settings else 1)


async def test_prefetch_is_for_each_later_consumer(client, name):
    await client.fill(name, 10)
    for count in (2, 3):
        await client.call("basic.qos", prefetch_count=count)
        await client.consume(name)
    assert await client.waiting(name) == 5


async def test_celery_s_library_changes_the_prefetch_of_running_consumers(node, name):
    async with opened(node, client={"product": "py-amqp"}) as client:
        await client.fill(name, 10)
        await client.call("basic.qos", prefetch_count=2)
        await client.consume(name)
        await client.call("basic.qos", prefetch_count=3)
        assert await client.waiting(name) == 7


async def test_a_global_prefetch_is_shared_by_the_channel_s_consumers(client, name):
    await client.call("basic.qos", prefetch_count=3, global_qos=True)
    consumers = []
    for queue in (name, f"{name}-other"):
        await client.fill(queue, 5)
        consumers.append(await client.consume(queue))
    await client.waiting(name)
    assert tags(client.inbox) == [1, 2, 3]
    client.send("basic.ack", delivery_tag=1)
    await client.waiting(name)
    assert tags(client.inbox) == [1, 2, 3, 4]
    await client.call("basic.cancel", consumer_tag=consumers[1])
    await client.call("basic.qos", prefetch_count=0, global_qos=True)
    rest = await client.waiting(f"{name}-other")
    assert len(await client.take(10 - rest)) > 4 and not client.inbox


async def test_what_a_cancelled_consumer_holds_can_still_be_settled(node, client, name):
    await client.fill(name, 3)
    await client.call("basic.qos", prefetch_count=2)
    tag = await client.consume(name)
    await client.take(2)
    await client.call("basic.cancel", consumer_tag=tag)
    client.send("basic.ack", delivery_tag=1)
    assert await client.declare(name) == {"queue": name, "message_count": 1, "consumer_count": 0}
    await client.close(1)
    await client.call("channel.open")
    await client.consume(name, no_ack=True)
    left = await client.take(2)
    assert (numbers(left), redelivered(left)) == ([1, 2], [True, False])
    await queue_reaches(node, name, depth=0)


async def test_a_consumer_is_told_that_its_queue_was_deleted(node, client, name):
    await client.fill(name, 1)
    tag = await client.consume(name)
    await client.take(1)
    async with opened(node) as other:
        await other.call("queue.delete", queue=name)
    assert (await client.expect("basic.cancel")).fields["consumer_tag"] == tag
    client.send("basic.ack", delivery_tag=1)
    await client.fill(name, 1)
    assert await client.consume(name, consumer_tag=tag) == tag


async def test_the_tag_of_a_message_that_was_taken_back_settles_nothing(eu, client, name):
    await put_queue(eu, name, ack_timeout_ms=300)
    await client.waiting(name)
    client.write(message(name))
    await client.consume(name)
    assert redelivered(await client.take(2)) == [False, True]
    await call(eu, "PATCH", f"queues/{name}", {"ack_timeout_ms": None})
    client.send("basic.ack", delivery_tag=1)
    await client.close(1)
    await client.call("channel.open")
    assert await client.waiting(name) == 1


async def test_a_consumer_with_a_higher_priority_is_served_first(client, name):
    await client.declare(name)
    await client.consume(name)
    high = await client.consume(name, arguments={"x-priority": 5})
    client.write(message(name) * 4)
    assert {each.fields["consumer_tag"] for each in await client.take(4)} == {high}


async def test_a_queue_at_another_site_can_be_consumed(eu, us, client, name):
    await put_queue(us, name, remote_sites=["eu"])
    await put_queue(eu, name, home="us")
    await client.waiting(name)
    client.write(message(name, b"1") + message(name, b"2"))
    await client.consume(name)
    assert numbers(await client.take(2)) == [1, 2]
    client.send("basic.ack", delivery_tag=2, multiple=True)
    await queue_reaches(us, name, depth=0)


async def test_a_cancelled_consumer_of_a_remote_queue_keeps_only_what_it_was_sent(
    eu, us, client, name
):
    await put_queue(us, name, remote_sites=["eu"], access="non-exclusive")
    await put_queue(eu, name, home="us")
    async with opened(us.nodes[0]) as at_home:
        await client.waiting(name)
        await client.call("basic.qos", prefetch_count=2, global_qos=True)
        await client.fill(f"{name}-local", 1)
        await client.consume(f"{name}-local")
        tag = await client.consume(name)
        at_home.write(message(name, b"1"))
        assert numbers(await client.take(2)) == [0, 1]
        at_home.write(message(name, b"2"))  # The channel is full, so this waits at its node.
        await queue_reaches(us, name, in_flight=2)
        await client.call("basic.cancel", consumer_tag=tag)
        await queue_reaches(us, name, depth=2, in_flight=1)
        at_home.write(message(name, b"3"))
        assert await at_home.waiting(name) == 2
        client.send("basic.ack", delivery_tag=2)
        await queue_reaches(us, name, depth=2, in_flight=0)


async def test_a_pull_from_an_exclusive_queue_is_a_conflict(node, client, name):
    await client.declare(name, exclusive=True)
    assert (await rest.post(node, f"/PULL/{name}")).error == (409, "queue-locked")


async def test_a_transaction_takes_effect_with_its_commit_or_not_at_all(node, client, name):
    output = f"{name}-output"
    await client.declare(output)
    await client.fill(name, 1)
    await client.call("tx.select")
    await client.get(name)
    lost = message("none", b"a", mandatory=True) + message("k", b"b", "amq.direct", mandatory=True)
    for ending, stored, returns in ("tx.rollback", 0, []), ("tx.commit", 1, [b"a", b"b"]):
        client.write(message(output) + lost + method("basic.ack", delivery_tag=1))
        assert (await client.waiting(output), client.inbox) == (0, [])
        await client.call(ending)
        assert (await client.waiting(output), sorted(bodies(client.inbox))) == (stored, returns)
        assert (await call(node, "GET", f"queues/{name}"))["depth"] == 1 - stored


async def test_a_refused_commit_closes_the_channel_and_gives_its_input_back(client, name):
    output = f"{name}-output"
    await client.declare(output, arguments=REJECTS_SECOND)
    await client.fill(name, 1)
    await client.call("tx.select")
    await client.get(name)
    client.write(message(output) * 2 + method("basic.ack", delivery_tag=1) + method("tx.commit"))
    assert "Nothing of the transaction was done" in (await client.refusal()).text
    await client.call("channel.open", 2)
    assert (await client.waiting(name, 2), await client.waiting(output, 2)) == (1, 0)


async def test_a_direct_reply_comes_from_another_node_and_another_site(eu, us, client, name):
    await client.consume(REPLY_TO, no_ack=True)
    for number, far in enumerate((eu.nodes[2], us.nodes[0])):
        async with opened(far) as responder:
            key = f"{name}.{number}"
            queue = (await responder.declare("", exclusive=True))["queue"]
            await responder.call("queue.bind", queue=queue, exchange="amq.topic", routing_key=key)
            await responder.consume(queue, no_ack=True)
            await responder.call("confirm.select")
            await eventually(lambda key=key: is_routed(eu.nodes[1], key.replace(".", "/")))
            client.write(message(key, b"ask", "amq.topic", reply_to=REPLY_TO))
            address = (await responder.take(1))[0].properties["reply_to"]
            assert address.startswith(f"{REPLY_TO}.")
            responder.write(message(address, b"answer", mandatory=True, correlation_id="c"))
            assert await responder.confirms(1) == [True] and not responder.inbox
        (reply,) = await client.take(1)
        assert (reply.body, reply.properties) == (b"answer", {"correlation_id": "c"})


async def is_routed(node, topic):
    forecast = await call(node, "GET", f"routes/{topic}")
    return forecast["queues"] or forecast["sites"]


async def test_an_operator_sees_a_connection_and_can_end_it(node, name):
    async with opened(node, client={"connection_name": name}) as client:
        listed = (await call(node, "GET", "clients"))["clients"]
        (own,) = (each for each in listed if each["client_id"] == name)
        assert own["protocol"] == "amqp091"
        assert metrics.value(await metrics.scrape(node), "connections", protocol="amqp091") >= 1
        await call(node, "DELETE", f"clients/{own['id']}")
        assert (await client.refusal()).code == 320


async def test_the_protocol_header_may_come_in_pieces(node):
    async with dialled(node) as client, opened(node) as other:
        for byte in b"AMQP\1\1\0\x09":
            client.write(bytes([byte]))
            await other.call("basic.qos")  # The node has read that byte by now.
        started = (await client.expect("connection.start")).fields
        assert started["server_properties"]["product"] == "MeshMQ"


def header(size):
    return wire.frame(wire.HEADER, 1, b"\0\x3c\0\0" + size.to_bytes(8) + b"\0\0")


PUBLISH = method("basic.publish", routing_key="k")
OWN_QUEUE = method("queue.declare", queue="", exclusive=True)
CONSUME = method("basic.consume", queue="", consumer_tag="t")
ERRORS = {
    "missing exchange": (message("k", exchange="missing"), 404),
    "missing queue": (method("basic.consume", queue="missing"), 404),
    "no last queue": (method("basic.get", queue=""), 404),
    "default exchange": (OWN_QUEUE + method("queue.bind", queue="", exchange=""), 403),
    "internal exchange": (
        method("exchange.declare", exchange="inner", internal=True) + message("k", b"", "inner"),
        403,
    ),
    "exclusive consumer": (OWN_QUEUE + CONSUME + method("basic.consume", exclusive=True), 403),
    "exchange type": (method("exchange.declare", exchange="x", type="x-delayed-message"), 406),
    "stream offset": (OWN_QUEUE + method("basic.consume", arguments={"x-stream-offset": 0}), 406),
    "priority": (OWN_QUEUE + method("basic.consume", arguments={"x-priority": "high"}), 406),
    "user id": (message("k", user_id="another"), 406),
    "long key": (message("k" * 255, exchange="amq.direct"), 406),
    "large body": (PUBLISH + header(2**63), 406),
    "no reply consumer": (message("k", reply_to=REPLY_TO), 406),
    "acknowledged replies": (method("basic.consume", queue=REPLY_TO), 406),
    "commit without select": (method("tx.commit"), 406),
    "confirms and transactions": (method("confirm.select") + method("tx.select"), 406),
    "large frame": (b"\x01\0\1\x7f\0\0\0", 501),
    "long body": (PUBLISH + header(1) + wire.frame(wire.BODY, 1, b"ab"), 501),
    "the node's method": (method("basic.qosok"), 503),
    "channel not open": (method("basic.qos", 2), 504),
    "channel open already": (method("channel.open"), 504),
    "channel 0": (method("basic.qos", 0), 504),
    "stray body": (wire.frame(wire.BODY, 1, b"a"), 505),
    "no content": (PUBLISH + PUBLISH, 505),
    "channel_max": (method("channel.open", 2048), 530),
    "consumer tag": (OWN_QUEUE + CONSUME + CONSUME, 530),
    "immediate": (method("basic.publish", immediate=True) + header(0), 540),
    "prefetch size": (method("basic.qos", prefetch_size=1), 540),
    "flow": (method("channel.flow", active=False), 540),
    "recover": (method("basic.recover", requeue=False), 540),
}


@pytest.mark.parametrize(("data", "code"), ERRORS.values(), ids=ERRORS)
async def test_an_error_closes_the_channel_or_the_connection_with_its_code(client, data, code):
    client.write(data)
    closed = await client.refusal()
    assert (closed.code, closed.ends) == (code, "channel" if code < 500 else "connection")
    if code < 500:
        client.write(message("k") + method("basic.qos") + method("channel.closeok"))
        await client.call("channel.open")
        assert "basic.qosok" not in [each.name for each in client.inbox]


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"vhost": "missing"}, 530),
        ({"vhost": "not a name"}, 530),
        ({"frame_max": 100}, 530),
        ({"channel_max": 5000}, 530),
        ({"login": {"mechanism": "EXTERNAL", "response": ""}}, 403),
        ({"login": {"response": "no separators"}}, 403),
    ],
)
async def test_a_handshake_that_cannot_be_honoured_is_refused(node, options, code):
    async with dialled(node) as client:
        with pytest.raises(Closed) as closed:
            await client.open(**options)
        assert closed.value.code == code
