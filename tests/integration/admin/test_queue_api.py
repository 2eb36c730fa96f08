"""The kinds of endpoint, and the routes that look inside them, on a site of three nodes."""

import contextlib

import pytest
import pytest_asyncio

import meshmq
from tests.support.admin import call, depth, get_queue, put_queue, queue_reaches
from tests.support.browsing import acknowledged, browse, ids_in, queue_subpath
from tests.support.command_line import run
from tests.support.load import publish_all, take
from tests.support.meshes import connect

pytestmark = pytest.mark.asyncio(loop_scope="module")

DEAD = "#DEAD_MSG_QUEUE"
PAST = "2020-03-01 00:00Z"
NO_SUCH_ID = "0123456789abcdef-1-0"


@pytest_asyncio.fixture(loop_scope="module")
async def clients(eu):
    """One on each node."""
    async with contextlib.AsyncExitStack() as stack:
        yield [await stack.enter_async_context(connect(node)) for node in eu.nodes]


async def test_the_next_consumer_of_an_exclusive_queue_starts_when_the_first_goes(
    eu, clients, name
):
    await put_queue(eu, name, name)
    async with clients[0].consume(name) as first, clients[1].consume(name) as second:
        ids = await publish_all(clients[2], name, 10)
        assert [each.id for each in await acknowledged(first, 6)] == ids[:6]
        shown = (await get_queue(eu, name))["consumers"]
        assert [(each["active"], each["in_flight"]) for each in shown] == [(True, 4), (False, 0)]
        await first.close()
        assert [each.id for each in await acknowledged(second, 4)] == ids[6:]


async def test_consumers_take_turns_and_a_nacked_message_may_go_to_another(eu, clients, name):
    await put_queue(eu, name, name, access="non-exclusive")
    async with clients[0].consume(name) as first, clients[1].consume(name) as second:
        ids = [(await clients[2].publish(name)).id for _ in range(4)]
        odd, even = await take(first, 2), await take(second, 2)
        assert [[each.id for each in half] for half in (odd, even)] == [ids[::2], ids[1::2]]
        await even[0].nack()
        (again,) = await take(first, 1)
        assert (again.id, again.redelivered, await depth(eu, name)) == (ids[1], True, 4)


async def test_a_temporary_queue_ends_with_its_client(eu, clients, name):
    async with connect(eu) as owner:
        consumer = await owner.consume_temporary(name).__aenter__()
        by_topic = await clients[1].publish(name)
        by_name = await clients[2].publish(meshmq.queue_topic(consumer.queue))
        assert [each.id for each in await take(consumer, 2)] == [by_topic.id, by_name.id]
        assert (await get_queue(eu, consumer.queue))["kind"] == "temporary"
    assert (await eu.nodes[1].request("GET", f"/api/v1/{queue_subpath(consumer.queue)}"))[0] == 404
    assert (await clients[1].publish(name)).queues == 0


async def test_a_topic_endpoint_is_durable_and_is_neither_named_nor_browsed(eu, clients, name):
    node, path = eu.nodes[0], f"topic-endpoints/{name}"
    await call(eu, "PUT", path, {"subscription": f"{name}/>"})
    ids = await publish_all(clients[0], f"{name}/a", 2)
    for method, target in (
        ("POST", f"/QUEUE/%23ENDPOINT/{name}"),
        ("GET", f"/api/v1/{path}/messages"),
        ("GET", f"/api/v1/{queue_subpath(f'#ENDPOINT/{name}')}/messages"),
    ):
        status, answer = await node.request(method, target)
        assert 400 <= status < 500 and "code" in answer
    async with clients[1].consume_endpoint(name) as consumer:
        assert [each.id for each in await acknowledged(consumer, 2)] == ids
    listed = (await call(eu, "GET", "topic-endpoints"))["topic_endpoints"]
    assert [(each["subscription"], each["depth"]) for each in listed if each["name"] == name] == [
        (f"{name}/>", 0)
    ]


async def test_browsing_shows_each_message_and_consumes_nothing(eu, clients, name):
    await put_queue(eu, name, name)
    properties = {"n": 1, "raw": b"\x00"}
    first = await clients[0].publish(name, "São".encode(), properties=properties, priority=7)
    second = await clients[0].publish(name, b"\xff\xfe", key="k", delay_ms=3_600_000)
    text, binary = await browse(eu.nodes[2], queue_subpath(name), limit=1)
    assert (text["id"], text["topic"], text["body"], text["priority"]) == (first.id, name, "São", 7)
    assert text["properties"] == {"n": 1, "raw": {"base64": "AA=="}}
    assert (binary["body"], binary["body_encoding"], binary["key"]) == ("//4=", "base64", "k")
    assert await ids_in(eu, queue_subpath(name), state="scheduled") == [second.id]
    assert await ids_in(eu, queue_subpath(name), selector="n = 1") == [first.id]
    async with clients[1].consume(name) as consumer:
        assert not (await take(consumer, 1))[0].redelivered


async def test_the_brokers_own_queues_are_listed_and_shown(eu, us, clients, name):
    await put_queue(us, name, name)
    await clients[0].publish(name)
    kinds = {each["name"]: each["kind"] for each in (await call(eu, "GET", "queues"))["queues"]}
    assert (kinds[DEAD], kinds["#OUTBOX/us"]) == ("dead-letter", "outbox")
    assert (
        "outbox" in (await run("queue", "show", "#OUTBOX/us", "--url", eu.nodes[0].http_url)).text
    )


async def test_a_dead_letter_keeps_its_reason_and_origin_and_goes_back(eu, clients, name):
    await put_queue(eu, name, name, max_redeliveries=0)
    rejected, failed = await publish_all(clients[0], name, 2)
    async with clients[1].consume(name) as consumer:
        one, two = await take(consumer, 2)
        await one.reject()
        await two.nack(confirm=True)
    expired = (await clients[0].publish(name, ttl_ms=1)).id
    await queue_reaches(eu, name, depth=0)
    dead = [each for each in await browse(eu, queue_subpath(DEAD)) if each["topic"] == name]
    assert [(each["id"], each["dead_letter"]["reason"]) for each in dead] == [
        (rejected, "rejected"),
        (failed, "max-redeliveries"),
        (expired, "expired"),
    ]
    assert (await call(eu, "POST", queue_subpath(DEAD, "/send-back"), {"origin": name}))[
        "sent_back"
    ] == 3
    assert await ids_in(eu, queue_subpath(name)) == [rejected, failed, expired]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def held(_shared_mesh):
    """The id of the one message in the queue `q`, the endpoint `e` and the replay log."""
    site = _shared_mesh.sites[0]
    await call(site, "PUT", "replay-log", {"subscriptions": ["held"]})
    await call(site, "PUT", "topic-endpoints/e", {"subscription": "held"})
    await put_queue(site, "q", "held")
    await put_queue(site, "paused", publishing_paused=True)
    return (await site.nodes[0].request("POST", "/TOPIC/held", data=b"x"))[1]["id"]


BAD_REQUESTS = [
    ("PATCH", "queues/q", {"overflow": "explode"}, 400, "overflow"),
    ("PATCH", "queues/q", {"ttl_ms": "soon"}, 400, "ttl_ms"),
    ("PATCH", "queues/q", {"ttl_ms": -1}, 400, "ttl_ms"),
    ("PATCH", "queues/q", {"ack_timeout_ms": 2**70}, 400, "ack_timeout_ms"),
    ("PATCH", "queues/q", {"max_bytes": "lots"}, 400, "max_bytes"),
    ("PATCH", "queues/q", {"max_redeliveries": 1.5}, 400, "max_redeliveries"),
    ("PATCH", "queues/q", {"selector": "a = = 1"}, 400, "position 5"),
    ("PATCH", "queues/q", {"selector": "(" * 40 + "a" + ")" * 40}, 400, "32"),
    ("PATCH", "queues/q", {"selector": "a" * 2001}, 400, "2,000"),
    ("PATCH", "queues/q", {"dead_letter_queue": "absent"}, 400, "absent"),
    ("PATCH", "queues/q", {"dead_letter_queue": "q"}, 400, "its own"),
    ("PATCH", "queues/q", {"order_by_key": True}, 409, "holds messages"),
    ("PUT", "queues/%23OUTBOX%2Fus", {}, 403, "#OUTBOX/us"),
    ("PUT", "queues/%23P2P%2FQTMP%2Fmine", {}, 403, "#P2P/QTMP/mine"),
    ("DELETE", "queues/%23DEAD_MSG_QUEUE", None, 403, DEAD),
    ("DELETE", "queues/%23OUTBOX%2Fus/messages", None, 403, "#OUTBOX/us"),
    ("GET", "queues/absent/messages", None, 404, "absent"),
    ("GET", "queues/q/messages?limit=0", None, 400, "limit"),
    ("GET", "queues/q/messages?limit=1001", None, 400, "limit"),
    ("GET", "queues/q/messages?limit=ten", None, 400, "limit"),
    ("GET", "queues/q/messages?cursor=nonsense", None, 400, "cursor"),
    ("GET", "queues/q/messages?state=asleep", None, 400, "state"),
    ("GET", "queues/q/messages?body_bytes=-1", None, 400, "body_bytes"),
    ("GET", "queues/q/messages?selector=a%20LIKE", None, 400, "selector"),
    ("GET", f"queues/q/messages/{NO_SUCH_ID}", None, 404, NO_SUCH_ID),
    ("DELETE", f"queues/q/messages/{NO_SUCH_ID}", None, 404, NO_SUCH_ID),
    ("DELETE", "queues/q/messages/nonsense", None, 400, "nonsense"),
    ("DELETE", "queues/q/messages/", None, 404, ""),
    ("DELETE", "queues/q/messages?selector=false", None, 400, "selector"),
    ("DELETE", "queues/absent/messages", None, 404, "absent"),
    ("POST", "queues/q/messages/ID/move", {}, 400, "to"),
    ("POST", "queues/q/messages/ID/move", {"to": "absent"}, 404, "absent"),
    ("POST", "queues/q/messages/ID/move", {"to": "paused"}, 503, "stays where it was"),
    ("POST", "queues/q/messages/ID/move", {"to": "#OUTBOX/us"}, 403, "#OUTBOX/us"),
    ("POST", "queues/q/messages/ID/copy", {"to": 7}, 400, "to"),
    ("POST", "queues/q/messages/ID/copy", {"to": "#ENDPOINT/e"}, 400, "endpoint"),
    ("POST", "queues/q/messages/ID/send-back", {}, 400, "did not come from"),
    ("POST", "queues/q/send-back", {"orign": "q"}, 400, "orign"),
    ("POST", "queues/absent/replay", {}, 404, "absent"),
    ("POST", "queues/q/replay", [], 400, "object"),
    ("POST", "queues/q/replay", {"dryrun": True}, 400, "dryrun"),
    ("POST", "queues/q/replay?dry_run=true", {}, 400, "dry_run"),
    ("POST", "queues/q/replay", {"keep_existing": "yes"}, 400, "keep_existing"),
    ("POST", "queues/q/replay", {"from_time": "2026-03-01"}, 400, "zone"),
    ("POST", "queues/q/replay", {"from_time": "2026-02-30T00:00:00Z"}, 400, "from_time"),
    ("POST", "queues/q/replay", {"until_time": "tomorrow"}, 400, "until_time"),
    ("POST", "queues/q/replay", {"from_time": PAST, "after_id": NO_SUCH_ID}, 400, "not both"),
    ("POST", "queues/q/replay", {"after_id": "nonsense"}, 400, "nonsense"),
    ("POST", "queues/q/replay", {"after_id": ""}, 400, "''"),
    ("POST", "queues/%23DEAD_MSG_QUEUE/replay", {}, 403, DEAD),
    ("DELETE", "queues/q/replay", None, 409, "no replay"),
    ("PUT", "replay-log", {"max_bytes": 0}, 400, "max_bytes"),
    ("PUT", "replay-log", {"max_age_ms": "5"}, 400, "unit"),
    ("PUT", "replay-log", {"subscriptions": [""]}, 400, "empty"),
    ("PUT", "replay-log", {"size": "1GB"}, 400, "size"),
    ("PUT", "replay-log?tenant=absent", {}, 404, "absent"),
    ("GET", "replay-log/messages?limit=-1", None, 400, "limit"),
    ("POST", "replay-log/trim", {}, 400, "before_time"),
    ("POST", "replay-log/trim", {"before_time": "2999-01-01 00:00"}, 400, "zone"),
    ("PUT", "topic-endpoints/e", {}, 400, "subscription"),
    ("PUT", "topic-endpoints/e", {"subscriptions": ["a", "b"]}, 400, "subscription"),
    ("PATCH", "topic-endpoints/e", {"subscription": ["a"]}, 400, "subscription"),
    ("PATCH", "topic-endpoints/absent", {"ttl_ms": 5}, 404, "absent"),
    ("POST", "topic-endpoints/e/replay", {"after_id": NO_SUCH_ID}, 404, NO_SUCH_ID),
]


@pytest.mark.parametrize(("method", "path", "document", "status", "word"), BAD_REQUESTS)
async def test_a_bad_request_names_its_fault_and_changes_nothing(
    eu, held, method, path, document, status, word
):
    async def state() -> list[object]:
        documents = [await call(eu, "GET", each) for each in ("queues/q", "topic-endpoints/e")]
        steady = [each | {"oldest_age_ms": 0, "rates": 0} for each in documents]
        return [*steady, await call(eu, "GET", "replay-log")]

    before = await state()
    target = f"/api/v1/{path.replace('/ID/', f'/{held}/')}"
    found, answer = await eu.nodes[1].request(method, target, json=document)
    assert found == status and word in f"{answer['message']} {answer['remedy']}", answer
    assert await state() == before and all(each["depth"] == 1 for each in before)
