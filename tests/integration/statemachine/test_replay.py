"""Replay on a site of three nodes, over HTTP and the client."""

import asyncio
from collections import defaultdict

import pytest
import pytest_asyncio

import meshmq
from tests.support.admin import call, depth, get_queue, put_queue, queue_reaches
from tests.support.browsing import acknowledged, browse, ids_in, queue_subpath
from tests.support.load import drain, publish_all, take
from tests.support.meshes import connect
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(loop_scope="module")
async def client(eu):
    """A client of a site whose replay log is new, and keeps everything."""
    await call(eu, "PUT", "replay-log", {})
    async with connect(eu) as client:
        yield client
    await eu.nodes[0].request("DELETE", "/api/v1/replay-log")


async def replay(where, queue: str, **request):
    return await call(where, "POST", queue_subpath(queue, "/replay"), request)


async def replayed_ids(where, queue: str, **request) -> list[str]:
    await replay(where, queue, **request)
    await queue_reaches(where, queue, replay_state="pending")
    return await ids_in(where, queue_subpath(queue))


async def publish_apart(site, client, topic: str, count: int) -> list[dict]:
    """Return logged messages, each with a later time than the one before."""
    logged = []
    while len(logged) < count:
        await client.publish(topic)
        logged = await browse(site, "replay-log")
        if len({each["time"] for each in logged}) < len(logged):
            await call(site, "POST", "replay-log/trim", {"before_time": None})
            logged = []
    return logged


async def test_a_consumer_that_lost_its_database_gets_the_important_orders_again(eu, client):
    first, second, third = eu.nodes
    await call(first, "PUT", "replay-log", {"max_bytes": "400MB", "subscriptions": ["orders/*/1"]})
    await put_queue(second, "A", "orders/>")
    await put_queue(third, "B", "orders/uk/*", "orders/tr/*")
    topics = [f"orders/{country}/{rank}" for country in ("tr", "uk", "us") for rank in (1, 0)]
    ids = {topic: (await client.publish(topic)).id for topic in topics}
    log = await call(second, "GET", "replay-log")
    assert (await depth(eu, "A"), await depth(eu, "B"), log["depth"]) == (6, 4, 3)
    assert log["max_bytes"] == 400_000_000
    async with client.consume("B") as consumer:
        await acknowledged(consumer, 4)
    assert (await get_queue(eu, "B"))["replay_state"] == "none"

    assert (await replay(third, "B"))["deleted_messages"] == 0
    await queue_reaches(first, "B", replay_state="pending", depth=2)
    assert await ids_in(second, queue_subpath("A")) == list(ids.values())
    live = await client.publish("orders/uk/0")
    async with client.consume("B") as consumer:
        one, two, three = await take(consumer, 3)
        assert [(each.topic, each.id) for each in (one, two)] == [
            (topic, ids[topic]) for topic in ("orders/tr/1", "orders/uk/1")
        ]
        assert three.id == live.id
        await one.ack(confirm=True)
        queue = await get_queue(second, "B")
        assert (queue["replay_state"], queue["replay"]["remaining"]) == ("pending", 1)
        await two.ack(confirm=True)
        await queue_reaches(second, "B", replay_state="complete", depth=1)

    await put_queue(first, "later", "orders/us/>")
    assert await replayed_ids(first, "later") == [ids["orders/us/1"]]


async def test_a_replay_starts_at_a_time_or_after_an_id_and_ends_at_a_time(eu, client, name):
    await put_queue(eu, name, name)
    logged = await publish_apart(eu, client, name, 5)
    ids, times = [each["id"] for each in logged], [each["time"] for each in logged]
    assert await replayed_ids(eu, name, from_time=times[2]) == ids[2:]
    assert await replayed_ids(eu, name, after_id=ids[2]) == ids[3:]
    assert await replayed_ids(eu, name, after_id=ids[0], until_time=times[3]) == ids[1:4]
    assert await replayed_ids(eu, name, from_time="2000-01-01 00:00:00+01:00") == ids
    assert (await replay(eu, name, after_id=ids[-1]))["deleted_messages"] == 5
    await queue_reaches(eu, name, replay_state="complete", depth=0)


async def test_a_dry_run_counts_and_keep_existing_deletes_nothing(eu, client, name):
    logged = await publish_all(client, name, 3)
    await publish_all(client, "elsewhere", 4)
    await put_queue(eu, name, name)
    await call(eu, "PUT", "replay-log", {"subscriptions": ["elsewhere"]})
    existing = await publish_all(client, name, 2)
    counts = await replay(eu, name, dry_run=True)
    left_out = {"dead_lettered_messages": 2, "discarded_messages": 0}
    assert counts == {"dry_run": True, "messages": 3, "deleted_messages": 2, **left_out}
    assert (await replay(eu, name, dry_run=True, keep_existing=True))["deleted_messages"] == 0
    assert await ids_in(eu, queue_subpath(name)) == existing
    assert (await get_queue(eu, name))["replay_state"] == "none"
    assert sorted(await replayed_ids(eu, name, keep_existing=True)) == sorted(existing + logged)


async def test_what_a_consumer_held_before_a_replay_cannot_acknowledge_its_copy(eu, client, name):
    await put_queue(eu, name, name)
    ids = await publish_all(client, name, 3)
    async with client.consume(name) as consumer:
        held = await take(consumer, 3)
        assert (await replay(eu, name))["deleted_messages"] == 3
        again = await take(consumer, 3)
        assert [each.id for each in again] == ids and again[0].epoch > held[0].epoch
        with pytest.raises(meshmq.StaleEpoch):
            await held[0].ack(confirm=True)
        assert await depth(eu, name) == 3


async def test_messages_from_another_site_are_replayed_and_not_forwarded_again(
    eu, us, client, name
):
    await put_queue(eu, name, name)
    await put_queue(us, name, name)
    async with connect(us) as far:
        ids = await publish_all(far, name, 20)
    await queue_reaches(eu, name, depth=20)
    ids += await publish_all(client, name, 5)
    assert await replayed_ids(eu, name) == ids
    assert await replayed_ids(eu, name, after_id=ids[9]) == ids[10:]
    last = await client.publish(name)
    await eventually(lambda: holds(us, name, last.id))
    assert [message.id for message in await drain(us.url, name)] == [*ids, last.id]


async def holds(where, queue: str, message_id: str) -> bool:
    return message_id in await ids_in(where, queue_subpath(queue))


async def test_a_replay_into_a_queue_ordered_by_key_keeps_each_key_apart(eu, client, name):
    await put_queue(eu, name, name, access="non-exclusive", order_by_key=True)

    async def publish(numbers: range) -> None:
        send = client.publish_nowait
        await asyncio.gather(*(send(name, b"%d" % each, key=f"k{each % 5}") for each in numbers))

    await publish(range(100))
    await replay(eu, name)
    await publish(range(100, 150))
    seen, busy = defaultdict(list), set()

    async def work(node) -> None:
        async with connect(node) as worker, worker.consume(name) as consumer:
            async for message in consumer:
                assert message.key not in busy
                busy.add(message.key)
                seen[message.key].append(int(message.body))
                await asyncio.sleep(0.001)
                busy.remove(message.key)
                await message.ack()

    async with asyncio.TaskGroup() as group:
        workers = [group.create_task(work(node)) for node in eu.nodes]
        await queue_reaches(eu, name, replay_state="complete", depth=0)
        for worker in workers:
            worker.cancel()
    assert seen == {f"k{key}": list(range(key, 150, 5)) for key in range(5)}


async def test_a_topic_endpoint_replays_what_its_selector_takes(eu, client, name):
    ids = [(await client.publish(name, properties={"n": number})).id for number in range(4)]
    path = f"topic-endpoints/{name}"
    await call(eu, "PUT", path, {"subscription": name, "selector": "n >= 2"})
    assert (await call(eu, "POST", f"{path}/replay", {"dry_run": True}))["messages"] == 2
    await call(eu, "POST", f"{path}/replay", {})
    async with client.consume_endpoint(name) as consumer:
        assert [each.id for each in await acknowledged(consumer, 2)] == ids[2:]
    assert (await call(eu, "GET", path))["replay_state"] == "complete"


async def test_a_replay_that_cannot_start_deletes_nothing(eu, client, name):
    await put_queue(eu, name, name)
    logged = await publish_apart(eu, client, name, 3)
    held = await ids_in(eu, queue_subpath(name))
    await call(eu, "POST", "replay-log/trim", {"before_time": logged[2]["time"]})
    trimmed, unknown = logged[0]["id"], logged[2]["id"] + "9"

    async def refusal(**request) -> tuple[int, str, str]:
        path = f"/api/v1/{queue_subpath(name, '/replay')}"
        status, answer = await eu.nodes[1].request("POST", path, json=request)
        assert await ids_in(eu, queue_subpath(name)) == held
        assert (await get_queue(eu, name))["replay_state"] == "none"
        return status, answer["code"], answer["message"]

    for message_id in (trimmed, unknown):
        status, code, message = await refusal(after_id=message_id)
        assert (status, code) == (404, "message-not-found") and message_id in message
    assert (await refusal(from_time=logged[0]["time"]))[:2] == (409, "replay-unavailable")
    assert (await refusal(from_time=logged[2]["time"], until_time=logged[0]["time"]))[0] == 400
    await call(eu, "DELETE", "replay-log")
    assert (await refusal())[:2] == (404, "replay-log-not-found")


async def stalled_replay(site, client, name: str) -> list[str]:
    """Start a replay of 50 messages into a queue of 20, of which it may fill half."""
    ids = await publish_all(client, name, 50, size=1000)
    await put_queue(site, name, name, max_messages=20)
    await replay(site, name)
    await queue_reaches(site, name, replay_state="active", depth=10)
    return ids


async def test_a_replay_larger_than_its_queue_goes_on_as_consumers_make_room(eu, client, name):
    ids = await stalled_replay(eu, client, name)
    async with client.consume(name) as consumer:
        assert [each.id for each in await acknowledged(consumer, 50)] == ids
    await queue_reaches(eu, name, replay_state="complete", depth=0)


@pytest.mark.parametrize(
    ("method", "path", "document"),
    [
        ("POST", "replay-log/trim", {"before_time": None}),
        ("DELETE", "replay-log", None),
    ],
    ids=["trimmed", "deleted"],
)
async def test_a_replay_that_the_log_leaves_behind_says_so(
    eu, client, name, method, path, document
):
    ids = await stalled_replay(eu, client, name)
    await call(eu, method, path, document)
    await queue_reaches(eu, name, replay_state="failed")
    assert "log" in (await get_queue(eu, name))["replay"]["reason"]
    left = await ids_in(eu, queue_subpath(name))
    assert left == ids[: len(left)]


async def test_a_full_log_waits_for_a_replay_only_so_far_and_then_says_so(eu, client, name):
    await stalled_replay(eu, client, name)
    await call(eu, "PUT", "replay-log", {"max_bytes": "5KB"})
    await publish_all(client, "elsewhere", 10, size=1_000_000)
    assert (await get_queue(eu, name))["replay_state"] == "active"
    await publish_all(client, "elsewhere", 10, size=1_000_000)
    queue = await get_queue(eu, name)
    assert queue["replay_state"] == "failed" and "trimmed past it" in queue["replay"]["reason"]


async def test_cancelling_removes_replayed_messages_and_keeps_live_ones(eu, client, name):
    await publish_all(client, name, 5)
    await put_queue(eu, name, name)
    await replayed_ids(eu, name)
    live = await publish_all(client, name, 2)
    await call(eu, "DELETE", queue_subpath(name, "/replay"))
    queue = await get_queue(eu, name)
    assert queue["replay_state"] == "failed" and "cancel" in queue["replay"]["reason"]
    assert [message.id for message in await drain(eu.url, name)] == live


async def test_a_full_log_drops_its_oldest_and_the_queues_keep_theirs(eu, client, name):
    await put_queue(eu, name, name)
    await call(eu, "PUT", "replay-log", {"max_bytes": "10KB"})
    ids = await publish_all(client, name, 30, size=1000)
    log = await call(eu, "GET", "replay-log")
    assert (log["depth"], log["trimmed"]) == (9, 21) and log["bytes"] <= 10_000
    assert await ids_in(eu, "replay-log", limit=4) == ids[21:]
    await call(eu, "PUT", "replay-log", {"max_age_ms": "1ms"})

    async def has_aged_out() -> bool:
        return (await call(eu, "GET", "replay-log"))["depth"] == 0

    await eventually(has_aged_out)
    assert [message.id for message in await drain(eu.url, name)] == ids
