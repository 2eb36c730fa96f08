"""Losing consumers, nodes and whole sites."""

import asyncio
import contextlib
import signal
import sys

import pytest

import meshmq
from tests.support.admin import call, depth, followers, get_queue, put_queue, start_site
from tests.support.disks import size_of
from tests.support.load import PATIENT_S, Load, drain, numbered, publish_all, take
from tests.support.waiting import DEADLINE_S, eventually

HOLDER = """
import asyncio, sys, meshmq

async def hold():
    client = await meshmq.connect(sys.argv[1], client_id="holder", heartbeat_timeout=2)
    async with client.consume("q") as consumer:
        message = await anext(consumer)
        print("holding", flush=True)
        await asyncio.to_thread(input)
        try:
            await message.ack(confirm=True)
        except (meshmq.StaleEpoch, meshmq.OutcomeUnknown):
            print("not acknowledged", flush=True)

asyncio.run(hold())
"""


async def site_with_queue(mesh, nodes=3):
    site = await start_site(mesh, nodes)
    await put_queue(site, "q", "t")
    return site


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "freezes"])
async def test_the_next_in_line_takes_over_when_the_consumers_process(mesh, fault):
    site = await site_with_queue(mesh, 1)
    async with meshmq.connect(site.url) as client:
        ids = await publish_all(client, "t", 3)
        pipe = asyncio.subprocess.PIPE
        holder = await asyncio.create_subprocess_exec(
            sys.executable, "-c", HOLDER, site.url, stdin=pipe, stdout=pipe
        )
        try:
            assert await asyncio.wait_for(holder.stdout.readline(), DEADLINE_S) == b"holding\n"
            async with client.consume("q") as standby:
                holder.send_signal(fault)
                taken = await take(standby, 3)
                assert [(each.id, each.redelivered) for each in taken] == [(i, True) for i in ids]
                assert taken[0].epoch > 1
                if fault == signal.SIGSTOP:
                    holder.send_signal(signal.SIGCONT)
                    assert (await holder.communicate(b"\n"))[0] == b"not acknowledged\n"
                assert await depth(site, "q") == 3
        finally:
            with contextlib.suppress(ProcessLookupError):
                holder.kill()
            await holder.communicate()


@pytest.mark.parametrize("is_leader", [True, False], ids=["leader", "follower"])
async def test_the_next_in_line_takes_over_when_the_consumers_node_is_killed(mesh, is_leader):
    site = await site_with_queue(mesh)
    other, follower = await followers(site)
    victim = await site.leader() if is_leader else follower
    async with (
        meshmq.connect(victim.url) as first,
        meshmq.connect(other.url) as second,
        first.consume("q") as active,
        second.consume("q") as standby,
    ):
        ids = await publish_all(second, "t", 3)
        held = await take(active, 3)
        await held[1].ack(confirm=True)
        await victim.kill()
        taken = await take(standby, 2)
        assert [(each.id, each.redelivered) for each in taken] == [(i, True) for i in ids[::2]]
        assert taken[0].epoch > held[0].epoch
        await victim.start()
        await eventually(lambda: first.node)
        with pytest.raises(meshmq.StaleEpoch):
            await held[0].ack(confirm=True)
        assert (await depth(site, "q"), active.active) == (2, False)


async def test_killing_the_leader_under_load_loses_repeats_and_reorders_nothing(mesh):
    site = await site_with_queue(mesh)
    await put_queue(site, "unread", "t")
    load = Load("t", "q", window=500)
    async with load.consuming(site.url), load.publishing(site.url) as publisher:
        for _ in range(2):
            await load.delivers_more()
            leader = await site.leader()
            await leader.kill()
            await load.accepts_more()
            await leader.start()
        # Whoever leads, the publisher's own node goes too, so that it must resend elsewhere.
        name = await eventually(lambda: publisher.node)
        await next(node for node in site.nodes if node.name == name).kill()
        await load.delivers_more()
    await load.check(site.url)
    stored = [message.id for message in await drain(site.url, "unread")]
    assert stored == list(load.accepted.values())


async def test_five_nodes_go_on_without_two(mesh):
    site = await site_with_queue(mesh, 5)
    load = Load("t", "q")
    async with load.consuming(site.url), load.publishing(site.url):
        await load.delivers_more()
        await asyncio.gather((await site.leader()).kill(), (await followers(site))[0].kill())
        await load.delivers_more()
    await load.check(site.url)


@pytest.mark.parametrize("nodes", [1, 3])
async def test_killing_the_whole_site_under_load_loses_nothing_and_clients_come_back(mesh, nodes):
    site = await site_with_queue(mesh, nodes)
    load = Load("t", "q")
    async with meshmq.connect(site.url) as client, client.subscribe("news") as stream:
        async with load.consuming(site.url), load.publishing(site.url):
            await load.delivers_more()
            await asyncio.gather(*(node.kill() for node in site.nodes))
            await mesh.start()
            await load.delivers_more()
        receipt = await client.publish("news")
        assert (await take(stream, 1))[0].id == receipt.id
    await load.check(site.url)


async def test_a_restart_after_compaction_keeps_old_messages_and_settings(mesh):
    site = await site_with_queue(mesh)
    await call(site, "PUT", "tenants/acme", {"max_bytes": 7})
    await put_queue(site, "kept", "kept", "!x", max_messages=9)
    absent, present = await followers(site)
    bodies = [b"small", bytes(range(256)) * 4000]
    async with meshmq.connect(present.url, timeout=PATIENT_S) as client:
        await absent.kill()
        first_segments = [min(node.data.glob("*.segment")) for node in site.answering]
        ids = [(await client.publish("kept", body)).id for body in bodies]
        async with asyncio.timeout(2 * DEADLINE_S):
            while any(size_of(path) > 2**21 for path in first_segments):
                await publish_all(client, "unwanted", 50, size=100_000)
        assert (present.data / "snapshot").exists()
    before = await get_queue(site, "kept")
    await asyncio.gather(*(node.kill() for node in site.nodes))
    await mesh.start()
    after = await get_queue(absent, "kept")
    assert after.pop("oldest_age_ms") >= before.pop("oldest_age_ms")
    # The age and the rates change with time.
    assert after | {"rates": None} == before | {"rates": None}
    assert (await call(absent, "GET", "tenants/acme"))["max_bytes"] == 7
    messages = await drain(absent.url, "kept")
    assert [(each.id, each.body) for each in messages] == list(zip(ids, bodies, strict=True))


async def test_without_a_quorum_nothing_is_accepted_and_the_rest_goes_on(mesh):
    site = await site_with_queue(mesh)
    survivor, lost = await site.leader(), await followers(site)
    async with meshmq.connect(survivor.url) as old, old.consume("q") as consumer:
        await eventually(lambda: consumer.active)
        await asyncio.gather(*(node.kill() for node in lost))
        await eventually(lambda: not consumer.active)
        async with meshmq.connect(survivor.url, timeout=2) as hasty:
            answers = await asyncio.gather(
                hasty.publish("t", b"unknown"),
                hasty.consume("q").__aenter__(),
                survivor.request("POST", "/TOPIC/t", data=b"refused"),
                survivor.request("PUT", "/api/v1/queues/refused"),
                survivor.request("GET", "/api/v1/queues/q"),
                return_exceptions=True,
            )
        assert [error.code for error in answers[:2]] == ["outcome-unknown", "no-quorum"]
        assert {(status, error["code"]) for status, error in answers[2:]} == {(503, "no-quorum")}
        async with meshmq.connect(survivor.url) as new, new.subscribe("news") as stream:
            await old.publish("news", b"direct", persistent=False)
            assert (await take(stream, 1))[0].body == b"direct"
        for path in ("site", "mesh"):
            assert (await call(survivor, "GET", path))["stale"]
        health = [(await survivor.request("GET", path))[0] for path in ("/healthz", "/readyz")]
        assert health == [200, 503]
        await lost[0].start()
        await eventually(lambda: consumer.active)
        await old.publish("t", numbered(1))
    assert [each.body for each in await drain(site.url, "q") if each.body != b"unknown"] == [b"1"]
    assert (await survivor.request("GET", "/api/v1/queues/refused"))[0] == 404
