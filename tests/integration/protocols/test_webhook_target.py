"""A node as the target of other systems' webhooks, and of senders written for Solace."""

import json
import time
from urllib.parse import quote

import aiohttp
import jwt
import pytest
import pytest_asyncio
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support import raw
from tests.support.admin import call, depth, put_queue
from tests.support.logs import checked_logs, log_of
from tests.support.rest import post
from tests.support.users import PASSWORD, audit, basic, put_user

pytestmark = pytest.mark.asyncio(loop_scope="module")

KEY = ec.generate_private_key(ec.SECP256R1())
SENDER = "events.example"
HANDSHAKE = {"WebHook-Request-Origin": SENDER, "WebHook-Request-Rate": "120"}


@pytest_asyncio.fixture(loop_scope="module")
async def node(secured_mesh, name):
    """With a tenant whose queue takes everything, and whose user ann may publish all but `no`."""
    node = secured_mesh.nodes[0]
    public = jwt.get_algorithm_by_name("ES256").to_jwk(KEY.public_key(), as_dict=True)
    oauth = {"audience": "meshmq", "jwks": {"keys": [public]}}
    with checked_logs(secured_mesh):
        await call(node, "PUT", f"tenants/{name}", {"oauth": oauth})
        await put_user(node, name, "ann", publish=[">", "!no"], queues=["all"])
        await put_queue(node, "all", ">", tenant=name)
        yield node


@pytest.fixture
def ann(name):
    return basic(f"ann@{name}")


def token(groups=0):
    claims = {"sub": "ann", "aud": "meshmq", "exp": time.time() + 600}
    return jwt.encode(claims | {"groups": [f"{n:036}" for n in range(groups)]}, KEY, "ES256")


async def ask(node, method, path, headers):
    async with (
        aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar()) as session,
        session.request(method, node.http_url + path, headers=headers) as response,
    ):
        await response.read()
        return response


async def topics_in(node, tenant):
    found = await call(node, "GET", f"queues/all/messages?tenant={tenant}&limit=100")
    return [each["topic"] for each in found["messages"]]


async def test_a_sender_may_name_itself_in_origin_but_a_page_may_not(node, name, ann):
    for origin in (SENDER, "Eventgrid.Azure.net", "sender", "nullify.example"):
        assert (await post(node, "/TOPIC/a", b"1", ann | {"Origin": origin})).status == 200
    pages = [{"Origin": each} for each in ("null", "", f"https://{SENDER}", "file://", "app://x")]
    for page in [*pages, {"Origin": SENDER, "Sec-Fetch-Site": "cross-site"}]:
        for path in ("/TOPIC/a", "/a", f"/a?tenant={name}&access_token={token()}"):
            assert (await post(node, path, b"1", ann | page)).error == (403, "foreign-origin")
    assert (await post(node, "/TOPIC/a", b"1", {"Origin": SENDER})).status == 401
    assert await depth(node, "all", name) == 4


async def test_the_handshake_consents_unless_the_login_could_not_deliver(node, name, ann):
    async def consent(path, headers):
        answer = await ask(node, "OPTIONS", path, headers)
        assert not any(each.lower().startswith("access-control") for each in answer.headers)
        assert answer.status != 200 or "POST" in answer.headers["Allow"]
        granted = (answer.headers.get(f"WebHook-Allowed-{each}") for each in ("Origin", "Rate"))
        return answer.status, *granted

    for path in ("/TOPIC/a", "/QUEUE/all", "/a/b"):
        assert await consent(path, HANDSHAKE | ann) == (200, SENDER, "*")
        assert await consent(path, HANDSHAKE) == (200, SENDER, "*")
    await call(node, "PATCH", f"tenants/{name}", {"max_publish_rate": 5})
    assert await consent(f"/a?tenant={name}&access_token={token()}", HANDSHAKE) == (
        200,
        SENDER,
        "300",
    )
    preflight = {"Origin": f"https://{SENDER}", "Access-Control-Request-Method": "POST"}
    for path, headers, status in (
        ("/TOPIC/a", ann, 200),
        ("/TOPIC/no", HANDSHAKE | ann, 403),
        ("/TOPIC/a", HANDSHAKE | basic(f"ann@{name}", "wrong"), 401),
        ("/TOPIC/a?access_token=wrong", HANDSHAKE, 401),
        ("/TOPIC/a", HANDSHAKE | preflight, 403),
        ("/TOPIC/a", {"WebHook-Request-Origin": "a b"}, 400),
        ("/TOPIC/", HANDSHAKE, 400),
        ("/PULL/all", HANDSHAKE | ann, 405),
        ("/api/v1/queues", HANDSHAKE, 401),
    ):
        assert await consent(path, headers) == (status, None, None), path
    assert await depth(node, "all", name) == 0


async def test_a_token_may_come_in_the_url_but_only_to_publish(node, name):
    for given in (f"{token()}&tenant={name}", quote(f"ann@{name}:{PASSWORD}")):
        answer = await post(node, f"/TOPIC/a?access_token={given}", b"1")
        assert (answer.status, answer.headers["Cache-Control"]) == (200, "private")
        assert (await post(node, f"/TOPIC/no?access_token={given}", b"1")).status == 403
        assert (await post(node, f"/PULL/all?access_token={given}")).status == 401
        assert (await ask(node, "GET", f"/api/v1/whoami?access_token={given}", {})).status == 401
    fixed = {"Authorization": f"Bearer ann@{name}:{PASSWORD}"}
    assert (await post(node, "/TOPIC/a", b"1", fixed)).status == 200
    assert (await post(node, f"/TOPIC/a?access_token=ann@{name}:wrong", b"1")).status == 401
    assert await depth(node, "all", name) == 3
    written = log_of(node) + json.dumps(await audit(node, name, "denial"))
    assert "access_token" not in written and "eyJ" not in written


async def test_a_sender_may_add_parameters_but_not_misspell_ours(node, name, ann):
    in_url = f"/TOPIC/a?tenant={name}&access_token={token()}&"
    for path, headers in (
        (in_url, {}),
        ("/a?", ann | {"WebHook-Request-Origin": SENDER}),
        ("/QUEUE/all?", ann | {"Origin": SENDER}),
    ):
        own = f"{path}p=q&api-version=2018-01-01&event=created"
        assert (await ask(node, "OPTIONS", own, headers | HANDSHAKE)).status == 200
        assert (await post(node, own, b"1", headers)).status == 200
        for slip in ("tennant=x", "Tenant=x", "mandatroy=true"):
            assert (await post(node, path + slip, b"1", headers)).error == (400, "invalid-setting")
    assert (await post(node, "/TOPIC/a?p=q", b"1", ann)).error == (400, "invalid-setting")
    assert (await post(node, "/PULL/all?p=q", b"", ann | {"Origin": SENDER})).status == 400
    assert await depth(node, "all", name) == 3


async def test_a_sender_that_is_too_fast_is_told_when_to_return(node, name, ann):
    await call(node, "PATCH", f"tenants/{name}", {"max_publish_rate": 1})
    for _ in range(100):
        if (answer := await post(node, "/TOPIC/a", b"1", ann)).status != 200:
            break
    assert (answer.status, answer.headers["Retry-After"]) == (429, "1")


async def test_a_bare_path_is_a_topic(node, name, ann):
    topics = ["T/rest/pubsub", "orders", "events/order/created", "app/v1/events/1", "v1/orders"]
    topics += ["temp/hall", "metrics/cpu", "session/started", "rack/7", "releases/2", "users/new"]
    topics += ["shop/api/v1/orders", "PACK/UK/1", "/a", "a//b/", "app/events", "kpi/events"]
    for topic in topics:
        assert (await post(node, f"/{topic}", b"1", ann)).status == 200, topic
    assert (await post(node, "/a%2Fb%20%C3%A9?mandatory=true", b"", ann)).status == 200
    assert (await post(node, "/no", b"1", ann)).status == 403
    assert (await post(node, "/orders", b"1")).status == 401
    assert (await post(node, "/orders?tennant=x", b"1", ann)).error == (400, "invalid-setting")
    assert (await post(node, "/" + "a/" * 20_000, b"1", ann)).error == (400, "invalid-topic")
    assert (await post(node, "/orders?" + "a&" * 1000, b"1")).error == (400, "invalid-request")
    assert (await ask(node, "GET", "/orders", ann)).status == 404
    assert await topics_in(node, name) == [*topics, "a/b é"]


async def test_a_misspelt_call_is_no_message(node, name, ann):
    await call(node, "PATCH", f"users/ann?tenant={name}", {"role": "admin"})
    receipt = f"eu1-1-{'a' * 24}"
    paths = ["/api", "/api/v2/definitions", "/API/v1/definitions", "//api/v1/definitions"]
    paths += ["/api%2Fv1/definitions", "/apiv1/queues", "/apii/v1/queues/q", "/aip/v1/users"]
    paths += ["/v1/queues", "/definitions", "/site/resume", "/rules/r/test", "/replay-log/trim"]
    paths += ["/proxy/api/v1/queues/q", "/app/v1/site/resume", "/queues/q/replay", "/api/v1/queus"]
    paths += ["/semp/v2/config", "/SMEP/v2/config/x", "/v2/config/msgVpns", "/SEMP", "/msgVpns/x"]
    paths += ["/TOPICS/a", "/topci/a", "/TOPIC", "/TOPIC%2Fa", "/QUEU/all", "/%20TOPIC/a"]
    paths += ["/api_v1/queues", "/api1/queues", "/apis/users", "/apii/queues/q"]
    paths += ["/PUL/all", "/PULL", "/AKC/1", f"/done/{receipt}", "/console/x", "/Session"]
    for path in paths:
        assert (await post(node, path, b"{}", ann)).status in (400, 404, 405), path
    assert "misspelt" in (await post(node, "/poll/all", b"", ann)).json["message"]
    for path in ("/", "/healthz", "/metrics", "/api/v1/queues", "/EVENTS/TOPIC/a"):
        assert (await post(node, path, b"{}", ann)).status == 405, path
    assert await topics_in(node, name) == []


async def test_a_token_with_many_groups_logs_in(node, name):
    large = token(groups=200)
    assert len(large) > 10_000
    bearer = {"Authorization": f"Bearer {large}"}
    assert (await post(node, f"/TOPIC/a?tenant={name}", b"1", bearer)).status == 200
    assert (await post(node, f"/a?tenant={name}&access_token={token(1100)}", b"1")).status == 200

    # A browser keeps only cookies of up to 4 KB. A shorter token then replaces all of the parts.
    jar, console = {}, {"X-Requested-With": "MeshMQ"}

    async def browse(method, path, headers):
        sent = "; ".join(f"{key}={value}" for key, value in jar.items())
        answer = await ask(node, method, f"{path}?tenant={name}", headers | {"Cookie": sent})
        for key, cookie in answer.cookies.items():
            assert len(cookie.value) <= 4000
            jar.pop(key, None) if cookie["max-age"] == "0" else jar.update({key: cookie.value})
        return answer.status

    for given in (large, token(), large):
        assert await browse("POST", "/session", {"Authorization": f"Bearer {given}"}) == 200
        assert await browse("GET", "/api/v1/whoami", console) == 200
    assert (await browse("DELETE", "/session", console), jar) == (200, {})


SECRET = b"Authorization: Bearer hunter2"
LONG = b"x: " + b"y" * 60_000 + b"\r\n"


@pytest.mark.parametrize(
    ("head", "status", "words"),
    [
        (b"/a HTTP/1.1\r\n" + SECRET + b"2" * 2**16, 431, "65,536"),
        (b"/a?access_token=hunter2" + b"2" * 2**16, 431, "65,536"),
        (b"/a HTTP/1.1\r\n" + b"x: y\r\n" * 130, 431, "128 headers"),
        (b"/a HTTP/1.1\r\n" + (LONG * 18)[: 2**20], 431, "1,048,576"),
        (b"/a HTTP/1.1\r\n" + SECRET + b"\1\r\n\r\n", 400, "header value"),
        (b"/a b?access_token=hunter2 HTTP/1.1\r\n\r\n", 400, "not valid HTTP"),
    ],
    ids=["header", "url", "count", "sum", "control", "space"],
)
async def test_a_bad_head_gets_its_cause_and_is_never_quoted(node, head, status, words):
    async with raw.dialled(node, node.http_port, b"POST " + head) as connection:
        answer = (await connection.reader.read()).decode()
    assert answer.split()[1] == str(status)
    assert words in json.loads(answer.partition("\r\n\r\n")[2])["message"]
    assert "hunter2" not in answer + log_of(node)


async def test_neither_bodies_nor_earlier_requests_count_towards_a_head(node, ann):
    headers = ann | {f"x-{number}": "y" * 8000 for number in range(100)}
    async with aiohttp.ClientSession(headers=headers) as session:
        for _ in range(3):
            async with session.post(f"{node.http_url}/a", data=bytes(2**20)) as response:
                assert response.status == 200


@pytest.mark.system
@pytest.mark.parametrize("mode", ["binary", "structured"])
async def test_the_cloudevents_library_reads_back_what_it_delivered(node, name, ann, mode):
    from cloudevents.v1 import conversion, http

    attributes = {"type": "order.created", "source": "/shop", "datacontenttype": "application/json"}
    event = http.CloudEvent(attributes, {"order": 7})
    headers, body = getattr(conversion, f"to_{mode}")(event)
    headers |= {"Origin": SENDER, "WebHook-Request-Origin": SENDER}
    answer = await post(node, f"/shop/orders?tenant={name}&access_token={token()}", body, headers)
    assert answer.status == 200
    pulled = await post(node, "/PULL/all", headers=ann)
    assert http.from_http(dict(pulled.headers), pulled.body) == event
