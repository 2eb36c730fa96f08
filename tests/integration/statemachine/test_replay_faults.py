"""Replay and failed messages, when nodes die and disks fill."""

import asyncio
import contextlib

from tests.support.admin import (
    call,
    depth,
    followers,
    get_queue,
    put_queue,
    queue_reaches,
    start_site,
)
from tests.support.browsing import acknowledged, ids_in, queue_subpath
from tests.support.disks import used_bytes, with_faulty_disk
from tests.support.load import Load, drain, publish_all, take
from tests.support.meshes import connect, kill
from tests.support.waiting import eventually

SMALL_DISK_BYTES = 32 * 2**20
DEAD = "#DEAD_MSG_QUEUE"


async def with_small_disks(mesh, nodes: int = 3, capacity: int = SMALL_DISK_BYTES):
    site = mesh.add_site("eu", nodes=nodes)
    for node in site.nodes:
        with_faulty_disk(node).write_text(str(capacity))
    await mesh.start()
    return site


async def test_the_important_orders_are_replayed_although_the_leader_dies(mesh):
    site = await start_site(mesh)
    await call(site, "PUT", "replay-log", {"max_bytes": "400MB", "subscriptions": ["orders/*/1"]})
    await put_queue(site, "A", "orders/>")
    await put_queue(site, "B", "orders/uk/*", "orders/tr/*")
    async with connect(site) as client:
        for country in ("tr", "uk", "us"):
            for rank in (1, 0):
                await client.publish(f"orders/{country}/{rank}")
        assert len(await drain(site.url, "B")) == 4
        leader = await site.leader()
        await call(leader, "POST", "queues/B/replay", {})
        await leader.kill()
        await queue_reaches(site, "B", replay_state="pending", depth=2)
        await kill(site)
        await mesh.start()
        await queue_reaches(site, "B", replay_state="pending", depth=2)
        await client.publish("orders/uk/0")
    topics = [message.topic for message in await drain(site.url, "B")]
    assert topics == ["orders/tr/1", "orders/uk/1", "orders/uk/0"]
    await queue_reaches(site, "B", replay_state="complete", depth=0)
    assert (await depth(site, "A"), (await call(site, "GET", "replay-log"))["depth"]) == (7, 3)


async def test_killing_the_leader_in_mid_replay_leaves_no_gap_or_repeat_at_the_join(mesh):
    site = await start_site(mesh)
    await call(site, "PUT", "replay-log", {})
    leader, (follower, other) = await site.leader(), await followers(site)
    async with connect(follower) as client:
        old = await publish_all(client, "t", 4000, size=4000)
    # A replay fills half of this, so it cannot end before the consumer is far into it.
    await put_queue(site, "q", "t", max_bytes="8MB")
    load = Load("t", "q")
    async with load.publishing(site.url), connect(follower) as client:
        await load.accepts_more()
        assert (await call(other, "POST", "queues/q/replay", {}))["deleted_messages"]
        async with client.consume("q") as consumer:
            early = await acknowledged(consumer, 1000)
            assert (await get_queue(other, "q"))["replay_state"] == "active"
            await leader.kill()
        await load.accepts_more()
        async with load.consuming(other.url):
            await queue_reaches(other, "q", replay_state="complete")
            await load.delivers_more()
    await leader.start()
    rest = [*load.deliveries, *await drain(leader.url, "q")]
    seen = {message.id: None for message in early}
    for message in rest:
        assert message.id not in seen or message.redelivered
        seen[message.id] = None
    assert list(seen) == [*old, *load.accepted.values()]
    assert not (load.refused or load.unknown)
    replayed = (await get_queue(leader, "q"))["replay"]["replayed"]
    assert len(old) < replayed < len(seen)  # So the join fell within the live traffic.


async def test_every_consumer_times_out_once_and_delivery_goes_on(mesh):
    site = await start_site(mesh)
    for access in ("exclusive", "non-exclusive"):
        await put_queue(site, access, access, access=access, ack_timeout_ms="300ms")
        async with contextlib.AsyncExitStack() as stack:
            enter = stack.enter_async_context
            clients = [await enter(connect(node)) for node in site.nodes]
            consumers = [await enter(each.consume(access, credit=1)) for each in clients]
            ids, done = await publish_all(clients[0], access, 20), set()

            async def stall_once_then_work(consumer, done=done) -> None:
                (ignored,) = await take(consumer, 1)
                async for message in consumer:
                    assert message.epoch > ignored.epoch
                    done.add(message.id)
                    await message.ack()

            async with asyncio.TaskGroup() as group:
                workers = [group.create_task(stall_once_then_work(each)) for each in consumers]
                await queue_reaches(site, access, depth=0)
                for worker in workers:
                    worker.cancel()
            queue = await get_queue(site, access)
            assert done == set(ids) and len(queue["consumers"]) == 3
            assert queue["counters"]["timed_out"] >= 3


async def test_under_a_disk_alarm_replay_waits_copies_are_refused_and_dead_letters_are_free(mesh):
    site = await with_small_disks(mesh)
    node, full = site.nodes[0], site.nodes[-1]
    await call(site, "PUT", "replay-log", {})
    await put_queue(site, "failing", "t")
    async with connect(site) as client:
        ids = await publish_all(client, "t", 40, size=100_000)
        await put_queue(site, "late", "t")
        ballast = full.data / "ballast"
        with ballast.open("wb") as file:
            file.truncate(SMALL_DISK_BYTES)

        async def is_refused() -> bool:
            return (await node.request("POST", "/TOPIC/unlogged"))[1].get("code") == "disk-full"

        await eventually(is_refused)
        before = used_bytes(node)
        await call(site, "POST", "queues/late/replay", {})
        path = f"/api/v1/queues/failing/messages/{ids[0]}/copy"
        status, answer = await node.request("POST", path, json={"to": "late"})
        assert (status, answer["code"]) == (503, "disk-full") and full.name in answer["message"]
        async with client.consume("failing") as consumer:
            for message in await take(consumer, 40):
                await message.reject(confirm=True)
        assert await ids_in(site, queue_subpath(DEAD), body_bytes=1) == ids
        assert used_bytes(node) - before < 100_000
        late = await get_queue(site, "late")
        assert (late["replay_state"], late["depth"]) == ("active", 0)

        ballast.unlink()
        async with client.consume("late") as consumer:
            assert [message.id for message in await acknowledged(consumer, 40)] == ids


async def test_disk_use_levels_off_near_the_live_messages_and_the_replay_log(mesh):
    site = await with_small_disks(mesh, 1)
    (node,) = site.nodes
    await call(site, "PUT", "replay-log", {"max_bytes": "5MB"})
    for name in ("held", "passing"):
        await put_queue(site, name, name)
    async with connect(site) as client, client.consume("passing") as consumer:
        held = await publish_all(client, "held", 100, size=10_000)
        for _ in range(60):  # Twice what the disk holds.
            await publish_all(client, "passing", 100, size=10_000)
            await acknowledged(consumer, 100)
    await eventually(lambda: used_bytes(node) < 11e6)
    await node.kill()
    await node.start()
    await call(site, "POST", "queues/passing/replay", {})
    await queue_reaches(site, "passing", replay_state="pending", depth=499)
    assert [int(each.body) for each in await drain(site.url, "passing")] == [
        number % 100 for number in range(1, 500)
    ]
    assert [message.id for message in await drain(site.url, "held")] == held


async def test_endless_requeueing_and_consumer_churn_do_not_fill_the_disk(mesh):
    site = await with_small_disks(mesh, 1, capacity=2**20)
    (node,) = site.nodes
    for name in ("poison", "empty"):
        await put_queue(site, name, name, redelivery_delay_max_ms=1)  # So that it hardly backs off.
    async with connect(site) as client:
        ids = await publish_all(client, "poison", 1000)
        async with client.consume("poison") as consumer:
            for _ in range(40):  # Each half writes about 300 kB of log.
                messages = await take(consumer, 1000)
                for message in messages[::2] + messages[1::2]:  # So that no two share a range.
                    await message.nack()
        for _ in range(150):
            async with client.consume("empty", selector=f"a = '{'x' * 1900}'"):
                pass
    await eventually(lambda: used_bytes(node) < 200_000)
    await node.kill()
    await node.start()
    assert [message.id for message in await drain(site.url, "poison")] == ids
