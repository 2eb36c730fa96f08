"""The console in a real browser. All share one Chromium and one mesh, each in its own tenant."""

import json
from urllib.parse import quote

import jwt
import pytest
import pytest_asyncio
from cryptography.hazmat.primitives.asymmetric import ec

import meshmq
from meshmq import envelope, wire
from meshmq_node.tools.local import LocalMesh
from tests.support.admin import call, depth, put_queue
from tests.support.browser import Tab, expect
from tests.support.raw import PREAMBLE, dialled
from tests.support.waiting import eventually

pytestmark = [
    pytest.mark.system,
    pytest.mark.timeout(600),  # A browser and four nodes are slow on a busy machine.
    pytest.mark.asyncio(loop_scope="module"),
    pytest.mark.xdist_group("console"),  # Otherwise each worker would start a browser and a mesh.
]

PASSWORD = "correct horse"
TOPIC = "default/sap.s4/S4D/ce/cust/ext/codejam/ZBUSINESSPARTNER/Created/v1/demo"
EVENT = """{"specversion": "1.1", "id": "7c1e", "source": "/default/sap.s4.beh/1",
 "time": "2026-01-31T06:12:26.851Z", "type": "cust.ext.codejam.ZBUSINESSPARTNER.Created.v1",
 "datacontenttype": "application/json",
 "data": {"BusinessPartner": "1000042", "Country": "BR", "City": "São Paulo"}}"""
MARKUP = '<img src=x onerror="alert(1)"><b id=planted>&amp; %41 #?'
KEY = jwt.get_algorithm_by_name("ES256").to_jwk(
    ec.generate_private_key(ec.SECP256R1()).public_key(), as_dict=True
)
QUEUE_MARKUP = 'a" onclick="alert(1) %41 #/{{x}}'  # A queue's name may hold no angle bracket.


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def _shared_mesh(tmp_path_factory):
    environment = {"MESHMQ_ADMIN_PASSWORD": PASSWORD}
    async with LocalMesh(tmp_path_factory.mktemp("console")) as mesh:
        eu = mesh.add_site("eu", nodes=3, environment=environment)
        mesh.add_site("us", nodes=1, link_to=eu, environment=environment)
        await mesh.start()
        yield mesh


@pytest_asyncio.fixture(loop_scope="module")
async def open_tab(browser, eu, name):
    """Opens tabs of one browser profile, in the tenant `name`. An error in any fails the test."""
    await call(eu, "PUT", f"tenants/{name}", {})
    profile, tabs = await browser.new_context(reduced_motion="reduce"), []

    async def open_tab(node=eu.nodes[0]):
        tabs.append(Tab(await profile.new_page(), node.http_url))
        await tabs[-1].page.goto(f"{node.http_url}/?tenant={name}")
        return tabs[-1]

    yield open_tab
    faults = [fault for tab in tabs for fault in tab.faults]
    await profile.close()
    assert faults == []


async def log_in(tab, user="admin", password=PASSWORD):
    await tab.press("Log in", {"User name": user, "Password": password})
    await expect(tab.role("button", "Log out")).to_be_visible()
    return tab


@pytest_asyncio.fixture(loop_scope="module")
async def tab(open_tab):
    return await log_in(await open_tab())


def halves(tab):
    return tab.within("region", "Publisher"), tab.within("region", "Subscriber")


def connect(site, tenant, **options):
    return meshmq.connect(f"{site.url}/{tenant}", **options)


async def test_a_first_event(tab, open_tab, eu, name):
    queue = "EDP_BP_Created_demo"
    publisher, subscriber = halves(tab)
    await tab.follow("Try Me")
    tab.expected_failures = {401}
    await publisher.press("Connect", {"User name": "admin", "Password": "wrong"})
    await publisher.refuses("Password", "wrong or missing")
    await publisher.press("Connect", {"Password": PASSWORD})
    await publisher.press("Publish", {"Topic": TOPIC, "Body": EVENT})
    await publisher.counts({"Sent direct": 1, "Sent persistent": 0})
    await subscriber.counts({"Received": 0})

    await expect(subscriber.field("Password")).to_have_value(PASSWORD)
    await subscriber.press("Connect")
    await subscriber.press("Subscribe", {"Topic or pattern": TOPIC})
    await expect(subscriber.role("list", "Subscriptions")).to_have_text(TOPIC)
    await publisher.press("Publish")
    await subscriber.shows('"City": "São Paulo"')
    await subscriber.counts({"Received": 1})
    assert json.loads(await subscriber.role("group", "Body").inner_text()) == json.loads(EVENT)
    await subscriber.press(f"Unsubscribe from {TOPIC}")

    second = await open_tab(eu.nodes[1])  # The session holds on another node too.
    await second.follow("Queues")
    await second.shows("#DEAD_MSG_QUEUE")
    await second.press("New queue")
    await second.submit("Create", {"Name": queue})
    await second.follow("Subscriptions")
    await second.press("Add subscription", {"Topic or pattern": TOPIC})
    await second.within("table", "Subscriptions").shows(TOPIC)
    # The field clears once every node has the subscription.
    await expect(second.field("Topic or pattern")).to_have_value("")

    await publisher.press("Publish")
    await second.counts({"Depth": 1})

    await subscriber.press("Start consuming", {"Name": queue})
    await subscriber.counts({"Received": 2, "Acknowledged": 1})
    await second.counts({"Depth": 0})
    await second.follow("Consumers")
    await second.row("console-127.0.0.1").shows("Active")
    await tab.check_access()

    await subscriber.press("Stop consuming")
    await second.shows("No consumers")
    await second.follow("Statistics")
    await publisher.choose("Delivery mode", "Persistent")
    for count in (1, 2):
        await publisher.press("Publish")
        await publisher.counts({"Sent persistent": count})
        await expect(second.within("region", "Backlog").row("Depth").root).to_have_text(
            f"Depth{count}"
        )
    await second.counts({"Received": 3, "Acknowledged": 1})
    await second.check_access()

    await second.follow("Messages")
    await second.role("button", "Peek").first.click()
    await second.dialog.shows('"specversion": "1.1"')
    async with second.page.expect_download() as saving:
        await second.dialog.press("Download")
    assert (await (await saving.value).path()).read_bytes() == EVENT.encode()
    await second.page.keyboard.press("Escape")
    await expect(second.role("button", "Peek").first).to_be_focused()
    await second.role("button", "Delete").first.click()
    assert await depth(eu, queue, name) == 2
    await second.submit("Delete")
    await second.counts({"Depth": 1})


async def test_replay(tab, eu, name):
    await tab.follow("Replay")
    await tab.press("Set up the log")
    await tab.submit("Save", {"Size limit": "400MB", "Topic filter": "orders/*/1"})
    await tab.shows("Of 400 MB")
    for queue, subscriptions in {"A": "orders/>", "B": "orders/uk/*\norders/tr/*"}.items():
        await tab.follow("Queues")
        await tab.press("New queue")
        await tab.submit("Create", {"Name": queue, "Subscriptions": subscriptions})
    publisher, subscriber = halves(tab)
    await tab.follow("Try Me")
    await publisher.press("Connect")
    await publisher.choose("Delivery mode", "Persistent")
    topics = [f"orders/{country}/{rank}" for country in ("tr", "uk", "us") for rank in (1, 0)]
    for count, topic in enumerate(topics, 1):
        await publisher.press("Publish", {"Topic": topic})
        await publisher.counts({"Sent persistent": count})
    await tab.follow("Replay")
    await tab.counts({"Messages": 3})
    await tab.follow("Queues", "B")
    await tab.counts({"Depth": 4})
    await tab.press("Replay")
    await tab.dialog.shows("4 messages will be deleted, and 2 replayed.")
    await tab.check_access()
    await tab.submit("Cancel")

    await tab.follow("Try Me")
    await subscriber.press("Connect")
    await subscriber.press("Start consuming", {"Name": "B"})
    await subscriber.counts({"Acknowledged": 4})
    await subscriber.press("Stop consuming")
    await subscriber.press("Clear")

    await tab.follow("Queues", "B")
    # Otherwise the abandoned pull could take the replayed messages.
    await tab.shows("With 0 consumers")
    await tab.press("Replay")
    await tab.dialog.shows("0 messages will be deleted, and 2 replayed.")
    await tab.submit("Start replay")
    await tab.within("group", "Replay").shows("Pending", "2 of 2 replayed messages")
    await tab.follow("Queues", "A")
    await tab.counts({"Depth": 6})

    await tab.follow("Try Me")
    await subscriber.choose("Acknowledge", "By hand")
    await subscriber.press("Start consuming")
    inbox = subscriber.role("list", "Messages received").get_by_role("listitem")
    await expect(inbox).to_contain_text(["orders/uk/1", "orders/tr/1"])  # The newest is first.
    await publisher.press("Publish", {"Topic": "orders/uk/live"})
    await publisher.counts({"Sent persistent": 7})
    for count, topic in enumerate(("orders/tr/1", "orders/uk/1", "orders/uk/live"), 1):
        assert await depth(eu, "B", name) == 4 - count
        await inbox.filter(has_text=topic).get_by_role("button", name="Acknowledge").click()
        await subscriber.counts({"Acknowledged": count})
    await tab.follow("Queues", "B")
    await tab.within("group", "Replay").shows("Complete")

    await tab.follow("Replay")
    await tab.press("Trim")
    await tab.dialog.choose("Delete", "Every message")
    await tab.dialog.shows("3 messages will be deleted")
    await tab.submit("Trim")
    await tab.shows("Nothing is logged yet")


async def test_markup_stays_text_on_every_page_in_both_themes(tab, eu, name):
    async def is_sound(*texts):
        await tab.shows(*texts)
        assert await tab.page.locator("#planted, img[src=x], [onclick], [onerror]").count() == 0
        await tab.page.emulate_media(color_scheme="dark")
        await tab.check_access("color-contrast", "link-in-text-block")
        await tab.page.emulate_media(color_scheme="light")
        await tab.check_access()
        assert await tab.page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    topic, selector = f"t/{MARKUP}", f"p <> '{MARKUP}' OR p IS NULL"
    await is_sound("Led by")
    await tab.follow("Replay")
    await tab.press("Set up the log")
    await tab.submit("Save", {"Topic filter": topic})
    await tab.follow("Queues")
    await tab.press("New queue")
    tab.expected_failures = {400}
    await tab.dialog.press("Create", {"Name": MARKUP})
    await tab.dialog.refuses("Name", "<img src=x")
    await is_sound()
    await tab.submit("Create", {"Name": QUEUE_MARKUP, "Subscriptions": topic, "Selector": selector})
    await is_sound(QUEUE_MARKUP, topic, selector)

    publisher, subscriber = halves(tab)
    await tab.follow("Try Me")
    await publisher.press("Connect")
    await subscriber.press("Connect")
    await subscriber.press("Subscribe", {"Topic or pattern": topic})
    await expect(subscriber.role("list", "Subscriptions")).to_have_text(topic)
    await publisher.choose("Delivery mode", "Persistent")
    await publisher.unfold("Properties and headers")
    labels = "Body", "Key", "Correlation id", "Content type"
    await publisher.fill({label: f"{label} {MARKUP}" for label in labels})
    await publisher.press("Publish", {"Topic": topic, "Properties": f"Ñame{MARKUP}: é{MARKUP}"})
    everything = topic, f"Ñame{MARKUP}", f"é{MARKUP}", *(f"{each} {MARKUP}" for each in labels)
    await subscriber.shows(*everything)
    await is_sound()
    await publisher.role("link").click()
    await is_sound("Site eu", "Waiting")
    await tab.follow(QUEUE_MARKUP, "Messages")
    await is_sound(f"Body {MARKUP}")
    await tab.press("Peek")
    await tab.dialog.shows(*everything)
    await is_sound()
    await tab.dialog.press("Close")
    await tab.follow("Replay")
    await is_sound(f"Body {MARKUP}")

    await tab.follow("Topics")
    await tab.press("Declare an event")
    event = {"Name": "e", "Topic or pattern": topic, "Description": MARKUP, "Example": MARKUP}
    await tab.submit("Create", event | {"Business terms": f"term {MARKUP}"})
    await tab.fill({"Subscription": "t/*"})
    await tab.within("list", "Matches").follow(topic)
    await is_sound("It matches 1 topic", f"term {MARKUP}", QUEUE_MARKUP)

    await tab.follow("Rules", "Receivers")
    await tab.press("New receiver")
    await tab.press("Save", {"Name": "r", "Description": MARKUP, "URL": MARKUP})
    await tab.refuses("URL", "The URL is .* malformed")
    await tab.press("Save", {"URL": "https://receiver.invalid/in"})
    await is_sound(MARKUP, "No rule")

    await tab.follow("Users")
    await tab.press("New user")
    user = "<img src=x onerror=alert(1) "
    await tab.submit("Create", {"Name": f"{user}x", "Description": MARKUP, "May publish to": topic})
    await is_sound(user, topic)
    async with connect(eu, name, client_id=MARKUP) as client, client.consume(QUEUE_MARKUP):
        await tab.follow("Clients")
        await is_sound(MARKUP)
        await tab.visit(f"queues/{quote(QUEUE_MARKUP, safe='')}/consumers")
        await is_sound(MARKUP, "Active")
    await tab.follow("Tenants")
    await is_sound("Current")

    await tab.page.set_viewport_size({"width": 360, "height": 700})
    await tab.visit(f"queues?search={quote(MARKUP)}")
    await expect(tab.field("Search queues")).to_have_value(MARKUP)
    await is_sound("No queue has that in its name")
    await tab.press("Menu")
    await tab.follow("Try Me")
    await is_sound(f"Body {MARKUP}")
    await tab.visit(f"trace/{quote(MARKUP, safe='')}")
    await tab.refuses("Message id", "<img src=x")


async def test_every_field_keeps_markup_as_text_or_refuses_it_beside_itself(tab, eu, name):
    async def tried(place, opener, button, instead=None, choices=None, unfolds=True):
        await tab.visit(place)
        await tab.press(opener)
        form = tab.within("region", "Settings") if button == "Save" and choices else tab.dialog
        for label, option in (choices or {}).items():
            await form.choose(label, option)
        kept = await form.try_everywhere(MARKUP, button, instead or {}, unfolds=unfolds)
        await expect(tab.page.locator("#planted, img[src=x]")).to_have_count(0)
        return kept

    tab.expected_failures = {400, 404}
    url, header, quoted = eu.nodes[0].http_url, f"X-Note: {MARKUP}", f"'{MARKUP}'"
    assert "Subscriptions" in await tried("queues", "New queue", "Create", {"Name": "q"})
    # The collapsed fields are the same as a queue's, so they are not tried again. The same goes for
    # the second receiver.
    await tried("topic-endpoints", "New topic endpoint", "Create", {"Name": "e"}, unfolds=False)
    assert "Name" in await tried("exchanges", "New exchange", "Create")
    await tried("replay", "Set up the log", "Save")
    await tried("profiles", "New profile", "Create", {"Name": "p"})
    assert "Password" in await tried("users", "New user", "Create", {"Name": "u", "Profile": "p"})
    await tried("topics", "Declare an event", "Create", {"Name": "e"})

    oauth = {"audience": MARKUP, "issuer": MARKUP, "jwks": {"keys": [KEY | {"kid": MARKUP}]}}
    tenant = {"Name": f"{name}-marked", "OAuth settings": json.dumps(oauth)}
    await tried("tenants", "New tenant", "Create", tenant)
    await tab.row(tenant["Name"]).press("Edit")
    assert json.loads(await tab.field("OAuth settings").input_value()).items() >= oauth.items()
    await tab.submit("Cancel")

    headers = {"Headers": header, "Secret headers": f"X-Hush: {MARKUP}"}
    for kind in ("Basic", "OAuth client credentials"):
        instead = headers | {"Name": kind[:5], "URL": url, "Token URL": url}
        choice = {"Authentication": kind}
        await tried("receivers", "New receiver", "Save", instead, choice, unfolds=kind == "Basic")
    await tab.follow("Basic")
    await tab.role("group", "Headers").get_by_text(header).wait_for()
    await expect(tab.role("textbox", "User name")).to_have_value(MARKUP)
    level = {"Source of level 1": "A property"}
    await tried("topic-templates", "New topic template", "Save", {"Name": "t"}, level)
    await tab.shows(f"{{{MARKUP}}}")

    rule = headers | {"Name": "r", "Keys": quoted, "Values before": quoted, "Values after": quoted}
    choices = {"Output": "The values before and after", "Receiver": "Basic"}
    await tried("rules", "New rule", "Save", rule, choices)
    await tab.follow("r")
    preview = tab.within("region", "Preview")
    await preview.unfold("More of the sample")
    sample = dict.fromkeys(("Sample topic", "Sample key"), MARKUP)
    await preview.fill(sample | {"Sample properties": header, "Sample record": json.dumps(MARKUP)})
    await preview.shows("Posted", header)
    await expect(tab.page.locator("#planted, img[src=x]")).to_have_count(0)


async def test_large_and_binary_bodies_and_dead_letters(tab, eu, name):
    await put_queue(eu, "jobs", "jobs/>", tenant=name)
    await put_queue(eu, "other", tenant=name)
    await call(eu, "PUT", f"replay-log?tenant={name}", {})
    large = b"0123456789" * 1_000_000
    bodies = {"binary": b"\xff\x00MZ", "number": b'{"n":12345678901234567890}', "large": large}
    async with connect(eu, name) as client:
        for kind, body in bodies.items():
            await client.publish(f"jobs/{kind}", body)
    for place in ("replay", "queues/jobs/messages"):
        await tab.visit(place)
        await tab.shows("All queues" if "/" in place else "Reaches back")
        await tab.press("Next")  # The node ends a page early rather than read so much at once.
        await tab.row("jobs/large").press("Peek")
        await tab.dialog.shows("Cut short. The whole body is 10 MB.")
        assert len(await tab.role("group", "Body").inner_text()) < 40_000
        async with tab.page.expect_download() as saving:
            await tab.dialog.press("Download")
        assert (await (await saving.value).path()).read_bytes() == large
        await tab.dialog.press("Close")
    await tab.row("jobs/large").press("Move")
    await tab.submit("Move", {"To queue": "other"})
    assert await depth(eu, "other", name) == 1
    await tab.press("Previous")
    for kind, text in {"binary": "0000  ff 00 4d 5a", "number": "12345678901234567890"}.items():
        await tab.row(f"jobs/{kind}").press("Peek")
        await tab.dialog.shows(text)
        await tab.dialog.press("Close")

    subscriber = halves(tab)[1]
    await tab.follow("Try Me")
    await subscriber.press("Connect")
    await subscriber.choose("Acknowledge", "By hand")
    await subscriber.press("Start consuming", {"Name": "jobs"})
    await subscriber.role("button", "Reject").first.click()
    await subscriber.shows("Rejected")
    await subscriber.press("Stop consuming")
    await tab.follow("Queues", "#DEAD_MSG_QUEUE", "Messages")
    await tab.press("Send back")
    await tab.submit("Send back")

    async def both_are_back():  # Stopping releases the other one in the background.
        held = (await call(eu, "GET", f"queues/jobs/messages?tenant={name}"))["messages"]
        return [(each["state"], each["failures"]) for each in held] == [("ready", 0)] * 2

    await eventually(both_are_back)

    await tab.follow("Queues")
    await tab.press("New queue")
    tab.expected_failures = {412}
    await tab.dialog.press("Create", {"Name": "jobs"})
    await tab.dialog.refuses("Name", "taken")
    await tab.submit("Cancel")
    await tab.follow("jobs")
    await tab.press("Edit")
    await tab.dialog.unfold("Limits")
    tab.expected_failures |= {400}
    await tab.dialog.press("Save", {"Time to live": "soon"})
    await tab.dialog.refuses("Time to live", "soon")
    await tab.submit("Save", {"Time to live": "90m"})
    await tab.shows("1.5 h", "jobs/>")
    await tab.press("Purge")
    await tab.submit("Purge")
    await tab.counts({"Depth": 0})


async def test_a_rule_is_previewed_before_it_is_saved(tab, eu, name):
    preview = tab.within("region", "Preview")
    await tab.follow("Rules", "Topic templates")
    await tab.press("New topic template")
    await tab.press("Add a level", {"Name": "by-country"})
    await tab.choose("Source of level 2", "From the body")
    await preview.shows("In Levels: Level 2 needs a value.")
    await tab.fill({"Value of level 2": "country"})
    await preview.shows("events/BR")
    await tab.check_access()
    await tab.press("Save")
    await tab.shows("events/{country}")

    await tab.follow("Rules")
    await tab.press("New rule")
    await tab.fill({"Name": "large", "Subscriptions": "orders/>", "Description": MARKUP})
    await tab.choose("Topic template", "by-country")
    await tab.fill({"Payload filter": "total > `500`"})
    await preview.shows("Dropped", "Stops here")
    await tab.fill({"Sample body": json.dumps({"country": "DE", "total": 501, "note": "<b>"})})
    await preview.shows("Published", "events/DE", '"<b>"')
    await tab.check_access()
    await tab.press("Save")
    await tab.row(MARKUP).shows("Running")
    async with connect(eu, name) as client:
        await client.publish("orders/1", b'{"country": "DE", "total": 501}')
    await tab.follow("large")
    await tab.counts({"Published": 1})
    await tab.press("Save", {"Payload filter": ""})

    async def is_saved():
        rule = await call(eu, "GET", f"rules/large?tenant={name}")
        return (rule["payload_filter"], rule["description"]) == (None, MARKUP)

    await eventually(is_saved)


async def test_a_viewer_is_offered_no_changes_and_its_session_ends_with_it(open_tab, eu, name):
    await put_queue(eu, "jobs", "jobs/>", tenant=name)
    viewer = {"password": "pässword", "role": "viewer", "queues": ["jobs"], "subscribe": [">"]}
    parts = {"users/vi": viewer, "replay-log": {}, "events/e": {"topic": "jobs/>"}}
    parts["topic-templates/t"] = {"levels": [{"text": "out"}, {"value": "country"}]}
    parts["rules/r"] = {"subscriptions": ["in/>"], "topic_template": "t"}
    for path, settings in parts.items():
        await call(eu, "PUT", f"{path}?tenant={name}", settings)
    tab = await open_tab()
    await tab.shows("Log in")
    await tab.check_access()
    await log_in(tab, "vi", "pässword")
    assert await tab.page.evaluate("document.cookie") == ""
    last_drawn = {
        "queues": "jobs",
        "queues/jobs/subscriptions": "jobs/>",
        "queues/jobs/messages": "jobs/1",
        "replay": "Reaches back",
        "topics": "Declared events",
        "topic-templates/t": "Sample body",
        "rules/r": "Published",
        "receivers": "No receivers yet",
        "clients": "worker",
        "users": "Subscribes to",
        "tenants": "Current",
    }
    async with connect(eu, name, client_id="worker") as client:
        await client.publish("jobs/1", b"1")
        for place, text in last_drawn.items():
            await tab.visit(place)
            await tab.within("main").shows(text)
            offered = tab.role("main").get_by_role("button", disabled=False)
            assert set(await offered.all_inner_texts()) <= {"Peek", "Ask"}, place
    await tab.visit("rules/r")  # The rule runs as its owner, and the viewer may publish nothing.
    await tab.within("region", "Preview").shows("Published", "out/BR")
    tab.expected_failures = {401}
    await call(eu, "PATCH", f"users/vi?tenant={name}", {"enabled": False})
    await expect(tab.role("heading", "Log in")).to_be_visible()


async def test_a_client_is_shown_with_its_open_transaction(tab, eu, name):
    node = eu.nodes[1]
    hello = wire.Hello("stuck", bytes(16), name, "admin", PASSWORD, heartbeat_timeout_ms=600_000)
    async with dialled(node, node.port, PREAMBLE + wire.encode(hello)) as raw:
        await raw.expect(wire.Welcome)
        raw.send(wire.StageMessages(False, [envelope.pack(b"a", b"", bytes(996))] * 3))
        await tab.follow("Clients")
        await tab.row("stuck").shows("1 open, oldest", "3 operations, 3 kB")


async def test_users_clients_and_tenants_are_managed(tab, eu, name):
    await tab.follow("Users")
    await tab.press("New user")
    await tab.submit("Create", {"Name": "app", "Password": "secret", "May publish to": "a/>"})
    await tab.row("app").press("Edit")
    tab.expected_failures = {400}
    await tab.dialog.press("Save", {"May subscribe to": "b/+"})
    await tab.dialog.refuses("May subscribe to", "MQTT.s wildcards")
    await tab.submit("Save", {"May subscribe to": "b/*"})
    user = await call(eu, "GET", f"users/app?tenant={name}")
    assert (user["publish"], user["subscribe"], user["has_password"]) == (["a/>"], ["b/*"], True)

    async def connections():
        listed = await call(eu, "GET", f"clients?tenant={name}")
        return [each["id"] for each in listed["clients"]]

    async with connect(eu, name, client_id="worker"):
        (before,) = await connections()
        await tab.follow("Clients")
        await tab.row("worker").press("Disconnect")
        await tab.submit("Disconnect")
        assert before not in await connections()

    await tab.follow("Tenants")
    await tab.press("New tenant")
    await tab.submit("Create", {"Name": "acme"})
    await tab.row("acme").press("Delete")
    await tab.dialog.shows("0 queues, 0 users and 0 messages")
    await tab.submit("Delete tenant")
    await expect(tab.row("acme").root).to_have_count(0)
    tab.expected_failures |= {401}  # A poll may fall between the cookie's end and the new page.
    await tab.press("Log out")
    await expect(tab.role("heading", "Log in")).to_be_visible()


async def test_a_cut_link_and_dead_nodes_show_and_the_page_recovers(tab, shared_mesh, eu, us, name):
    await call(us, "PUT", f"tenants/{name}", {})
    await put_queue(us, "far", "far/>", tenant=name)
    await expect(tab.role("img", "Link eu to us: up")).to_be_visible()
    eu.cut_link(us)
    async with connect(eu, name) as client:
        receipt = await client.publish("far/1", b"1")
    await expect(tab.role("img", "Link eu to us: down")).to_be_visible()
    await tab.shows("1 waiting for it", "Unreachable")
    # Only this site shows its rates.
    await expect(tab.page.get_by_text("0/s · 0 queued")).to_have_count(1)
    await tab.check_access()
    eu.heal_link(us)
    await expect(tab.role("img", "Link eu to us: up")).to_be_visible()
    await tab.follow("Trace")
    await tab.press("Trace", {"Message id": receipt.id})
    await tab.shows("Outbox → us", "Forwarded", "Site us", "Waiting")

    publisher, subscriber = halves(tab)
    await tab.follow("Try Me")
    await publisher.press("Connect")
    await subscriber.press("Connect")
    await subscriber.press("Subscribe")
    await expect(subscriber.role("list", "Subscriptions")).to_be_visible()
    await tab.follow("Mesh")
    # This is site us, whose rate must fall to zero although its log gets no new entry.
    await tab.shows("0/s · 1 queued")
    await tab.shows("site version 2", f"release {meshmq.__version__}", "Missed")
    tab.expected_failures = {0}
    await eu.nodes[2].kill()
    await expect(tab.role("img", "eu3: down")).to_be_visible()
    await tab.counts({"Nodes up": "3 of 4"})
    await eu.nodes[1].kill()
    await tab.shows("Not live", "No leader")
    await eu.nodes[0].kill()
    await tab.shows("Connection lost")
    await tab.check_access()

    await shared_mesh.start()
    await tab.counts({"Nodes up": "4 of 4"})
    await expect(tab.page.get_by_text("Connection lost")).to_have_count(0)
    await expect(tab.page.get_by_text("Not live")).to_have_count(0)
    await tab.follow("Try Me")
    await subscriber.shows("Connected as admin")
    await publisher.press("Publish")
    await subscriber.counts({"Received": 1})
