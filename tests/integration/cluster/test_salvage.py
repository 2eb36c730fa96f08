"""`meshmq standby salvage`, with real nodes and folders."""

import shutil

import meshmq
from meshmq_consensus.disk import FileDisk
from meshmq_node.cluster import identity
from tests.support import amqp, mqtt, rest
from tests.support.admin import call, depth, far_site_reaches, put_queue, queue_reaches
from tests.support.command_line import run
from tests.support.load import drain, numbered
from tests.support.users import basic, put_user

COPIES = "by-native", "by-mqtt", "by-amqp", "by-rest"


async def publish(site, topic, *bodies, **options):
    async with meshmq.connect(site.url) as client:
        return [(await client.publish(topic, body, **options)).id for body in bodies]


async def test_what_a_restore_left_behind_comes_back_marked_and_once(mesh, tmp_path):
    eu = mesh.add_site("eu", nodes=1)
    us = mesh.add_site("us", nodes=1, link_to=eu)
    await mesh.start()
    (node,), folder, backup = eu.nodes, tmp_path / "old", tmp_path / "backup"
    await put_queue(us, "far", "exports/>")
    await put_queue(eu, "orders", "orders/>")
    for name in COPIES:
        await put_queue(eu, name, "copies")
    await publish(eu, "orders/new", b"inherited")
    assert (await run("backup", backup, "--url", node.http_url)).status == 0

    large = numbered(1, 5_000_000)
    await put_queue(eu, "later", "copies")
    ids = await publish(eu, "orders/new", b"small", large, key="k")
    await publish(eu, "copies", b"copy")
    ids += await publish(us, "orders/far", b"imported")
    await far_site_reaches(us, "eu", outbox_depth=0)
    await publish(eu, "exports/1", b"sent")
    await queue_reaches(us, "far", depth=1)
    eu.cut_link()
    await publish(eu, "exports/2", b"owed")
    await node.kill()
    shutil.move(node.data, folder)
    assert (await run("restore", backup, "--data", node.data)).status == 0
    await node.start()
    await call(node, "POST", "site/resume")
    eu.heal_link()
    await far_site_reaches(eu, "us", reachable=True)
    await far_site_reaches(eu, "us", missed=1)

    async def salvage(*words, data=folder, url=node.http_url):
        return await run("standby", "salvage", "--data", data, "--url", url, *words)

    def marks():
        me = identity.read(FileDisk(folder))
        return me.fenced_by is not None, me.is_salvaged

    assert "belongs to site eu" in (await salvage(url=us.nodes[0].http_url)).error
    assert "in use by process" in (await salvage(data=node.data)).error
    assert "no node's data" in (await salvage(data=tmp_path / "nothing")).error
    status, _ = await node.request("POST", "/api/v1/standby/salvage", json={"commands": [[110]]})
    forecast = (await salvage("--dry-run", "--json")).document
    assert (status, forecast["salvaged"], marks()) == (400, 5, (False, False))
    assert [each["action"].partition("?")[0] for each in forecast["lost_changes"]] == [
        "PUT /api/v1/queues/later"
    ]

    await put_queue(eu, "orders", "orders/>", max_messages=2)
    stopped = (await salvage("--wait", "0")).error
    assert "stopped after 1 message" in stopped and "'orders' has no room" in stopped
    assert marks() == (True, False)
    await put_queue(eu, "orders", "orders/>")
    text = (await salvage()).text
    assert "Salvaged 4 messages" in text and "no-destination" in text
    assert ((await salvage("--json")).document["salvaged"], marks()) == (0, (True, True))

    inherited, *salvaged = await drain(eu.url, "orders")
    assert not inherited.properties and await depth(eu, "#DEAD_MSG_QUEUE") == 1
    assert [each.body for each in salvaged] == [b"small", large, b"imported"]
    assert [(each.id, each.key) for each in salvaged] == list(
        zip(ids, ["k", "k", None], strict=True)
    )
    await queue_reaches(us, "far", depth=2)
    sent, owed = await drain(us.url, "far")
    assert (sent.body, owed.body) == (b"sent", b"owed")
    for each in [*salvaged, owed, *await drain(eu.url, "by-native")]:
        assert each.properties["meshmq_salvaged"] is True
    async with mqtt.connected(node, "device") as client:
        await client.subscribe("$queue/by-mqtt")
        assert ("meshmq_salvaged", "true") in (await client.receive()).properties["user"]
    async with amqp.opened(node) as client:
        await client.receiver("by-amqp", credit=1)
        assert b"meshmq_salvaged\x41" in (await client.take(1))[0].payload  # 0x41 is true.
    headers = (await rest.pull(node, "by-rest")).headers
    assert headers["Solace-User-Property-meshmq_salvaged"].startswith("true")


async def test_only_the_operator_may_salvage(secured_mesh):
    (node,) = secured_mesh.nodes
    ann = basic(await put_user(node, "default", "ann", role="admin"))
    for method in ("GET", "POST"):
        status, answer = await node.request(method, "/api/v1/standby/salvage", headers=ann)
        assert (status, answer["code"]) == (403, "not-authorized")
