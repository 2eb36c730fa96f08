"""Running sites whose certificates and secrets change."""

import asyncio
import shutil

import pytest

import meshmq
from meshmq_mesh.keyring import keys_of
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.apply import site_commands
from meshmq_node.statemachine.settings import LinkSettings
from meshmq_node.statemachine.snapshot import state_snapshot
from meshmq_node.statemachine.state import State
from meshmq_node.transport.tls.authority import Authority
from tests.support.admin import call, far_site_reaches, put_queue
from tests.support.certificates import context_for, events, logs_reason, url_for
from tests.support.command_line import run
from tests.support.disks import contents
from tests.support.load import Load, drain
from tests.support.logs import log_of
from tests.support.waiting import eventually

RELOADED = "reloaded the certificates and secrets"


async def change(node, write):
    count = len(events(node, RELOADED))
    write()
    await eventually(lambda: len(events(node, RELOADED)) > count)


async def serial_at(node, port) -> str:
    _, writer = await asyncio.open_connection(node.host, port, ssl=context_for(node))
    serial = writer.get_extra_info("peercert")["serialNumber"]
    writer.transport.abort()
    return serial


async def test_the_authority_and_the_secret_are_replaced_under_load(mesh, tmp_path):
    eu = mesh.add_site("eu", nodes=3, tls=True)
    us = mesh.add_site("us", nodes=1, tls=True, link_to=eu)
    secrets = {node: tmp_path / f"{node.name}.secret" for node in mesh.nodes}
    for node, path in secrets.items():
        path.write_text("first-secret\n")
        node.flags += [f"--secret-file={path}", f"--old-secret-file={path}.old"]
    await mesh.start()
    await put_queue(us, "q", "t")
    ours, new = mesh.authority, Authority.create(tmp_path / "new")
    serial = await serial_at(eu.nodes[0], eu.nodes[0].port)

    async def on_every_node(write):
        counts = {node: len(events(node, RELOADED)) for node in mesh.nodes}
        for node in mesh.nodes:
            write(node)
        await eventually(lambda: all(len(events(n, RELOADED)) > counts[n] for n in counts))
        await load.accepts_more()

    def renew(node):
        for path in new.issue(node.name, [node.host])[:2]:
            shutil.copy(path, ours.folder)

    def drop_the_old(node):
        shutil.copy(new.path, ours.path)
        secrets[node].with_suffix(".secret.old").unlink()

    def rotate(node):
        shutil.copy(secrets[node], f"{secrets[node]}.old")
        secrets[node].write_text("second-secret\n")

    load, both = Load("t", "q", window=2), ours.path.read_text() + new.path.read_text()
    async with load.publishing(eu.url):
        await on_every_node(lambda _: ours.path.write_text(both))
        await change(eu.nodes[0], lambda: rotate(eu.nodes[0]))
        await on_every_node(lambda node: (renew(node), node is eu.nodes[0] or rotate(node)))
        await on_every_node(drop_the_old)
        assert await serial_at(eu.nodes[0], eu.nodes[0].port) != serial
        # These nodes can rejoin only if the others have loaded the new files without a restart.
        for node in (eu.nodes[2], *us.nodes):
            await node.stop()
            await node.start()
        await load.accepts_more()
    await far_site_reaches(eu, "us", reachable=True, outbox_depth=0)
    await load.check(us.url)
    for node in mesh.nodes:
        assert not [text for text in ("-secret", "secrets differ") if text in log_of(node)]


async def test_a_bad_file_changes_nothing_and_the_password_follows_its_own(mesh, tmp_path):
    password, old = tmp_path / "password", tmp_path / "old"
    password.write_text("first")
    flags = [f"--admin-password-file={password}", f"--old-admin-password-file={old}"]
    (node,) = mesh.add_site("eu", nodes=1, tls=True, flags=flags).nodes
    await mesh.start()

    async def admits(text):
        try:
            async with meshmq.connect(url_for(node, user="admin", password=text)):
                return True
        except meshmq.LoginFailed:
            return False

    serial, failed = await serial_at(node, node.mqtt_port), "keeping what it held before"
    shutil.copy(mesh.authority.issue("other").key, node.certificates / "eu1.key")
    password.write_text("")
    for words in ("do not belong together", "is empty"):
        await logs_reason(node, f"a file cannot be reloaded; {failed}", words)
    assert await serial_at(node, node.mqtt_port) == serial
    assert await admits("first") and not await admits("")

    old.write_text("first")
    password.write_text("second")
    await eventually(lambda: admits("second"))
    assert await admits("first")
    await change(
        node, lambda: (old.unlink(), mesh.authority.issue("eu1", [node.host], replace=True))
    )
    await eventually(lambda: _negated(admits("first")))
    assert await serial_at(node, node.mqtt_port) != serial


async def _negated(answer):
    return not await answer


async def test_a_running_site_moves_to_tls_one_node_at_a_time(mesh):
    site = mesh.add_site("eu", nodes=3)
    await mesh.start()
    await put_queue(site, "q", "t")
    load, plain_url = Load("t", "q", window=2), site.url
    async with load.publishing(plain_url):
        for node in site.nodes:
            mesh.authority.issue(node.name, [node.host])
            await node.stop()
            node.certificates = mesh.authority.folder
            node.flags += ["--allow-plain-links", "--allow-plain-clients"]
            await node.start()
            await load.accepts_more()
    await load.check(site.url)


async def test_each_link_has_a_secret_of_its_own_which_nothing_shows(mesh, tmp_path):
    own = tmp_path / "own"
    own.write_bytes(b"\xef\xbb\xbfthe-link's-own\r\n")
    eu, us, asia = (
        mesh.add_site(name, nodes=1, environment={"MESHMQ_SECRET": f"{name}-only"})
        for name in ("eu", "us", "asia")
    )
    asia.nodes[0].flags += [f"--link-secret-for=eu={own}"]
    await mesh.start()
    at_eu, at_us = (("--url", site.nodes[0].http_url) for site in (eu, us))
    answers = [await run("link", "secret", "eu", own, *at_us, "--json")]
    address = str(us.nodes[0].peer_address)
    answers += [await run("link", "add", "us", address, "--secret-file", own, *at_eu, "--json")]
    assert all(each.document["has_secret"] for each in answers)

    link = {"addresses": [str(asia.nodes[0].peer_address)], "secret": "the-link's-own"}
    await call(eu, "PUT", "links/east", link)
    await logs_reason(eu.nodes[0], "link is down", "after the site that it leads to")
    await call(eu, "DELETE", "links/east")
    await call(eu, "PUT", "links/asia", link)
    for name in ("us", "asia"):
        await far_site_reaches(eu, name, reachable=True)

    rotating = {"secret": "the-link's-new", "old_secret": "the-link's-own"}
    assert (await call(us, "PUT", "links/eu", rotating))["has_old_secret"]
    await call(eu, "PUT", "links/us", {"addresses": [address], "secret": "the-link's-new"})
    await call(us, "PUT", "links/eu", {"secret": "the-link's-new"})
    # Writing back what was read keeps the secret.
    await call(eu, "PUT", "links/us", await call(eu, "GET", "links/us"))
    await eu.nodes[0].stop()
    await mesh.start()
    await far_site_reaches(eu, "us", reachable=True)
    await put_queue(us, "q", "t")
    assert (await eu.nodes[0].request("POST", "/TOPIC/t"))[0] == 200
    await far_site_reaches(eu, "us", outbox_depth=0)
    assert len(await drain(us.url, "q")) == 1

    shown = [await call(eu, "GET", path) for path in ("links", "mesh", "audit")]
    shown += [*answers, *map(log_of, mesh.nodes), (await run("link", "list", *at_eu)).text]
    for bad in (
        {"secret": ["the-link's"]},
        {"secret": None, "old_secret": "the-link's"},
        {"secret": " "},
    ):
        status, error = await eu.nodes[0].request("PUT", "/api/v1/links/us", json=link | bad)
        assert status == 400, error
        shown.append(error)
    shown += contents(us.nodes[0])
    assert "the-link" not in repr(shown)

    await call(us, "DELETE", "links/eu")
    await far_site_reaches(us, "eu", reachable=False)


@pytest.mark.parametrize(("keys", "kept"), [(None, True), ((), False)])
def test_a_snapshot_keeps_the_keys_of_links(keys, kept):
    state = State()
    site_commands.put_link(state, commands.PutLink("us", LinkSettings(), keys_of("a", "b")))
    site_commands.put_link(state, commands.PutLink("us", LinkSettings(("us1:5551",)), keys))
    restored = state_snapshot.restore(state_snapshot.capture(state)()[1])
    assert restored.link_keys == ({"us": keys_of("a", "b")} if kept else {})
