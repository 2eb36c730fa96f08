"""Two linked sites go from release 0.1.0 to this code, one node at a time, under the drill."""

import asyncio
import contextlib
import json
import signal
from pathlib import Path

import pytest

from meshmq.version import __version__
from meshmq_consensus import snapshot
from meshmq_consensus.disk import FileDisk
from meshmq_node.tools.local import LocalNode, LocalSite
from tests.support import admin_changes, command_line
from tests.support.admin import call, put_queue
from tests.support.differences import differences
from tests.support.load import take
from tests.support.logs import log_of
from tests.support.meshes import connect, forecast_reaches, subscribed
from tests.support.recording.state_dump import Folder
from tests.support.recording.survey import survey_tenant
from tests.support.releases import Release
from tests.support.waiting import eventually

TIMEOUT_S = 900

pytestmark = [pytest.mark.system, pytest.mark.timeout(TIMEOUT_S)]

FROM_SNAPSHOT = "caught up from the leader's snapshot"


class Upgrade:
    """Knows which release each node runs, and what each site has been told to hold."""

    def __init__(self, old: Release, *sites: LocalSite) -> None:
        self._old = old
        self._sites = {site.name: site for site in sites}
        self._tenants = {site: {} for site in sites}
        self._new = set()

    async def forward(self, node: LocalNode) -> None:
        assert await node.stop() == 0
        self._old.uninstall(node)
        self._new.add(node)
        await node.start()
        await self.check(self._sites[node.site])

    async def back(self, node: LocalNode) -> None:
        assert await node.stop() == 0
        # A node that could not read its files would fetch the leader's, and so hide the fault.
        verified = await command_line.run(
            "verify", "--data", node.data, environment=self._old.environment
        )
        assert "is sound" in verified.text
        self._old.install(node)
        self._new.remove(node)
        await node.start()
        await self.check(self._sites[node.site])

    async def check(self, site: LocalSite) -> None:
        """Change everything through one node of each release, and see every node agree."""
        await self._check_versions(site)
        by_release = {node in self._new: node for node in site.nodes}
        await asyncio.gather(*(self._manage(site, node) for node in by_release.values()))
        await drill_moves(site)
        await self._check_versions(site)

    async def check_nothing_was_lost(self) -> None:
        for site, tenants in self._tenants.items():
            for name, then in tenants.items():
                now = await shown(site.nodes[0], name)
                assert differences(then, now, name, may_gain_keys=True) == []

    async def _manage(self, site: LocalSite, node: LocalNode) -> None:
        name = f"by-{node.name}-{len(self._tenants[site])}"
        self._tenants[site][name] = None
        await admin_changes.change_everything(node, name)
        nodes = sorted(site.nodes, key=self._new.__contains__)  # A new one may show more.

        async def agreed():
            first, *others = await asyncio.gather(*(shown(each, name) for each in nodes))
            for other in others:
                assert differences(first, other, name, may_gain_keys=True) == []
            return first

        found = self._tenants[site][name] = await eventually(agreed)
        bodies = {
            key: [each["body"] for each in found["messages"][key]] for key in admin_changes.LEFT
        }
        assert bodies == admin_changes.LEFT
        audited = [each["action"].partition("?")[0] for each in found["audit"]]
        assert audited.count("DELETE /api/v1/queues/dropped") == 1

    async def _check_versions(self, site: LocalSite) -> None:
        releases = {
            node.name: __version__ if node in self._new else self._old.name for node in site.nodes
        }
        old = [node.name for node in site.nodes if node not in self._new]

        async def is_shown() -> bool:
            for node in site.nodes:
                facts = await call(node, "GET", "site")
                assert facts["version"] == releases[node.name]
                assert [each["voter"] for each in facts["nodes"]] == [True] * len(site.nodes)
                if node in self._new:
                    assert facts["site_version"] == (1 if old else 2)
                    assert sorted(facts["upgrade_waits_for"]) == old
                    assert {each["name"]: each["release"] for each in facts["nodes"]} == releases
            return True

        await eventually(is_shown)


async def shown(node: LocalNode, tenant: str):
    """The audit log also has the entries of the whole site, to which later stages add."""
    found = await survey_tenant(node, tenant)
    return found | {"audit": [each for each in found["audit"] if each["tenant"] == tenant]}


@contextlib.asynccontextmanager
async def drilled(*sites: LocalSite):
    words = ["drill", f"--seconds={TIMEOUT_S}", "--json"]
    for site in sites:
        hosts = ",".join(node.http_url.removeprefix("http://") for node in site.nodes)
        words += f"--url={site.url}", f"--http-url=http://{hosts}"
    async with command_line.started(*words) as drill:
        await command_line.line_with(drill.stderr, "Cause faults now")
        yield
        drill.send_signal(signal.SIGINT)
        ended = await command_line.ended(drill)
    assert ended.status == 128 + signal.SIGINT, ended.stderr
    report = json.loads(ended.stdout)
    assert report["passed"], report
    faults = "lost", "duplicated", "reordered", "invented"
    assert {name: report[name] for name in faults} == dict.fromkeys(faults, 0)


async def drill_moves(site: LocalSite) -> None:
    async def acknowledged() -> int:
        (queue,) = (await call(site, "GET", "queues?search=drill-"))["queues"]
        return queue["counters"]["acknowledged"]

    async def has_moved() -> bool:
        return await acknowledged() > before

    before = await acknowledged()
    await eventually(has_moved)


def snapshot_index(node: LocalNode) -> int:
    with contextlib.closing(FileDisk(node.data)) as disk:
        return snapshot.read(disk).header.index


async def cause_snapshots(site: LocalSite) -> None:
    """A node takes one after 32 MiB of log."""
    index = (await call(site, "GET", "site"))["applied_index"]
    async with connect(site) as client:
        for _ in range(33):
            await client.publish("ballast", bytes(2**20))
    await eventually(lambda: all(snapshot_index(node) > index for node in site.nodes))


async def replace_disk(node: LocalNode, site: LocalSite) -> None:
    """While it is away, one of the others takes the lead."""
    assert await node.stop() == 0
    node.wipe()
    await site.leader()
    transfers = log_of(node).count(FROM_SNAPSHOT)
    await node.start()
    assert log_of(node).count(FROM_SNAPSHOT) > transfers


async def check_messages_cross(origin: LocalSite, destination: LocalSite) -> None:
    topic = f"crossing/{origin.name}"
    await put_queue(destination, "crossing", f"{topic}/persistent")
    async with (
        connect(origin.nodes[0]) as publisher,
        connect(destination) as client,
        client.consume("crossing") as consumer,
        subscribed(destination, f"{topic}/direct") as stream,
    ):
        await forecast_reaches(origin.nodes[0], f"{topic}/direct", (destination.name, None))
        bodies = [b"first", b"in several parts " * 50_000, b"last"]
        ids = [(await publisher.publish(f"{topic}/persistent", body)).id for body in bodies]
        taken = await take(consumer, len(bodies))
        assert [(each.id, each.body) for each in taken] == list(zip(ids, bodies, strict=True))
        await publisher.publish(f"{topic}/direct", b"direct", persistent=False)
        assert (await take(stream, 1))[0].body == b"direct"


def files_in(folder: Path) -> dict[str, bytes]:
    """The lock holds only the id of the process that last took it."""
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "lock"}


async def check_folder_is_refused(old: Release, node: LocalNode) -> None:
    assert await node.stop() == 0
    files, logged = files_in(node.data), len(log_of(node))
    old.install(node)
    await node.start(wait=False)
    assert await node.exited() == 1
    (line,) = log_of(node)[logged:].splitlines()
    assert "format version 2" in line and "newer" in line, line
    assert files_in(node.data) == files
    old.uninstall(node)
    await node.start()


async def check_joiner_is_refused(old: Release, site: LocalSite) -> None:
    joiner = site.add_node()
    old.install(joiner)
    await joiner.start(wait=False)

    async def is_told_why() -> bool:
        assert await joiner.probe("/healthz")
        status, answer = await joiner.request("GET", "/readyz")
        assert status == 503 and "version 2" in str(answer), answer
        return True

    await eventually(is_told_why)
    assert joiner.name not in [each["name"] for each in (await call(site, "GET", "site"))["nodes"]]
    await joiner.kill()
    assert "Traceback" not in log_of(joiner)
    site.nodes.remove(joiner)


async def check_replicas_are_equal(site: LocalSite) -> None:
    """Each node's own snapshot and log must lead to the same state. This ends the site."""
    for node in site.nodes:
        await call(node, "GET", "tenants")  # A read waits until its node has caught up.
    await asyncio.gather(*(node.kill() for node in site.nodes))
    with contextlib.ExitStack() as stack:
        disks = [stack.enter_context(contextlib.closing(FileDisk(n.data))) for n in site.nodes]
        folders = [Folder(disk) for disk in disks]
        index = min(folder.log.last_index for folder in folders)
        for folder in folders:
            while folder.index < index:
                folder.apply_next()
    for other in folders[1:]:
        assert differences(folders[0].describe(), other.describe()) == []


async def test_linked_sites_are_upgraded_one_node_at_a_time(mesh, tmp_path):
    old = Release("0.1.0", tmp_path / "old")
    eu = mesh.add_site("eu", nodes=3)
    us = mesh.add_site("us", nodes=1, link_to=eu)
    for node in mesh.nodes:
        old.install(node)
    await mesh.start()
    upgrade = Upgrade(old, eu, us)
    eu1, eu2, eu3 = eu.nodes

    async with drilled(eu, us):
        await upgrade.check(eu)
        await upgrade.forward(eu1)
        await upgrade.forward(eu2)

        # Until the site version is raised, the old release reads the snapshots and entries of the
        # new.
        await cause_snapshots(eu)
        await replace_disk(eu3, eu)
        await upgrade.check(eu)
        await upgrade.back(eu1)

        await upgrade.forward(eu3)
        await upgrade.forward(eu1)

        # One site has raised its version, and the other is wholly on the old release.
        await check_messages_cross(eu, us)
        await check_messages_cross(us, eu)
        await check_folder_is_refused(old, eu2)
        await check_joiner_is_refused(old, eu)

        await upgrade.forward(us.nodes[0])

    await upgrade.check_nothing_was_lost()
    assert [node.name for node in mesh.nodes if "found damage" in log_of(node)] == []
    await check_replicas_are_equal(eu)
