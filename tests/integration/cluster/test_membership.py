"""Founding, growing, shrinking and mending a site of real nodes, under load."""

import asyncio
import itertools
import shutil
import sys

import pytest

import meshmq
from meshmq.addresses import Address
from meshmq_consensus import snapshot
from meshmq_consensus.disk import FileDisk
from meshmq_node.tools.local import Relay
from meshmq_node.tools.local.process import url_of
from tests.support.admin import call, depth, followers, put_queue, start_site
from tests.support.command_line import run
from tests.support.disks import used_bytes
from tests.support.load import PATIENT_S, Load, drain, numbered, publish_all
from tests.support.logs import log_of
from tests.support.partition import partitionable
from tests.support.waiting import eventually


async def members_become(where, nodes):
    """Wait until exactly these nodes are listed, all voting. Returns their ids by name."""

    async def look():
        listed = (await call(where, "GET", "site"))["nodes"]
        assert sorted(each["name"] for each in listed) == sorted(node.name for node in nodes)
        assert all(each["voter"] and each["reachable"] for each in listed)
        return {each["name"]: each["id"] for each in listed}

    return await eventually(look)


def snapshot_header(node):
    """Read from a copy, since the node may replace the file between two reads of it."""
    copy = shutil.copy(node.data / snapshot.NAME, node.data.with_suffix(".snapshot"))
    return snapshot.read(FileDisk(copy.parent), copy.name).header


async def local_view(node):
    return await eventually(lambda: node.probe("/api/v1/site"))


async def test_a_lone_node_grows_to_five_and_shrinks_to_another_under_load(mesh):
    site = await start_site(mesh, 1)
    first = site.nodes[0]
    await put_queue(site, "orders", "orders/>")
    for _ in range(4):
        site.add_node().peers = [str(first.peer_address)]
    load = Load("orders/new", "orders")
    async with load.publishing(site.url), load.consuming(site.url):
        for size in (3, 5):
            await asyncio.gather(*(node.start() for node in site.nodes[size - 2 : size]))
            await members_become(first, site.nodes[:size])
            await load.delivers_more()
        sixth = site.add_node()
        await sixth.start(wait=False)
        await eventually(lambda: "has 5 nodes already" in log_of(sixth))
        await sixth.kill()
        while len(site.answering) > 1:
            # Remove the leader each time, sending the request alternately to it and to a follower.
            leaving, count = await site.leader(), len(site.answering)
            asked = leaving if count % 2 else (await followers(site))[0]
            assert (await run("site", "remove", leaving.name, "--url", asked.http_url)).status == 0
            assert await leaving.exited() == 0
            await members_become(site, site.answering)
            await load.delivers_more()
    await load.check(site.url)
    (last,) = site.answering
    assert (
        "no working majority"
        in (await run("site", "remove", last.name, "--url", last.http_url)).error
    )
    assert (
        "no node named 'eu9'" in (await run("site", "remove", "eu9", "--url", last.http_url)).error
    )
    await leaving.start(wait=False)
    assert await leaving.exited() == 0
    assert "was removed" in log_of(leaving).splitlines()[-1]


async def test_each_wiped_node_replaces_its_old_self_under_load(mesh):
    site = await start_site(mesh)
    await put_queue(site, "orders", "orders/>")
    load, ids = Load("orders/new", "orders"), await members_become(site, site.nodes)
    async with load.publishing(site.url):
        for node in site.nodes:
            await load.accepts_more()
            await node.kill()
            node.wipe()
            await node.start()
            assert (await members_become(node, site.nodes))[node.name] != ids[node.name]
    await load.check(site.nodes[0].url)


async def test_the_wiped_first_node_of_a_grown_site_never_serves_a_site_of_its_own(mesh):
    site = mesh.add_site("eu", nodes=1)
    (first,) = site.nodes
    first.peers = []
    await first.start()
    others = [site.add_node(), site.add_node()]
    await mesh.start()
    await members_become(first, site.nodes)
    await put_queue(site, "orders")
    for node in others:
        node.freeze()
    await first.kill()
    first.wipe()
    await first.start()  # No peer connects, so the node founds a new site.
    for node in others:
        node.thaw()
    assert await first.exited() == 1  # It stops as soon as it hears of the existing site.
    assert "empty its data folder and add --peer" in log_of(first).splitlines()[-1]

    async def rejoins():
        """The node rejoins by itself if its peers connect in time, which a busy machine delays."""
        await first.kill()
        first.wipe()
        await first.start(wait=False)
        await eventually(lambda: not first.is_running or first.probe("/api/v1/queues/orders"))
        return first.is_running

    await eventually(rejoins)
    await members_become(first, site.nodes)


@pytest.mark.pure
async def test_a_client_leaves_a_node_that_has_a_leader_but_cannot_catch_up(mesh):
    site = await start_site(mesh)
    await put_queue(site, "orders", "orders/>")
    joiner = site.add_node()
    stuck = "import meshmq_consensus.follower as f, meshmq_node.cli as c; "
    stuck += "f.Follower.step = int; c.main()"
    joiner.command = [sys.executable, "-P", "-c", stuck]
    await joiner.start(wait=False)
    await eventually(lambda: "new leader" in log_of(joiner))
    async with meshmq.connect(url_of([joiner, *site.nodes[:3]]), timeout=PATIENT_S) as client:
        assert (await client.publish("orders/new", b"1")).queues == 1
        assert client.node != joiner.name
    assert (await joiner.request("GET", "/readyz"))[0] == 503


async def test_a_second_node_with_a_running_nodes_name_is_turned_away(mesh):
    site = await start_site(mesh, 1)
    twin = site.add_node()
    twin.name = site.nodes[0].name
    await twin.start(wait=False)
    await eventually(lambda: "is already named" in log_of(twin))
    await members_become(site.nodes[0], site.nodes[:1])


async def test_a_node_that_is_far_behind_catches_up_from_a_snapshot_under_load(mesh):
    site = await start_site(mesh)
    for name in ("orders", "kept", "passing"):
        await put_queue(site, name, f"{name}/>")
    behind = (await followers(site))[0]
    await behind.kill()
    async with meshmq.connect(site.url, timeout=PATIENT_S) as client:

        async def pass_by():
            """Returns whether the others had by then dropped the start of their logs."""
            headers = [snapshot_header(node) for node in site.answering]
            await publish_all(client, "passing/by", 12, size=1_000_000)
            await drain(site.url, "passing")
            return all(header.log_serial > 1 for header in headers)

        for number in range(8):
            await client.publish("kept/old", numbered(number, 600_000))
            await pass_by()
        # A leader keeps the log for a follower until that has been silent for some seconds.
        await eventually(pass_by)
    load = Load("orders/new", "orders")
    async with load.publishing(site.url):
        await load.accepts_more()
        await behind.start()
        await load.accepts_more()
    assert "caught up from the leader's snapshot" in log_of(behind)
    kept = await drain(behind.url, "kept")
    assert [message.body for message in kept] == [numbered(number, 600_000) for number in range(8)]
    await load.check(behind.url)


async def test_a_wiped_node_helps_no_lagging_node_to_lead(mesh):
    site = await start_site(mesh)
    await put_queue(site, "orders", "orders/>")
    leader = await site.leader()
    wiped, lagging = await followers(site)
    await lagging.kill()
    async with meshmq.connect(leader.url, timeout=PATIENT_S) as client:
        await publish_all(client, "orders/new", 100)
    await leader.kill()
    await wiped.kill()
    wiped.wipe()
    for node in (wiped, lagging):
        await node.start(wait=False)
    await eventually(lambda: "joining the site" in log_of(wiped))
    # The refusal comes only after the node has waited out several chances of an election.
    status, answer = await lagging.request("POST", "/TOPIC/orders/new", data=b"100")
    assert (status, answer["code"]) == (503, "no-quorum")
    await leader.start()
    await members_become(site, site.nodes)
    assert [int(each.body) for each in await drain(wiped.url, "orders")] == list(range(100))


async def test_without_a_quorum_no_node_is_removed_and_two_changes_never_overlap(mesh):
    site = mesh.add_site("eu", nodes=5)
    async with partitionable(mesh, site) as partition:
        await mesh.start()
        await put_queue(site, "orders", "orders/>")
        load = Load("orders/new", "orders")
        async with load.publishing(site.url):
            await load.accepts_more()
            asked = await site.leader()
            isolated, *killed = await followers(site)
            partition.isolate(isolated)
            for node in killed:
                await node.kill()
            answers = await asyncio.gather(
                *(asked.request("DELETE", f"/api/v1/site/nodes/{n.name}") for n in killed[:2])
            )
            codes = {answer["code"] for _, answer in answers}
            assert "membership-busy" in codes and codes & {"no-quorum", "outcome-unknown"}
            partition.heal()
            await mesh.start()
            await members_become(site, site.nodes)
            await load.accepts_more()
        await load.check(site.url)


async def test_a_leader_that_is_cut_off_answers_no_read_from_its_stale_state(mesh):
    site = mesh.add_site("eu")
    async with partitionable(mesh, site) as partition:
        await mesh.start()
        old, (other, _) = await site.leader(), await followers(site)
        partition.isolate(old)
        await put_queue(other, "new")
        status, answer = await old.request("GET", "/api/v1/queues/new")
        assert status in (503, 504), answer


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
async def test_nodes_that_start_in_any_order_found_one_site_and_only_once_all_answer(mesh, order):
    site = mesh.add_site("eu")
    *early, last = (site.nodes[number] for number in order)
    for node in early:
        await node.start(wait=False)
        await local_view(node)

    async def wait_for_the_last():
        views = [await local_view(node) for node in early]
        assert [view["incarnation"] for view in views] == [None, None]
        return all(view["waiting_for"].endswith(f"Not yet: {last.peer_address}.") for view in views)

    await eventually(wait_for_the_last)
    await mesh.start()
    assert len({(await local_view(node))["incarnation"] for node in site.nodes}) == 1


async def test_a_wiped_node_whose_peers_are_away_waits_and_founds_nothing(mesh):
    site = await start_site(mesh)
    await put_queue(site, "orders")
    incarnation = (await local_view(site.nodes[0]))["incarnation"]
    for wiped in site.nodes:
        for node in site.nodes:
            await node.kill()
        wiped.wipe()
        await wiped.start(wait=False)
        view = await local_view(wiped)
        assert view["incarnation"] is None and "every peer must answer" in view["waiting_for"]
        assert (await wiped.request("GET", "/readyz"))[0] == 503
        await mesh.start()
        await members_become(wiped, site.nodes)
        assert (await local_view(wiped))["incarnation"] == incarnation
        assert await depth(wiped, "orders") == 0


async def test_two_nodes_found_no_site(mesh):
    site = mesh.add_site("eu", nodes=2)
    for node in site.nodes:
        await node.start(wait=False)
    await eventually(lambda: any("List 1, 3 or 5 nodes" in log_of(node) for node in site.nodes))
    assert not any((node.data / "snapshot").exists() for node in site.nodes)


async def test_a_node_moves_while_a_namesake_of_its_site_takes_its_old_address(mesh):
    site = await start_site(mesh)
    await put_queue(site, "orders", "orders/>")
    moved = site.nodes[0]
    other = mesh.add_site("eu", nodes=1)
    (stranger,) = other.nodes
    stranger.data, stranger.log_path = mesh.folder / "stranger", mesh.folder / "stranger.log"
    stranger.peers = []
    load = Load("orders/new", "orders")
    async with load.publishing(site.url):
        await load.accepts_more()
        await moved.kill()
        await stranger.start()
        stale = Relay(Address(moved.host, moved.peer_port), stranger.peer_address)
        try:
            await eventually(lambda: "another site of the same name" in log_of(site.nodes[1]))
            moved.peer_port = mesh.ports.claim(moved.host)
            await moved.start()

            async def is_listed_anew():
                listed = (await call(site.nodes[1], "GET", "site"))["nodes"]
                return str(moved.peer_address) in [each["address"] for each in listed]

            await eventually(is_listed_anew)
            await members_become(site, site.nodes)
            await load.accepts_more()
        finally:
            await stale.close()
    await load.check(moved.url)
    await members_become(stranger, [stranger])
    assert (await stranger.request("GET", "/api/v1/queues/orders"))[0] == 404


async def test_a_stopping_leader_hands_over_the_lead_and_its_consumer_before_it_exits(mesh):
    site = await start_site(mesh)
    await put_queue(site, "orders", "orders/>")
    leader, (other, _) = await site.leader(), await followers(site)
    async with (
        meshmq.connect(leader.url) as first,
        meshmq.connect(other.url) as second,
        first.consume("orders"),
        second.consume("orders") as standby,
    ):
        assert await leader.stop() == 0
        # The old leader itself saw its successor, so nobody had to notice that it was gone.
        assert "new leader" in log_of(leader).rpartition('"stopping"')[2]
        await eventually(lambda: standby.active)


async def test_numbers_never_fall_through_two_rolling_restarts_with_full_and_drained_queues(mesh):
    site = await start_site(mesh)
    for name in ("full", "drained"):
        await put_queue(site, name, "orders/>")
    ids, epochs = [], []
    async with meshmq.connect(site.url, timeout=PATIENT_S) as client:
        for node in site.nodes * 2:
            ids += await publish_all(client, "orders/new", 20)
            drained = await drain(site.url, "drained")
            assert [message.id for message in drained] == ids[-20:]
            epochs.append(drained[0].epoch)
            assert await node.stop() == 0
            await node.start()
            assert await depth(node, "full") == len(ids)
    places = [tuple(map(int, each.split("-")[1:])) for each in ids]
    assert places == sorted(set(places)) and epochs == sorted(set(epochs))
    assert [message.id for message in await drain(site.url, "full")] == ids


async def test_disk_use_levels_off_while_one_old_message_is_held_and_consumers_come_and_go(mesh):
    site = await start_site(mesh, 1)
    (node,) = site.nodes
    for name in ("held", "passing"):
        await put_queue(site, name, f"{name}/>")
    async with meshmq.connect(site.url, timeout=PATIENT_S) as client:
        await client.publish("held/old", b"old")
        for _ in range(25):
            await publish_all(client, "passing/by", 1000, size=10_000)
            await drain(site.url, "passing")
    await eventually(lambda: used_bytes(node) < 100e6)
    await node.kill()
    await node.start()
    assert [message.body for message in await drain(site.url, "held")] == [b"old"]
