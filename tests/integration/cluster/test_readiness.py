"""Once a node answers 200 at /readyz, it is safe to take the next node down."""

import pytest

from tests.support.admin import call, depth, followers, put_queue, start_site
from tests.support.command_line import run
from tests.support.load import drain, numbered, publish_all
from tests.support.logs import log_of
from tests.support.meshes import connect
from tests.support.partition import partitionable
from tests.support.waiting import eventually

COUNT = 200


async def fill(site, size):
    await put_queue(site, "orders", "orders/>")
    async with connect(site) as client:
        return await publish_all(client, "orders/new", COUNT, size=size)


async def test_three_disks_are_replaced_in_turn_with_no_wait_but_for_readyz(mesh):
    site = await start_site(mesh)
    ids = await fill(site, 100)
    for node in site.nodes:
        await node.kill()
        node.wipe()
        await node.start()  # `start` returns at the first 200 from /readyz.
    listed = (await call(node, "GET", "site"))["nodes"]
    assert sorted((each["name"], each["voter"]) for each in listed) == [
        (each.name, True) for each in site.nodes
    ]
    await site.nodes[0].kill()
    assert [message.id for message in await drain(node.url, "orders")] == ids


@pytest.mark.parametrize("found", ["at the start", "while running"])
async def test_a_node_that_repairs_damage_is_ready_only_once_its_files_are_whole(mesh, found):
    site, size = mesh.add_site("eu"), 20_000
    async with partitionable(mesh, site) as partition:
        await mesh.start()
        ids = await fill(site, size)
        leader, (damaged, _) = await site.leader(), await followers(site)
        assert await depth(damaged, "orders") == COUNT
        if found == "at the start":
            await damaged.kill()
        segment = max(damaged.data.glob("*.segment"), key=lambda path: path.stat().st_size)
        with segment.open("r+b") as file:
            file.seek(file.read().index(numbered(0, size)))
            file.write(b"?")
        partition.throttle(COUNT * size / 2)  # The repair then takes long enough to be seen.
        if found == "at the start":
            await damaged.start(wait=False)
        else:
            await damaged.probe("/api/v1/queues/orders/messages?limit=1")
        await eventually(lambda: "fetching a sound copy" in log_of(damaged))
        await damaged.ready()

        await leader.kill()
        await damaged.kill()
        checked = await run("verify", "--data", damaged.data)
        assert f"{COUNT} messages" in checked.text
        partition.throttle(None)
        await damaged.start()
        assert [message.id for message in await drain(damaged.url, "orders")] == ids
