"""Sites that join, leave, clash or lag while the mesh runs."""

import pytest

from tests.support.admin import call, far_site, far_site_reaches, put_queue, queue_reaches
from tests.support.load import Load, drain, publish_all, take
from tests.support.logs import log_of
from tests.support.meshes import (
    connect,
    forecast_reaches,
    kill,
    link_total,
    links_of,
    start_mesh,
    subscribed,
)
from tests.support.receivers import messages_in
from tests.support.waiting import eventually


async def test_a_site_is_linked_learns_all_interest_and_is_unlinked_and_forgotten(mesh):
    a, b = await start_mesh(mesh, "a-b")
    await put_queue(a, "q", "t")
    async with subscribed(a, "t") as stream:
        c = mesh.add_site("c", 1)
        await mesh.start()
        await call(c, "PUT", "links/hub", {"addresses": [str(b.nodes[0].peer_address)]})
        await kill(c)
        await mesh.start()
        await forecast_reaches(c, "t", ("a", None))
        await forecast_reaches(c, "t", ("a", None), kind="queues")
        async with connect(c) as client:
            first = await client.publish("t")
        assert (await take(stream, 1))[0].id == first.id
    await far_site_reaches(c, "a", outbox_depth=0)
    link = await call(c, "GET", "links/hub")
    assert [each["site"] for each in link["connections"]] == ["b"]

    await call(c, "DELETE", "links/hub")
    await far_site_reaches(c, "a", reachable=False)
    async with connect(c) as client:
        ids = await publish_all(client, "t", 5)
        assert (await far_site(c, "a"))["outbox_depth"] == 5
        assert (await call(c, "DELETE", "mesh/sites/a"))["dead_lettered_messages"] == 5
        assert [site["name"] for site in (await call(c, "GET", "mesh"))["sites"]] in ([], ["b"])
        assert (await client.publish("t")).sites == 0
        dead = await messages_in(c, "#DEAD_MSG_QUEUE")
        assert [(each["id"], each["dead_letter"]["reason"]) for each in dead] == [
            (each, "site-forgotten") for each in ids
        ]
        await call(c, "DELETE", "queues/%23DEAD_MSG_QUEUE/messages")
        assert (await call(c, "GET", "tenants/default"))["bytes"] == 0
        for path in "links/hub", "mesh/sites/a", "mesh/sites/c":
            assert (await c.nodes[0].request("DELETE", f"/api/v1/{path}"))[0] == 404

        await call(c, "PUT", "links/hub", link)
        await forecast_reaches(c, "t", ("a", None), kind="queues")
        last = await client.publish("t")
    await far_site_reaches(c, "a", outbox_depth=0)
    await far_site_reaches(a, "c", missed=5)
    assert [each.id for each in await drain(a.url, "q")] == [first.id, last.id]


async def test_a_second_site_of_one_name_is_refused_at_any_distance_and_disturbs_nothing(mesh):
    sites = [mesh.add_site(name, 1) for name in "abc"]
    a, b, c = sites
    a.link_to(b)
    b.link_to(c)
    twin = mesh.add_site("twin", 1)
    twin.nodes[0].site = "a"
    for node in mesh.nodes:
        node.name = "same"
    await mesh.start()
    await far_site_reaches(a, "c", reachable=True)
    await far_site_reaches(c, "a", reachable=True)
    for site in a, b:
        await put_queue(site, "q", "t")
    load = Load("t", "q", window=5)

    async def is_refused() -> bool:
        links = (await call(twin, "GET", "links/x"))["connections"]
        assert [link["state"] for link in links] == ["refused"]
        return "named 'a'" in links[0]["problem"]

    async with load.consuming(a.url), load.publishing(c.url):
        for site in sites:
            await call(twin, "PUT", "links/x", {"addresses": [str(site.nodes[0].peer_address)]})
            await eventually(is_refused)
            await load.delivers_more()
            assert (await call(twin, "GET", "mesh"))["sites"] == []
    await far_site_reaches(c, "a", outbox_depth=0, reachable=True)
    await load.check(a.url)
    await queue_reaches(b, "q", depth=len(load.accepted))


async def test_a_wrong_secret_affects_only_its_own_link(mesh):
    a, b = await start_mesh(mesh, "a-b")
    c = mesh.add_site("c", 1, environment={"MESHMQ_LINK_SECRET": "another secret altogether"})
    await mesh.start()
    await call(a, "PUT", "links/c", {"addresses": [str(c.nodes[0].peer_address)]})

    async def shows_it() -> bool:
        links = {link["state"]: link for link in await links_of(a)}
        return links.keys() == {"up", "refused"} and "secrets" in links["refused"]["problem"]

    await eventually(shows_it)
    await put_queue(b, "q", "t")
    async with connect(a) as client:
        await client.publish("t")
    await queue_reaches(b, "q", depth=1)
    await eventually(lambda: "refused a node" in log_of(c.nodes[0]))


@pytest.mark.parametrize("fault", ["slow", "frozen"])
async def test_a_site_that_lags_delays_no_other(mesh, fault):
    a, b, c, d = await start_mesh(mesh, "a-b c-b d-b")
    for site in c, d:
        await put_queue(site, "q", "t")
    async with subscribed(c, "flood"), connect(a) as client:
        await forecast_reaches(a, "flood", ("c", None))
        if fault == "frozen":
            c.nodes[0].freeze()
        else:
            c.relays[b][0].bytes_per_s = 20_000

            async def drops_are_counted() -> bool:
                for _ in range(4):
                    await client.publish("flood", bytes(1_000_000), persistent=False)
                await client.publish("unwanted")
                return await link_total(b, "direct_dropped") > 0

            await eventually(drops_are_counted)
        ids = await publish_all(client, "t", 200, size=10_000)
        await far_site_reaches(a, "d", outbox_depth=0)
        assert (await far_site(a, "c"))["outbox_depth"] > 0
        c.relays[b][0].bytes_per_s = None
        c.nodes[0].thaw()
    await far_site_reaches(a, "c", outbox_depth=0)
    for site in c, d:
        assert [each.id for each in await drain(site.url, "q")] == ids
