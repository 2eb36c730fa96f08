"""Queues and replay through the asyncio client alone, on a healthy site of three nodes."""

import asyncio
import os
from datetime import UTC, datetime, timedelta

import pytest
import pytest_asyncio

import meshmq
from meshmq import DeadLetter, Replay, wire
from tests.support.admin import call
from tests.support.load import publish_all, take
from tests.support.waiting import DEADLINE_S, eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(loop_scope="module")
async def client(eu, name):
    """In a tenant of its own, which has its own replay log and dead letters."""
    await call(eu, "PUT", f"tenants/{name}", {})
    async with meshmq.connect(f"{eu.nodes[1].url}/{name}") as client:
        yield client


@pytest_asyncio.fixture(loop_scope="module")
async def queue(client):
    # Every character of the name must survive being put in a URL.
    queue = client.queue("a/b c%2F#é")
    await queue.create(subscriptions=["t"])
    return queue


async def listed(handle, **options):
    return [message async for message in handle.browse(**options)]


async def texts(handle, **options):
    return [message.text for message in await listed(handle, **options)]


async def next_texts(consumer, count):
    messages = await take(consumer, count)
    for message in messages:
        await message.ack()
    return [message.text for message in messages]


async def test_browsing_and_consuming_show_the_same_message(client, queue):
    options = {"key": "k", "reply_to": "r", "correlation_id": "c", "priority": 0}
    properties = {"raw": b"\xff", "n": 2**63, "half": 0.5, "no": None}
    past = datetime(2020, 1, 1, tzinfo=UTC)
    receipt = await client.publish(
        "t", {"é": 1}, properties=properties, ttl_ms=3_600_000, deliver_at=past, **options
    )
    (stored,) = await listed(queue)
    assert stored == await queue.get_message(receipt.id)
    async with client.consume(queue.name) as consumer:
        (received,) = await take(consumer, 1)
    for message in (stored, received):
        assert (message.id, message.topic, message.json()) == (receipt.id, "t", {"é": 1})
        assert {name: getattr(message, name) for name in options} == options
        assert (message.properties, message.content_type) == (properties, "application/json")
        assert message.expires_at == received.time + timedelta(hours=1)
        assert (message.failures, message.dead_letter) == (0, None)
    assert (received.deliver_at, stored.state) == (past, "ready")


async def test_a_body_that_is_not_text_or_json_says_so(client, queue):
    await client.publish("t", b"a\xff")
    (stored,) = await listed(queue)
    async with client.consume(queue.name) as consumer:
        for message in (stored, *await take(consumer, 1)):
            assert (message.body, message.priority, message.expires_at) == (b"a\xff", 4, None)
            with pytest.raises(ValueError, match="not UTF-8 at byte 1"):
                _ = message.text
            with pytest.raises(ValueError, match="not JSON"):
                message.json()


async def test_browsing_goes_through_every_page_and_gets_whole_bodies(client, queue):
    ids = await publish_all(client, "t", 350)
    large = os.urandom(10_000_000)
    ids.append((await client.publish("t", large, properties={"a b": "&=%+"})).id)
    assert [message.id for message in await listed(queue, body_bytes=0)] == ids
    (whole,) = await listed(queue, selector="\"a b\" = '&=%+'")
    assert (whole.body == large, whole.truncated) == (True, False)
    cut = (await listed(queue, body_bytes=3))[-1]
    assert (cut.body, cut.body_bytes, cut.truncated) == (large[:3], len(large), True)


async def test_settings_pauses_and_purging(client, queue):
    assert (await queue.update(max_bytes="1 MiB"))["subscriptions"] == ["t"]
    await queue.pause()
    await client.publish("t", "held")
    await queue.pause("publishing")
    with pytest.raises(meshmq.Refused, match="paused"):
        await client.publish("t", "refused")
    async with client.consume(queue.name) as consumer:
        described = await queue.describe()
        assert [described[key] for key in ("max_bytes", "depth", "in_flight")] == [2**20, 1, 0]
        await queue.resume()
        assert await next_texts(consumer, 1) == ["held"]
    await queue.resume("publishing")
    await publish_all(client, "t", 3)
    assert await queue.purge() == 3
    await client.publish("t")
    assert queue.name in [each["name"] for each in await client.queues()]
    assert await queue.delete() == 1
    with pytest.raises(meshmq.NotFound):
        await queue.describe()


async def test_priorities_delays_and_cancelling(client, queue):
    await client.publish("t", "usual")
    await client.publish("t", "urgent", priority=9)
    await client.publish("t", "soon", delay_ms=200)
    async with client.subscribe("t") as direct:
        far = await client.publish("t", "far", deliver_at="3000-01-01 00:00Z")
        assert (await take(direct, 1))[0].id == far.id
    async with client.consume(queue.name) as consumer:
        assert await next_texts(consumer, 3) == ["urgent", "usual", "soon"]
    (scheduled,) = await listed(queue, state="scheduled")
    assert (scheduled.id, scheduled.deliver_at) == (far.id, datetime(3000, 1, 1, tzinfo=UTC))
    await queue.delete_message(far.id)
    with pytest.raises(meshmq.NotFound, match=far.id):
        await queue.delete_message(far.id)


async def test_copying_and_moving(client, queue):
    other = client.queue("other")
    await other.create()
    first, second = await publish_all(client, "t", 2)
    await queue.copy_message(first, other.name)
    await queue.move_message(second, other.name)
    assert (await texts(queue), await texts(other)) == (["0"], ["0", "1"])


async def test_only_a_nack_counts_as_a_failure_and_dead_letters_go_back(client, queue):
    dead = client.queue("#DEAD_MSG_QUEUE")
    await queue.update(max_redeliveries=1)
    receipt = await client.publish("t", "poison")
    async with client.consume(queue.name) as consumer:
        for disposition, failures in [("release", 0), ("release", 0), ("nack", 0), ("nack", 1)]:
            (message,) = await take(consumer, 1)
            assert message.failures == failures
            await getattr(message, disposition)(confirm=True)
    async with client.consume(dead.name) as consumer:
        (message,) = await take(consumer, 1)
        assert message.dead_letter == DeadLetter("max-redeliveries", queue.name)
    await client.publish("t", "stale", ttl_ms=1)
    await eventually(lambda: _has_depth(dead, 2))
    assert (await listed(dead))[1].dead_letter == DeadLetter("expired", queue.name)
    assert (await dead.send_back_all(dry_run=True))["sent_back"] == 2
    assert await dead.send_back(receipt.id) == queue.name
    assert await texts(queue) == ["poison"]
    assert await dead.send_back_all() == {"sent_back": 1, "left": 0, "problem": None}


async def _has_depth(queue, depth):
    return (await queue.describe())["depth"] == depth


@pytest.mark.parametrize("count", [6, 2 * wire.RANGES_PER_FRAME_MAX + 100])
async def test_leaving_fails_only_what_the_application_saw_and_still_holds(client, queue, count):
    await publish_all(client, "t", count + 2)
    async with client.consume(queue.name, credit=count + 2) as consumer:
        for message in (await take(consumer, count))[::2]:
            await message.ack()
    failures = {int(message.text): message.failures for message in await listed(queue)}
    assert failures == dict.fromkeys(range(1, count, 2), 1) | {count: 0, count + 1: 0}


async def test_a_selector_leaves_the_rest_in_the_queue(client, queue):
    for number in range(4):
        await client.publish("t", str(number), properties={"n": number})
    async with client.consume(queue.name, selector="n IN ('1') OR n >= 2") as consumer:
        assert await next_texts(consumer, 2) == ["2", "3"]
    assert await texts(queue) == ["0", "1"]


async def test_a_consumer_is_told_of_its_turns_even_if_its_callback_fails(client, queue, caplog):
    told = []

    async def note(active):
        told.append(active)

    async with client.consume(queue.name, on_activity=lambda active: 1 / 0) as first:
        await first.wait_active(DEADLINE_S)
        second = await client.consume(queue.name, on_activity=note).__aenter__()
        with pytest.raises(TimeoutError):
            await second.wait_active(0.01)
    epoch = await second.wait_active(DEADLINE_S)
    ending = asyncio.ensure_future(second.wait_inactive(DEADLINE_S))
    await client.publish("t")
    await queue.purge()
    await ending
    assert await second.wait_active(DEADLINE_S) > epoch
    await second.close()
    await eventually(lambda: told == [True, False, True, False])
    assert "ZeroDivisionError" in caplog.text
    with pytest.raises(meshmq.ClientClosed):
        await second.wait_active()


async def test_a_temporary_queue_goes_with_its_consumer(client):
    async with client.consume_temporary("t", "u/>", "!u/not") as consumer:
        for topic in ("t", "u/not", consumer.address):
            await client.publish(topic, topic)
        assert await next_texts(consumer, 2) == ["t", consumer.address]
    with pytest.raises(meshmq.NotFound):
        await client.queue(consumer.queue).describe()


async def test_a_topic_endpoint_keeps_what_matches_while_its_consumer_is_away(client):
    endpoint = client.topic_endpoint("a/b")
    with pytest.raises(meshmq.NotFound):
        await client.consume_endpoint("a/b").__aenter__()
    async with client.consume_endpoint("a/b", "t", selector="@key = 'yes'"):
        pass
    for key in ("no", "yes"):
        await client.publish("t", key, key=key)
    assert (await endpoint.describe())["depth"] == 1
    assert [each["subscription"] for each in await client.topic_endpoints()] == ["t"]
    await endpoint.update(subscription="u")
    await client.publish("u", "new", key="yes")
    async with client.consume_endpoint("a/b") as consumer:
        assert await next_texts(consumer, 2) == ["yes", "new"]
    assert await endpoint.delete() == 0


async def test_replay_from_a_handle_and_at_bind_and_trimming(client, queue):
    log = client.replay_log()
    with pytest.raises(meshmq.NotFound):
        await client.consume(queue.name, replay=True).__aenter__()
    assert (await log.create(max_bytes="1MB"))["max_bytes"] == 10**6
    ids = await publish_all(client, "t", 3)
    logged = await listed(log)
    assert [(message.id, message.state) for message in logged] == [(each, None) for each in ids]
    counts = await queue.replay(after_id=ids[0], dry_run=True)
    assert (counts["messages"], counts["deleted_messages"]) == (2, 3)
    async with client.consume(queue.name, replay=Replay(after_id=ids[0])) as consumer:
        await client.publish("t", "live")
        assert await next_texts(consumer, 3) == ["1", "2", "live"]
        await queue.replay(from_time=logged[0].time, until_time="3000-01-01Z")
        assert await next_texts(consumer, 4) == ["0", "1", "2", "live"]
    await queue.replay()
    await queue.cancel_replay()
    assert (await queue.describe())["replay_state"] == "failed"
    assert await log.trim(logged[0].time) == 0
    assert await log.trim(None, dry_run=True) == (await log.describe())["depth"] == 4
    assert (await log.trim("3000-01-01Z"), await log.delete()) == (4, 0)


async def test_a_mistake_changes_nothing_and_leaves_the_client_usable(client, queue):
    receipt = await client.publish("t", "kept")

    def bind(**options):
        return client.consume(queue.name, **options).__aenter__()

    for mistake, words in [
        (lambda: bind(selector="a == 1"), "position 3"),
        (lambda: bind(selector="a" * 20_000_000), "2,000 bytes"),
        (lambda: bind(selector="\ud800"), "Unicode"),
        (lambda: bind(selector=1), "must be text"),
        (lambda: bind(replay="yes"), "meshmq.Replay"),
        (lambda: bind(replay=Replay(after_id="x" * 257)), "id"),
        (lambda: bind(replay=Replay(after_id=receipt.id, from_time="2020-01-01Z")), "not both"),
        (lambda: bind(on_activity=1), "function"),
        (lambda: client.consume_temporary(grace_ms=-1), "grace_ms"),
        (lambda: client.consume_endpoint("", "t"), "is empty"),
        (lambda: listed(queue, selector="a >"), "position 4"),
        (lambda: listed(queue, state="x" * 20_000), "too large"),
        (lambda: queue.update(max_byte=1), "max_bytes"),
        (lambda: queue.update(subscriptions={"t"}), "JSON has no set"),
        (lambda: queue.update(selector="a" * 20_000_000), "too large"),
        (lambda: queue.pause("both"), "delivery"),
        (lambda: queue.replay(from_time="2020-01-01"), "time zone"),
        (lambda: queue.delete_message(""), "id"),
        (lambda: queue.delete_message(".."), "id"),
        (lambda: queue.delete_message(None), "must be text"),
    ]:
        with pytest.raises(meshmq.InvalidInput, match=words):
            await mistake()
    assert await texts(queue) == ["kept"]
