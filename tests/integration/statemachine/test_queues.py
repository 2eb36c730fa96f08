"""Queues, subscribers and tenants on a healthy mesh of real processes."""

import asyncio
import contextlib
from datetime import UTC, datetime

import pytest

import meshmq
from meshmq import queue_topic
from tests.support.admin import call, depth, far_site, get_queue, put_queue, queue_reaches
from tests.support.load import drain, numbered, publish_all, take
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

DEAD = "#DEAD_MSG_QUEUE"
ORDERS = "BusinessSuite/Sales/SalesOrder"
ORDER_TOPICS = [
    *(f"{ORDERS}/{verb}/v1/BR01/10/01" for verb in ("Created", "Updated", "Blocked", "Released")),
    *(f"{ORDERS}/{verb}/v1/US01/99/01" for verb in ("Created", "Updated")),
]
ORDER_COUNTS = {
    f"{ORDERS}/Created/v1/BR01/10/01": 1,
    f"{ORDERS}/*/v1/BR01/10/01": 4,
    f"{ORDERS}/*/v1/>": 6,
}


async def until_topic(stream, last: str) -> list[meshmq.Message]:
    """A publisher's messages keep their order, so nothing before its last one is still to come."""
    messages = []
    while (message := (await take(stream, 1))[0]).topic != last:
        messages.append(message)
    return [message for message in messages if not message.topic.startswith("probe/")]


async def reaches(publisher, stream, topic: str) -> None:
    """Wait until a subscription has spread to the publisher's site."""

    async def is_heard() -> bool:
        await publisher.publish(topic, persistent=False)
        with contextlib.suppress(TimeoutError):
            return (await stream.receive(0.05)).topic == topic
        return False

    await eventually(is_heard)


def numbers(messages) -> list[int]:
    return [int(message.body) for message in messages]


@pytest.mark.parametrize("origin", range(4))
@pytest.mark.parametrize("persistent", [True, False], ids=["persistent", "direct"])
async def test_sales_orders_reach_subscribers_and_queues_on_every_node_once(
    shared_mesh, name, origin, persistent
):
    for site in shared_mesh.sites:
        await call(site, "PUT", f"tenants/{name}", {})
    for site in shared_mesh.sites:
        for subscription, count in ORDER_COUNTS.items():
            await put_queue(site, f"takes-{count}", subscription, tenant=name)
    async with contextlib.AsyncExitStack() as stack:
        enter, streams = stack.enter_async_context, []
        clients = [await enter(meshmq.connect(f"{node.url}/{name}")) for node in shared_mesh.nodes]
        for client in clients:
            for subscription, count in ORDER_COUNTS.items():
                probe = f"probe/{len(streams)}"
                streams.append((await enter(client.subscribe(subscription, probe, "end")), count))
                await reaches(clients[origin], streams[-1][0], probe)
        for topic in [*ORDER_TOPICS, "end"]:
            await clients[origin].publish(topic, persistent=persistent)
        for stream, count in streams:
            assert [each.topic for each in await until_topic(stream, "end")] == ORDER_TOPICS[:count]
    for site in shared_mesh.sites:
        await queue_reaches(site, "takes-6", name, depth=6)
        for count in ORDER_COUNTS.values():
            held = await drain(f"{site.url}/{name}", f"takes-{count}")
            assert [message.topic for message in held] == ORDER_TOPICS[:count]


async def test_a_subscription_is_in_effect_in_the_whole_site_once_entered(eu, name):
    async with meshmq.connect(eu.nodes[0].url) as one, meshmq.connect(eu.nodes[1].url) as other:
        for number in range(20):
            async with one.subscribe(f"/{name}/{number}", f"/{name}/{number}*") as stream:
                receipt = await other.publish(f"/{name}/{number}")
                await other.publish(f"/{name}/{number}.", persistent=False)
                assert [message.id for message in await take(stream, 2)] == [receipt.id, None]


async def test_exceptions_keep_messages_off_a_queue_and_off_the_link(eu, us, name):
    for site in (eu, us):
        await put_queue(site, name, f"{name}/>", f"!{name}/secret*/>")
    await put_queue(us, f"{name}-local", f"#noexport/{name}/>")
    before = await far_site(eu, "us")
    async with meshmq.connect(eu.url) as client:
        receipts = [await client.publish(f"{name}/{end}") for end in ("secrets/1", "secrets")]
    assert [(each.queues, each.sites) for each in receipts] == [(0, 0), (1, 1)]
    await queue_reaches(us, name, depth=1)
    after = await far_site(eu, "us")
    assert after["forwarded"] + after["outbox_depth"] == (
        before["forwarded"] + before["outbox_depth"] + 1
    )
    for site in (eu, us):
        assert [message.id for message in await drain(site.url, name)] == [receipts[1].id]


async def test_only_wanted_direct_messages_cross_the_link(eu, us, name):
    async def crossed() -> int:
        return (await call(us, "GET", "mesh"))["counters"]["direct_sent_to_sites"]

    async def stops_crossing() -> bool:
        before = await crossed()
        await near.publish(f"{name}/wanted", persistent=False)
        await near.flush()
        return await crossed() == before

    async with meshmq.connect(us.url) as near, meshmq.connect(eu.url) as far:
        async with far.subscribe(f"{name}/wanted", f"probe/{name}") as stream:
            await reaches(near, stream, f"probe/{name}")
            await near.flush()
            before = await crossed()
            for end in ("unwanted", "unwanted", "wanted"):
                await near.publish(f"{name}/{end}", persistent=False)
            assert await until_topic(stream, f"{name}/wanted") == []
            assert await crossed() == before + 1
        await eventually(stops_crossing)


async def test_bodies_and_typed_properties_arrive_untouched_at_the_far_site(eu, us, name):
    properties = [("t", "São"), ("i", -1), ("f", 1.0), ("b", True), ("t", b"\xff"), ("n", None)]
    fields = {"key": "k", "reply_to": "r", "correlation_id": "c", "content_type": "a/b"}
    bodies = [b"", bytes(range(256)), b'\xef\xbb\xbf{"specversion": "1.1" ']
    await put_queue(us, name, name)
    async with meshmq.connect(eu.url, client_id="sender") as client:
        for body in bodies:
            await client.publish(name, body, properties=properties, **fields)
    await queue_reaches(us, name, depth=3)
    messages = await drain(us.url, name)
    assert [message.body for message in messages] == bodies
    for message in messages:
        assert repr(message.property_list) == repr(properties)
        assert message.properties["t"] == b"\xff"
        assert {field: getattr(message, field) for field in fields} == fields
        assert (message.client_id, message.user) == ("sender", "")
        assert abs(datetime.now(UTC) - message.time).total_seconds() < 3600


async def test_credit_bounds_what_is_in_flight(eu, name):
    await put_queue(eu, name, name)
    async with meshmq.connect(eu.url) as client, client.consume(name, credit=3) as consumer:
        await publish_all(client, name, 10)
        held = await take(consumer, 3)
        assert (await get_queue(eu, name))["in_flight"] == 3
        await held[1].ack(confirm=True)
        assert numbers(await take(consumer, 1)) == [3]
        queue = await get_queue(eu, name)
        assert (queue["depth"], queue["in_flight"]) == (9, 3)


async def test_a_nack_comes_again_and_a_rejected_message_is_dead_lettered(eu, name):
    await call(eu, "PUT", f"tenants/{name}", {})
    await put_queue(eu, "q", "t", tenant=name)
    async with meshmq.connect(f"{eu.url}/{name}") as client, client.consume("q") as consumer:
        ids = await publish_all(client, "t", 3)
        acked, nacked, rejected = await take(consumer, 3)
        await acked.ack()
        await rejected.reject()
        await nacked.nack()
        (again,) = await take(consumer, 1)
        await nacked.ack(confirm=True)  # A second disposition must not settle the redelivery.
        assert (again.id, again.redelivered, nacked.redelivered) == (ids[1], True, False)
        assert await depth(eu, "q", name) == 1
    dead = await drain(f"{eu.url}/{name}", DEAD)
    assert [(message.id, message.topic) for message in dead] == [(ids[2], "t")]


async def test_what_a_consumer_leaves_returns_in_the_original_order(eu, name):
    await put_queue(eu, name, name)
    async with meshmq.connect(eu.url) as client:
        await publish_all(client, name, 8)
        async with client.consume(name, credit=6) as consumer:
            await take(consumer, 6)
        async with client.consume(name) as consumer:
            messages = await take(consumer, 8)
            assert [message.redelivered for message in messages] == [True] * 6 + [False] * 2
            for number in (5, 1, 2):
                await messages[number].ack()
    assert numbers(await drain(eu.url, name)) == [0, 3, 4, 6, 7]


async def test_consumers_of_a_non_exclusive_queue_take_turns(eu, name):
    await put_queue(eu, name, name, access="non-exclusive")
    async with contextlib.AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(meshmq.connect(node.url)) for node in eu.nodes]
        consumers = [await stack.enter_async_context(client.consume(name)) for client in clients]
        for number in range(9):
            await clients[0].publish(name, numbered(number))
        taken = [numbers(await take(consumer, 3)) for consumer in consumers]
        assert taken == [[0, 3, 6], [1, 4, 7], [2, 5, 8]]
        await consumers[0].close()
        assert sorted(numbers(await take(consumers[1], 1) + await take(consumers[2], 1))) == [0, 3]


@pytest.mark.parametrize("limit", [{"max_messages": 2}, {"max_bytes": 2500}])
async def test_a_full_queue_refuses_by_name_and_nobody_gets_the_message(eu, us, name, limit):
    await put_queue(eu, f"{name}-small", name, **limit)
    for site in (eu, us):
        await put_queue(site, name, name, f"{name}/end")
    async with meshmq.connect(eu.url) as client, client.subscribe(name, f"{name}/end") as stream:
        ids = await publish_all(client, name, 2, size=1000)
        with pytest.raises(meshmq.Refused, match=f"'{name}-small'.*{min(limit)}") as caught:
            await client.publish(name, bytes(1000))
        assert caught.value.code == "queue-full"
        last = await client.publish(f"{name}/end")
        assert [message.id for message in await until_topic(stream, f"{name}/end")] == ids
        await queue_reaches(us, name, depth=3)
        for site in (eu, us):
            assert [message.id for message in await drain(site.url, name)] == [*ids, last.id]
        async with client.consume(f"{name}-small") as consumer:
            await (await take(consumer, 1))[0].ack(confirm=True)
        assert (await client.publish(name, bytes(1000))).queues == 2


async def test_a_full_tenant_refuses_by_name_and_other_tenants_go_on(eu, name):
    await call(eu, "PUT", f"tenants/{name}", {"max_bytes": 3500})
    for queue, tenant in (("one", name), ("two", name), (name, "")):
        await put_queue(eu, queue, name, tenant=tenant)
    async with meshmq.connect(f"{eu.url}/{name}") as client, meshmq.connect(eu.url) as other:
        await client.publish(name, bytes(1000))
        with pytest.raises(meshmq.Refused, match=f"Tenant '{name}'") as caught:
            await client.publish(name, bytes(1000))
        assert caught.value.code == "tenant-full"
        assert (await other.publish(name, bytes(5000))).queues == 1
    assert [await depth(eu, queue, name) for queue in ("one", "two")] == [1, 1]


async def test_tenants_are_isolated_however_they_are_chosen(eu, us, name):
    await call(eu, "PUT", f"tenants/{name}", {})
    await put_queue(eu, name, name, tenant=name)
    for site in (eu, us):
        await put_queue(site, name, name)
    node = eu.nodes[2]
    urls = [
        f"{node.url}/{name}",
        f"{node.url}?tenant={name}",
        node.url.replace("//", f"//u@{name}@"),
    ]
    async with meshmq.connect(node.url) as default, default.subscribe(name) as stream:
        for url in urls:
            async with meshmq.connect(url) as client:
                assert (await client.publish(name))[1:] == (1, 0)
        assert (await node.request("POST", f"/TOPIC/{name}?tenant={name}"))[0] == 200
        own = await default.publish(name)
        assert (await take(stream, 1))[0].id == own.id
    assert (await depth(eu, name, name), await depth(eu, name)) == (4, 1)
    with pytest.raises(meshmq.NotFound, match="no tenant named 'absent'"):
        await meshmq.connect(f"{node.url}/absent")


async def test_deleting_a_queue_withdraws_its_subscriptions_from_other_sites(eu, us, name):
    await put_queue(us, name, name)
    await call(us, "DELETE", f"queues/{name}")
    async with meshmq.connect(eu.url) as client:

        async def is_unwanted() -> bool:
            return (await client.publish(name)).sites == 0

        await eventually(is_unwanted)
        with pytest.raises(meshmq.Refused, match="mandatory"):
            await client.publish(name, mandatory=True)


async def test_a_message_for_a_queue_by_name_reaches_nobody_else(eu, name):
    await put_queue(eu, name)
    async with (
        meshmq.connect(eu.url) as client,
        client.subscribe(queue_topic(name), name) as stream,
    ):
        assert (await client.publish(queue_topic(name))).queues == 1
        await client.publish(name)
        assert await until_topic(stream, name) == []
        with pytest.raises(meshmq.NotFound):
            await client.publish(queue_topic("absent"))


async def test_deleting_a_queue_ends_its_consumers_and_not_their_client(eu, name):
    await put_queue(eu, name)
    async with meshmq.connect(eu.nodes[1].url) as client:
        async with client.consume(name) as consumer:
            await call(eu, "DELETE", f"queues/{name}")
            with pytest.raises(meshmq.NotFound, match="was deleted"):
                await take(consumer, 1)
        with pytest.raises(meshmq.NotFound):
            await client.consume(name).__aenter__()
        assert (await client.publish(name)).id


async def test_a_read_on_any_node_reflects_what_was_answered_before(eu, name):
    await put_queue(eu, name, name)
    async with meshmq.connect(eu.nodes[0].url) as client:
        for count in range(1, 16):
            await client.publish(name)
            assert await asyncio.gather(*(depth(node, name) for node in eu.nodes)) == [count] * 3
            await put_queue(eu.nodes[count % 3], name, name, max_messages=100 + count)
            assert (await get_queue(eu.nodes[count % 3 - 1], name))["max_messages"] == 100 + count
