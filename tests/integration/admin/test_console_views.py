"""Try Me, Topics, Trace and Mesh tell the truth, in a real browser."""

import asyncio
import contextlib
from itertools import combinations

import pytest
import pytest_asyncio

import meshmq
from meshmq_node.tools.local import LocalMesh
from tests.support.admin import call, far_site_reaches, get_queue, put_queue, queue_reaches
from tests.support.browser import Tab, expect
from tests.support.load import publish_all
from tests.support.meshes import heal_mesh, put_policy, start_mesh
from tests.support.users import ADMIN_PASSWORD, PASSWORD, guarded, put_user
from tests.support.waiting import eventually

pytestmark = [
    pytest.mark.system,
    pytest.mark.timeout(600),  # A browser and four nodes are slow on a busy machine.
    pytest.mark.asyncio(loop_scope="module"),
    # Otherwise each worker would start a browser and a mesh.
    pytest.mark.xdist_group("console-views"),
]

BIG = "amount > 1000"
BOXES = "(all) => all.map((each) => each.getBoundingClientRect().toJSON())"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def _shared_mesh(tmp_path_factory):
    async with guarded(tmp_path_factory.mktemp("views"), eu=1, us=3) as mesh:
        yield mesh


@contextlib.asynccontextmanager
async def opened(browser, node, tenant="default", user="admin", password=ADMIN_PASSWORD):
    """An error in the page fails the test."""
    async with await browser.new_context(reduced_motion="reduce") as profile:
        tab = Tab(await profile.new_page(), node.http_url)
        await tab.page.goto(f"{node.http_url}/?tenant={tenant}")
        if node.password:
            await tab.press("Log in", {"User name": user, "Password": password})
            await expect(tab.role("button", "Log out")).to_be_visible()
        yield tab
        assert tab.faults == []


@pytest_asyncio.fixture(loop_scope="module")
async def tab(browser, shared_mesh, eu, name):
    for site in shared_mesh.sites:
        await call(site, "PUT", f"tenants/{name}", {})
    async with opened(browser, eu.nodes[0], name) as tab:
        yield tab
    await heal_mesh(shared_mesh)


def connect(site, tenant):
    return meshmq.connect(f"{site.url}/{tenant}")


async def consuming(tab, queue, mode):
    subscriber = tab.within("region", "Subscriber")
    await tab.follow("Try Me")
    await subscriber.press("Connect")
    await subscriber.choose("Acknowledge", mode)
    await subscriber.press("Start consuming", {"Name": queue})
    await expect(subscriber.role("button", "Stop consuming")).to_be_visible()
    return subscriber


async def failures(site, queue, tenant):
    held = (await call(site, "GET", f"queues/{queue}/messages?tenant={tenant}"))["messages"]
    return [each["failures"] for each in held]


@contextlib.asynccontextmanager
async def batch_on_its_way(tab):
    """Withhold the next batch from the page during the block. Yield an event that it sets."""
    has_come, may_pass = asyncio.Event(), asyncio.Event()

    async def delay(route):
        answer = await route.fetch()
        if answer.status == 200:
            has_come.set()
            await may_pass.wait()
        with contextlib.suppress(Exception):  # The page may have given the request up.
            await route.fulfill(response=answer)

    await tab.page.route("**/PULL/**", delay)
    yield has_come
    may_pass.set()


async def test_stopping_fails_no_message_that_was_on_its_way(tab, eu, name):
    await put_queue(eu, "q", "t", tenant=name, delivery_paused=True)
    async with connect(eu, name) as client:
        await publish_all(client, "t", 30)
    async with batch_on_its_way(tab) as has_come:
        subscriber = await consuming(tab, "q", "Automatically")
        await call(eu, "PATCH", f"queues/q?tenant={name}", {"delivery_paused": False})
        await has_come.wait()
        await subscriber.press("Stop consuming")
    await queue_reaches(eu, "q", name, depth=30, consumers=[])
    assert await failures(eu, "q", name) == [0] * 30
    await expect(subscriber.role("button", "Start consuming")).to_be_visible()
    await subscriber.counts({"Received": 0})


async def test_a_pull_that_is_lost_with_its_tab_fails_no_message(tab, eu, name):
    await put_queue(eu, "q", "t", tenant=name)
    async with tab.page.expect_request("**/PULL/**") as pulling:
        subscriber = await consuming(tab, "q", "Automatically")
    await subscriber.press("Stop consuming")
    await expect(subscriber.role("button", "Start consuming")).to_be_visible()
    await queue_reaches(eu, "q", name, consumers=[])
    async with connect(eu, name) as client:
        await client.publish("t")
    target = (await pulling.value).url.removeprefix(tab.address).replace("hold=30s", "hold=1ms")
    assert (await eu.nodes[0].request("POST", target))[0] == 200
    await queue_reaches(eu, "q", name, consumers=[])
    assert await failures(eu, "q", name) == [0]


async def test_what_is_held_by_hand_outlasts_clear_and_a_flood(tab, eu, name):
    await put_queue(eu, "q", "jobs/>", tenant=name)
    async with connect(eu, name) as client:
        await publish_all(client, "jobs/1", 2)
        subscriber = await consuming(tab, "q", "By hand")
        buttons = subscriber.role("button", "Acknowledge")
        await expect(buttons).to_have_count(2)
        await subscriber.press("Clear")
        await subscriber.press("Subscribe", {"Topic or pattern": "noise"})
        await expect(subscriber.role("list", "Subscriptions")).to_be_visible()
        await publish_all(client, "noise", 150)
    await subscriber.shows("The latest 100")
    await expect(buttons).to_have_count(2)
    for count in 1, 2:
        await buttons.first.click()
        await subscriber.counts({"Acknowledged": count})
    await queue_reaches(eu, "q", name, depth=0)


async def test_a_message_is_given_only_the_outcome_that_the_site_confirmed(tab, eu, name):
    await put_queue(eu, "q", "jobs/>", tenant=name, max_redeliveries=0, delivery_paused=True)
    async with connect(eu, name) as client:
        ids = {each: (await client.publish(f"jobs/{each}")).id for each in ("last", "lost", "left")}
    await call(eu, "PATCH", f"queues/q?tenant={name}", {"delivery_paused": False})
    subscriber = await consuming(tab, "q", "By hand")
    items = subscriber.role("list", "Messages received").get_by_role("listitem")
    last, lost, left = (items.filter(has_text=f"jobs/{each}") for each in ids)
    await last.get_by_role("button", name="Return").click()
    await expect(last).to_contain_text("Attempt failed")
    assert (await get_queue(eu, "#DEAD_MSG_QUEUE", name))["depth"] == 1
    await call(eu, "DELETE", f"queues/q/messages/{ids['lost']}?tenant={name}")
    tab.expected_failures = {0, 409}
    await lost.get_by_role("button", name="Acknowledge").click()
    await expect(lost).to_contain_text("No longer held")
    await tab.page.route("**/RELEASE/**", lambda route: route.abort())
    await subscriber.press("Stop consuming")
    await expect(left).to_contain_text("Unconfirmed")
    await tab.check_access()


async def test_try_me_says_when_it_only_stands_by(tab, eu, name):
    await put_queue(eu, "q", tenant=name)
    async with connect(eu, name) as client, client.consume("q"):
        subscriber = await consuming(tab, "q", "By hand")
        await subscriber.shows("Standing by for q")
    await subscriber.shows("Consuming q")


async def test_a_long_topic_is_shown_whole(tab, eu, name):
    topic = "/".join(["business-partner"] * 13) + "/end"
    await put_queue(eu, "q", topic, tenant=name)
    async with connect(eu, name) as client:
        await publish_all(client, topic, 2)
    await consuming(tab, "q", "By hand")
    is_whole = "(it) => it.scrollWidth <= it.clientWidth && it.scrollHeight <= it.clientHeight"
    assert await tab.page.locator("summary").get_by_text(topic).last.evaluate(is_whole)
    publisher = tab.within("region", "Publisher")
    await publisher.press("Connect", {"Topic": topic})
    await expect(publisher.role("button", "Publish")).to_be_enabled()
    await publisher.field("Topic").press("Enter")
    await publisher.counts({"Sent direct": 1})
    assert await publisher.field("Topic").evaluate(is_whole)
    await tab.visit("queues/q/messages")
    assert await tab.role("table", "Messages").get_by_text(topic).last.evaluate(is_whole)


async def test_who_would_get_any_topic_is_listed_in_full_with_selectors(tab, eu, us, name):
    for number in range(55):
        await put_queue(eu, f"q{number:02}", "new/>", tenant=name)
    await put_queue(us, "far", "new/>", tenant=name, selector=BIG)
    await put_queue(eu, "picky", "new/>", tenant=name, selector="@topic = 'new/other'")
    await tab.follow("Topics")
    card = tab.within("region", "Who would get it")
    await card.press("Ask", {"Topic": " new/one "})
    await card.shows("57 queues and 0 subscribers, of which these are the first 50.")
    await card.press("Show all")
    rows = card.role("listitem")
    await expect(rows).to_have_count(57)
    await expect(rows.filter(has_text="picky")).to_contain_text("Kept from eu")
    await expect(rows.filter(has_text=BIG)).to_contain_text("Perhaps at us")
    await tab.check_access()
    tab.expected_failures = {400}
    await card.press("Ask", {"Topic": "a" * 300})
    await card.refuses("Topic", "limit")


async def test_trace_says_what_decided_and_what_it_cannot_know(browser, tab, eu, us, name):
    await put_queue(eu, "big", "orders/>", tenant=name, selector=BIG)
    await put_queue(us, "far", "orders/>", "far", tenant=name)
    await put_policy(eu, export=["far"])
    await put_user(eu, name, "vi", role="viewer")
    async with connect(eu, name) as client, connect(us, name) as far_client:
        kept, there = await client.publish("orders/1"), await far_client.publish("far")
        eu.cut_link()
        await far_site_reaches(eu, "us", reachable=False)
        waiting = await client.publish("far")
    async with opened(browser, eu.nodes[0], name, "vi", PASSWORD) as viewer:
        await viewer.visit(f"trace/{waiting.id}")
        await viewer.shows("1 record in queues or outboxes that you may not see")
        await expect(viewer.page.get_by_text("no queue")).to_have_count(0)
    await tab.visit(f"trace/{there.id}")
    await tab.shows("No answer from us", "No site that answered")
    await expect(tab.page.get_by_text("no queue")).to_have_count(0)
    await tab.visit(f"trace/{kept.id}")
    await tab.shows("selector did not match", "The export list of eu kept it from us.")
    await tab.check_access()


async def test_waiting_counts_one_tenant(tab, eu, us, name):
    for tenant in name, "default":
        await put_queue(us, name, name, tenant=tenant)
    eu.cut_link()
    for tenant, count in (name, 2), ("default", 5):
        async with connect(eu, tenant) as client:
            await publish_all(client, name, count)
    await tab.shows("2 waiting for it", "Other tenants have 5 more")
    await tab.counts({"In outboxes": 2})
    await expect(tab.role("table", "Sites").get_by_role("link")).to_have_text("2")


async def test_a_site_with_no_leader_is_not_counted_as_reachable(tab, us):
    await tab.shows("2 of 2 sites reachable")
    for node in us.nodes[1:]:
        await node.kill()
    await tab.shows("1 of 2 sites reachable")
    await tab.within("table", "Sites").shows("No leader")


@pytest_asyncio.fixture(loop_scope="module")
async def own_mesh(tmp_path):
    async with LocalMesh(tmp_path / "mesh") as mesh:
        yield mesh


async def test_a_removed_link_leaves_the_map_at_both_ends(browser, own_mesh):
    near, far = own_mesh.add_site("near", nodes=1), own_mesh.add_site("far", nodes=1)
    await own_mesh.start()
    await call(near, "PUT", "links/far", {"addresses": [str(far.nodes[0].peer_address)]})
    async with opened(browser, near.nodes[0]) as one, opened(browser, far.nodes[0]) as other:
        for tab in one, other:
            await expect(tab.role("img", "Link far to near: up")).to_be_visible()
        await call(near, "DELETE", "links/far")
        for tab in one, other:
            await tab.shows("Unreachable")
            await expect(tab.page.get_by_role("img", name="Link")).to_have_count(0)
            await expect(tab.role("table", "Links")).to_have_count(0)


async def test_long_names_stay_unlike(browser, own_mesh):
    site = own_mesh.add_site("eu", nodes=0)
    for name in "meshmq-node-0", "meshmq-node-1", *(f"production-{at}-broker-west" for at in "ab"):
        await site.add_node(name).start()
    async with opened(browser, site.nodes[0]) as tab:
        labels = tab.page.locator(".node text")
        await expect(labels).to_have_count(4)
        texts = await labels.all_text_contents()
        assert len(set(texts)) == 4 and {"meshmq-node-0", "meshmq-node-1"} < set(texts)
        assert not any_overlap(await labels.evaluate_all(BOXES))


async def test_the_labels_of_crossing_links_do_not_cover_each_other(browser, own_mesh):
    sites = await start_mesh(own_mesh, " ".join(map("-".join, combinations("abcd", 2))))
    async with opened(browser, sites[0].nodes[0]) as tab:
        await expect(tab.page.locator(".link text")).to_have_count(6)
        for width in 1280, 390:
            await tab.page.set_viewport_size({"width": width, "height": 800})

            async def are_apart():
                boxes = await tab.page.locator(".link rect, .site > rect").evaluate_all(BOXES)
                return len(boxes) == 10 and not any_overlap(boxes)

            await eventually(are_apart, 10)


def any_overlap(boxes):
    return any(
        max(one["left"], other["left"]) < min(one["right"], other["right"])
        and max(one["top"], other["top"]) < min(one["bottom"], other["bottom"])
        for one, other in combinations(boxes, 2)
    )
