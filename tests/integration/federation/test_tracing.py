"""Asking any node where a message went, and where one would go."""

import pytest

import meshmq
from tests.support.admin import call, far_site_reaches, put_queue
from tests.support.load import publish_all, take
from tests.support.meshes import connect, kill, links_of, put_policy
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

SENT = ("a", "#OUTBOX/c", "acknowledged")


async def trace_reaches(where, message: str, *wanted, tenant="", unanswered=()):
    async def has_reached():
        trace = await call(where, "GET", f"messages/{message}?tenant={tenant}")
        places = sorted((each["site"], each["queue"], each["state"]) for each in trace["places"])
        assert (places, trace["unanswered_sites"]) == (sorted(wanted), list(unanswered))
        return trace

    return await eventually(has_reached)


async def test_every_node_follows_a_message_through_each_state_and_a_restart(chain, name):
    a, b, c = chain
    await put_queue(c, name, name)
    async with connect(a) as client:
        ids = await publish_all(client, name, 3)
    for node in *a.nodes, *b.nodes, *c.nodes:
        await trace_reaches(node, ids[1], SENT, ("c", name, "waiting"))
    async with connect(c) as client, client.consume(name) as consumer:
        messages = await take(consumer, 3)
        assert [each.id for each in messages] == ids
        await trace_reaches(b, ids[0], SENT, ("c", name, "delivered"))
        await messages[0].ack(confirm=True)
        await messages[1].reject(confirm=True)
    await call(c, "DELETE", f"queues/{name}")
    await kill(a, c)
    for node in (nodes := [*a.nodes, *c.nodes]):
        await node.start(wait=False)
    for node in nodes:
        await node.ready()
    dead = ("c", "#DEAD_MSG_QUEUE", "waiting")
    await trace_reaches(a, ids[1], SENT, ("c", name, "dead-lettered"), dead)
    await trace_reaches(c, ids[2], SENT, ("c", name, "removed"))
    trace = await trace_reaches(b, ids[0], SENT, ("c", name, "acknowledged"))
    (place,) = (each for each in trace["places"] if each["site"] == "c")
    times = [place[key] for key in ("arrived_at", "delivered_at", "ended_at")]
    assert trace["history_since"]["c"] <= times[0] <= times[1] <= times[2]
    assert place["deliveries"] == 1


async def test_a_site_that_does_not_answer_is_named(chain, name):
    a, _, c = chain
    await put_queue(c, name, name)
    c.cut_link()
    async with connect(a) as client:
        receipt = await client.publish(name)
    await trace_reaches(a, receipt.id, ("a", "#OUTBOX/c", "waiting"), unanswered=["c"])


async def test_a_tenant_sees_only_its_own_messages(chain, name):
    a, _, c = chain
    for site in a, c:
        await call(site, "PUT", f"tenants/{name}", {})
    await put_queue(c, name, name, tenant=name)
    async with meshmq.connect(f"{a.url}/{name}") as client:
        receipt = await client.publish(name)
    await trace_reaches(a, receipt.id, SENT, ("c", name, "waiting"), tenant=name)
    await trace_reaches(a, receipt.id)


async def test_a_malformed_id_is_refused_and_an_unknown_one_has_no_places(chain):
    (node,), life = chain[0].nodes, "0123456789abcdef"
    for text in "x", f"{life}-1", f"{life}-1-65536", f"{life}-{'9' * 30}-0", f"{life}-٣-0", "%FF":
        status, error = await node.request("GET", f"/api/v1/messages/{text}")
        assert status == 400 and error["code"], text
    await trace_reaches(node, f"{life}-{'9' * 14}-65535")


async def test_a_forecast_says_where_a_topic_would_go_and_why(chain, name):
    a, b, c = chain
    await put_queue(a, name, f"{name}/>", f"!{name}/x")
    await put_queue(b, name, f"{name}/x")
    await put_queue(c, name, f"{name}/*")
    assert (await call(a, "GET", f"routes/{name}/x"))["queues"][2]["path"] == ["b", "c"]
    await put_policy(a, export_to={"b": []})
    rows = (await call(a, "GET", f"routes/{name}/x"))["queues"]
    assert [(row["site"], row["path"], row["barrier"], row["delivered"]) for row in rows] == [
        ("a", [], "exception", False),
        ("b", ["b"], "export-list", False),
        ("c", None, None, True),  # The message would wait, as b may not relay it.
    ]
    assert f"{name}/*" in rows[2]["why"] and "may not be exported to" in rows[2]["why"]
    assert "absent" in (await call(a, "GET", "routes/#P2P/QUE/absent"))["refusal"]
    for topic in "", "a" * 251, "%00":
        assert (await a.nodes[0].request("GET", f"/api/v1/routes/{topic}"))[0] == 400


async def test_the_mesh_shows_each_sites_route_and_each_links_state(chain):
    a, b, _ = chain
    await far_site_reaches(a, "c", hops=2, next_hop="b", oldest_waiting=None, problem=None)

    async def measured_link():
        (link,) = await links_of(a)
        return link["state"] == "up" and link["round_trip_ms"] and link

    link = await eventually(measured_link)
    assert (link["site"], link["node"], link["direction"]) == ("b", "b1", "out")
    assert link["counters"]["bytes_sent"] and link["counters"]["bytes_received"]
    callers = {(each["node"], each["direction"]) for each in await links_of(b)}
    assert callers == {(node, "in") for node in ("a1", "c1", "c2", "c3")}
