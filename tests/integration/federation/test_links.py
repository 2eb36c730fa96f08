"""Persistent messages between two sites, through outages."""

import asyncio
import os

import pytest

import meshmq
from tests.support.admin import (
    call,
    depth,
    far_site,
    far_site_reaches,
    put_queue,
    queue_reaches,
)
from tests.support.load import PATIENT_S, Load, drain, publish_all, take


async def linked(mesh, eu_nodes=1, us_nodes=1, **options):
    """Queue q at us takes topic t."""
    eu = mesh.add_site("eu", eu_nodes, **options)
    us = mesh.add_site("us", us_nodes, link_to=eu, **options)
    await mesh.start()
    await put_queue(us, "q", "t")
    return eu, us


async def kill(site):
    await asyncio.gather(*(node.kill() for node in site.nodes))


async def test_the_outbox_outlasts_a_cut_and_a_restart_of_both_sites(mesh):
    eu, us = await linked(mesh, eu_nodes=3)
    eu.cut_link()
    async with meshmq.connect(eu.url, timeout=PATIENT_S) as client:
        ids = await publish_all(client, "t", 10_000)
    await asyncio.gather(kill(eu), kill(us))
    await mesh.start()
    waiting = await far_site(eu, "us")
    assert (waiting["reachable"], waiting["outbox_depth"]) == (False, 10_000)
    assert await depth(us, "q") == 0
    eu.heal_link()
    await far_site_reaches(eu, "us", outbox_depth=0)
    assert [message.id for message in await drain(us.url, "q")] == ids


async def test_cuts_and_restarts_under_load_forward_each_message_once_and_in_order(mesh):
    eu, us = await linked(mesh)
    load = Load("t", "q")
    async with load.consuming(us.url), load.publishing(eu.url):
        await load.delivers_more()
        eu.cut_link()
        await load.accepts_more()
        eu.heal_link()
        for site in (us, eu):
            await load.delivers_more()
            await kill(site)
            await mesh.start()
        await load.delivers_more()
    await far_site_reaches(eu, "us", outbox_depth=0)
    await load.check(us.url)


async def test_a_link_that_only_one_node_holds_serves_its_whole_site_whoever_leads(mesh):
    eu = mesh.add_site("eu", 3)
    us = mesh.add_site("us", 1, link_to=eu)
    holder, *others = eu.nodes
    us.nodes[0].links = [str(us.relays[eu][0].address)]
    await mesh.start()
    await put_queue(us, "q", "t")
    await put_queue(eu, "q", "back")
    out, back = Load("t", "q"), Load("back", "q")
    async with out.consuming(us.url), back.consuming(eu.url):
        async with out.publishing(others[0].url), back.publishing(us.url):
            for _ in range(2):
                await asyncio.gather(out.delivers_more(), back.delivers_more())
                leader = await eu.leader()
                await leader.kill()
                await eu.leader()
                await leader.start()
            await asyncio.gather(out.delivers_more(), back.delivers_more())
        await far_site_reaches(eu, "us", outbox_depth=0)
        await far_site_reaches(us, "eu", outbox_depth=0)
    await out.check(us.url)
    await back.check(eu.url)
    await holder.kill()
    await far_site_reaches(eu, "us", reachable=False)


async def test_a_site_in_between_relays_and_stores_nothing(mesh):
    eu = mesh.add_site("eu", 1)
    hub = mesh.add_site("hub", 1, link_to=eu)
    us = mesh.add_site("us", 1, link_to=hub)
    await mesh.start()
    await far_site_reaches(us, "eu", reachable=True)
    await put_queue(us, "q", "t")
    await kill(hub)
    async with meshmq.connect(eu.url) as client:
        ids = await publish_all(client, "t", 100)
    await mesh.start()
    await far_site_reaches(eu, "us", outbox_depth=0)
    assert [message.id for message in await drain(us.url, "q")] == ids
    assert (await call(hub, "GET", "tenants/default"))["bytes"] == 0


async def test_a_site_that_is_away_is_named_as_pending_and_catches_up(mesh):
    eu, us = await linked(mesh)
    await far_site_reaches(us, "eu", reachable=True)
    eu.cut_link()
    answer = await call(us, "PUT", "queues/late", {"subscriptions": ["late"]})
    assert answer["pending_sites"] == ["eu"]
    async with meshmq.connect(eu.url) as client:
        assert (await client.publish("late")).sites == 0
        eu.heal_link()
        await put_queue(us, "late", "late")
        receipt = await client.publish("late")
    await far_site_reaches(eu, "us", outbox_depth=0)
    assert [message.id for message in await drain(us.url, "late")] == [receipt.id]


async def test_a_full_destination_pushes_back_as_far_as_the_publisher(mesh):
    eu, us = await linked(mesh)
    await call(us, "PUT", "tenants/default", {"max_bytes": 2500})
    await call(eu, "PUT", "tenants/default", {"max_bytes": 3500})
    async with meshmq.connect(eu.url) as client:
        ids = await publish_all(client, "t", 3, size=1000)
        await far_site_reaches(eu, "us", outbox_depth=1)
        ids += await publish_all(client, "t", 2, size=1000)
        with pytest.raises(meshmq.Refused, match="Tenant 'default'"):
            await client.publish("t", bytes(1000))
    async with meshmq.connect(us.url) as client, client.consume("q") as consumer:
        for wanted in ids:
            (message,) = await take(consumer, 1)
            assert message.id == wanted
            await message.ack()


async def test_a_message_whose_queue_is_deleted_on_the_way_is_dead_lettered(mesh):
    eu, us = await linked(mesh)
    eu.cut_link()
    async with meshmq.connect(eu.url) as client:
        receipt = await client.publish("t")
    await call(us, "DELETE", "queues/q")
    eu.heal_link()
    await far_site_reaches(eu, "us", outbox_depth=0)
    assert [message.id for message in await drain(us.url, "#DEAD_MSG_QUEUE")] == [receipt.id]


async def test_a_body_of_30_megabytes_crosses_to_a_site_with_the_usual_limit(mesh):
    eu = mesh.add_site("eu", 1, flags=["--max-body-bytes", "30000000"])
    us = mesh.add_site("us", 1, link_to=eu)
    await mesh.start()
    await put_queue(us, "q", "t")
    body = os.urandom(30_000_000)
    async with meshmq.connect(eu.url, timeout=PATIENT_S) as client:
        with pytest.raises(meshmq.InvalidInput):
            await client.publish("t", body + b"x")
        await client.publish("t", body)
    assert (await eu.nodes[0].request("POST", "/TOPIC/t", data=body))[0] == 200
    await queue_reaches(us, "q", depth=2)
    assert [message.body == body for message in await drain(us.url, "q")] == [True, True]
