"""A standby in another region: joining, both modes, promotions, and fencing."""

import asyncio

import pytest

import meshmq
from meshmq_consensus.disk import FileDisk
from meshmq_consensus.elections import takeover_term
from meshmq_mesh.generations import Fork, Generation
from meshmq_node.cluster import identity
from meshmq_node.tools.local import LaunchError
from tests.support.admin import call, depth, put_queue, queue_reaches
from tests.support.command_line import run
from tests.support.load import PATIENT_S, Load, drain, publish_all
from tests.support.logs import log_of
from tests.support.partition import partitionable
from tests.support.regions import standby_is
from tests.support.waiting import eventually


async def refusal(node, method, path, body):
    status, answer = await node.request(method, f"/api/v1/{path}", json=body)
    assert status >= 400, answer
    return answer["code"]


async def test_a_standby_joins_under_load_swaps_twice_and_outlives_its_region(mesh):
    eu = mesh.add_site("eu", nodes=3)
    primary, standby = eu.nodes[:], eu.add_standby(3)
    us = mesh.add_site("us", nodes=1, link_to=eu)
    await asyncio.gather(*(node.start() for node in [*primary, *us.nodes]))
    await us.linked()
    await put_queue(primary[0], "orders", "orders/>")
    await put_queue(primary[0], "invoices", "invoices/>")
    await put_queue(us, "shipping", "shipping/>")
    here, out, back = (
        Load("orders/new", "orders"),
        Load("shipping/new", "shipping", window=5),
        Load("invoices/new", "invoices", window=5),
    )
    async with (
        here.publishing(eu.url),
        out.publishing(eu.url),
        back.publishing(us.url),
        here.consuming(eu.url),
    ):
        await here.delivers_more()
        await asyncio.gather(*(node.start() for node in standby))
        await call(standby[0], "GET", "site")  # It has then applied the joining of all three.
        for region in (standby, primary):
            both = [region[0].request("POST", "/api/v1/standby/promote") for _ in range(2)]
            answers = sorted(await asyncio.gather(*both), key=lambda answer: answer[0])
            assert answers[0][1]["primary"] == [node.name for node in region]
            assert answers[1][1]["code"] == "promotion-under-way"
            await here.delivers_more()
            for node in eu.nodes:
                await standby_is(node, "following")
        await asyncio.gather(*(node.kill() for node in [*primary, standby[0]]))
        forced = await run("standby", "promote", "--force", "--yes", "--url", standby[1].http_url)
        assert "in generation 2" in forced.text and "no accepted message is lost" in forced.stderr
        await here.delivers_more()
        await out.accepts_more()
        await standby[0].start()  # It missed the promotion, and keeps its data.
    await queue_reaches(us, "shipping", depth=len(out.accepted))
    await queue_reaches(standby[0], "invoices", depth=len(back.accepted))
    await here.check(eu.url)
    await out.check(us.url)
    await back.check(eu.url)

    for _ in range(2):  # The second time, it does not even start.
        with pytest.raises(LaunchError, match=r"eu1 is fenced.*meshmq standby salvage"):
            await primary[0].start()


async def test_sync_refuses_by_name_without_the_standby_until_async_is_chosen(mesh):
    eu = mesh.add_site("eu", nodes=1)
    node, (standby,) = eu.nodes[0], eu.add_standby()
    await node.start()
    assert await refusal(node, "POST", "standby/promote", {}) == "no-standby"
    await standby.start()
    await put_queue(node, "orders", "orders/>")
    assert await refusal(node, "POST", "standby/promote", {"force": True}) == "not-standby"
    asked = await run("standby", "promote", "--force", "--url", standby.http_url)
    assert "eu1 will be fenced" in asked.error and "--yes" in asked.error
    async with meshmq.connect(node.url, timeout=PATIENT_S) as client:
        await client.publish("orders/new", b"before")
        await standby.kill()
        await eventually(lambda: is_unready(node))
        for _ in range(2):
            with pytest.raises(meshmq.Refused, match=r"standby \(eu-s1\) is out of reach"):
                await client.publish("orders/new", b"refused")
        status, answer = await node.request("POST", "/TOPIC/orders/new", data=b"refused")
        assert (status, answer["code"]) == (503, "standby-unreachable")
        assert await refusal(node, "POST", "standby/promote", {}) == "too-few-standby-nodes"
        assert (
            "is now async" in (await run("standby", "mode", "async", "--url", node.http_url)).text
        )
        await client.publish("orders/new", b"after")
    assert await refusal(node, "POST", "standby/mode", {"mode": "sync"}) == "too-few-standby-nodes"

    async def shows_lag():
        view = await call(node, "GET", "standby")
        return view["lag_entries"] > 0 and view["lag_seconds"] > 0

    await eventually(shows_lag)
    await standby.start()
    await eventually(lambda: has_no_lag(node))
    assert (await call(standby, "POST", "standby/mode", {"mode": "sync"}))["mode"] == "sync"
    assert [each.body for each in await drain(standby.url, "orders")] == [b"before", b"after"]
    await node.kill()
    assert await refusal(standby, "POST", "standby/promote", {}) == "primary-unreachable"

    # The lost machine is replaced, and started as it always was.
    await call(standby, "POST", "standby/promote", {"force": True})
    node.wipe()
    await node.start(wait=False)
    await eventually(lambda: "lives on" in log_of(node))
    assert await is_unready(node)


async def test_a_standby_on_the_far_side_of_the_world_catches_up_with_a_busy_site(mesh):
    eu = mesh.add_site("eu", nodes=1)
    node, (standby,) = eu.nodes[0], eu.add_standby()
    async with partitionable(mesh, eu) as partition:
        node.peers = []
        await node.start()
        await put_queue(node, "orders", "orders/>")
        partition.delay(0.2)
        async with Load("orders/new", "orders", window=1).publishing(node.url):
            await standby.start()


async def is_unready(node):
    return await node.probe("/readyz") is None


async def has_no_lag(node):
    return (await call(node, "GET", "standby"))["lag_entries"] == 0


async def test_in_async_the_old_region_is_fenced_over_a_link_with_no_path_to_the_new(mesh):
    eu = mesh.add_site("eu", nodes=1)
    old, (new,) = eu.nodes[0], eu.add_standby()
    async with partitionable(mesh, eu) as partition:
        us = mesh.add_site("us", nodes=1, link_to=eu)
        await mesh.start()
        await put_queue(old, "orders", "orders/>")
        await call(old, "POST", "standby/mode", {"mode": "async"})
        await eventually(lambda: has_no_lag(old))
        partition.isolate(old)
        async with meshmq.connect(old.url, timeout=PATIENT_S) as client:
            await publish_all(client, "orders/new", 3)
        await old.kill()
        forced = await call(new, "POST", "standby/promote", {"force": True})
        assert "is lost until it is salvaged" in " ".join(forced["warnings"])
        assert await depth(new, "orders") == 0
        await put_queue(new, "later", "later/>")  # The other site has committed the news by now.
        await new.kill()
        await us.nodes[0].stop()
        await us.nodes[0].start()
        await old.start(wait=False)
        assert await old.exited() == 1
        assert "is fenced" in log_of(old)


async def test_salvage_follows_a_promotion_whose_first_attempt_died_before_its_entry(mesh):
    eu = mesh.add_site("eu", nodes=1)
    old, (new,) = eu.nodes[0], eu.add_standby()
    await mesh.start()
    await put_queue(old, "orders", "orders/>")
    await call(old, "POST", "standby/mode", {"mode": "async"})
    await new.kill()
    async with meshmq.connect(old.url, timeout=PATIENT_S) as client:
        await publish_all(client, "orders/new", 3)
    await old.kill()
    # A winner stores its new identity first.
    me = identity.read(disk := FileDisk(new.data))
    first = Generation((me.incarnation,))
    me.generation = first.successor("lost", 1, Fork(0, 0), takeover_term(1), (me.id,))
    me.incarnation = "lost"
    identity.save(disk, me)
    await new.start(wait=False)
    await eventually(lambda: new.probe("/healthz"))
    assert (await call(new, "POST", "standby/promote", {"force": True}))["generation"] == 2
    salvaged = await run("standby", "salvage", "--data", old.data, "--url", new.http_url)
    assert "Salvaged 3 messages" in salvaged.text


async def test_a_machine_that_was_replaced_before_the_promotion_joins_as_the_standby(mesh):
    eu = mesh.add_site("eu", nodes=1)
    old, (new,) = eu.nodes[0], eu.add_standby()
    await mesh.start()
    await old.kill()
    old.wipe()
    old.peers = [str(new.peer_address)]
    await old.start(wait=False)
    await eventually(lambda: "joining the site" in log_of(old))
    await call(new, "POST", "standby/promote", {"force": True})
    assert (await standby_is(new, "following"))["primary"] == [new.name]


async def test_a_promotion_with_most_of_the_standby_just_frozen_changes_nothing(mesh):
    eu = mesh.add_site("eu", nodes=1)
    primary, standby = eu.nodes[0], eu.add_standby(3)
    await mesh.start()
    # Of equal logs, that of the highest id is chosen.
    *others, asked = sorted(standby, key=lambda node: identity.read(FileDisk(node.data)).id)
    await call(asked, "POST", "standby/promote?dry_run=true", {"force": True})
    for node in [primary, *others]:
        node.freeze()
    code = await refusal(asked, "POST", "standby/promote", {"force": True})
    for node in [primary, *others]:
        node.thaw()
    assert code == "too-few-standby-nodes"
    for node in standby:
        assert (await standby_is(node, "following"))["generation"] == 1


async def test_old_nodes_are_fenced_after_a_recovery(mesh):
    eu = mesh.add_site("eu", nodes=3)
    await mesh.start()
    for node in eu.nodes:
        await node.kill()
    assert (await run("site", "recover", "--data", eu.nodes[0].data, "--yes")).status == 0
    await eu.nodes[0].start()
    for node in eu.nodes[1:]:
        await node.start(wait=False)
    assert [await node.exited() for node in eu.nodes[1:]] == [1, 1]
    assert all("is fenced" in log_of(node) for node in eu.nodes[1:])
    assert (await call(eu.nodes[0], "GET", "site"))["generation"] == 2


async def test_a_folder_of_another_site_cannot_be_a_standby(mesh):
    (ours,), (other,) = (mesh.add_site("eu", nodes=1).nodes for _ in range(2))
    other.name, other.data, other.log_path = "other", mesh.folder / "other", mesh.folder / "o.log"
    await mesh.start()
    await other.stop()
    other.peers, other.flags = [str(ours.peer_address)], ["--standby"]
    await other.start(wait=False)
    assert await other.exited() == 1
    assert "holds another site" in log_of(other)
    assert (await call(ours, "GET", "standby"))["state"] == "none"
    stray = mesh.add_site("us", nodes=1).nodes[0]
    stray.peers, stray.flags = other.peers, ["--standby"]
    with pytest.raises(LaunchError, match="in sites 'eu' and 'us'"):
        await stray.start()
    stray.site = "eu"  # The mistake has left nothing in its folder.
    await stray.start()
    assert "--standby needs --peer" in (await run("serve", "--standby")).error
