"""Moving a backlog and retiring a site in the console, in a real browser."""

import pytest

import meshmq
from meshmq_node.tools.local import LocalMesh
from tests.support.admin import call, depth, put_queue, start_site
from tests.support.browser import Tab
from tests.support.load import publish_all

pytestmark = [
    pytest.mark.system,
    pytest.mark.timeout(600),
    pytest.mark.asyncio(loop_scope="module"),
]


async def test_a_backlog_is_moved_and_the_site_retires_and_returns(browser, tmp_path):
    async with LocalMesh(tmp_path) as mesh, await browser.new_context(locale="en-US") as profile:
        eu = await start_site(mesh, 1)
        await put_queue(eu, "orders", "orders")
        await put_queue(eu, "parked", max_messages=2)
        async with meshmq.connect(eu.url) as client:
            await publish_all(client, "orders", 3)
        tab = Tab(await profile.new_page(), eu.nodes[0].http_url)
        await tab.page.goto(f"{eu.nodes[0].http_url}/#/queues/orders/messages")
        await tab.press("Move all")
        await tab.dialog.field("To queue").fill("parked")
        await tab.dialog.press("Move all")
        await tab.dialog.shows("Moved 2 of 3.")
        await tab.dialog.refuses("To queue", "no room")
        await put_queue(eu, "parked")
        await tab.dialog.press("Move all")
        await tab.shows("Moved 1 message to parked.")
        assert await depth(eu, "parked") == 3

        await tab.follow("Mesh")
        await tab.press("Retire site")
        await tab.dialog.shows("They hold 3 messages.")
        await tab.dialog.press("Retire")
        await tab.shows("The site is retired, and no other site lists it.")
        await tab.shows("refuses publishers")
        await tab.press("Call off retirement")
        await tab.dialog.press("Call off")
        await tab.shows("Site eu takes messages again.")
        assert (await call(eu, "GET", "site"))["stage"] == "active"
        assert tab.faults == []
