"""The console's dialogs, editors and login in a real browser, with someone else at work too."""

import re
from functools import partial

import pytest
import pytest_asyncio
from aiohttp import web

import meshmq
from meshmq_node.statemachine.rules.parts import DEAD_LETTER_STATUSES
from tests.support.admin import call, depth, get_queue, put_queue
from tests.support.browser import Tab, expect
from tests.support.receivers import put, rule_reaches, serving
from tests.support.semp import Semp
from tests.support.users import ADMIN_PASSWORD, PASSWORD, guarded, put_user
from tests.support.waiting import eventually

pytestmark = [
    pytest.mark.system,
    pytest.mark.timeout(300),
    pytest.mark.asyncio(loop_scope="module"),
    pytest.mark.xdist_group("console-editing"),
]

RULE = {"subscriptions": ["in/>"], "topic_template": "out"}
NOWHERE = "https://receiver.invalid/in"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def _shared_mesh(tmp_path_factory):
    async with guarded(tmp_path_factory.mktemp("editing"), eu=1) as mesh:
        yield mesh


@pytest_asyncio.fixture(loop_scope="module")
async def open_tab(browser, eu, name):
    """Opens tabs of one browser profile, by default in the tenant `name`."""
    await call(eu, "PUT", f"tenants/{name}", {})
    for topic in ("in", "out"):
        await put(eu, "topic-templates", topic, name, levels=[{"text": topic}, {"text": "1"}])
    profile, tabs = await browser.new_context(reduced_motion="reduce"), []

    async def open_tab(user=None, tenant=name):
        tabs.append(tab := Tab(await profile.new_page(), eu.nodes[0].http_url))
        tab.expected_failures = {400, 401, 403, 404, 409, 412}
        await tab.page.goto(f"{tab.address}/?tenant={tenant}")
        if user is not None:
            password = ADMIN_PASSWORD if user == "admin" else PASSWORD
            await tab.press("Log in", {"User name": user, "Password": password})
            await expect(tab.role("button", "Log out")).to_be_visible()
        return tab

    yield open_tab
    faults = [fault for tab in tabs for fault in tab.faults]
    await profile.close()
    assert faults == []


@pytest_asyncio.fixture(loop_scope="module")
async def tab(open_tab):
    return await open_tab("admin")


async def publish(site, tenant, count):
    async with meshmq.connect(f"{site.url}/{tenant}") as client:
        for _ in range(count):
            await client.publish("in/1", b"{}")


@pytest.mark.parametrize(
    ("place", "opener", "button", "holder"),
    [
        ("queues/q", "Purge", "Purge", "queues/q"),
        ("queues/q", "Delete queue", "Delete queue", "queues/q"),
        ("rules/r", "Delete rule", "Delete rule", "rules/r"),
        ("replay", "Delete log", "Delete log", "replay-log"),
        ("replay", "Trim", "Trim", "replay-log"),
    ],
)
async def test_a_dialog_asks_again_if_more_have_arrived(
    tab, eu, name, place, opener, button, holder
):
    await put_queue(eu, "q", "in/>", tenant=name)
    await put(eu, "rules", "r", name, enabled=False, **RULE)
    await call(eu, "PUT", f"replay-log?tenant={name}", {})
    await publish(eu, name, 2)
    await tab.visit(place)
    await tab.press(opener)
    if opener == "Trim":
        await tab.dialog.choose("Delete", "Every message")
    await tab.dialog.shows(re.compile("2 (waiting )?messages"))
    await publish(eu, name, 3)
    await tab.dialog.press(button)
    await tab.dialog.shows("This would now delete 5 messages.")
    assert (await call(eu, "GET", f"{holder}?tenant={name}"))["depth"] == 5
    await tab.check_access()
    await tab.submit(button)
    status, held = await eu.nodes[0].request("GET", f"/api/v1/{holder}?tenant={name}")
    assert status == 404 or held["depth"] == 0


async def test_a_lower_limit_asks_first_and_traffic_cannot_keep_it_asking(tab, eu, name):
    await put_queue(eu, "q", "in/>", tenant=name, overflow="drop-oldest")
    await publish(eu, name, 3)
    await tab.visit("queues/q")
    await tab.press("Edit")
    await tab.dialog.unfold("Limits")
    await tab.dialog.press("Save", {"Message limit": "1"})
    await tab.dialog.shows("This would delete 2 messages.")
    assert await depth(eu, "q", name) == 3
    await tab.field("Also delete whatever arrives meanwhile").check()
    await publish(eu, name, 3)
    await tab.submit("Save")
    assert await depth(eu, "q", name) == 1


async def test_deleting_names_what_depends_on_it(tab, eu, name):
    await put_user(eu, name, "ann")
    await put_queue(eu, "q", tenant=name)
    await put_queue(eu, "work", tenant=name, dead_letter_queue="q")
    await put(eu, "rules", "r", name, queue="work", topic_template="out", owner="ann")
    await tab.visit("users")
    await tab.row("ann").press("Delete")
    await tab.dialog.shows("Rule 'r' will stop")
    await tab.visit("queues/q")
    await tab.press("Delete queue")
    await tab.dialog.shows("Queue 'work' will send dead letters to #DEAD_MSG_QUEUE")
    await tab.visit("queues/work")
    await tab.role("heading", "work").wait_for()
    await tab.press("Delete queue")
    await tab.dialog.shows("Rule 'r' must be changed or deleted first.")
    await expect(tab.dialog.role("button", "Delete queue")).to_be_disabled()

    await tab.page.goto(f"{tab.address}/?tenant=default#/tenants")
    await tab.role("row").filter(has=tab.role("cell", name)).get_by_text("Delete").click()
    await tab.dialog.shows("Rule 'r' will be deleted", "Queues 'q', 'work' will be deleted")
    await tab.check_access()
    await call(eu, "DELETE", f"rules/r?tenant={name}")
    await put_queue(eu, "q", "in/>", tenant=name)
    await publish(eu, name, 3)
    await tab.dialog.press("Delete tenant")
    await tab.dialog.shows("This would now delete 3 messages.")
    await expect(tab.page.get_by_text("discard=")).to_have_count(0)
    await tab.submit("Delete tenant")


@pytest.mark.parametrize(
    ("place", "path", "settings", "label", "typed", "key", "value"),
    [
        ("rules/r", "rules/r", RULE, "Description", "mine", "description", "mine"),
        ("receivers/r", "receivers/r", {"url": NOWHERE}, "Description", "a", "description", "a"),
        ("replay", "replay-log", {}, "Size limit", "1MB", "max_bytes", 10**6),
        ("queues/q", "queues/q", {}, "Selector", "a = 1", "selector", "a = 1"),
        ("users", "users/u", {}, "Description", "mine", "description", "mine"),
    ],
)
async def test_saving_never_undoes_what_someone_else_has_changed(
    tab, eu, name, place, path, settings, label, typed, key, value
):
    path = f"{path}?tenant={name}"
    await call(eu, "PUT", path, settings)
    await tab.visit(place)
    if not place.startswith(("rules", "receivers")):
        await tab.press("Edit")
    await tab.fill({label: typed})
    await call(eu, "PUT", path, settings | {"local": True})
    await tab.press("Save")
    await tab.shows("Someone else has changed Local to this site")
    assert (await call(eu, "GET", path))[key] != value
    await tab.check_access()
    await tab.press("Save")
    await tab.shows("Saved")
    saved = await call(eu, "GET", path)
    assert (saved[key], saved["local"]) == (value, True)


async def test_a_new_description_leaves_a_rule_running_as_its_owner(open_tab, eu, name):
    await put_user(eu, name, "ann", role="admin")
    await put(eu, "rules", "r", name, bundle_wait_ms=5, **RULE)
    tab = await open_tab("ann")
    await tab.visit("rules/r")
    for text in ("first", "second"):
        await tab.press("Save", {"Description": text})
        await rule_reaches(eu, "r", name, description=text, owner="admin", state="running")
    await tab.press("Save", {"Subscriptions": "other"})
    await tab.refuses("Owner", "only the operator may change what it does")


async def test_the_operator_can_allow_and_refuse_private_addresses(tab, eu, name):
    async def is_allowed():
        return (await call(eu, "GET", f"receivers/to?tenant={name}"))["allow_private"]

    await put(eu, "receivers", "to", name, url=NOWHERE, allow_private=False)
    await tab.visit("receivers/to")
    await tab.unfold("Headers, signing and trust")
    await expect(tab.field("Private and loopback addresses")).to_have_value("false")
    await tab.choose("Private and loopback addresses", "Allowed")
    await tab.press("Save")
    await tab.shows("Saved to.")
    assert await is_allowed() is True


async def test_a_new_receiver_has_the_default_statuses_which_can_be_changed(tab, eu, name):
    async def has(statuses):
        found = await call(eu, "GET", f"receivers?tenant={name}")
        return [each["dead_letter_statuses"] for each in found["receivers"]] == [statuses]

    await tab.visit("receivers")
    await tab.press("New receiver")
    await tab.press("Save", {"Name": "to", "URL": NOWHERE})
    await eventually(lambda: has(list(DEAD_LETTER_STATUSES)))
    await tab.shows("No rule")
    await tab.visit("receivers/to")
    await tab.unfold("Time-outs and retries")
    for typed, statuses in (("400, 409", [400, 409]), ("", [])):
        await tab.press("Save", {"Statuses that dead-letter": typed})
        await eventually(partial(has, statuses))


async def test_typing_into_a_saved_secret_replaces_it(tab, eu, name):
    async with serving() as server:
        auth = {"type": "bearer", "token": "old"}
        await put(eu, "receivers", "to", name, url=server.url, auth=auth, signing_secret="s")
        await put(eu, "rules", "r", name, subscriptions=["in/>"], receiver="to")
        await tab.visit("receivers/to")
        await tab.field("Token").click()
        await tab.page.keyboard.type("new")
        await tab.press("Save")
        await tab.shows("Saved to.")
        await publish(eu, name, 1)
        (post,) = await server.has_taken(1)
        assert post.headers["Authorization"] == "Bearer new" and "webhook-signature" in post.headers

        await expect(tab.field("Token")).to_have_value("")
        await tab.unfold("Headers, signing and trust")
        await tab.press("Remove")
        await tab.check_access()
        await tab.press("Save")

        async def is_unsigned():
            return (await call(eu, "GET", f"receivers/to?tenant={name}"))["signing_secret"] is None

        await eventually(is_unsigned)
        await tab.press("Save", {"URL": NOWHERE})
        await tab.refuses("Token", "Give the secret itself")


async def test_the_preview_shows_what_would_really_happen(tab, eu, name):
    await put_user(eu, name, "ann", publish=[">"])
    await put(eu, "rules", "r", name, **RULE)
    await tab.visit("rules/r")
    preview = tab.within("region", "Preview")
    await preview.shows("Published")
    await tab.unfold("More")
    await tab.fill({"Owner": "ann"})
    await preview.shows("Not authorized", "may not subscribe to 'in/>'")
    await tab.fill({"Owner": "admin", "Subscriptions": "", "Drain a queue": "missing"})
    await preview.shows("queue 'missing', which does not exist")
    await tab.fill({"Subscriptions": "in/>", "Drain a queue": ""})
    await tab.choose("Topic template", "in")
    await preview.shows("Dead lettered", "The rule feeds itself")
    await tab.check_access()


async def test_the_preview_keeps_numbers_as_they_were_typed(tab, eu, name):
    await put(eu, "rules", "r", name, event_filter="n = 9007199254740993 AND s = '1'", **RULE)
    await tab.visit("rules/r")
    preview = tab.within("region", "Preview")
    await preview.shows("Dropped")
    await preview.unfold("More of the sample")
    sample = {"Sample properties": 'n: 9007199254740993\ns: "1"'}
    await preview.fill(sample | {"Sample body": '{"id": 9007199254740993}'})
    await preview.shows("Published")
    await preview.within("group", "Output").shows("9007199254740993")


async def test_a_receivers_pages_show_an_outage_until_it_is_over(open_tab, tab, eu, name):
    async def answer(post):
        return web.Response(status=status)

    async with serving() as server:
        server.answer, status = answer, 503
        await put(eu, "receivers", "to", name, url=server.url, retry_delay_max_ms=200)
        await put(eu, "rules", "r", name, subscriptions=["in/>"], receiver="to")
        await publish(eu, name, 2)
        await tab.visit("receivers")
        await tab.row(server.url).shows("Failing")
        await tab.follow("to")
        await tab.shows("Failing", "answered 503", "Retrying")
        await tab.check_access()
        await tab.follow("r")
        await tab.shows("Filtered out", "answered 503")
        status = 200
        await tab.counts({"Posted": 2})
        await expect(tab.page.get_by_text("answered 503")).to_have_count(0)


async def test_logging_out_works_while_the_node_is_down(open_tab, tab, shared_mesh, eu):
    other = await open_tab()
    await expect(other.role("button", "Log out")).to_be_visible()
    for each in (tab, other):
        each.expected_failures |= {0}
    await eu.nodes[0].kill()
    try:
        await tab.press("Log out")
        for each in (tab, other):
            await expect(each.role("heading", "Log in")).to_be_visible()
            # With both tabs closed, neither can tell the node of the logout.
            await each.page.close()
    finally:
        await shared_mesh.start()
    await expect((await open_tab()).role("heading", "Log in")).to_be_visible()
    await open_tab("admin")


async def test_a_link_to_another_tenant_logs_nobody_out(open_tab, eu, name):
    await put_user(eu, name, "ann", role="viewer")
    tab = await open_tab("ann")
    stray = await open_tab(tenant="default")
    await stray.role("heading", "Log in").wait_for()
    await tab.page.reload()
    await expect(tab.role("button", "Log out")).to_be_visible()
    await stray.check_access()
    await stray.follow(f"Go back to {name}")
    await expect(stray.role("button", "Log out")).to_be_visible()


async def test_errors_speak_of_the_form(tab, eu, name):
    await put_queue(eu, "q", tenant=name)
    await put(eu, "receivers", "to", name, url=NOWHERE)
    await tab.visit("queues/q")
    await tab.press("Replay")
    await tab.dialog.shows("Set one up on the Replay page.")
    await tab.submit("Cancel")
    await tab.press("Edit")
    await tab.dialog.unfold("Limits")
    await tab.dialog.press("Save", {"Message limit": "0"})
    await tab.refuses("Message limit", r"^Message limit cannot be 0\..* above 0, or empty\.$")
    await tab.dialog.unfold("Order, pauses and rights")
    await tab.field("Order by key").check()
    await tab.choose("Keeps", "The last value")
    await tab.dialog.press("Save", {"Message limit": ""})
    await tab.dialog.shows("both “Order by key” and “Keeps”")
    await tab.visit("receivers/to")
    await tab.unfold("Time-outs and retries")
    await tab.press("Save", {"Most attempts": "0"})
    await tab.refuses("Most attempts", "^Most attempts cannot be 0.*a whole number above 0")


async def test_the_owner_and_open_to_all_are_set_and_cleared(tab, eu, name):
    await put_queue(eu, "q", tenant=name)
    await tab.visit("queues/q")
    for owner, is_open in (("ann", True), ("", False)):
        await tab.press("Edit")
        await tab.dialog.unfold("Order, pauses and rights")
        await tab.field("Any user may consume it").set_checked(is_open)
        await tab.submit("Save", {"Owner": owner})
        queue = await get_queue(eu, "q", name)
        assert (queue["owner"], queue["open_to_all"]) == (owner or None, is_open)


async def test_names_and_patterns_are_trimmed(tab, eu, name):
    await tab.visit("queues")
    await tab.press("New queue")
    await tab.submit("Create", {"Name": " q ", "Subscriptions": " a/> \n\tb/> "})
    await tab.follow("Subscriptions")
    await tab.press("Add subscription", {"Topic or pattern": "c/> "})
    await tab.shows("Subscribed.")
    assert (await get_queue(eu, "q", name))["subscriptions"] == ["a/>", "b/>", "c/>"]
    await tab.visit("queues")
    await tab.fill({"Search queues": " dead "})
    await expect(tab.role("link", "q")).to_have_count(0)
    await tab.shows("#DEAD_MSG_QUEUE")


async def test_the_console_says_which_of_semps_restrictions_hold(tab, eu, name):
    for path, body in {
        "clientProfiles/default": {"allowGuaranteedMsgSendEnabled": False},
        "clientUsernames/ann": {},
        "queues/q": {"maxBindCount": 2},
    }.items():
        await Semp(eu.nodes[0], name)("PUT", path, body)
    await tab.visit("users")
    await tab.shows("It may not publish persistent messages")
    await tab.visit("queues/q")
    await tab.shows("maxBindCount limits its clients to 2")
