"""Ways in which other brokers are known to have failed."""

import asyncio
import contextlib
import os

import pytest

import meshmq
from meshmq import envelope, wire
from tests.support.admin import (
    call,
    depth,
    followers,
    get_queue,
    put_queue,
    queue_reaches,
    start_site,
)
from tests.support.load import PATIENT_S, Load, drain, numbered, publish_all, take
from tests.support.memory import needs_proc, peak_megabytes
from tests.support.partition import partitionable
from tests.support.raw import logged_in
from tests.support.waiting import eventually


@pytest.fixture
async def site(mesh):
    site = await start_site(mesh)
    await put_queue(site, "q", "t")
    return site


async def test_an_isolated_leader_accepts_nothing_and_steps_down(mesh):
    site = mesh.add_site("eu")
    async with partitionable(mesh, site) as partition:
        await mesh.start()
        await put_queue(site, "q", "t")
        leader, others = await site.leader(), await followers(site)
        async with meshmq.connect(leader.url, timeout=PATIENT_S) as client:
            before = await client.publish("t", b"before")
            partition.isolate(leader)
            alone = [client.publish_nowait("t", numbered(number)) for number in range(100)]

            async def has_stepped_down() -> bool:
                return (await call(leader, "GET", "site"))["leader"] is None

            await eventually(has_stepped_down)
            async with meshmq.connect(others[0].url, timeout=PATIENT_S) as majority:
                meanwhile = await majority.publish("t", b"meanwhile")
            assert not any(future.done() for future in alone)
            await leader.kill()
            partition.heal()
            await leader.start()
            receipts = [before, meanwhile, *await asyncio.gather(*alone)]
        stored = await drain(leader.url, "q")
        assert [message.id for message in stored] == [receipt.id for receipt in receipts]


async def test_a_window_that_was_stored_but_never_answered_is_resent_and_stored_once(mesh, site):
    leader, others = await site.leader(), await followers(site)
    producer, count = os.urandom(16), wire.MESSAGES_PER_FRAME_MAX
    envelopes = [envelope.pack(b"t", b"", numbered(number)) for number in range(count)]
    window = [
        wire.Publish(start, 0, 0, False, envelopes)
        for start in range(0, wire.UNANSWERED_MAX, count)
    ]

    async def resend(node) -> list[str]:
        ids = []
        async with logged_in(node, producer) as raw:
            raw.send(*window)
            while len(ids) < wire.UNANSWERED_MAX:
                for each in (await raw.expect(wire.Receipts)).outcomes:
                    assert each.problem is None
                    ordinals = range(each.ordinal, each.ordinal + each.count)
                    ids += [envelope.message_id(each.incarnation, each.index, n) for n in ordinals]
        return ids

    async with logged_in(leader, producer) as raw:
        raw.send(*window)
        await queue_reaches(others[0], "q", depth=wire.UNANSWERED_MAX)
        await leader.kill()
    ids = await resend(others[0])
    snapshots = {node.data / "snapshot": (node.data / "snapshot").stat().st_size for node in others}
    async with meshmq.connect(others[0].url, timeout=PATIENT_S) as client:
        await publish_all(client, "unwanted", 350, size=100_000)
    await eventually(lambda: all(path.stat().st_size > size for path, size in snapshots.items()))
    await asyncio.gather(*(node.kill() for node in others))
    await mesh.start()
    assert await resend(leader) == ids
    assert [message.id for message in await drain(site.url, "q")] == ids


async def test_of_three_consumers_that_bind_at_once_one_receives(site):
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        clients = [await enter(meshmq.connect(node.url)) for node in site.nodes]
        consumers = await asyncio.gather(*(enter(client.consume("q")) for client in clients))
        ids = await publish_all(clients[0], "t", 30)
        (active,) = await eventually(lambda: [each for each in consumers if each.active])
        assert [message.id for message in await take(active, 30)] == ids
        bound = (await get_queue(site, "q"))["consumers"]
        assert [(each["active"], each["in_flight"]) for each in bound] == [
            (True, 30),
            (False, 0),
            (False, 0),
        ]


@pytest.mark.parametrize("is_leader", [True, False], ids=["leader", "follower"])
async def test_a_consumer_whose_node_froze_is_replaced_and_cannot_acknowledge(site, is_leader):
    other, follower = await followers(site)
    frozen = await site.leader() if is_leader else follower
    # The client's time-out is so long that it keeps its connection, and only the site can tell it
    # what happened.
    async with (
        meshmq.connect(frozen.url, heartbeat_timeout=600, timeout=PATIENT_S) as first,
        meshmq.connect(other.url) as second,
        first.consume("q") as old,
    ):
        ids = await publish_all(second, "t", 3)
        held = await take(old, 3)
        async with second.consume("q") as new:
            assert (old.active, new.active) == (True, False)
            frozen.freeze()
            taken = await take(new, 3)
            assert [(each.id, each.redelivered) for each in taken] == [(i, True) for i in ids]
            assert taken[0].epoch > held[0].epoch
            late = asyncio.ensure_future(held[0].ack(confirm=True))
            await held[1].ack()
            assert await depth(other, "q") == 3  # Meanwhile both are written to the frozen node.
            frozen.thaw()
            with pytest.raises(meshmq.StaleEpoch):
                await late
            await eventually(lambda: not old.active)
            assert await depth(frozen, "q") == 3
            await taken[0].ack(confirm=True)
        assert [message.id for message in await take(old, 2)] == ids[1:]


async def test_rolling_restarts_with_consumer_churn_fail_no_publish_and_stall_no_queue(site):
    load = Load("t", "q")
    async with load.publishing(site.url, timeout=30):
        for _ in range(2):
            async with load.consuming(site.url):
                for node in site.nodes:
                    async with load.consuming(node.url):
                        assert await node.stop() == 0
                        await load.delivers_more()
                        await node.start()
    await load.check(site.url)


async def test_delivery_resumes_when_the_active_and_the_next_in_line_die_together(mesh):
    site = await start_site(mesh, 5)
    await put_queue(site, "q", "t")
    leader, (next_in_line, last, *_) = await site.leader(), await followers(site)
    load = Load("t", "q")
    async with (
        load.consuming(leader.url),
        load.consuming(next_in_line.url),
        load.consuming(last.url) as survivor,
        load.publishing(last.url),
    ):
        await load.delivers_more()
        await asyncio.gather(leader.kill(), next_in_line.kill())
        await load.delivers_more()
        await eventually(lambda: survivor.active)
    await load.check(last.url)


async def test_delivery_resumes_after_every_consumer_has_timed_out(mesh):
    site = await start_site(mesh, 1, flags=["--heartbeat-timeout", "3"])
    await put_queue(site, "q", "t")
    (node,) = site.nodes
    assert (await node.request("POST", "/TOPIC/t"))[0] == 200
    async with logged_in(node, patient=False) as one, logged_in(node, patient=False) as other:
        for raw in (one, other):
            raw.send(wire.Consume(1, "q", 10))
        for raw in (one, other):
            assert (await raw.expect(wire.Goodbye)).problem.code == "heartbeat-timeout"
    async with (
        meshmq.connect(site.url, heartbeat_timeout=60) as client,
        client.consume("q") as consumer,
    ):
        assert (await take(consumer, 1))[0].redelivered


async def test_no_message_stays_checked_out_to_nobody_after_an_election(site):
    leader, (stalled, other) = await site.leader(), await followers(site)
    async with meshmq.connect(other.url, timeout=PATIENT_S) as client:
        async with logged_in(leader) as doomed, logged_in(stalled) as slow:
            for raw in (doomed, slow):
                raw.send(wire.Consume(1, "q", 200))
                await raw.expect(wire.Done)
            # Neither reads, so most of what is checked out to them is never sent.
            ids = await publish_all(client, "t", 200, size=100_000)
            await queue_reaches(other, "q", in_flight=200)
            await leader.kill()
            await slow.expect(wire.Deliver)
        await queue_reaches(other, "q", in_flight=0, consumers=[])
    assert [message.id for message in await drain(other.url, "q")] == ids


@needs_proc
async def test_a_backlog_and_readers_that_stall_cost_bounded_memory_across_a_restart(mesh):
    site = await start_site(mesh, 1)
    await put_queue(site, "q", "t")
    (node,) = site.nodes
    idle, count, size = peak_megabytes(node), 5000, 100_000
    limit = idle + count * size / 1e6 / 5
    async with logged_in(node) as consumer, logged_in(node) as subscriber:
        consumer.send(wire.Consume(1, "q", wire.CREDIT_MAX))
        subscriber.send(wire.Subscribe(1, ["t"]))
        for raw in (consumer, subscriber):
            await raw.expect(wire.Done)
        async with meshmq.connect(site.url, timeout=PATIENT_S) as client:
            for _ in range(count // 200):
                await publish_all(client, "t", 200, size=size)
        assert (await call(node, "GET", "mesh"))["counters"]["direct_dropped_for_subscribers"]
        assert peak_megabytes(node) < limit
    await node.kill()
    await node.start()
    async with meshmq.connect(site.url) as client, client.consume("q", credit=100) as reader:
        for number in range(count):
            (message,) = await take(reader, 1)
            assert message.body == numbered(number % 200, size)
            await message.ack()
    assert peak_megabytes(node) < limit
    await node.kill()
    node.wipe()  # pytest keeps the folders of its last runs.
