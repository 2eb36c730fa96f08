"""Rules that post, against HTTP servers that these tests start."""

import asyncio
import base64
import hashlib
import hmac
import json
import ssl
import time
from urllib.parse import parse_qs

import pytest
from aiohttp import web

from meshmq_node.transport.tls.authority import Authority
from tests.support import receivers
from tests.support.admin import call, put_queue, queue_reaches, start_site
from tests.support.logs import log_of
from tests.support.receivers import dead_letters, posting, put, rule_reaches, send, serving
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")
server = receivers.server


async def test_a_post_has_the_topic_the_id_and_values_that_stay_values(us, name, server):
    rule = {"path": "/${value:to}?q=${property:p}", "headers": {"X-To": "${value:to}"}}
    await posting(us, name, f"{server.url}/hook?v=1", rule, headers={"X-Fixed": "a"}, method="PUT")
    body = {"to": "a/../b?c#d\r\nX-Evil: 1"}
    (message_id,) = await send(us, name, body, properties={"p": "1&x=2"})
    (post,) = await server.has_taken(1)
    assert (post.method, post.json) == ("PUT", body)
    assert post.target == "/hook/a%2F..%2Fb%3Fc%23d%0D%0AX-Evil%3A%201?v=1&q=1%26x%3D2"
    wanted = {
        "MeshMQ-Topic": f"{name}/%C3%A9",
        "MeshMQ-ID": message_id,
        "Content-Type": "application/json",
        "Solace-User-Property-p": "1&x=2",
        "X-Fixed": "a",
        "X-To": "a/../b?c#d%0D%0AX-Evil: 1",
        "X-Evil": None,
    }
    assert {key: post.headers.get(key) for key in wanted} == wanted
    await rule_reaches(us, name, posted=1, requests=1, depth=0)


async def test_bundles_are_split_by_topic_and_url_and_cut_by_the_wait(us, name, server):
    await put(us, "topic-templates", name, levels=[{"text": "t"}, {"value": "t"}])
    rule = {"bundle_size": 4, "bundle_wait_ms": "1h", "topic_template": name, "fields": ["n"]}
    await posting(us, name, server.url + "/${value:u}", rule)
    places = ("a", "x"), ("a", "y"), ("b", "x"), ("a", "x"), ("a", "x")
    ids = await send(us, name, *({"n": n, "u": u, "t": t} for n, (u, t) in enumerate(places)))
    posts = sorted(await server.has_taken(3), key=lambda post: post.target)
    assert [(each.target, each.headers["MeshMQ-Topic"], each.json) for each in posts] == [
        ("/a", "t/x", [{"n": 0}, {"n": 3}]),
        ("/a", "t/y", [{"n": 1}]),
        ("/b", "t/x", [{"n": 2}]),
    ]
    assert posts[0].headers["MeshMQ-IDs"] == f"{ids[0]},{ids[3]}"
    await rule_reaches(us, name, posted=4, depth=1)
    await call(us, "PATCH", f"rules/{name}", {"bundle_wait_ms": 50})
    assert (await server.has_taken(4))[3].json == [{"n": 4}]


async def test_a_failing_target_keeps_its_order_and_delays_no_other(us, name, server):
    async def answer(post):
        return web.Response(status=500) if post.target == "/sick" and is_sick else None

    server.answer, is_sick = answer, True
    await posting(us, name, server.url + "/${value:u}", retry_delay_max_ms=20)
    ids = await send(us, name, *({"n": n, "u": ("sick", "well")[n % 2]} for n in range(6)))
    assert [post.json["n"] for post in await server.has_taken(3)] == [1, 3, 5]
    rule = await rule_reaches(us, name, state="retrying", depth=3)
    assert rule["problem"]["message"] == f"Receiver {name!r} answered 500."
    assert {post.json["n"] for post in server.asked if post.target == "/sick"} == {0}
    # An operator can take out the one that it will never accept.
    await call(us, "DELETE", f"queues/%23RULE%2F{name}/messages/{ids[0]}")
    await eventually(lambda: server.asked[-1].json["n"] == 2)
    is_sick = False
    assert [post.json["n"] for post in await server.has_taken(5)] == [1, 3, 5, 2, 4]
    await rule_reaches(us, name, state="running", depth=0)


async def test_retry_after_chosen_statuses_redirects_and_the_limit(us, name, server):
    times = []

    async def answer(post):
        if post.body == b"busy":
            times.append(time.monotonic())
            return web.Response(status=429, headers={"Retry-After": "1"}) if not times[1:] else None
        if post.body == b"moved":
            return web.Response(status=307, headers={"Location": f"{server.url}/elsewhere"})
        if post.body == b"silent":
            await asyncio.Event().wait()
        return web.Response(status=422) if post.body == b"bad" else web.Response(body=bytes(2**24))

    server.answer = answer
    limits = {"max_attempts": 2, "dead_letter_statuses": [422]}
    await posting(us, name, server.url, **limits)
    await send(us, name, "busy", "bad", "moved", "wordy")
    await rule_reaches(us, name, posted=2, dead_lettered=2, requests=6, failed_requests=4)
    assert times[1] - times[0] >= 0.99  # A busy machine can only lengthen it.
    assert {post.target for post in server.asked} == {"/"}
    await call(us, "PATCH", f"receivers/{name}", {"timeout_ms": 50})
    await send(us, name, "silent")
    rule = await rule_reaches(us, name, dead_lettered=3)
    assert "did not answer within 0.05 s" in rule["problem"]["message"]
    assert await dead_letters(us, name) == [
        ("status-422", "bad"),
        ("max-attempts", "moved"),
        ("max-attempts", "silent"),
    ]


async def test_any_queue_can_be_bound_and_its_own_limits_hold(us, name, server):
    async def answer(post):
        return web.Response(status=503) if post.body != b"\xff good" else None

    server.answer = answer
    await put_queue(us, name, f"{name}/>", max_redeliveries=1)
    await send(us, name, "refused", b"\xff good")
    await put(us, "receivers", name, url=server.url, retry_delay_ms=10)
    await put(us, "rules", name, queue=name, receiver=name)
    await rule_reaches(us, name, posted=1, failed_requests=2, depth=0)
    assert (await us.nodes[0].request("DELETE", f"/api/v1/queues/{name}"))[0] == 409
    await call(us, "PATCH", f"queues/{name}", {"max_redeliveries": None})
    await send(us, name, "stale", ttl_ms=200)
    await queue_reaches(us, name, depth=0)
    assert await dead_letters(us, name) == [("max-attempts", "refused"), ("expired", "stale")]


async def test_a_lookup_fetches_the_record_by_the_events_key(us, name, server):
    failures = [web.Response(status=503)]

    async def answer(post):
        if post.method == "POST":
            return None
        key = post.target.split("'")[1]
        special = {"gone": web.Response(status=404), "html": web.Response(text="<html>")}
        special |= {"huge": web.Response(body=b" " * 5_000_000)}
        if key == "1" and failures:
            return failures.pop()
        return special[key] if key in special else web.json_response({"d": {"Key": key}})

    server.answer = answer
    lookup = {"receiver": name, "path": "/Partners('${value:id}')", "select": "d"}
    await posting(us, name, server.url, {"lookup": lookup, "payload_filter": "Key != '2'"})
    await send(us, name, *({"id": key} for key in (1, 2, "gone", "html", "huge", None, "O'B")))
    await rule_reaches(us, name, posted=2, payload_filtered=1, dead_lettered=4)
    posted = [post.json for post in server.taken if post.method == "POST"]
    assert posted == [{"Key": "1"}, {"Key": "O%27%27B"}]
    reasons = {reason for reason, _ in await dead_letters(us, name)}
    assert reasons == {"status-404", "bad-record", "too-large", "missing-key"}


async def test_basic_and_bearer_logins_and_signed_bodies(us, name, server):
    auth = {"type": "basic", "username": "ána", "password": "p:w"}
    secret = "whsec_" + base64.b64encode(b"the key").decode()
    await posting(us, name, server.url, auth=auth, signing_secret=secret)
    (message_id,) = await send(us, name, "one")
    (post,) = await server.has_taken(1)
    assert base64.b64decode(post.headers["Authorization"].split()[1]).decode() == "ána:p:w"
    signed = f"{message_id}.{post.headers['webhook-timestamp']}.one".encode()
    digest = base64.b64encode(hmac.new(b"the key", signed, hashlib.sha256).digest()).decode()
    assert post.headers["webhook-signature"] == f"v1,{digest}"
    assert post.headers["webhook-id"] == message_id
    await rule_reaches(us, name, posted=1)
    await call(us, "PATCH", f"receivers/{name}", {"auth": {"type": "bearer", "token": "t0k"}})
    await send(us, name, "two")
    assert (await server.has_taken(2))[1].headers["Authorization"] == "Bearer t0k"


async def test_an_oauth_token_is_kept_until_it_is_refused(us, name, server):
    grants, revoked = [], set()

    async def answer(post):
        if post.target != "/token":
            return web.Response(status=401 if post.headers["Authorization"] in revoked else 204)
        grants.append(post)
        if len(grants) == 1:
            return web.Response(status=422)  # This status says nothing about the message itself.
        return web.json_response({"access_token": f"t{len(grants)}", "expires_in": "3600"})

    server.answer = answer
    auth = {"type": "oauth", "token_url": f"{server.url}/token", "scope": "a b"}
    auth |= {"client_id": "id", "client_secret": "s&t"}
    await posting(us, name, server.url, auth=auth, dead_letter_statuses=[422])
    await send(us, name, "1", "2")
    await rule_reaches(us, name, posted=2)
    revoked.add("Bearer t2")
    await send(us, name, "3")
    await rule_reaches(us, name, posted=3)
    tokens = [post.headers["Authorization"] for post in server.taken if post.target == "/"]
    assert tokens == ["Bearer t2", "Bearer t2", "Bearer t3"]
    assert parse_qs(grants[0].body) == {b"grant_type": [b"client_credentials"], b"scope": [b"a b"]}
    assert base64.b64decode(grants[0].headers["Authorization"].split()[1]) == b"id:s%26t"


async def test_a_private_authority_is_trusted_only_when_it_is_given(us, name, tmp_path):
    authority = Authority.create(tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*authority.issue("hook", ["127.0.0.1"])[:2])
    async with serving(context) as server:
        await posting(us, name, server.url, retry_delay_max_ms=200)
        await send(us, name, "one")
        rule = await rule_reaches(us, name, state="retrying")
        assert "certificate that is not trusted" in rule["problem"]["message"]
        await call(us, "PATCH", f"receivers/{name}", {"ca": authority.path.read_text()})
        await rule_reaches(us, name, posted=1, depth=0)


async def test_no_secret_is_in_an_answer_an_error_a_log_or_an_export(us, name, server):
    async def answer(post):
        return web.Response(status=500, text=str(post)) if is_failing else None

    server.answer, is_failing, node = answer, True, us.nodes[0]
    receiver = {
        "url": f"{server.url}/?sig=hush1&v=1",
        "headers": {"X-Api-Key": "hush2", "X-Plain": "shown"},
        "secret_headers": {"X-Other": "hush3"},
        "auth": {"type": "bearer", "token": "hush4"},
        "signing_secret": "hush5",
    }
    rule = {"secret_headers": {"X-More": "hush6"}, "path": "?token=hush7"}
    await posting(us, name, rule=rule, retry_delay_max_ms=50, **receiver)
    await send(us, name, "one")
    await rule_reaches(us, name, state="retrying")
    paths = "receivers", "rules", "catalogue", "definitions", "audit"
    shown = [await call(us, "GET", path) for path in paths]
    shown.append(await call(us, "POST", f"rules/{name}/test", {"body": 1}))
    draft = {"body": 1, "rule": {"subscriptions": ["a"], "receiver": name}}
    shown.append(await call(us, "POST", "rules/draft/test", draft))
    for wrong in (
        {"url": f"http://me:hush8@127.0.0.1:{server.port}"},
        {"headers": {"X-Api-Key": "hush8\n"}},
        {"auth": {"type": "bearer", "token": ["hush8"]}},
        {"auth": {"type": "bearer", "token": "hush 8"}},
        {"signing_secret": "whsec_hush8!"},
        {"ca": "hush8"},
    ):
        status, error = await node.request(
            "PUT", f"/api/v1/receivers/{name}", json=receiver | wrong
        )
        assert status == 400
        shown.append(error)
    assert "hush" not in json.dumps(shown) + log_of(node)
    assert shown[-7]["outcome"] == "posted" and name in json.dumps(shown[3])
    # An answer can be sent back as it is, but its secrets do not follow it to another host.
    document = await call(us, "GET", f"receivers/{name}")
    assert document["headers"] == {"X-Api-Key": "(secret)", "X-Plain": "shown"}
    async with serving() as other:
        moved = document | {"url": other.url}
        status, error = await node.request("PUT", f"/api/v1/receivers/{name}", json=moved)
    assert status == 400 and "none is stored for this host" in error["message"]
    await call(us, "PUT", f"receivers/{name}", document | {"headers": {"X-Api-Key": "(secret)"}})
    is_failing = False
    await eventually(lambda: server.taken)
    post = server.taken[-1]
    assert post.target == "/?sig=hush1&v=1&token=hush7"
    sent = [post.headers[key] for key in ("X-Api-Key", "X-Other", "Authorization", "X-More")]
    assert sent == ["hush2", "hush3", "Bearer hush4", "hush6"]


@pytest.mark.asyncio(loop_scope="function")
async def test_the_operator_can_bar_a_network(mesh):
    async with serving() as server:
        site = await start_site(mesh, 1, flags=["--receiver-network", "!127.0.0.0/8"])
        await posting(site, "barred", server.url)
        await send(site, "barred", "one")
        rule = await rule_reaches(site, "barred", state="retrying", depth=1)
        assert "--receiver-network does not allow it" in rule["problem"]["message"]
        assert server.asked == []
