"""Real nodes whose files are damaged, whose syncs fail or hang, or whose disks fill."""

import asyncio
import json
import subprocess

import pytest

import meshmq
from meshmq_consensus import hard_state
from meshmq_consensus.disk import FileDisk
from meshmq_consensus.segment import serial_of
from tests.support.admin import (
    call,
    depth,
    far_site,
    followers,
    put_queue,
    queue_reaches,
    start_site,
)
from tests.support.command_line import run
from tests.support.disks import with_faulty_disk
from tests.support.load import PATIENT_S, Load, drain, numbered, publish_all, store_orders, take
from tests.support.logs import log_of
from tests.support.waiting import eventually

COUNT = 300


async def filled_site(mesh, nodes=3):
    site = await start_site(mesh, nodes)
    await store_orders(site, COUNT)
    return site


async def assert_whole(url):
    assert [int(message.body) for message in await drain(url, "orders")] == list(range(COUNT))


def segment_of(node):
    return max(node.data.glob("*.segment"), key=lambda path: path.stat().st_size)


def flip(path, share):
    with path.open("r+b") as file:
        offset = file.seek(min(int(path.stat().st_size * share), path.stat().st_size - 1))
        (byte,) = file.read(1)
        file.seek(offset)
        file.write(bytes([byte ^ 4]))
    return offset


def flip_last_synced(node):
    """A leader may die with its last entry written and not synced, and that is only a torn tail."""
    path, synced = segment_of(node), hard_state.read(FileDisk(node.data))
    size = path.stat().st_size
    end = synced.offset if serial_of(path.name) == synced.segment else size
    return flip(path, (end - 0.5) / size)


DAMAGE = {
    "head": lambda node: flip(segment_of(node), 0),
    "middle": lambda node: flip(segment_of(node), 0.5),
    "tail": flip_last_synced,
    "cut": lambda node: segment_of(node).write_bytes(segment_of(node).read_bytes()[:30_000]),
    "deleted": lambda node: segment_of(node).unlink(),
    "snapshot": lambda node: flip(node.data / "snapshot", 0.5),
}


async def test_every_kind_of_damage_is_repaired_from_the_other_nodes(mesh):
    site = await filled_site(mesh)
    for damage in DAMAGE.values():
        victim = await site.leader()
        await victim.kill()
        damage(victim)
        assert (await run("verify", "--data", victim.data)).status == 1
        await victim.start()
        assert "found damage" in log_of(victim)
        assert await depth(victim, "orders") == COUNT
    await assert_whole(victim.url)  # The node reads the bodies from its own disk.
    await victim.stop()
    assert (await run("verify", "--data", victim.data)).status == 0
    assert list(victim.data.glob("*.damaged"))


async def test_two_emptied_snapshots_remove_no_queue_data(mesh):
    site = await filled_site(mesh)
    damaged = await followers(site)
    for node in site.nodes:
        node.freeze()  # So that none holds an election that the others never hear of.
    for node in site.nodes:
        await node.kill()
    for node in damaged:
        (node.data / "snapshot").write_bytes(b"")
    await mesh.start()
    for node in site.nodes:
        assert await depth(node, "orders") == COUNT
    await assert_whole(damaged[0].url)


async def test_damage_that_is_met_while_running_is_repaired_without_a_restart(mesh):
    site = await filled_site(mesh)
    await put_queue(site, "filler")
    async with meshmq.connect(site.url, timeout=PATIENT_S) as client:
        # So that the first messages are no longer in memory.
        await publish_all(client, meshmq.queue_topic("filler"), 40, size=100_000)
    victim = (await followers(site))[0]
    assert await depth(victim, "filler") == 40
    path = segment_of(victim)
    flip(path, path.read_bytes().index(numbered(150, 200)) / path.stat().st_size)
    async with meshmq.connect(victim.url) as client, client.consume("orders") as consumer:
        seen = set()
        while len(seen) < COUNT:
            seen.add((await take(consumer, 1))[0].body)
    assert seen == {numbered(number, 200) for number in range(COUNT)}
    assert "found damage while running" in log_of(victim)


async def test_a_lone_node_stops_and_names_the_file_and_the_offset(mesh):
    (node,) = (await filled_site(mesh, 1)).nodes
    await node.kill()
    path = segment_of(node)
    flipped = flip(path, 0.5)
    await node.start(wait=False)
    assert await node.exited() == 1
    report = json.loads((await run("verify", "--data", node.data, "--json")).stdout)
    (problem,) = report["problems"]
    assert problem.startswith(f"{path} is damaged at offset ")
    assert problem in log_of(node).splitlines()[-1]
    assert 0 <= flipped - int(problem.split("offset ")[1].split(":")[0]) < 500
    flip(path, 0.5)
    await node.start()
    await assert_whole(node.url)


async def test_a_torn_tail_is_cut_off(mesh):
    (node,) = (await filled_site(mesh, 1)).nodes
    await node.kill()
    with segment_of(node).open("ab") as file:
        file.write(b"\x01torn")
    checked = await run("verify", "--data", node.data)
    assert checked.status == 0
    assert "5 bytes were never synced" in checked.text and f"{COUNT} messages" in checked.text
    await node.start()
    await assert_whole(node.url)


async def test_a_failed_sync_accepts_nothing_and_stops_the_node(mesh):
    (node,) = mesh.add_site("eu", nodes=1).nodes
    control = with_faulty_disk(node)
    await mesh.start()
    await put_queue(node, "orders", "orders/>")
    async with meshmq.connect(node.url, timeout=2) as client:
        control.write_text("fail")
        with pytest.raises(meshmq.OutcomeUnknown):
            await client.publish("orders/new", b"1")
    assert await node.exited() == 1
    assert "Input/output error" in log_of(node).splitlines()[-1]


@pytest.mark.parametrize("fault", ["hang", "full"])
async def test_a_leader_whose_disk_takes_no_more_is_replaced_and_returns(mesh, fault):
    site = mesh.add_site("eu")
    controls = {node: with_faulty_disk(node) for node in site.nodes}
    await mesh.start()
    await put_queue(site, "orders", "orders/>")
    load, leader = Load("orders/new", "orders"), await site.leader()
    async with load.publishing(site.url):
        await load.accepts_more()
        controls[leader].write_text(fault)
        await eventually(lambda: "the disk has stalled" in log_of(leader))
        await load.accepts_more()
        controls[leader].write_text("")
        await leader.ready()
    await load.check(leader.url)


async def fill_then_drain(site, size):
    """Publishers are refused by name, consumers drain, and publishing resumes by itself."""
    await put_queue(site, "orders", "orders/>")
    async with meshmq.connect(site.url, timeout=PATIENT_S) as client:
        count = 0
        with pytest.raises(meshmq.Refused, match=f"disk of node '{site.nodes[-1].name}'") as caught:
            while count < 5000:
                await client.publish("orders/new", numbered(count, size))
                count += 1
        assert caught.value.code == "disk-full" and count > 50
        async with client.consume("orders") as consumer:
            for number, message in enumerate(await take(consumer, count)):
                assert int(message.body) == number
                await message.ack()
        await queue_reaches(site, "orders", depth=0)

        async def is_accepted():
            return (await site.nodes[0].request("POST", "/TOPIC/orders/new", data=b"1"))[0] == 200

        await eventually(is_accepted)


async def test_one_full_disk_refuses_the_sites_publishers_until_consumers_have_drained_it(mesh):
    site = mesh.add_site("eu")
    with_faulty_disk(site.nodes[-1]).write_text(str(32 * 2**20))
    await mesh.start()
    await fill_then_drain(site, 100_000)


async def test_a_full_disk_holds_back_another_sites_messages_until_it_has_room(mesh):
    eu = mesh.add_site("eu", nodes=1)
    us = mesh.add_site("us", nodes=1, link_to=eu)
    with_faulty_disk(us.nodes[0]).write_text(str(32 * 2**20))
    await mesh.start()
    await put_queue(us, "orders", "orders/>")
    async with meshmq.connect(eu.url, timeout=PATIENT_S) as client:
        ids = await publish_all(client, "orders/new", 500, size=100_000)
    await eventually(lambda: "the disk is full" in log_of(us.nodes[0]))
    assert await depth(us, "orders") < 450 and (await far_site(eu, "us"))["outbox_depth"] > 50
    async with meshmq.connect(us.url) as client, client.consume("orders") as consumer:
        for expected in ids:
            (message,) = await take(consumer, 1)
            assert message.id == expected
            await message.ack()


@pytest.fixture
def small_volume(tmp_path):
    """Needs root and mount(8)."""
    volume = tmp_path / "volume"
    volume.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", volume], check=True)
    yield volume
    subprocess.run(["umount", "--lazy", volume], check=True)


@pytest.mark.system
async def test_a_real_volume_that_fills_from_within_and_from_without(small_volume, mesh):
    site = mesh.add_site("eu", nodes=1)
    (node,) = site.nodes
    node.data = small_volume / "data"
    await mesh.start()
    await fill_then_drain(site, 100_000)
    async with meshmq.connect(site.url, timeout=PATIENT_S) as client:
        await publish_all(client, "orders/new", 10)
    with (small_volume / "other").open("wb", buffering=0) as file, pytest.raises(OSError):
        for _ in range(10_000):
            file.write(bytes(4096))

    async def is_full():
        return (await call(node, "GET", "site"))["nodes"][0]["disk_full"]

    await eventually(is_full)
    status, answer = await node.request("POST", "/TOPIC/orders/new", data=b"1")
    assert (status, answer["code"]) == (503, "disk-full")
    async with meshmq.connect(site.url) as client, client.consume("orders") as consumer:
        await asyncio.gather(*(each.ack(confirm=True) for each in await take(consumer, 11)))
    (small_volume / "other").unlink()

    async def has_room():
        return not await is_full()

    await eventually(has_room)
    assert (await node.request("POST", "/TOPIC/orders/new", data=b"1"))[0] == 200
