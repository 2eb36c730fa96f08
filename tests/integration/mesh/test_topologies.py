"""Messages across meshes of several shapes, while links and sites fail."""

import contextlib

import pytest

import meshmq
from meshmq.addresses import Address
from tests.support.admin import call, far_site, far_site_reaches, put_queue, queue_reaches
from tests.support.load import Load, drain, publish_all
from tests.support.meshes import (
    connect,
    converged,
    forecast_reaches,
    kill,
    link_total,
    start_mesh,
    subscribed,
    topics_before,
)
from tests.support.partition import OneWayRelay, partitionable
from tests.support.waiting import eventually

PROBE_S = 3.0  # For a publish that is meant to fail.


@pytest.mark.parametrize(
    ("links", "hops", "has_spare"),
    [
        pytest.param("a-b b-a", [1], False, id="pair"),
        pytest.param("a-b b-c c-a", [1, 1], True, id="triangle"),
        pytest.param("a-b a-c b-d c-d", [1, 1, 2], True, id="diamond"),
        pytest.param("a-b b-c c-d d-e e-a", [1, 2, 2, 1], True, id="ring"),
        pytest.param("a-b c-b d-b", [1, 2, 2], False, id="star-of-edges-that-only-dial-out"),
    ],
)
async def test_each_site_gets_one_copy_and_then_the_links_fall_idle(mesh, links, hops, has_spare):
    a, b, *_ = sites = await start_mesh(mesh, links)
    for site, count in zip(sites[1:], hops, strict=True):
        await far_site_reaches(a, site.name, hops=count)
    for site in sites:
        await put_queue(site, "q", ">")
    async with connect(a) as client, contextlib.AsyncExitStack() as stack:
        streams = [await stack.enter_async_context(subscribed(site, ">")) for site in sites]
        await forecast_reaches(a, "t", *((site.name, None) for site in sites))
        await client.publish("direct", persistent=False)
        await client.publish("persistent")
        await client.publish("end")
        for stream in streams:
            assert await topics_before(stream, "end") == ["direct", "persistent"]
        assert await link_total(mesh, "direct_sent") == 3 * len(hops)
    for site in sites:
        await forecast_reaches(site, "t")
    async with connect(a) as client:
        futures = [client.publish_nowait("midway", b"") for _ in range(500)]
        await futures[0]
        a.cut_link(b)
        await futures[-1]
    if not has_spare:
        a.heal_link(b)
    for site in sites[1:]:
        await far_site_reaches(a, site.name, outbox_depth=0, forwarded=503)
    for site in sites:
        held = await drain(site.url, "q")
        assert [each.topic for each in held] == ["direct", "persistent", "end"] + ["midway"] * 500
        assert len({each.id for each in held}) == 503
        others = (await call(site, "GET", "mesh"))["sites"]
        assert site is a or not any(each["outbox_depth"] + each["forwarded"] for each in others)
    assert await link_total(mesh, "direct_sent") == 3 * len(hops)


async def test_traffic_goes_round_a_cut_link_a_silent_link_and_a_dead_relay(mesh):
    a, b, c, d = await start_mesh(mesh, "a-b a-c b-d c-d")
    await put_queue(d, "q", "t")
    load = Load("t", "q")

    async def flows_through(relay):
        await far_site_reaches(a, "d", next_hop=relay.name, hops=2)
        await load.delivers_more()

    async with load.consuming(d.url), load.publishing(a.url):
        await flows_through(b)
        b.cut_link(d)
        await flows_through(c)
        b.heal_link(d)
        await flows_through(b)
        a.relays[b][0].stall()
        await flows_through(c)
        a.heal_link(b)
        await flows_through(b)
        await kill(b)
        await flows_through(c)
    await far_site_reaches(a, "d", outbox_depth=0)
    await load.check(d.url)


async def test_a_link_outlives_any_one_node_at_either_end(mesh):
    a, b = await start_mesh(mesh, "a-b", a=3, b=3)
    await put_queue(b, "q", "t")
    load = Load("t", "q", window=5)
    async with load.consuming(b.url), load.publishing(a.url):
        for pair in zip(a.nodes, b.nodes, strict=True):
            for node in pair:
                await node.kill()
                await load.delivers_more()
            await mesh.start()
    await far_site_reaches(a, "b", outbox_depth=0)
    await load.check(b.url)


async def test_after_each_restart_and_cut_in_a_chain_every_site_knows_just_the_live_interest(mesh):
    a, b, c = sites = await start_mesh(mesh, "a-b b-c")
    async with subscribed(c, "lasting"):
        for turn, fault in enumerate([a, b, c, (a, b), (b, c)]):
            async with subscribed(c, "passing"):
                await forecast_reaches(a, "passing", ("c", None))
                if fault in sites:
                    await kill(fault)
                else:
                    fault[0].cut_link(fault[1])
                changer = a if fault is c else c
                await call(changer, "PUT", "queues/q", {"subscriptions": [f"t{turn}"]})
            b.heal_link()
            await mesh.start()
            for site in sites:
                await forecast_reaches(site, "lasting", ("c", None))
                await forecast_reaches(site, "passing")
                await forecast_reaches(site, f"t{turn}", (changer.name, None), kind="queues")
    for site in sites:
        await forecast_reaches(site, "lasting")
        for topic in "t0", "t1", "t3":
            await forecast_reaches(site, topic, kind="queues")


async def test_a_site_split_three_ways_accepts_nothing_and_rejoins_the_mesh_unaided(mesh):
    eu = mesh.add_site("eu", 3)
    async with partitionable(mesh, eu) as partition:
        us = mesh.add_site("us", 1, link_to=eu)
        await mesh.start()
        await put_queue(us, "q", "t")
        await put_queue(eu, "q", "back")
        async with meshmq.connect(eu.url, timeout=PROBE_S) as client:
            partition.scatter()
            us.relays[eu][0].stall()
            with pytest.raises((meshmq.OutcomeUnknown, meshmq.Refused)):
                await client.publish("unwanted")

        async def has_given_up() -> bool:
            views = [await call(node, "GET", "site") for node in eu.nodes]
            links = (await call(us, "GET", "mesh"))["links"]
            return not any(view["leader"] for view in views) and not all(x["up"] for x in links)

        async with connect(us) as client:
            back = await publish_all(client, "back", 10)
        async with subscribed(us, "meanwhile"):
            await eventually(has_given_up)
            assert (await far_site(us, "eu"))["outbox_depth"] == 10
            partition.heal()
            us.heal_link()
            await converged(mesh)
            for node in eu.nodes:
                await forecast_reaches(node, "meanwhile", ("us", None))
        async with connect(eu) as client:
            await client.publish("t")
        await queue_reaches(us, "q", depth=1)
        await far_site_reaches(us, "eu", outbox_depth=0)
        assert [each.id for each in await drain(eu.url, "q")] == back


async def test_a_link_that_carries_only_one_way_is_given_up_and_comes_back_unaided(mesh):
    a, b = mesh.add_site("a", 1), mesh.add_site("b", 1)
    relay = OneWayRelay(Address(mesh.host, mesh.ports.claim()), b.nodes[0].peer_address)
    a.nodes[0].links = [str(relay.address)]
    try:
        await mesh.start()
        await converged(mesh)
        await put_queue(b, "q", "t")
        relay.is_deaf = True
        async with connect(a) as client:
            ids = await publish_all(client, "t", 100)
        await far_site_reaches(a, "b", reachable=False, outbox_depth=100)
        relay.is_deaf = False
        await far_site_reaches(a, "b", reachable=True, outbox_depth=0)
        assert [each.id for each in await drain(b.url, "q")] == ids
    finally:
        await relay.close()


async def test_the_origin_lets_go_only_of_what_is_stored_as_the_queue_fills_and_is_deleted(mesh):
    a, _, c = await start_mesh(mesh, "a-b b-c")
    await put_queue(c, "q", "t")
    await call(c, "PUT", "tenants/default", {"max_bytes": 2500})
    async with connect(a) as client:
        ids = await publish_all(client, "t", 50, size=1000)
    await far_site_reaches(a, "c", outbox_depth=48)
    await kill(a, c)
    await mesh.start()
    await far_site_reaches(a, "c", outbox_depth=48, reachable=True)
    assert (await call(c, "DELETE", "queues/q"))["deleted_messages"] == 2
    await queue_reaches(c, "#DEAD_MSG_QUEUE", depth=2)
    await kill(c)
    await mesh.start()
    await call(c, "PUT", "tenants/default", {})
    await far_site_reaches(a, "c", outbox_depth=0)
    assert [each.id for each in await drain(c.url, "#DEAD_MSG_QUEUE")] == ids[2:]
