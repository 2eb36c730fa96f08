"""Reads that fail, as they do at a bad sector: in each kind of file, and on real nodes."""

import errno
import json
import os

import pytest

import meshmq
from meshmq_consensus import hard_state, snapshot
from meshmq_consensus.disk import FileDisk
from meshmq_consensus.records import Damaged
from tests.support.admin import call, followers, put_queue
from tests.support.bad_sectors import spoil
from tests.support.command_line import run
from tests.support.disks import with_faulty_disk
from tests.support.load import PATIENT_S, drain, numbered, publish_all, store_orders, take
from tests.support.logs import log_of
from tests.support.waiting import eventually
from tests.unit.consensus.test_storage import lived_in, reopen, segments_of

COUNT = 20
UNREADABLE = "it cannot be read (Input/output error)"


def fail_reads(disk, bad_name, start, size=1, number=errno.EIO):
    """For a simulated disk. Returns a list that grows with each read that fails."""
    failed = []

    def read(name, offset, count):
        if name == bad_name and offset < start + size and start < offset + count:
            failed.append(offset)
            raise OSError(number, os.strerror(number))
        return type(disk).read(disk, name, offset, count)

    disk.read = read
    return failed


@pytest.mark.parametrize("code", ["EIO", "EBADMSG", "EUCLEAN"])
def test_an_unreadable_byte_anywhere_is_damage_at_its_record(code):
    if not hasattr(errno, code):
        pytest.skip(f"this system has no {code}")
    disk = lived_in()[1].disk
    for name in [*segments_of(disk), snapshot.NAME]:
        for offset in range(disk.size(name)):
            failed = fail_reads(disk, name, offset, number=getattr(errno, code))
            damage = reopen(disk).damage
            assert damage.path == f"A/{name}" and offset - 100 < damage.offset <= offset
            assert len(failed) <= 3  # Each may take a real disk seconds.


def test_a_read_that_is_not_permitted_is_no_damage():
    disk = lived_in()[1].disk
    fail_reads(disk, snapshot.NAME, 0, number=errno.EACCES)
    with pytest.raises(PermissionError):
        reopen(disk)


def test_a_bad_sector_past_the_mark_is_cut_off_with_the_torn_tail():
    disk = lived_in()[1].disk
    name = segments_of(disk)[-1]
    size = disk.size(name)
    disk.files[name].data += b"half a record"
    fail_reads(disk, name, size)
    assert (reopen(disk).damage, disk.size(name)) == (None, size)


@pytest.mark.parametrize("offset", [0, 512, 4096, 4608])
def test_one_unreadable_copy_of_the_mark_loses_nothing(offset):
    disk = lived_in()[1].disk
    expected = hard_state.read(disk)
    failed = fail_reads(disk, hard_state.NAME, offset)
    assert (hard_state.read(disk), failed) == (expected, [offset])


@pytest.mark.parametrize("offset", [0, 4096])
def test_an_unreadable_page_of_the_mark_is_not_taken_for_a_torn_write(offset):
    disk = lived_in()[1].disk
    fail_reads(disk, hard_state.NAME, offset, 4096)
    with pytest.raises(Damaged, match=f"mark is damaged at offset {offset}: it cannot be read"):
        reopen(disk)


def test_a_read_that_failed_twice_keeps_failing_until_the_file_is_replaced(tmp_path, monkeypatch):
    def pread(*_):
        raise OSError(errno.EIO, "bad sector")

    disk = FileDisk(tmp_path)
    disk.create("file", [b"old bytes"])
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(os, "pread", pread)
        disk.read("file", 4, 2)
    with pytest.raises(OSError, match="Input/output error"):
        disk.read("file", 0, 9)
    assert disk.read("file", 0, 3) == b"old"
    disk.create("draft", [b"new bytes"])
    disk.rename("draft", "file")
    assert disk.read("file", 0, 9) == b"new bytes"


def test_a_read_that_stops_short_at_a_bad_sector_gives_the_error(tmp_path, monkeypatch):
    def pread(descriptor, count, offset):
        if offset >= 4:
            raise OSError(errno.EIO, "bad sector")
        return b"some"[offset:]

    disk = FileDisk(tmp_path)
    disk.create("file", [b"some bytes"])
    monkeypatch.setattr(os, "pread", pread)
    with pytest.raises(OSError, match="bad sector"):
        disk.read("file", 0, 10)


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
