"""Publishing over HTTP: headers, request and reply, and Idempotency-Key."""

import asyncio

import pytest

from tests.support.admin import call, depth, put_queue, queue_reaches
from tests.support.load import drain, take
from tests.support.meshes import connect, forecast_reaches, subscribed
from tests.support.raw import dialled
from tests.support.rest import post, publish, pull, settle

pytestmark = pytest.mark.asyncio(loop_scope="module")

WAIT = {"Solace-Reply-Wait-Time-In-ms": "FOREVER"}
HEADERS = {
    "Content-Type": "application/x; a=%41",
    "Content-Encoding": "gzip",
    "Solace-Message-ID": "ID:%C3%A9",
    "Solace-Correlation-ID": "a%0Ab",
    "Solace-Timestamp": "1700000000000",
    "Solace-Priority": "7",
    "Solace-Reply-To-Destination": "/QUEUE/answers%20here",
    "MeshMQ-Key": "k",
}


@pytest.mark.parametrize("case", [str, str.lower, str.upper])
async def test_headers_in_any_letter_case_reach_native_and_http_consumers(node, name, case):
    await put_queue(node, name, name)
    await put_queue(node, f"{name}-pulled", name)
    sent = HEADERS | {"Solace-DMQ-Eligible": "TRUE", "Solace-Client-Name": "till-7"}
    lines = [(case(header), value) for header, value in sent.items()]
    lines += [(case("Solace-User-Property-") + "Count", f"{n}; type=int32") for n in (1, 2)]
    message_id = await publish(node, f"/topic/{name}", b"\xff\0", lines)
    (stored,) = (await call(node, "GET", f"queues/{name}/messages"))["messages"]
    assert (stored["application_id"], stored["created_at"]) == ("ID:é", "2023-11-14T22:13:20.000Z")
    (message,) = await drain(node.url, name)
    assert (message.id, message.body, message.client_id) == (message_id, b"\xff\0", "till-7")
    assert message.property_list == [("Count", 1), ("Count", 2)]
    assert (message.key, message.correlation_id) == ("k", "a\nb")
    assert (message.reply_to, message.priority) == ("#P2P/QUE/answers here", 7)
    assert (message.application_id, message.content_encoding) == ("ID:é", "gzip")
    assert message.created_at.isoformat() == "2023-11-14T22:13:20+00:00"
    answer = await pull(node, f"{name}-pulled")
    assert {header: answer.headers[header] for header in HEADERS} == HEADERS
    assert answer.headers.getall("Solace-User-Property-Count") == ["1; type=int64", "2; type=int64"]
    assert answer.headers["MeshMQ-Destination"] == f"/TOPIC/{name}"
    assert (answer.headers["MeshMQ-ID"], answer.body) == (message_id, b"\xff\0")


async def test_priority_delay_and_time_to_live_take_effect(node, name):
    await put_queue(node, f"{name}-dead")
    await put_queue(node, name, dead_letter_queue=f"{name}-dead")
    for body, headers in [
        (b"usual", {"Solace-Time-To-Live-In-ms": "0"}),
        (b"expired", {"Solace-Time-To-Live-In-ms": "1"}),
        (b"delayed", {"MeshMQ-Delay-In-ms": "3600000"}),
        (b"dated", {"MeshMQ-Deliver-At": "2999-01-01T00:00:00+01:00"}),
        (b"urgent", {"Solace-Priority": "9", "Solace-Time-To-Live-In-ms": "3600000"}),
    ]:
        await publish(node, f"/QUEUE/{name}", body, headers)
    await queue_reaches(node, name, depth=4, scheduled=2)
    first = await pull(node, name)
    assert first.body == b"urgent"
    assert 3_000_000 < int(first.headers["Solace-Time-To-Live-In-ms"]) <= 3_600_000
    await settle(node, first.receipt)
    assert [message.body for message in await drain(node.url, name)] == [b"usual"]
    dead = await pull(node, f"{name}-dead")
    assert (dead.body, dead.headers["MeshMQ-Dead-Letter-Reason"]) == (b"expired", "expired")


async def test_jmsxgroupid_is_the_key(node, name):
    await put_queue(node, name, last_value="per-key")
    for body, key in [(b"1", "a"), (b"2", "b"), (b"3", "a")]:
        await publish(node, f"/QUEUE/{name}", body, {"solace-user-property-jmsxgroupid": key})
    assert [each.body for each in await drain(node.url, name)] == [b"2", b"3"]


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("Solace-Time-To-Live: 5", "Did you mean Solace-Time-To-Live-In-ms"),
        ("Solace-Time-To-Live-In-ms: -1", "whole number"),
        ("Solace-Timestamp: " + "9" * 5000, "whole number"),
        ("Solace-Priority: 10", "from 0 to 9"),
        ("Solace-Priority: 1|Solace-Priority: 2", "twice"),
        ("Solace-Delivery-Mode: express", "persistent or direct"),
        ("Solace-DMQ-Eligible: perhaps", "true or false"),
        ("Solace-Correlation-ID: %C0%A0", "not UTF-8"),
        ("Solace-Client-Name: a%0Ab", "printable"),
        ("Solace-User-Property-a: 128; type=int8", "not of type int8"),
        ("Solace-User-Property-a: 1; type=long", "unknown type"),
        ("Solace-Reply-To-Destination: answers", "/TOPIC/<topic>"),
        ("Solace-Reply-To-Destination: /QUEUE/a*", "may hold no"),
        ("Solace-Reply-Wait-Time-In-ms: 0", "Leave it out"),
        ("Solace-Reply-Wait-Time-In-ms: 5|Solace-Reply-To-Destination: /TOPIC/a", "cannot go"),
        ("Solace-Reply-Wait-Time-In-ms: 5|Idempotency-Key: 1", "cannot go"),
        ("Idempotency-Key: 1|Solace-Delivery-Mode: direct", "Make it persistent"),
        ("Idempotency-Key: " + "k" * 256, "1 to 255"),
        ("MeshMQ-Deliver-At: 2999-01-01", "time zone"),
    ],
    ids=lambda value: value[:40],
)
async def test_a_header_that_cannot_be_honoured_is_refused_by_name(node, name, lines, words):
    await put_queue(node, name)
    headers = [tuple(line.split(": ")) for line in lines.split("|")]
    answer = await post(node, f"/QUEUE/{name}", b"", headers)
    assert answer.status == 400 and headers[0][0] in answer.json["message"]
    assert words in f"{answer.json['message']} {answer.json['remedy']}"
    assert await depth(node, name) == 0


async def test_properties_over_the_limit_are_refused(node):
    headers = {f"Solace-User-Property-{n}": "x" * 8000 for n in range(9)}
    assert (await post(node, "/TOPIC/a", b"", headers)).error == (400, "invalid-header")


@pytest.mark.parametrize("mode", ["direct", "persistent"])
async def test_requests_get_their_own_replies_from_another_site(node, us, name, mode):
    async with subscribed(us, name) as requests:
        await forecast_reaches(node, name, ("us", None))
        headers = WAIT | {"Solace-Delivery-Mode": mode}
        asking = asyncio.gather(
            *(post(node, f"/TOPIC/{name}", b"%d" % n, headers) for n in range(5))
        )
        for request in reversed(await take(requests, 5)):
            assert request.correlation_id
            await request.reply(request.body + b"!", properties={"é": 1}, content_type="text/html")
            await request.reply(b"a second reply")
        answers = await asking
    assert [answer.body for answer in answers] == [b"%d!" % n for n in range(5)]
    assert answers[0].headers["Solace-User-Property-%C3%A9"] == "1; type=int64"
    assert answers[0].headers["Content-Security-Policy"] == "sandbox"


async def test_a_request_is_pulled_and_answered_over_http(eu, name):
    await put_queue(eu, name)
    asking = asyncio.create_task(post(eu.nodes[0], f"/QUEUE/{name}", b"?", WAIT))
    request = await pull(eu.nodes[1], name)
    await publish(eu.nodes[2], request.headers["Solace-Reply-To-Destination"], b"!")
    assert (await asking).body == b"!"


async def test_a_request_with_no_reply_or_no_queue_says_which(node, name):
    assert (await post(node, f"/QUEUE/{name}", b"", WAIT)).error == (404, "queue-not-found")
    assert (await post(node, "/TOPIC/a?tenant=absent", b"", WAIT)).error == (
        404,
        "tenant-not-found",
    )
    await put_queue(node, name)
    answer = await post(node, f"/QUEUE/{name}", b"", {"Solace-Reply-Wait-Time-In-ms": "20"})
    assert (answer.error, await depth(node, name)) == ((504, "no-reply"), 1)


@pytest.mark.parametrize("size", [10, 600_000])
async def test_a_key_sent_to_every_node_at_once_stores_and_fans_out_one_message(eu, name, size):
    await put_queue(eu, name, name)
    request = f"/TOPIC/{name}", bytes(size), {"Idempotency-Key": name}
    async with connect(eu.nodes[0]) as client, client.subscribe(name) as stream:
        answers = await asyncio.gather(*(post(node, *request) for node in eu.nodes * 2))
        ends = {await publish(node, f"/TOPIC/{name}") for node in eu.nodes}
        heard = [message.id for message in await take(stream, 4)]
    (stored, *_) = messages = await drain(eu.url, name)
    assert [each.json for each in answers] == [{"id": stored.id, "queues": 1, "sites": 0}] * 6
    assert sorted(heard) == sorted(each.id for each in messages) == sorted({stored.id, *ends})
    assert stored.body == bytes(size)


async def test_a_key_belongs_to_one_message_of_one_tenant(node, name):
    await call(node, "PUT", f"tenants/{name}", {})
    await put_queue(node, name, name)
    key = {"Idempotency-Key": name}
    first = await publish(node, f"/TOPIC/{name}", b"a", key)
    quoted = {"idempotency-key": f'"{name}"', "Solace-Timestamp": "5"}
    assert await publish(node, f"/TOPIC/{name}", b"a", quoted) == first
    for path, body in [(f"/TOPIC/{name}", b"b"), (f"/QUEUE/{name}", b"a")]:
        answer = await post(node, path, body, key)
        assert answer.error == (422, "idempotency-key-reused") and first in answer.json["message"]
    assert await publish(node, f"/TOPIC/{name}?tenant={name}", b"b", key) != first
    assert await depth(node, name) == 1


async def test_a_refusal_does_not_use_up_a_key_and_a_repeat_needs_no_room(node, name):
    await put_queue(node, name, name, max_messages=1)
    await put_queue(node, f"{name}-roomy", name)
    await publish(node, f"/QUEUE/{name}")
    request = f"/TOPIC/{name}", b"x", {"Idempotency-Key": name}
    assert (await post(node, *request)).error == (503, "queue-full")
    await settle(node, (await pull(node, name)).receipt)
    assert await publish(node, *request) == await publish(node, *request)
    assert (await depth(node, name), await depth(node, f"{name}-roomy")) == (1, 1)


async def test_a_chunked_body_is_the_same_message_as_a_whole_one(node, name):
    await put_queue(node, name)
    head = f"POST /QUEUE/{name} HTTP/1.1\r\nHost: localhost\r\nIdempotency-Key: {name}\r\n"
    chunks = "Transfer-Encoding: chunked\r\n\r\n2;x=y\r\nhe\r\n3\r\nllo\r\n0\r\nTrailer: 1\r\n\r\n"
    async with dialled(node, node.http_port, (head + chunks).encode()) as raw:
        _, answer = await raw.response()
    assert (
        await publish(node, f"/QUEUE/{name}", b"hello", {"Idempotency-Key": name}) == answer["id"]
    )
    assert [message.body for message in await drain(node.url, name)] == [b"hello"]
