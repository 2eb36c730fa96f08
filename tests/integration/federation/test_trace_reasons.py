"""Trace, the forecast and the view of the mesh say what decided, and only what they know."""

from urllib.parse import quote

import pytest
import pytest_asyncio

import meshmq
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.history import search
from meshmq_node.statemachine.history.history_page import Page
from tests.support.admin import call, far_site, far_site_reaches, put_queue
from tests.support.command_line import run
from tests.support.meshes import heal_mesh, links_of, put_policy
from tests.support.state_machine import TENANT, Site
from tests.support.users import ADMIN_PASSWORD, PASSWORD, guarded, put_user
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

BIG = "amount > 1000"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def _shared_mesh(tmp_path_factory):
    async with guarded(tmp_path_factory.mktemp("decided"), eu=1, us=3) as mesh:
        for site in mesh.sites:

            async def is_upgraded(site=site):
                return (await call(site, "GET", "site")).get("site_version", 2) > 1

            await eventually(is_upgraded)
        yield mesh


@pytest_asyncio.fixture(loop_scope="module")
async def tenant(shared_mesh, name):
    for site in shared_mesh.sites:
        await call(site, "PUT", f"tenants/{name}", {})
    yield name
    await heal_mesh(shared_mesh)


async def publish(site, tenant, topic, body=b"{}", **properties):
    async with meshmq.connect(f"{site.url}/{tenant}") as client:
        return (await client.publish(topic, body, properties=properties)).id


async def put_rule(site, tenant, name, **settings):
    await call(site, "PUT", f"topic-templates/t?tenant={tenant}", {"levels": [{"text": "out"}]})
    await call(site, "PUT", f"rules/{name}?tenant={tenant}", {"topic_template": "t", **settings})


def command(site, tenant, *words, user="admin", password=ADMIN_PASSWORD):
    node = site.nodes[0]
    login = f"{user}:{quote(password, safe='')}"
    return run(*words, f"--url=http://{login}@{node.host}:{node.http_port}/{tenant}")


def flat(result):
    return " ".join(result.stdout.decode().split())


async def kept_from(site, tenant, message, *wanted):
    async def has_reached():
        trace = await call(site, "GET", f"messages/{message}?tenant={tenant}")
        rows = [(each["site"], each["queue"], each["barrier"]) for each in trace["kept_from"]]
        assert rows == list(wanted)
        return trace

    return await eventually(has_reached)


async def forecast(site, tenant, topic):
    found = await call(site, "GET", f"routes/{topic}?tenant={tenant}")
    return {row["queue"]: row for row in found["queues"]}, found["refusal"]


async def test_a_trace_names_the_selectors_and_lists_that_kept_a_message_away(eu, us, tenant):
    await put_queue(eu, "big", "orders/>", tenant=tenant, selector=BIG)
    await put_queue(us, "far", "orders/>", tenant=tenant, selector=BIG)
    small = await publish(eu, tenant, "orders/1", amount=1)
    await kept_from(us, tenant, small, ("eu", "big", "selector"), ("us", "far", "selector"))
    await kept_from(eu, tenant, await publish(eu, tenant, "orders/1", amount=1001))
    await kept_from(eu, "default", small)

    await put_policy(eu, export=["!orders/eu/>"])
    await put_policy(us, imports=["!orders/junk"])
    async with meshmq.connect(f"{eu.url}/{tenant}") as client:  # In one batch.
        topics = "orders/junk", "orders/eu/1"
        junk, private = [await sent for sent in [client.publish_nowait(each) for each in topics]]
    await put_policy(eu)  # A trace tells what decided then, and not what would now.
    unselected = "eu", "big", "selector"
    await kept_from(eu, tenant, junk.id, unselected, ("eu", "#OUTBOX/us", "import-list"))
    await kept_from(eu, tenant, private.id, unselected, ("eu", "#OUTBOX/us", "export-list"))
    told = await command(eu, tenant, "trace", private.id)
    assert told.status == 0 and "The export list of eu kept it from us." in flat(told)


async def test_a_trace_says_which_filter_of_a_rule_dropped_a_message(eu, tenant):
    filters = {"event_filter": BIG, "payload_filter": "urgent"}
    await put_rule(eu, tenant, "r", subscriptions=["in"], **filters)
    for amount, body, state, why in (
        (1, b"{}", "filtered", "The rule's event filter dropped it."),
        (1001, b'{"urgent": true}', "acknowledged", None),
        (1001, b"{}", "filtered", "The rule's payload filter dropped it."),
    ):
        message = await publish(eu, tenant, "in", body, amount=amount)

        async def has_ended(message=message):
            (place,) = (await call(eu, "GET", f"messages/{message}?tenant={tenant}"))["places"]
            return place["ended_at"] and place

        place = await eventually(has_ended)
        assert (place["state"], place["why"]) == (state, why)


async def test_a_message_that_may_not_be_seen_is_not_said_to_have_matched_nothing(eu, us, tenant):
    await put_queue(us, "far", "far", tenant=tenant)
    await put_queue(eu, "big", "far", tenant=tenant, selector=BIG)
    await put_user(eu, tenant, "vi", role="viewer")
    message = await publish(eu, tenant, "far")
    eu.cut_link()
    await far_site_reaches(eu, "us", reachable=False)
    told = await command(eu, tenant, "trace", message, user="vi", password=PASSWORD)
    assert "2 records in queues or outboxes that this user may not see" in told.error
    assert "no queue" not in told.error and "big" not in flat(told)
    silent = (await command(eu, tenant, "trace", "0" * 16 + "-1-0")).error
    assert "us did not answer" in silent and "no queue" not in silent


async def test_a_forecast_weighs_selectors_and_filters_at_every_site(eu, us, tenant):
    await put_queue(eu, "all", "in/*", tenant=tenant)
    await put_queue(eu, "urgent", "in/*", tenant=tenant, selector="@topic LIKE '%/urgent'")
    await put_queue(eu, "big", "in/*", tenant=tenant, selector=BIG)
    await put_rule(eu, tenant, "own", subscriptions=["in/*"], payload_filter="total")
    await put_rule(eu, tenant, "drain", queue="all", event_filter=BIG)
    await put_queue(us, "far-all", "in/*", tenant=tenant)
    await put_queue(us, "far-big", "in/*", tenant=tenant, selector=f"@topic = 'in/x' AND {BIG}")
    rows, _ = await forecast(eu, tenant, "in/x")
    assert {name: (row["delivered"], row["barrier"]) for name, row in rows.items()} == {
        "all": (True, None),
        "urgent": (False, "selector"),
        "big": (None, None),
        "#RULE/own": (None, None),
        "far-all": (True, None),
        "far-big": (None, None),
    }
    assert rows["all"]["conditions"] == [
        {"kind": "event-filter", "expression": BIG, "rule": "drain"}
    ]
    assert "payload filter of rule own" in rows["#RULE/own"]["why"]
    rows, _ = await forecast(eu, tenant, "in/urgent")
    assert (rows["urgent"]["delivered"], rows["far-big"]["delivered"]) == (True, False)
    rows, _ = await forecast(eu, tenant, "%23P2P/QUE/big")  # A selector is for subscriptions.
    assert rows["big"]["delivered"] is True
    told = flat(await command(eu, tenant, "trace", "--topic=in/x"))
    assert f"queue big depends here It subscribes to in/*. Its selector must match: {BIG}." in told

    eu.cut_link()
    await far_site_reaches(eu, "us", reachable=False)
    rows, _ = await forecast(eu, tenant, "in/x")
    assert rows["far-all"]["delivered"] is None and "has not said" in rows["far-all"]["why"]


async def test_a_forecast_foretells_a_refusal_only_as_surely_as_the_selector_allows(eu, tenant):
    for selector, topic, ending in (
        (BIG, "a", "It would be refused if the queue's selector matches it."),
        ("@topic = 'b'", "b", "It would be refused."),
    ):
        await put_queue(eu, "q", "*", tenant=tenant, selector=selector, publishing_paused=True)
        rows, refusal = await forecast(eu, tenant, topic)
        assert ending in refusal and rows["q"]["barrier"] == "queue-paused"
    assert (await forecast(eu, tenant, "a"))[1] is None


async def test_a_site_with_no_leader_is_not_reachable_and_outboxes_show_by_tenant(eu, us, tenant):
    await put_queue(us, "far", "far", tenant=tenant)
    for node in us.nodes[1:]:
        await node.kill()
    await far_site_reaches(eu, "us", reachable=False, hops=1)
    message = await publish(eu, tenant, "far")
    site = await far_site(eu, "us")
    assert "no leader" in site["problem"]
    assert [(each["tenant"], each["depth"]) for each in site["outboxes"]] == [(tenant, 1)]
    told = flat(await command(eu, tenant, "mesh"))
    assert "us no-leader 1" in told and f"us {tenant} 1" in told
    trace = await call(eu, "GET", f"messages/{message}?tenant={tenant}")
    assert trace["leaderless_sites"] == ["us"]
    assert "would wait" in (await forecast(eu, tenant, "far"))[0]["far"]["why"]


async def test_a_removed_link_is_gone_at_both_ends(mesh):
    near, far = mesh.add_site("near", nodes=1), mesh.add_site("far", nodes=1)
    await mesh.start()
    await call(near, "PUT", "links/far", {"addresses": [str(far.nodes[0].peer_address)]})

    async def links_are(*states, at=(near, far)):
        for site in at:
            drawn = (await call(site, "GET", "mesh/map"))["links"]
            assert [each["state"] for each in drawn + await links_of(site)] == [*states, *states]
        return True

    await far_site_reaches(far, "near", reachable=True)
    await far.nodes[0].kill()
    await eventually(lambda: links_are("down", at=[near]))
    await mesh.start()
    await eventually(lambda: links_are("up"))
    await call(near, "DELETE", "links/far")
    await eventually(links_are, 20)


@pytest.mark.parametrize("version", [1, 2])
async def test_many_selectors_cost_one_record_and_version_1_writes_none(version):
    site = Site()
    site.run(commands.RaiseVersion(version))
    for number in range(100):
        site.put(f"q{number:02}", selector=BIG)
    (message,) = site.publish()
    site.restore()
    page = Page.pack(*site.state.history.capture()[1])
    wanted = search.parse_id(f"{'0' * 16}-{message}")
    _, found = search.find([page], TENANT, wanted, is_native=True)
    assert [(len(each.names), each.count) for each in found] == [(16, 100)] * (version - 1)
    assert page.summary.messages == version - 1
