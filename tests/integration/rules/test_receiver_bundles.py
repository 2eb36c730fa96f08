"""Bundles fit what servers take, and an event that is refused for good holds up no other."""

import json

import pytest
from aiohttp import web

import meshmq
from tests.support import receivers
from tests.support.admin import call
from tests.support.receivers import dead_letters, posting, rule_reaches, send

pytestmark = pytest.mark.asyncio(loop_scope="module")
server = receivers.server

BATCH = "application/cloudevents-batch+json"
ATTRIBUTES = {"specversion": "1.0", "id": "1", "source": "/shop", "type": "order"}


def bundles_of(size):
    return {"bundle_size": size, "bundle_wait_ms": "1h"}


def taken(server):
    return [each for post in server.taken if post.target != "/token" for each in post.json]


@pytest.mark.parametrize(
    ("token_size", "head_bytes_max"), [(9, 8000), (5000, 8000), (9000, 15_000)]
)
async def test_a_bundles_head_stays_under_8_kb(us, name, server, token_size, head_bytes_max):
    async def answer(post):
        return web.json_response({"access_token": "t" * token_size})

    server.answer = answer
    auth = {"type": "oauth", "token_url": f"{server.url}/token"}
    auth |= {"client_id": "a", "client_secret": "b"}
    secrets = {"auth": auth, "secret_headers": {"X-Key": "k" * 500}, "signing_secret": "abcd"}
    await posting(us, name, f"{server.url}/{'p' * 500}", bundles_of(1000), **secrets)
    ids = await send(us, name, *(b"%d" % n for n in range(1000)))
    rule = await rule_reaches(us, name, posted=1000, failed_requests=0)
    posts = server.asked[1:]
    assert max(post.head_bytes for post in posts) <= head_bytes_max
    assert rule["counters"]["requests"] == len(posts) < 25
    assert taken(server) == list(range(1000))
    assert ",".join(post.headers["MeshMQ-IDs"] for post in posts) == ",".join(ids)


@pytest.mark.parametrize("status", [400, 413, 431])
async def test_a_bundle_that_is_too_large_is_split_whatever_the_settings(us, name, server, status):
    async def answer(post):
        return web.Response(status=status) if len(post.json) > 4 else None

    server.answer = answer
    await posting(us, name, server.url, bundles_of(16), dead_letter_statuses=[], max_attempts=1)
    await send(us, name, *(b"%d" % n for n in range(10, 42)))
    # A 400 may be about one event, so only the others make the later bundles smaller.
    refusals = 6 if status == 400 else 2
    await rule_reaches(us, name, posted=32, dead_lettered=0, failed_requests=refusals)
    assert taken(server) == list(range(10, 42))
    assert (await call(us, "GET", f"receivers/{name}"))["state"] == "ok"


@pytest.mark.parametrize("status", [400, 413, 422, 431])
async def test_only_the_refused_events_of_a_bundle_are_dead_lettered(us, name, server, status):
    async def answer(post):
        if len(server.asked) == 3:
            return web.Response(status=503)  # An outage while it is split changes nothing.
        return web.Response(status=status) if {2, 7} & set(post.json) else None

    server.answer = answer
    await posting(us, name, server.url, bundles_of(10))
    await send(us, name, *(b"%d" % n for n in range(10)))
    await rule_reaches(us, name, posted=8, dead_lettered=2, depth=0)
    assert taken(server) == [0, 1, 3, 4, 5, 6, 8, 9]
    assert await dead_letters(us, name) == [(f"status-{status}", body) for body in "27"]


async def test_a_bundle_for_a_url_that_is_gone_is_not_split(us, name, server):
    async def answer(post):
        return web.Response(status=410)

    server.answer = answer
    await posting(us, name, server.url, bundles_of(4))
    await send(us, name, *"1234")
    await rule_reaches(us, name, dead_lettered=4, requests=1)


@pytest.mark.parametrize(("status", "count"), [(410, 1), (400, 10)])
async def test_a_receiver_that_refuses_everything_is_failing(us, name, server, status, count):
    async def answer(post):
        return web.Response(status=status) if post.body == b"no" else None

    async def state():
        return (await call(us, "GET", f"receivers/{name}"))["state"]

    server.answer = answer
    await posting(us, name, server.url)
    await send(us, name, *["no"] * (count - 1), "yes", *["no"] * (count - 1))
    await rule_reaches(us, name, posted=1, dead_lettered=2 * count - 2)
    assert await state() == "ok"
    await send(us, name, "no")
    await rule_reaches(us, name, dead_lettered=2 * count - 1)
    assert await state() == "failing"
    assert {reason for reason, _ in await dead_letters(us, name)} == {f"status-{status}"}
    await send(us, name, "yes")
    await rule_reaches(us, name, posted=2, problem=None)
    assert await state() == "ok"


async def test_by_default_only_a_final_refusal_is_a_dead_letter(us, name, server):
    async def answer(post):
        is_first = [each.body for each in server.asked].count(post.body) == 1
        return web.Response(status=post.json if is_first else 200)

    server.answer = answer
    final, passing = (400, 410, 413, 414, 415, 422, 431), (401, 403, 404, 408, 409, 429, 500)
    await posting(us, name, server.url)
    await send(us, name, *map(str, final + passing))
    await rule_reaches(us, name, posted=len(passing), dead_lettered=len(final))
    assert await dead_letters(us, name) == [(f"status-{each}", str(each)) for each in final]
    await call(us, "PATCH", f"receivers/{name}", {"dead_letter_statuses": []})
    await send(us, name, " 400")
    await rule_reaches(us, name, posted=len(passing) + 1, dead_lettered=len(final))
    exported = (await call(us, "GET", "definitions"))["tenants"]["default"]
    assert exported["receivers"][name]["dead_letter_statuses"] == []


async def test_an_event_whose_own_headers_are_refused_holds_up_no_other(us, name, server):
    async def answer(post):
        return web.Response(status=431) if post.head_bytes > 8192 else None

    server.answer = answer
    await posting(us, name, server.url)
    await send(us, name, "large", properties={"note": "n" * 9000})
    await send(us, name, "small")
    await rule_reaches(us, name, posted=1, dead_lettered=1)
    assert await dead_letters(us, name) == [("status-431", "large")]


async def test_cloud_events_go_as_batches_and_keep_their_place_among_others(us, name, server):
    structured = ATTRIBUTES | {"data": 1}
    binary = {f"ce_{key}": value for key, value in ATTRIBUTES.items()} | {"ce_n": 2, "other": 3}
    await posting(us, name, server.url, bundles_of(10))
    async with meshmq.connect(us.url) as client:
        for body, content_type, properties in (
            (json.dumps(structured), "application/cloudevents+json; charset=utf-8", {}),
            (structured, None, {}),
            (b'{"total": 0.10000000000000000001}', "application/json", binary),
            ("<é/>".encode(), "application/xml", binary),
            (b"\xff", "image/png", binary),
            (b"", None, binary),
            ({"specversion": "1.0"}, None, {}),
            (structured | {"specversion": "0.3"}, None, {}),
            (structured, None, {}),
            (json.dumps([structured] * 2), BATCH, {}),
        ):
            options = {"content_type": content_type, "properties": properties}
            await client.publish(f"{name}/a", body, **options)
    await rule_reaches(us, name, posted=10)
    own = ATTRIBUTES | {"n": 2}
    converted = [
        own | {"datacontenttype": "application/json", "data": {"total": 0.1}},
        own | {"datacontenttype": "application/xml", "data": "<é/>"},
        own | {"datacontenttype": "image/png", "data_base64": "/w=="},
        own,
    ]
    assert [(post.headers["Content-Type"], post.json) for post in server.taken] == [
        (BATCH, [structured, structured, *converted]),
        ("application/json", [{"specversion": "1.0"}]),
        (BATCH, [structured | {"specversion": "0.3"}]),
        (BATCH, [structured]),
        (BATCH, [structured] * 2),
    ]
    assert b"0.10000000000000000001" in server.taken[0].body


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"headers": {"content-type": "application/json"}}, [{"a": 1, "b": 2}] * 2),
        ({"fields": ["a"]}, [{"a": 1}] * 2),
    ],
)
async def test_a_rule_that_chooses_its_type_or_shape_posts_an_array(
    us, name, server, rule, expected
):
    await posting(us, name, server.url, bundles_of(2) | rule)
    properties = {f"ce_{key}": value for key, value in ATTRIBUTES.items()}
    await send(us, name, *[{"a": 1, "b": 2}] * 2, properties=properties)
    (post,) = await server.has_taken(1)
    assert (post.headers["Content-Type"], post.json) == ("application/json", expected)
