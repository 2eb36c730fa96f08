"""Dead letters, replays and half-filled dates in the console, in a real browser."""

import pytest
import pytest_asyncio

import meshmq
from meshmq.topics import DEAD_MESSAGE_QUEUE
from meshmq_node.tools.local import LocalMesh
from tests.support.admin import call, depth, put_queue, start_site
from tests.support.browser import Tab, expect
from tests.support.load import take

pytestmark = [
    pytest.mark.system,
    pytest.mark.timeout(600),
    pytest.mark.asyncio(loop_scope="module"),
    pytest.mark.xdist_group("console-dead-letters"),
]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def _shared_mesh(tmp_path_factory):
    async with LocalMesh(tmp_path_factory.mktemp("console")) as mesh:
        await start_site(mesh, 1)
        yield mesh


@pytest_asyncio.fixture(loop_scope="module")
async def client(eu, name):
    await call(eu, "PUT", f"tenants/{name}", {})
    async with meshmq.connect(f"{eu.url}/{name}") as client:
        yield client


@pytest_asyncio.fixture(loop_scope="module")
async def tab(browser, client, eu, name):
    profile = await browser.new_context(reduced_motion="reduce", locale="en-US")
    tab = Tab(await profile.new_page(), eu.nodes[0].http_url)
    await tab.page.goto(f"{eu.nodes[0].http_url}/?tenant={name}")
    yield tab
    faults = tab.faults
    await profile.close()
    assert faults == []


async def test_a_date_with_no_time_starts_no_replay(tab, client, eu, name):
    await put_queue(eu, "q", "t", tenant=name)
    await client.publish("t")
    await client.replay_log().create()
    await client.publish("t")
    await tab.follow("Queues", "q")
    await tab.press("Replay")
    await tab.dialog.shows("2 messages will be deleted, and 1 replayed.")
    until, start = tab.dialog.field("Until"), tab.dialog.role("button", "Start replay")
    await until.press_sequentially("01022020")
    await expect(start).to_be_disabled()
    await tab.dialog.refuses("Until", "a time")
    await until.press("Enter")
    await tab.page.keyboard.press("Tab")
    await tab.page.keyboard.type("030405P")
    await expect(until).to_have_value("2020-01-02T15:04:05")
    await tab.dialog.shows("and 0 replayed. The dead-letter queue gets 2 messages.")
    await tab.page.keyboard.press("Backspace")
    await expect(start).to_be_disabled()
    assert (await client.queue("q").describe())["replay_state"] == "none"
    await until.fill("2999-01-01T00:00:01")
    await tab.dialog.shows("and 1 replayed.")
    await tab.submit("Start replay")
    await tab.shows("The replay has started. The dead-letter queue gets 1 message.")

    await tab.follow("Replay")
    await tab.press("Trim")
    await tab.dialog.field("Before").press_sequentially("0102")
    await tab.dialog.refuses("Before", "a time")


async def test_the_second_dead_letter_of_a_message_goes_back_or_is_deleted(tab, client, eu, name):
    for queue in ("first", "second", "third"):
        await put_queue(eu, queue, "t", tenant=name)
    await client.publish("t")
    for queue in ("first", "second", "third"):
        async with client.consume(queue) as consumer:
            await (await take(consumer, 1))[0].reject(confirm=True)
    await tab.follow("Queues", DEAD_MESSAGE_QUEUE, "Messages")
    await tab.within("table", "Messages").role("button", "Send back").nth(1).click()
    await tab.submit("Send back")
    assert [await depth(eu, each, name) for each in ("first", "second")] == [0, 1]
    await tab.row("from third").press("Delete")
    await tab.submit("Delete")
    left = [each.dead_letter.queue async for each in client.queue(DEAD_MESSAGE_QUEUE).browse()]
    assert left == ["first"]


async def test_a_queue_shows_what_it_missed(tab, client, eu, name):
    await put_queue(eu, "q", "t", tenant=name, publishing_paused=True)
    await client.publish("t", persistent=False)
    await tab.follow("Queues")
    await tab.shows("Missed 1")
