"""Exchanges and bindings in the console, in a real browser."""

import pytest

import meshmq
from meshmq_node.base.exchange_topics import topic_for
from meshmq_node.tools.local import LocalMesh
from tests.support.admin import call, get_queue, put_queue, start_site
from tests.support.browser import Tab, expect

pytestmark = [
    pytest.mark.system,
    pytest.mark.timeout(600),
    pytest.mark.asyncio(loop_scope="module"),
]

MARKUP = "<img src=x onerror=alert(1)>"
NAME = f"uk/100% {MARKUP}"


async def test_an_exchange_is_made_bound_traced_and_deleted(browser, tmp_path):
    async with LocalMesh(tmp_path) as mesh, await browser.new_context() as profile:
        (node,) = (await start_site(mesh, 1)).nodes
        await put_queue(node, "billing")
        tab = Tab(await profile.new_page(), node.http_url)
        tab.expected_failures = {400, 404}
        await tab.page.goto(node.http_url)
        await tab.follow("Exchanges")
        await tab.press("New exchange")
        await tab.dialog.choose("Type", "Headers")
        await tab.submit("Create", {"Name": NAME, "Alternate exchange": "amq.fanout"})
        await expect(tab.role("heading", NAME)).to_be_visible()

        await tab.press("New binding")
        await tab.dialog.press("Bind", {"Its name": "missing", "Binding key": MARKUP})
        await tab.dialog.refuses("Its name", "no queue")
        await tab.dialog.press("Bind", {"Its name": "billing", "Arguments": '{"x-match": 1}'})
        await tab.dialog.refuses("Arguments", "x-match")
        await tab.submit("Bind", {"Arguments": f'{{"{MARKUP}": 9007199254740993}}'})
        await tab.row("billing").shows(f"{MARKUP}: 9007199254740993")
        await tab.check_access()

        async with meshmq.connect(node.url) as client:
            receipt = await client.publish(topic_for(NAME, ""), properties={MARKUP: 2**53 + 1})
        await tab.visit(f"trace/{receipt.id}")
        await tab.within("list", "Exchanges").shows(NAME, "billing")
        await expect(tab.page.locator("main img")).to_have_count(0)

        await tab.follow("billing")
        await tab.press("Edit")
        await tab.dialog.unfold("Retries and dead letters")
        await tab.submit("Save", {"Dead-letter exchange": '""'})
        assert (await get_queue(node, "billing"))["dead_letter_exchange"] == ""
        await tab.follow("Bindings")
        await tab.row(NAME).press("Unbind")
        await tab.submit("Unbind")
        await tab.shows("Unbound.", "No bindings")
        await tab.press("New binding")
        await tab.submit("Bind", {"From exchange": NAME})

        await tab.follow(NAME)
        await expect(tab.role("heading", NAME)).to_be_visible()
        await tab.press("Delete exchange")
        await tab.dialog.shows("Queue 'billing' will get no more messages from it.")
        await tab.submit("Delete exchange")
        await tab.shows("amq.topic")
        assert len((await call(node, "GET", "exchanges"))["exchanges"]) == 5
        assert tab.faults == []
