"""The console makes a remote queue, and shows what its home says of it."""

import pytest

import meshmq
from tests.support.admin import put_queue
from tests.support.browser import Tab
from tests.support.load import publish_all

pytestmark = [pytest.mark.system, pytest.mark.asyncio(loop_scope="module")]


async def test_a_remote_queue_is_made_and_shows_its_home(browser, eu, us, name):
    await put_queue(eu, name, name, remote_sites=["us"])
    tab = Tab(await (await browser.new_context()).new_page(), us.nodes[0].http_url)
    tab.expected_failures = {404}
    await tab.page.goto(f"{tab.address}/#/queues")
    await tab.press("New queue")
    await tab.dialog.unfold("Other sites")
    await tab.dialog.fill({"Name": name, "Home site": "mars"})
    await tab.dialog.press("Create")
    await tab.dialog.refuses("Home site", "mars")
    await tab.submit("Create", {"Home site": "eu"})
    async with meshmq.connect(us.url) as client, client.consume(name, credit=2):
        await publish_all(client, name, 3)
        await tab.shows("Remote, at eu")
        await tab.counts({"Depth": 3, "In flight": 2, "Active at": "us"})
    assert tab.faults == []
