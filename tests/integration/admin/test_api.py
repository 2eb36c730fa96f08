"""The HTTP routes, and what they say to bad requests."""

import gzip
import json

import pytest

import meshmq
from tests.support.admin import call, depth, get_queue, put_queue, queue_reaches
from tests.support.load import drain, take
from tests.support.raw import PREAMBLE, dialled

pytestmark = pytest.mark.asyncio(loop_scope="module")

LIMIT = 10_000_000


def post(path: str, *headers: str) -> bytes:
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", *headers, "", ""]
    return "\r\n".join(lines).encode("latin-1")


async def test_health_site_and_mesh(eu):
    for node in eu.nodes:
        assert await node.request("GET", "/healthz") == (200, {"status": "alive"})
        await node.ready()
        site = await call(node, "GET", "site")
        assert (site["name"], site["node"]) == ("eu", node.name)
        assert sorted(each["name"] for each in site["nodes"]) == ["eu1", "eu2", "eu3"]
        (far,) = (await call(node, "GET", "mesh"))["sites"]
        assert (far["name"], far["reachable"], far["outbox_depth"]) == ("us", True, 0)


async def test_a_queue_is_made_changed_listed_and_deleted(node, name):
    made = await put_queue(node, name, "a", "b", access="non-exclusive", max_messages=5)
    assert (made["depth"], made["consumers"], made["replay_state"]) == (0, [], "none")
    changes = {"add_subscriptions": [name], "remove_subscriptions": ["a"]}
    changed = await call(node, "PATCH", f"queues/{name}", changes)
    assert (changed["subscriptions"], changed["max_messages"]) == (["b", name], 5)
    assert await call(node, "PUT", f"queues/{name}", changed) == changed
    assert (await node.request("POST", f"/TOPIC/{name}"))[0] == 200
    reset = await put_queue(node, name)
    assert (reset["access"], reset["max_messages"], reset["depth"]) == ("exclusive", None, 1)
    listed = [queue["name"] for queue in (await call(node, "GET", "queues"))["queues"]]
    assert {"#DEAD_MSG_QUEUE", name} <= set(listed)
    assert (await call(node, "DELETE", f"queues/{name}"))["deleted_messages"] == 1
    assert (await node.request("GET", f"/api/v1/queues/{name}"))[0] == 404


async def test_a_body_is_stored_untouched_whatever_its_headers_say(node, name):
    await put_queue(node, name, name)
    body = gzip.compress(b"{not json")
    headers = {"Content-Type": "application/json", "Content-Encoding": "gzip"}
    answers = [
        await node.request("POST", f"/{kind}/{name}", data=body, headers=headers)
        for kind in ("TOPIC", "QUEUE")
    ]
    assert [
        (200, {"id": message.id, "queues": 1, "sites": 0})
        for message in await drain(node.url, name)
        if (message.body, message.content_type) == (body, "application/json")
    ] == answers


async def test_a_direct_message_reaches_subscribers_and_queues(node, name):
    await put_queue(node, name, name)
    async with meshmq.connect(node.url) as client, client.subscribe(name) as stream:
        headers = {"Solace-Delivery-Mode": "Direct"}
        status, answer = await node.request("POST", f"/TOPIC/{name}", data=b"x", headers=headers)
        assert (status, answer["id"], (await take(stream, 1))[0].body) == (200, None, b"x")
    await queue_reaches(node, name, depth=1)


@pytest.mark.parametrize(
    ("written", "topic"),
    [
        ("/BusinessPartner/Created", "/BusinessPartner/Created"),
        ("a//b/", "a//b/"),
        ("a/../b/.", "a/../b/."),
        ("a%2Fb%20c+d", "a/b c+d"),
        ("%2541%3F%23", "%41?#"),
        ("100%", "100%"),
        ("S%C3%A3o/*/%3E", "São/*/>"),
        ("a%0Ab", "a\nb"),
    ],
)
async def test_a_topic_is_decoded_once_and_not_tidied(node, name, written, topic):
    await put_queue(node, name, topic)
    async with dialled(node, node.http_port, post(f"/TOPIC/{written}")) as raw:
        assert (await raw.response())[0] == 200
    assert [message.topic for message in await drain(node.url, name)] == [topic]


@pytest.mark.parametrize("odd", ["a/b", "a b+c", "%2F", "{x}", "café#1", "a/../b", "q" * 190])
async def test_odd_queue_names(node, name, odd):
    odd += name
    assert (await put_queue(node, odd))["name"] == odd
    escaped = "".join(f"%{byte:02X}" for byte in odd.encode())
    assert (await node.request("POST", f"/QUEUE/{escaped}"))[0] == 200
    assert len(await drain(node.url, odd)) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_json_may_have_a_byte_order_mark(node, name, encoding):
    body = '{\r\n"subscriptions": ["é"]}\r\n'.encode(encoding)
    status, queue = await node.request("PUT", f"/api/v1/queues/{name}", data=body)
    assert (status, queue["subscriptions"]) == (200, ["é"])


@pytest.mark.parametrize(
    ("body", "code", "words"),
    [
        (b"{", "invalid-json", "not JSON"),
        (b"\xff\xfe\xfd", "invalid-json", "not JSON"),
        (b"[" * 100_000, "invalid-json", "nests"),
        (b"[]", "invalid-json", "object"),
        (b'{"max_bytes": %s}' % (b"9" * 5000), "invalid-json", "not JSON"),
        (b'{"max_bytes": NaN}', "invalid-setting", "max_bytes"),
        ({"subscription": []}, "invalid-setting", "Did you mean 'subscriptions'"),
        ({"\ud800": 1}, "invalid-setting", "no setting"),
        ({"access": "shared"}, "invalid-setting", "non-exclusive"),
        ({"access": "\ud800"}, "invalid-setting", "'access'"),
        ({"max_bytes": 0}, "invalid-setting", "above 0"),
        ({"max_bytes": 2**64}, "invalid-setting", "max_bytes"),
        ({"max_messages": True}, "invalid-setting", "max_messages"),
        ({"max_messages": "\ud800"}, "invalid-setting", "max_messages"),
        ({"subscriptions": "a"}, "invalid-setting", "list of strings"),
        ({"subscriptions": ["a", None]}, "invalid-setting", "list of strings"),
        ({"subscriptions": ["a", ""]}, "invalid-subscription", "empty"),
        ({"subscriptions": ["\ud800"]}, "invalid-subscription", "Unicode"),
        ({"remove_subscriptions": ["\ud800"]}, "invalid-subscription", "Unicode"),
        ({"add_subscriptions": ["#share/g/a"]}, "unsupported-subscription", "is shared"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_bad_settings_are_named_and_make_no_queue(node, name, body, code, words):
    data = body if isinstance(body, bytes) else json.dumps(body)
    status, error = await node.request("PUT", f"/api/v1/queues/{name}", data=data)
    assert (status, error["code"]) == (400, code)
    assert words in f"{error['message']} {error['remedy']}"
    assert (await node.request("GET", f"/api/v1/queues/{name}"))[0] == 404


async def test_no_depth_of_nesting_upsets_the_api(node, name):
    for levels in range(900, 1001, 2):
        body = b'{"access": %s%s}' % (b"[" * levels, b"]" * levels)
        assert (await node.request("PUT", f"/api/v1/queues/{name}", data=body))[0] == 400


@pytest.mark.parametrize(
    ("request_line", "status", "code"),
    [
        ("POST /TOPIC/", 400, "invalid-topic"),
        ("POST /TOPIC/a%00", 400, "invalid-topic"),
        ("POST /TOPIC/a%FF", 400, "invalid-topic"),
        ("POST /TOPIC/" + "a" * 251, 400, "invalid-topic"),
        ("POST /TOPIC/a?mandatory=maybe", 400, "invalid-setting"),
        ("POST /TOPIC/unwanted?mandatory=true", 404, "no-match"),
        ("POST /TOPIC/a?tenant=absent", 404, "tenant-not-found"),
        ("POST /TOPIC/a?tenant=%FF", 400, "invalid-tenant-name"),
        ("POST /TOPIC/a?tennant=other", 400, "invalid-setting"),
        ("POST /QUEUE/absent", 404, "queue-not-found"),
        ("POST /QUEUE/a*", 400, "invalid-queue-name"),
        ("GET /TOPIC/a", 405, "method-not-allowed"),
        ("GET /nothing%FF", 404, "not-found"),
        ("PUT /api/v1/queues/a/b", 404, "not-found"),
        ("PUT /api/v1/queues/%23mine", 400, "invalid-queue-name"),
        ("PUT /api/v1/queues/a%FF", 400, "invalid-queue-name"),
        ("PUT /api/v1/queues/q?tenant=absent", 404, "tenant-not-found"),
        ("PUT /api/v1/tenants/a%20b", 400, "invalid-tenant-name"),
        ("PATCH /api/v1/queues/absent", 404, "queue-not-found"),
        ("DELETE /api/v1/queues/absent", 404, "queue-not-found"),
        ("DELETE /api/v1/queues/q?tennant=other", 400, "invalid-setting"),
        ("DELETE /api/v1/queues/%23DEAD_MSG_QUEUE", 403, "queue-protected"),
    ],
    ids=lambda value: str(value)[:40],
)
async def test_errors_have_a_status_and_a_code(node, request_line, status, code):
    answer = await node.request(*request_line.split())
    assert (answer[0], answer[1].get("code")) == (status, code)
    assert answer[1]["message"]


async def test_a_full_queue_answers_503_and_one_in_use_keeps_its_access(node, name):
    await put_queue(node, name, max_messages=1)
    answers = [await node.request("POST", f"/QUEUE/{name}") for _ in range(2)]
    assert [status for status, _ in answers] == [200, 503]
    assert answers[1][1]["code"] == "queue-full"
    async with meshmq.connect(node.url) as client, client.consume(name):
        changes = {"access": "non-exclusive"}
        assert (await node.request("PATCH", f"/api/v1/queues/{name}", json=changes))[0] == 409
    assert (await get_queue(node, name))["access"] == "exclusive"


@pytest.mark.parametrize("expect", [(), ("Expect: 100-continue",)])
async def test_a_body_one_byte_too_large_is_refused_before_it_is_sent(node, expect):
    request = post("/TOPIC/a", f"Content-Length: {LIMIT + 1}", *expect)
    async with dialled(node, node.http_port, request) as raw:
        status, error = await raw.response()
    assert (status, error["code"]) == (413, "body-too-large")


async def test_a_body_at_the_limit_is_invited_and_accepted(node, name):
    await put_queue(node, name)
    body = bytes(range(250)) * (LIMIT // 250)
    request = post(f"/QUEUE/{name}", f"Content-Length: {LIMIT}", "Expect: 100-continue")
    async with dialled(node, node.http_port, request) as raw:
        assert (await raw.response())[0] == 100
        raw.writer.write(body)
        assert (await raw.response())[0] == 200
    assert [message.body == body for message in await drain(node.url, name)] == [True]


@pytest.mark.parametrize(("ending", "status"), [(b"0\r\n\r\n", 200), (b"1\r\nx\r\n", 413)])
async def test_a_chunked_body_is_refused_as_soon_as_it_is_too_large(node, name, ending, status):
    await put_queue(node, name)
    request = post(f"/QUEUE/{name}", "Transfer-Encoding: chunked")
    request += b"%x\r\n%s\r\n%s" % (LIMIT, bytes(LIMIT), ending)
    async with dialled(node, node.http_port, request) as raw:
        assert (await raw.response())[0] == status
    assert await depth(node, name) == (status == 200)


@pytest.mark.parametrize(
    "data",
    [
        PREAMBLE + bytes(40),
        post("/QUEUE/NAME", "Content-Length: -1"),
        post("/QUEUE/NAME", "Bad Header"),
        post("/QUEUE/NAME", "Content-Type: \xff"),
        post("/QUEUE/NAME", "Transfer-Encoding: chunked") + b"1\r\nx\r\nnot a size\r\n",
    ],
    ids=["native", "length", "header", "content type", "chunk"],
)
async def test_malformed_http_gets_400_and_stores_nothing(node, name, data):
    await put_queue(node, name)
    async with dialled(node, node.http_port, data.replace(b"NAME", name.encode())) as raw:
        assert (await raw.response())[0] == 400
    assert await depth(node, name) == 0


@pytest.mark.parametrize(
    ("header", "start"),
    [("Content-Length: 10", b"half"), ("Transfer-Encoding: chunked", b"1\r\nx\r\nnot a size\r\n")],
)
async def test_a_body_that_breaks_off_stores_nothing(node, name, header, start):
    await put_queue(node, name)
    request = post(f"/QUEUE/{name}", header, "Expect: 100-continue")
    async with dialled(node, node.http_port, request) as raw:
        assert (await raw.response())[0] == 100
        raw.writer.write(start)
        raw.writer.write_eof()
        assert b" 200 " not in await raw.reader.read()
    assert await depth(node, name) == 0
