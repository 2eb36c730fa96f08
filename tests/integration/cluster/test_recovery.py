"""Backups, restoring them, and reviving a site that has lost its majority."""

import struct
import zlib

import pytest

import meshmq
from tests.support.admin import (
    call,
    depth,
    far_site_reaches,
    followers,
    put_queue,
    queue_reaches,
    start_site,
)
from tests.support.command_line import run
from tests.support.load import PATIENT_S, Load, drain, numbered, publish_all, take
from tests.support.logs import log_of


async def back_up(node, file):
    ended = await run("backup", file, "--url", node.http_url, "--json")
    assert ended.status == 0
    return ended.document


async def restore_over(node, file):
    await node.kill()
    node.wipe()
    assert (await run("restore", file, "--data", node.data)).status == 0
    await node.start()
    await call(node, "POST", "site/resume")


async def publish(site, *bodies):
    async with meshmq.connect(site.url, timeout=PATIENT_S) as client:
        return [(await client.publish("orders/new", body)).id for body in bodies]


async def test_a_backup_under_load_is_one_moment_of_the_site_and_restores_whole(mesh, tmp_path):
    site = await start_site(mesh)
    await call(site, "PUT", "tenants/other", {"max_bytes": 5_000_000})
    await put_queue(site, "large", tenant="other", max_messages=7)
    for name in ("orders", "twin"):
        await put_queue(site, name, "orders/>")
    async with meshmq.connect(f"{site.url}/other") as client:
        await client.publish(meshmq.queue_topic("large"), numbered(1, 900_000), key="k")
    load, file = Load("orders/new", "orders"), tmp_path / "eu backup"
    async with load.publishing(site.url):
        await load.accepts_more()
        before = len(load.accepted)
        described = await back_up((await followers(site))[0], file)
        await load.accepts_more()
    for node in site.nodes:
        await node.kill()
        node.wipe()
    assert (await run("restore", file, "--data", site.nodes[1].data)).status == 0
    assert (await run("verify", "--data", site.nodes[1].data)).status == 0
    await mesh.start()  # The two empty nodes join the restored one.
    assert (await call(site, "GET", "site"))["incarnation"] != described["incarnation"]
    count = await depth(site, "orders")
    assert before <= count == await depth(site, "twin") == (described["messages"] - 1) / 2
    restored = await drain(site.nodes[0].url, "orders")
    assert [(int(each.body), each.id) for each in restored] == list(load.accepted.items())[:count]
    (large,) = await drain(f"{site.url}/other", "large")
    assert (large.body, large.key) == (numbered(1, 900_000), "k")
    assert (await publish(site, b"new"))[0] not in load.accepted.values()


async def test_a_restored_queue_gives_higher_epochs_than_any_before_the_disaster(mesh, tmp_path):
    site = await start_site(mesh, 1)
    await put_queue(site, "orders", "orders/>")
    await publish(site, b"1")
    async with meshmq.connect(site.url) as client, client.consume("orders") as consumer:
        await take(consumer, 1)
        await back_up(site.nodes[0], tmp_path / "backup")
    (before,) = await drain(site.url, "orders")
    await restore_over(site.nodes[0], tmp_path / "backup")
    (after,) = await drain(site.url, "orders")
    assert after.id == before.id and after.redelivered and after.epoch > before.epoch


async def linked_sites(mesh):
    eu = mesh.add_site("eu", nodes=1)
    us = mesh.add_site("us", nodes=1, link_to=eu)
    await mesh.start()
    await put_queue(us, "orders", "orders/>")
    return eu, us


async def test_a_restored_origin_repeats_nothing_and_its_new_messages_are_not_dropped(
    mesh, tmp_path
):
    eu, us = await linked_sites(mesh)
    eu.cut_link()
    await publish(eu, b"1", b"2")
    await back_up(eu.nodes[0], tmp_path / "backup")
    await publish(eu, b"3", b"4")
    eu.heal_link()
    await queue_reaches(us, "orders", depth=4)
    await restore_over(eu.nodes[0], tmp_path / "backup")
    await publish(eu, b"5")  # Message 5 gets the sequence number that message 3 had.
    await far_site_reaches(eu, "us", outbox_depth=0)
    assert [each.body for each in await drain(us.url, "orders")] == [b"1", b"2", b"3", b"4", b"5"]


async def test_a_restored_destination_skips_what_it_lost_and_reports_the_gap(mesh, tmp_path):
    eu, us = await linked_sites(mesh)
    await publish(eu, b"1")
    await far_site_reaches(eu, "us", outbox_depth=0)
    await back_up(us.nodes[0], tmp_path / "backup")
    await publish(eu, b"2", b"3")
    await far_site_reaches(eu, "us", outbox_depth=0)
    await restore_over(us.nodes[0], tmp_path / "backup")
    await publish(eu, b"4")
    await far_site_reaches(us, "eu", missed=2)
    await queue_reaches(us, "orders", depth=2)
    assert [each.body for each in await drain(us.url, "orders")] == [b"1", b"4"]


async def test_a_bad_backup_or_a_used_folder_is_refused_and_nothing_is_left(mesh, tmp_path):
    site = await start_site(mesh, 1, environment={"MESHMQ_ADMIN_PASSWORD": "pw"})
    (node,) = site.nodes
    await put_queue(site, "orders", "orders/>")
    async with meshmq.connect(site.url) as client:
        await publish_all(client, "orders/new", 50, size=1000)
    file, data = tmp_path / "backup", tmp_path / "restored"
    assert "password" in (await run("backup", file, "--url", node.http_url)).error
    assert not list(tmp_path.glob("backup*"))
    url = node.http_url.replace("//", "//admin:pw@")
    assert "No such file" in (await run("backup", tmp_path / "no" / "b", "--url", url)).error
    assert (await run("backup", file, "--url", url)).status == 0
    good = file.read_bytes()
    newer = good[:8] + struct.pack("<I", 3)
    for content, cause in [
        (b"", "ends too soon"),
        (b"not a backup at all, just text", "offset 0"),
        (good[:-100], "runs past the end"),
        (good[:-100] + b"?" + good[-99:], "checksum"),
        (newer + struct.pack("<I", zlib.crc32(newer)) + good[16:], "format version 3"),
    ]:
        file.write_bytes(content)
        assert cause in (await run("restore", file, "--data", data)).error
        assert {path.name for path in data.glob("*")} <= {"lock"}
    file.write_bytes(good)
    assert "in use by process" in (await run("restore", file, "--data", node.data)).error
    await node.stop()
    assert "holds a node's data" in (await run("restore", file, "--data", node.data)).error
    assert "No such file" in (await run("restore", tmp_path / "missing", "--data", data)).error


@pytest.mark.parametrize("command", [("verify",), ("site", "recover", "--yes")], ids=" ".join)
async def test_offline_commands_refuse_a_running_node_and_an_empty_folder(mesh, tmp_path, command):
    (node,) = (await start_site(mesh, 1)).nodes
    assert "in use by process" in (await run(*command, "--data", node.data)).error
    assert "no node's data" in (await run(*command, "--data", tmp_path / "typo")).error
    assert not (tmp_path / "typo").exists()


async def test_one_survivor_revives_a_site_after_saying_what_may_be_lost(mesh):
    site = await start_site(mesh)
    await put_queue(site, "orders", "orders/>")
    ids = await publish(site, b"1", b"2")
    survivor, returning = await followers(site)
    assert await depth(survivor, "orders") == 2
    for node in site.nodes:
        await node.kill()
    with max(survivor.data.glob("*.segment")).open("ab") as segment:
        segment.write(b"a torn tail, as a kill may leave")
    files = {path: path.read_bytes() for path in survivor.data.iterdir() if path.name != "lock"}
    declined = await run("site", "recover", "--data", survivor.data, given=b"")
    assert declined.status == 1 and "may be lost" in declined.stderr
    assert files == {path: path.read_bytes() for path in files}
    assert (await run("site", "recover", "--data", survivor.data, given=b"y\n")).status == 0
    assert "needs no recovery" in (await run("site", "recover", "--data", survivor.data)).error
    await survivor.start()
    ids += await publish(survivor, b"3")
    await returning.start(wait=False)
    assert await returning.exited() == 1 and "is fenced" in log_of(returning)
    assert len((await call(survivor, "GET", "site"))["nodes"]) == 1
    for node in site.nodes:
        if node is not survivor:
            node.wipe()
    await mesh.start()
    assert [each.id for each in await drain(returning.url, "orders")] == ids
    assert ids[2].split("-")[0] != ids[0].split("-")[0]
