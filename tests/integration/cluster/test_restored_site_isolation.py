"""A restored site may be a copy for a test, so it reaches nothing until it is resumed."""

import pty

import pytest

from tests.support import metrics
from tests.support.admin import call, far_site_reaches, put_queue, queue_reaches
from tests.support.browser import Tab, chromium, expect
from tests.support.command_line import run
from tests.support.load import publish_all
from tests.support.meshes import connect, kill, links_of, start_mesh
from tests.support.receivers import put, rule_reaches, serving
from tests.support.waiting import eventually


async def restore_in_place(node, file):
    await node.kill()
    node.wipe()
    restored = await run("restore", file, "--data", node.data)
    await node.start()
    return restored


@pytest.mark.parametrize("link", ["eu-us", "us-eu"])
async def test_a_restored_site_takes_and_posts_nothing_until_it_is_resumed(mesh, tmp_path, link):
    eu, us = await start_mesh(mesh, link)
    (node,) = eu.nodes
    async with serving() as server, connect(us) as far:
        await put_queue(eu, "orders", "orders/>")
        await put(eu, "receivers", "shop", url=server.url)
        await put(eu, "rules", "post", subscriptions=["events/>"], receiver="shop")
        assert (await run("backup", tmp_path / "backup", "--url", node.http_url)).status == 0
        assert "meshmq site resume" in (await restore_in_place(node, tmp_path / "backup")).text
        await publish_all(far, "orders/1", 2)
        await node.request("POST", "/TOPIC/events/1", data=b"x")
        rule = await rule_reaches(eu, "post", depth=1, state="waiting")
        assert "meshmq site resume" in rule["problem"]["message"]
        assert "is isolated" in (await run("status", "--url", node.http_url)).text
        assert metrics.value(await metrics.scrape(node), "site_isolated") == 1

        async def is_refused():
            return any(
                "meshmq site resume" in (each["problem"] or "") for each in await links_of(us)
            )

        if link == "us-eu":
            await eventually(is_refused)
        else:
            assert await links_of(eu) == []
        await far_site_reaches(us, "eu", reachable=False, outbox_depth=2)
        assert not server.asked

        keyboard, terminal = pty.openpty()
        with open(keyboard, "wb", buffering=0) as typed, open(terminal, "rb") as screen:
            typed.write(b"n\n")
            declined = await run("site", "resume", "--url", node.http_url, stdin=screen)
        assert declined.status == 1 and "it will stop" in declined.stderr
        assert "now links" in (await run("site", "resume", "--url", node.http_url)).text
        await queue_reaches(eu, "orders", depth=2)
        await server.has_taken(1)
        assert (await call(eu, "POST", "site/resume"))["was_isolated"] is False


async def test_a_node_that_has_not_read_its_log_takes_no_link_by_the_shared_secret(mesh):
    eu, us = await start_mesh(mesh, "us-eu", eu=3)
    await call(eu, "PUT", "links/us", {"secret": "known only to the real site"})
    await kill(eu)
    await far_site_reaches(us, "eu", reachable=False)
    before = eu.nodes[0].log_path.stat().st_size
    await eu.nodes[0].start(wait=False)

    async def was_turned_away():
        return any("catch up" in (each["problem"] or "") for each in await links_of(us))

    await eventually(was_turned_away)
    assert b"linked" not in eu.nodes[0].log_path.read_bytes()[before:]


@pytest.mark.system
async def test_the_console_says_that_a_site_is_isolated_and_resumes_it(mesh, tmp_path):
    (node,) = mesh.add_site("eu", nodes=1).nodes
    await mesh.start()
    assert (await run("backup", tmp_path / "backup", "--url", node.http_url)).status == 0
    await restore_in_place(node, tmp_path / "backup")
    async with chromium() as browser:
        tab = Tab(await browser.new_page(), node.http_url)
        await tab.root.goto(f"{node.http_url}/#/queues")
        await tab.shows("This site was restored from a backup.")
        await tab.press("Resume site")
        await tab.submit("Resume")
        await expect(tab.role("button", "Resume site")).to_have_count(0)
    assert (await call(node, "GET", "site"))["isolated"] is False
