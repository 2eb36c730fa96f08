"""Real nodes whose reads fail, as they do at a bad sector."""

import json

import meshmq
from tests.support.admin import call, followers, put_queue
from tests.support.bad_sectors import spoil
from tests.support.command_line import run
from tests.support.disks import with_faulty_disk
from tests.support.load import PATIENT_S, drain, numbered, publish_all, store_orders, take
from tests.support.logs import log_of
from tests.support.waiting import eventually

COUNT = 20
UNREADABLE = "it cannot be read (Input/output error)"


async def faulty_site(mesh, nodes, capacity=""):
    site = mesh.add_site("eu", nodes=nodes)
    for node in site.nodes:
        with_faulty_disk(node).write_text(str(capacity))
    await mesh.start()
    await store_orders(site, COUNT)
    return site


async def write_and_delete(site):
    """Pushes the orders out of the nodes' memory, with entries that nothing needs afterwards."""
    await put_queue(site, "filler")
    async with meshmq.connect(site.url, timeout=PATIENT_S) as client:
        await publish_all(client, meshmq.queue_topic("filler"), 40, size=100_000)
    await call(site, "DELETE", "queues/filler")


def spoil_an_order(node, **options):
    """Returns the file, and the offset of the bad byte."""
    body = numbered(COUNT // 2, 200)
    (path,) = (each for each in node.data.glob("*.segment") if body in each.read_bytes())
    offset = path.read_bytes().index(body)
    spoil(node, path, offset, **options)
    return path, offset


async def repaired(node, path):
    await eventually(path.with_name(f"{path.name}.damaged").exists)
    await node.ready()
    assert f"{path} is damaged at offset" in log_of(node) and UNREADABLE in log_of(node)


async def assert_whole(node):
    """A node reads the bodies from its own disk."""
    assert [int(each.body) for each in await drain(node.url, "orders")] == list(range(COUNT))


async def test_a_node_of_three_repairs_what_it_cannot_read_and_loses_nothing(mesh, tmp_path):
    site = await faulty_site(mesh, 3)
    await write_and_delete(site)
    first, second = await followers(site)
    third = await site.leader()

    # This sector fails on both tries, and would then pass the check of every file.
    path, _ = spoil_an_order(first, times=2)
    assert (await run("backup", tmp_path / "backup", "--url", first.http_url)).status == 1
    await repaired(first, path)

    await second.kill()
    spoil(second, second.data / "snapshot", 20)
    await second.start()
    await repaired(second, second.data / "snapshot")

    path, _ = spoil_an_order(third)
    async with meshmq.connect(third.url) as client, client.consume("orders") as consumer:
        seen = set()
        while len(seen) < COUNT:
            seen.add((await take(consumer, 1))[0].body)
    assert seen == {numbered(number, 200) for number in range(COUNT)}
    await repaired(third, path)
    await assert_whole(first)


async def test_a_bad_sector_that_is_met_while_thinning_a_segment_is_repaired(mesh):
    site = await faulty_site(mesh, 3, capacity=64 * 2**20)
    victim = (await followers(site))[0]
    path, _ = spoil_an_order(victim)

    async def has_met_it():
        await write_and_delete(await site.leader())
        return "found damage while running" in log_of(victim)

    await eventually(has_met_it)
    await repaired(victim, path)
    await assert_whole(victim)


async def test_a_lone_node_outlasts_single_failures_and_stops_at_a_lasting_one(mesh, tmp_path):
    site = await faulty_site(mesh, 1)
    (node,) = site.nodes
    await write_and_delete(site)
    for failures in (1, 2):
        spoil_an_order(node, times=1)
        assert (await run("backup", tmp_path / "backup", "--url", node.http_url)).status == 0
        assert log_of(node).count("failed once") == failures
    assert "found damage" not in log_of(node)

    path, offset = spoil_an_order(node)
    assert (await run("backup", tmp_path / "backup", "--url", node.http_url)).status == 1
    assert await node.exited() == 1
    checked = await run("verify", "--data", node.data, "--json", program=node.command)
    (problem,) = json.loads(checked.stdout)["problems"]
    assert problem.startswith(f"{path} is damaged at offset ") and UNREADABLE in problem
    assert 0 <= offset - int(problem.split("offset ")[1].split(":")[0]) < 500
    assert problem in log_of(node).splitlines()[-1]


async def test_a_leader_that_cannot_read_its_snapshot_writes_another_for_a_new_node(mesh):
    site = await faulty_site(mesh, 1)
    (leader,) = site.nodes
    spoil(leader, leader.data / "snapshot", 20)
    newcomer = site.add_node()
    await newcomer.start(wait=False)
    await eventually(lambda: not leader.is_running or UNREADABLE in log_of(leader))
    assert leader.is_running
    await newcomer.ready()
    await assert_whole(newcomer)
    assert "checking every file" not in log_of(leader)
