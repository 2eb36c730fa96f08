"""An entry whose applying raises is named, and the operator can get a site past it."""

import asyncio
import contextlib
import re
import shutil

import aiohttp
import pytest

import meshmq
from meshmq.errors import MeshMQError
from tests.support import patched_node
from tests.support.admin import call, followers, put_queue
from tests.support.browsing import ids_in
from tests.support.command_line import run
from tests.support.load import PATIENT_S
from tests.support.logs import log_of
from tests.support.waiting import eventually

POISONED = patched_node.command(patched_node.poisoned)


async def accept(where, count):
    async with meshmq.connect(where.url, timeout=PATIENT_S) as client:
        return [(await client.publish("orders/new", b"order")).id for _ in range(count)]


async def poisoned_site(mesh, count, poisoned):
    site = mesh.add_site("eu", nodes=count)
    for node in site.nodes[:poisoned]:
        node.command = POISONED
    await mesh.start()
    await put_queue(site, "orders", "orders/>")
    return site


async def send_unanswered(node, method, path, **options):
    with contextlib.suppress(aiohttp.ClientError):
        await node.request(method, path, **options)


async def named_entry(node):
    """Wait for the node to stop, and return the index that its last line names."""
    assert await node.exited() == 1
    return re.search(r"--skip-entry (\d+)\.$", log_of(node))[1]


async def start_skipping(nodes, index):
    for node in nodes:
        await node.kill()
        node.flags += "--skip-entry", index
        await node.start(wait=False)


@pytest.mark.pure
async def test_a_site_skips_the_failing_command_and_keeps_all_else(mesh, tmp_path):
    site = await poisoned_site(mesh, 3, 3)
    ids = await accept(site, 20)
    lagging, other = await followers(site)
    await lagging.kill()  # The node reaches the entry only after it has started with the flag.
    leader = await site.leader()
    async with meshmq.connect(site.url, timeout=PATIENT_S) as client:
        poison = asyncio.ensure_future(client.publish("orders/poison", b"secret"))
        index = await named_entry(leader)
        line = log_of(leader).splitlines()[-1]
        assert f"Log entry {index} cannot be applied: its command Publish (tenant 'default'" in line
        assert "first topic 'orders/poison'" in line and "KeyError('a planted fault')" in line
        assert "secret" not in line

        checked = await run("verify", "--data", leader.data, program=POISONED)
        assert f"Entry {index} cannot be applied" in checked.error
        assert b"its command Publish" in checked.stdout
        shutil.copytree(leader.data, survivor := tmp_path / "survivor")

        await start_skipping([leader, other, lagging], index)
        with pytest.raises(MeshMQError) as refused:  # Its resend must not stop the site again.
            await poison
        assert refused.value.code == "entry-skipped"
    ids += await accept(site, 5)

    # A snapshot has passed the entry, so neither a restart nor a new disk needs the flag.
    for node in site.nodes:
        await node.ready()
    for node in (lagging, leader):
        assert await node.stop() == 0
        node.flags = node.flags[:-2]
        if node is lagging:
            node.wipe()
        await node.start()
    for node in site.nodes:
        assert await ids_in(node, "queues/orders") == ids
        assert (await call(node, "GET", "site"))["skipped_entries"] == [int(index)]
    actions = [each["action"] for each in (await call(site, "GET", "audit"))["audit"]]
    assert sum(each.startswith(f"skip entry {index}: Publish (tenant") for each in actions) == 1
    assert f"Skipped log entries: {index}." in (await run("status", "--url", other.http_url)).text

    recover = "site", "recover", "--data", survivor, "--yes", "--json"
    assert f"--skip-entry {index}" in (await run(*recover, program=POISONED)).error
    recovered = await run(*recover, "--skip-entry", index, program=POISONED)
    assert recovered.document["messages"] == 20
    assert f"It will skip entry {index}: Publish" in recovered.stderr


@pytest.mark.pure
async def test_a_failure_after_an_entrys_commands_is_traced_to_the_one_that_caused_it(mesh):
    (node,) = (site := await poisoned_site(mesh, 1, 1)).nodes
    ids = await accept(site, 3)
    await send_unanswered(node, "PUT", "/api/v1/queues/poison", json={})
    index = await named_entry(node)
    assert "what follows its commands (Guard, PutQueue) raised" in log_of(node)
    await start_skipping([node], index)
    await node.ready()
    assert await ids_in(node, "queues/orders") == ids
    assert (await node.request("GET", "/api/v1/queues/poison"))[0] == 404
    assert "PutQueue (tenant 'default', name 'poison')" in log_of(node)


@pytest.mark.pure
async def test_a_rule_whose_output_is_skipped_is_disabled_so_that_it_does_not_come_again(mesh):
    (node,) = (site := await poisoned_site(mesh, 1, 1)).nodes
    await call(site, "PUT", "topic-templates/t", {"levels": [{"text": "poison"}]})
    rule = {"subscriptions": ["orders/>"], "topic_template": "t", "enabled": False}
    await call(site, "PUT", "rules/r", rule)
    ids = await accept(site, 2)
    await send_unanswered(node, "PATCH", "/api/v1/rules/r", json={"enabled": True})
    await start_skipping([node], await named_entry(node))
    await node.ready()
    shown = await call(node, "GET", "rules/r")
    assert (shown["state"], shown["depth"]) == ("disabled", 2)
    assert await ids_in(node, "queues/orders") == ids


@pytest.mark.pure
async def test_a_timer_that_fails_is_postponed_and_its_messages_stay(mesh):
    (node,) = (site := await poisoned_site(mesh, 1, 1)).nodes
    await put_queue(site, "orders", "orders/>", ttl_ms=500)
    ids = await accept(site, 1)
    await start_skipping([node], await named_entry(node))
    await node.ready()
    assert "put off for a day (queue 'orders' of tenant 'default')" in log_of(node)
    assert await node.stop() == 0
    await node.start()
    assert await ids_in(node, "queues/orders") == ids


@pytest.mark.pure
async def test_a_node_that_skipped_what_the_others_applied_is_kept_out(mesh):
    odd, sound, _ = (site := await poisoned_site(mesh, 3, 1)).nodes
    await call(sound, "PUT", "queues/poison", {})
    await start_skipping([odd], await named_entry(odd))

    async def is_refused():
        nodes = (await call(sound, "GET", "site"))["nodes"]
        return "skipped entry" in (nodes[0]["problem"] or "") and not await odd.probe("/readyz")

    await eventually(is_refused)
    await odd.kill()
    odd.wipe()
    odd.command = sound.command
    await odd.start()
    await call(odd, "GET", "queues/poison")
    assert (await call(site, "GET", "site"))["skipped_entries"] == []
