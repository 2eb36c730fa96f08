"""Site a uses queues of site c, two hops away, over every protocol."""

import asyncio

import pytest

import meshmq
from meshmq.topics import DEAD_MESSAGE_QUEUE
from meshmq_node.protocols.amqp.performatives import Accepted
from tests.support import amqp, metrics, mqtt, rest
from tests.support.admin import call, far_site_reaches, get_queue, put_queue, queue_reaches
from tests.support.command_line import run
from tests.support.load import Load, publish_all, take
from tests.support.meshes import connect, put_policy
from tests.support.receivers import messages_in
from tests.support.waiting import DEADLINE_S, eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def share(chain, name, **settings):
    """Make a queue at c, and return its name at a."""
    a, _, c = chain
    await put_queue(c, name, f"{name}/>", remote_sites=["a"], **settings)
    await call(a, "PUT", f"queues/{name}-here", {"home": "c", "home_queue": name})
    return f"{name}-here"


async def refusal(node, method, path, body=None):
    status, answer = await node.request(method, f"/api/v1/{path}", json=body)
    assert 400 <= status < 500, answer
    return answer["code"], answer["message"]


async def dead_letters(site, ids):
    async def arrived():
        found = [each for each in await messages_in(site, DEAD_MESSAGE_QUEUE) if each["id"] in ids]
        return len(found) == len(ids) and found

    return [each["dead_letter"] for each in await eventually(arrived)]


async def test_messages_go_to_the_home_by_name_and_come_back_in_order(chain, name):
    a, _, c = chain
    alias = await share(chain, name, max_redeliveries=1)
    async with connect(a) as client:
        ids = await publish_all(client, meshmq.queue_topic(alias), 3000)
        ids += await publish_all(client, meshmq.queue_topic(alias), 1, size=1_000_000)
        async with client.consume(alias, credit=500) as consumer:
            for at, expected in enumerate(ids):
                message = await consumer.receive(DEADLINE_S)
                assert (message.id, message.topic) == (expected, meshmq.queue_topic(name))
                if at == 0:
                    (shown,) = (await get_queue(c, name))["consumers"]
                    assert (shown["site"], shown["epoch"]) == ("a", consumer.epoch)
                    assert (await get_queue(a, alias))["home_status"]["active_sites"] == ["a"]
                    samples = await metrics.scrape(a.nodes[0])
                    labels = {"home": "c", "state": "active"}
                    assert metrics.value(samples, "remote_consumers", **labels) == 1
                await message.ack()
            failing, rejected = await publish_all(client, meshmq.queue_topic(alias), 2)
            first, second = await take(consumer, 2)
            await second.reject()
            await first.nack()
            again = await consumer.receive(DEADLINE_S)
            assert (again.id, again.redelivered) == (failing, True)
            await again.nack()
            letters = await dead_letters(c, [failing, rejected])
    assert [each["reason"] for each in letters] == ["rejected", "max-redeliveries"]
    await queue_reaches(c, name, depth=0, consumers=[])
    places = (await call(a, "GET", f"messages/{ids[0]}"))["places"]
    assert {(each["site"], each["queue"], each["state"]) for each in places} == {
        ("a", "#OUTBOX/c", "acknowledged"),
        ("c", name, "acknowledged"),
    }
    (row,) = (await call(a, "GET", f"routes/%23P2P/QUE/{alias}"))["queues"]
    assert (row["site"], row["queue"], row["path"], row["delivered"]) == (
        "c",
        name,
        ["b", "c"],
        True,
    )


async def test_keys_and_selectors_hold_between_consumers_at_two_sites(chain, name):
    a, _, c = chain
    alias = await share(chain, name, access="non-exclusive", order_by_key=True)
    async with (
        connect(a) as far,
        connect(c) as near,
        far.consume(alias, selector="n < 2") as remote,
        near.consume(name, selector="n >= 2") as local,
    ):
        for number, key in enumerate("xyxz"):
            await near.publish(f"{name}/new", key, key=key, properties={"n": number})
        x, y = await take(remote, 2)
        assert (x.body, y.body, (await local.receive(DEADLINE_S)).body) == (b"x", b"y", b"z")
        await queue_reaches(c, name, in_flight=3)
        await x.ack()
        assert (await local.receive(DEADLINE_S)).properties["n"] == 2


async def test_amqp_credit_drains_and_is_taken_back(chain, name):
    a, _, c = chain
    alias, numbers = await share(chain, name), [b"%d" % each for each in range(10)]
    async with amqp.opened(a.nodes[0], window=1) as client:
        await client.store(alias, *numbers)
        await queue_reaches(c, name, depth=10)
        receiver = await client.receiver(alias, credit=10)
        taken = await client.take(1)
        await queue_reaches(c, name, in_flight=10)
        client.window = 0
        client.credit(receiver, 0)
        client.window = 100
        taken += await client.drain(receiver)
        assert amqp.bodies(taken) == numbers
        client.settle(taken, Accepted())
        await queue_reaches(c, name, depth=0)
        assert await client.drain(receiver) == []


async def test_mqtt_consumes_and_publishes(chain, name):
    a, _, c = chain
    alias = await share(chain, name)
    async with mqtt.connected(a.nodes[0]) as client:
        assert (await client.subscribe(f"$queue/{alias}")).codes == b"\1"
        await client.publish(f"$queue/{alias}", b"hello")
        message = await client.receive()
        assert (message.topic, message.payload) == (f"$queue/{alias}", b"hello")
        await queue_reaches(c, name, depth=0)


async def test_any_node_takes_the_receipt_of_a_pull(chain, name):
    a, b, c = chain
    await put_queue(a, name, name, remote_sites=["c"])
    await call(c, "PUT", f"queues/{name}", {"home": "a"})
    assert (await rest.post(c.nodes[0], f"/PULL/{name}?wait=0")).status == 204
    async with connect(a) as client:
        await publish_all(client, name, 40, size=20_000)
    for number, node in enumerate(c.nodes):
        answer = await rest.post(c.nodes[0], f"/PULL/{name}?wait=0")
        assert int(answer.body) == number
        for other in a, b:
            assert (await rest.post(other.nodes[0], f"/ACK/{answer.receipt}")).status == 409
        assert await rest.settle(node, answer.receipt) == 1
        assert (await rest.post(node, f"/ACK/{answer.receipt}")).error == (409, "stale-receipt")
    async with rest.events(c.nodes[1], f"QUEUE/{name}") as stream:
        _, event = await stream.next()
        assert await rest.settle(c.nodes[0], event["receipt"]) == 1
    await queue_reaches(a, name, consumers=[])
    batch = (await rest.post(c.nodes[1], f"/PULL/{name}?max=100")).json
    assert await rest.settle(c.nodes[2], batch["receipt"]) == len(batch["messages"]) == 36
    await queue_reaches(a, name, depth=0, consumers=[])


async def test_a_cut_link_deactivates_the_remote_consumer_first_and_loses_nothing(chain, name):
    a, b, c = chain
    alias, changes = await share(chain, name, ack_timeout_ms=2000), []
    async with (
        connect(a) as far,
        connect(c) as near,
        far.consume(alias, on_activity=lambda now: changes.append(("far", now))) as remote,
        near.consume(name, on_activity=lambda now: changes.append(("near", now))) as local,
    ):
        epoch = await remote.wait_active(DEADLINE_S)
        held = await near.publish(f"{name}/new")
        message = await remote.receive(DEADLINE_S)
        a.cut_link(b)
        waiting = await far.publish(meshmq.queue_topic(alias))
        with pytest.raises((meshmq.OutcomeUnknown, meshmq.StaleEpoch)):
            await message.ack(confirm=True)
        assert await local.wait_active(DEADLINE_S) > epoch
        await eventually(lambda: len(changes) == 3)
        assert changes == [("far", True), ("far", False), ("near", True)]
        assert (await get_queue(a, alias))["home_problem"]["code"] == "site-unreachable"
        await call(a, "PUT", f"queues/{alias}", {"home": "c", "home_queue": name})
        await (again := await local.receive(DEADLINE_S)).ack(confirm=True)
        assert (again.id, again.redelivered) == (held.id, True)
        await local.close()
        a.heal_link(b)
        assert (await remote.receive(DEADLINE_S)).id == waiting.id


@pytest.mark.parametrize(
    "policy",
    [{"export_to": {"a": ["!*/private"]}}, {"export": ["!*/private"], "export_to": {"a": None}}],
    ids=["barred from the site", "barred from the relay"],
)
async def test_what_may_not_leave_the_home_waits_there_for_another_consumer(chain, name, policy):
    a, _, c = chain
    alias = await share(chain, name)
    async with connect(a) as far, connect(c) as near, far.consume(alias) as remote:
        epoch = await remote.wait_active(DEADLINE_S)
        await put_policy(c, **policy)
        await eventually(lambda: remote.epoch > epoch)
        topics = "private", "public", "private", "public"
        ids = [(await near.publish(f"{name}/{each}")).id for each in topics]
        for expected in ids[1::2]:
            await (message := await remote.receive(DEADLINE_S)).ack(confirm=True)
            assert message.id == expected
        await queue_reaches(c, name, depth=2, in_flight=0)
        await put_policy(c)
        assert [each.id for each in await take(remote, 2)] == ids[::2]


async def test_a_message_that_cannot_enter_its_queue_becomes_a_dead_letter(chain, name):
    a, b, c = chain
    alias = await share(chain, name)
    topic = meshmq.queue_topic(alias)
    async with connect(a) as client:
        async with client.consume(alias) as consumer:
            await call(c, "PATCH", f"queues/{name}", {"remote_sites": []})
            with pytest.raises(meshmq.Refused, match="does not list site 'a'"):
                await consumer.receive(DEADLINE_S)
        (letter,) = await dead_letters(c, [(await client.publish(topic)).id])
        assert letter["reason"] == "unwanted"

        await call(c, "PATCH", f"queues/{name}", {"remote_sites": ["a"]})
        await queue_reaches(a, "#OUTBOX/c", depth=0)  # Or the first would be withheld too.
        a.cut_link(b)
        kept = await client.publish(topic)
        await call(a, "PUT", "mesh/policy", {"export": ["public/>"]})
        with pytest.raises(meshmq.Refused, match="export list"):
            await client.publish(topic)
    (letter,) = await dead_letters(a, [kept.id])
    assert (letter["reason"], letter["queue"]) == ("not-exported", alias)
    await call(a, "PUT", "mesh/policy?confirm=true", {})
    await call(a, "POST", "queues/%23DEAD_MSG_QUEUE/send-back", {"origin": alias})
    a.heal_link(b)
    await queue_reaches(c, name, depth=1)
    await far_site_reaches(a, "c", outbox_depth=0)


async def test_a_consumer_goes_on_in_order_when_the_home_loses_its_leader(chain, name):
    a, _, c = chain
    alias = await share(chain, name)
    load = Load(meshmq.queue_topic(alias), alias)
    async with load.consuming(a.url), load.publishing(a.url):
        await load.delivers_more()
        await (await c.leader()).kill()
        await load.delivers_more()
    await load.check(a.url)


async def test_a_backlog_can_be_moved_to_a_remote_queue(chain, name):
    a, _, c = chain
    alias = await share(chain, name)
    await put_queue(a, f"{name}-old", f"{name}-old")
    async with connect(a) as client:
        ids = await publish_all(client, f"{name}-old", 300)
        await client.queue(f"{name}-old").move_message(ids[0], to=alias)
        await client.queue(f"{name}-old").move_all(to=alias)
        async with client.consume(alias) as consumer:
            moved = await take(consumer, 300)
    assert [(each.id, each.topic) for each in moved] == [(each, f"{name}-old") for each in ids]
    await queue_reaches(c, name, depth=300)


async def test_a_backlog_is_not_moved_to_a_home_that_would_drop_some(chain, name):
    a = chain[0]
    alias = await share(chain, name, overflow="drop-oldest", max_messages=2)
    await put_queue(a, name)
    async with connect(a) as client:
        await publish_all(client, meshmq.queue_topic(name), 5)
    _, message = await refusal(a.nodes[0], "POST", f"queues/{name}/move", {"to": alias})
    assert "drops its oldest" in message
    await queue_reaches(a, name, depth=5)


async def test_deleting_the_name_ends_its_consumers_and_leaves_the_home_alone(chain, name):
    a, _, c = chain
    alias = await share(chain, name)
    async with connect(a) as client, client.consume(alias) as consumer:
        await client.publish(meshmq.queue_topic(alias))
        await consumer.receive(DEADLINE_S)
        await call(a, "DELETE", f"queues/{alias}")
        with pytest.raises(meshmq.NotFound):
            await consumer.receive(DEADLINE_S)
    await queue_reaches(c, name, depth=1, consumers=[])


async def test_bad_input_names_its_cause_and_changes_nothing(chain, name):
    a, b, _ = chain
    alias, (node,) = await share(chain, name), a.nodes
    home = {"home": "c", "home_queue": name}
    for where, body, code, cause in [
        (a, {"home": "mars"}, "site-not-found", "'mars'"),
        (a, {"home": "a"}, "invalid-setting", "another site"),
        (a, {"home": "c"}, "queue-not-found", "home site has no queue"),
        (b, home, "site-not-listed", "does not list site 'b'"),
        (b, {"home": "a", "home_queue": alias}, "invalid-setting", "chains"),
        (a, home | {"remote_sites": ["b"]}, "invalid-setting", "chains"),
        (
            a,
            home | {"subscriptions": ["x"], "ttl_ms": 5},
            "invalid-setting",
            "subscriptions or ttl",
        ),
        (a, {"home_queue": name}, "invalid-setting", "needs a home"),
        (a, {"remote_sites": ["a"]}, "invalid-setting", "this site"),
        (a, {"remote_sites": ["no good"]}, "invalid-site-name", "'no good'"),
        (a, {"dead_letter_queue": alias}, "invalid-setting", "remote queue"),
    ]:
        found, message = await refusal(where.nodes[0], "PUT", f"queues/{name}-bad", body)
        assert (found, cause in message) == (code, True), message
        assert (await refusal(where.nodes[0], "GET", f"queues/{name}-bad"))[0] == "queue-not-found"
    for method in "GET", "DELETE":
        code, _ = await refusal(node, method, f"queues/{alias}/messages")
        assert code == "unsupported-by-remote-queue"
    file = {"queues": {f"{name}-good": home, f"{name}-bad": {"home": "mars"}}}
    assert (await refusal(node, "POST", "definitions", file))[0] == "site-not-found"
    assert (await refusal(node, "GET", f"queues/{name}-good"))[0] == "queue-not-found"


async def test_the_command_line_makes_and_shows_both_ends(chain, name):
    a, _, c = (("--url", site.nodes[0].http_url) for site in chain)
    await run("queue", "create", name, "--remote-site", "a", "--remote-site", "b", *c)
    await run("queue", "create", name, "--home", "c", *a)
    here, there = await asyncio.gather(
        run("queue", "show", name, *a), run("queue", "show", name, *c)
    )
    assert "depth at home" in here.text and "max bytes" not in here.text
    assert "a, b" in there.text
