"""What the node does for the console, with no browser: its files, its cookie, and a few routes."""

import base64
import json
import re
import time
from dataclasses import replace
from types import SimpleNamespace

import aiohttp
import jwt
import pytest
import pytest_asyncio
from cryptography.hazmat.primitives.asymmetric import ec
from yarl import URL

import meshmq
from meshmq_node.admin.console.files import FOLDER
from meshmq_node.admin.services.users import UserChanges
from meshmq_node.base.settings import Settings
from meshmq_node.gateway.security.login import Login
from meshmq_node.statemachine.rules import parts
from meshmq_node.statemachine.settings import ReplayLogSettings, TenantSettings
from meshmq_node.transport.http.cookies import Cookies
from tests.support.admin import call, put_queue
from tests.support.users import ADMIN_PASSWORD, audit, basic, guarded, put_user
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

CONSOLE = {"X-Requested-With": "MeshMQ"}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def _shared_mesh(tmp_path_factory):
    async with guarded(tmp_path_factory.mktemp("console"), eu=3, us=1) as mesh:
        yield mesh


@pytest_asyncio.fixture(loop_scope="module")
async def tenant(eu, name):
    await call(eu, "PUT", f"tenants/{name}", {})
    return name


async def ask(node, method, path, headers=None):
    """With no credentials but those given."""
    async with (
        aiohttp.ClientSession() as session,
        session.request(method, URL(node.http_url + path, encoded=True), headers=headers) as answer,
    ):
        answer.content_text = await answer.text()
        return answer


async def log_in(node, credentials, query=""):
    """Returns the headers that the console then sends."""
    answer = await ask(node, "POST", f"/session{query}", credentials | CONSOLE)
    cookie, *attributes = answer.headers["Set-Cookie"].split("; ")
    assert {"HttpOnly", "SameSite=Strict"} <= set(attributes)
    return CONSOLE | {"Cookie": cookie}


async def who(node, headers, query=""):
    answer = await ask(node, "GET", f"/api/v1/whoami{query}", headers)
    return json.loads(answer.content_text)["user"] if answer.ok else answer.status


async def test_the_files_need_no_login_and_come_under_a_strict_policy(eu):
    node = eu.nodes[0]
    page = await ask(node, "GET", "/")
    policy = page.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy
    assert (await ask(node, "GET", "/", {"If-None-Match": page.headers["ETag"]})).status == 304
    for path in re.findall(r'"(/console/[^"]+)"', page.content_text):
        assert (await ask(node, "GET", path)).content_text == (FOLDER / path[9:]).read_text("utf-8")
    for path in ("../files.py", "%2E%2E/files.py", "..%2Ffiles.py", "js", "../api/v1/site"):
        assert (await ask(node, "GET", f"/console/{path}")).status == 404


@pytest.mark.parametrize(
    ("shape", "script"),
    [
        (ReplayLogSettings, "replay"),
        (TenantSettings, "tenants"),
        (UserChanges, "users"),
        (parts.Rule, "rule-fields"),
        (parts.Receiver, "receiver-fields"),
        (parts.TopicTemplate, "template-fields"),
        (parts.DeclaredEvent, "topic-events"),
    ],
)
async def test_every_setting_has_a_field(shape, script):
    text = (FOLDER / f"js/pages/{script}.js").read_text("utf-8")
    keys = re.findall(r'key: "(\w+)', text) + re.findall("DESCRIPTION|LOCAL", text)
    assert set(shape.__struct_fields__) - {key.lower() for key in keys} == set()


async def test_a_cookie_holds_on_every_node_of_its_site_for_its_own_tenant(eu, us, tenant):
    session = await log_in(eu.nodes[0], basic(await put_user(eu, tenant, "ann")))
    assert [await who(node, session) for node in (*eu.nodes, *us.nodes)] == [*["ann"] * 3, 401]
    assert await who(eu.nodes[0], session, "?tenant=default") == 401
    operator = await log_in(eu.nodes[0], basic("admin", ADMIN_PASSWORD))
    assert await who(eu.nodes[1], operator, f"?tenant={tenant}") == "admin"
    moved = operator | {"Cookie": operator["Cookie"].replace("meshmq-eu", "meshmq-us")}
    assert await who(us.nodes[0], moved) == 401


async def test_a_cookie_counts_only_from_the_console_and_only_as_it_was_given(eu, tenant):
    node = eu.nodes[0]
    session = await log_in(node, basic(await put_user(eu, tenant, "ann")))
    await put_user(eu, tenant, "bob")
    assert await who(node, {"Cookie": session["Cookie"]}) == 401
    assert await who(node, session | {"Origin": "http://localhost:1"}) == 403
    # A session cannot renew itself.
    assert (await ask(node, "POST", "/session", session)).status == 400
    claim, signature = session["Cookie"].partition("=")[2].split(".")
    end_ms = json.loads(base64.urlsafe_b64decode(claim + "=="))[2]
    for changed in ([tenant, "bob", end_ms], [tenant, "admin", end_ms], [tenant, "ann", 2**50], 1):
        text = base64.urlsafe_b64encode(json.dumps(changed).encode()).decode().rstrip("=")
        assert await who(node, CONSOLE | {"Cookie": f"meshmq-eu={text}.{signature}"}) == 401
    for broken in ("x", ".", f"{claim}.", f'"{claim}.\\351"', "token:", "token:a:b"):
        assert await who(node, CONSOLE | {"Cookie": f"meshmq-eu={broken}"}) in (400, 401)
    refused = await ask(node, "POST", "/session", basic("admin", "wrong") | CONSOLE)
    assert (refused.status, "Set-Cookie" in refused.headers) == (401, False)
    assert not refused.headers["WWW-Authenticate"].startswith("Basic")


@pytest.mark.parametrize("change", [{"password": "another"}, {"enabled": False}, None])
async def test_a_session_ends_with_its_login(eu, tenant, change):
    session = await log_in(eu.nodes[0], basic(await put_user(eu, tenant, "ann")))
    await call(eu, "PATCH" if change else "DELETE", f"users/ann?tenant={tenant}", change)
    assert [await who(node, session) for node in eu.nodes] == [401] * 3
    answer = await ask(eu.nodes[1], "GET", "/session", session)
    assert json.loads(answer.content_text) == {"active": False, "needs_login": True}
    assert answer.cookies["meshmq-eu"]["max-age"] == "0"


async def test_the_operators_cookie_ends_with_time_and_with_either_secret():
    gateway = SimpleNamespace(site_name="eu", wall_ms=0)
    first = Settings(secret="s", admin_password="p")
    cookie = Cookies(gateway, lambda: first).sign(Login("default", "admin", ""))

    def holds(hours, **changes):
        gateway.wall_ms = hours * 3_600_000
        return isinstance(
            Cookies(gateway, lambda: replace(first, **changes)).verify(cookie, "", ""), Login
        )

    assert holds(11) and not holds(12)
    assert not holds(0, secret="new") and not holds(0, admin_password="new")


async def test_a_session_by_token_ends_when_the_token_is_no_longer_taken(eu, tenant):
    key = ec.generate_private_key(ec.SECP256R1())
    public = jwt.get_algorithm_by_name("ES256").to_jwk(key.public_key(), as_dict=True)
    oauth = {"audience": "meshmq", "jwks": {"keys": [public]}}
    await call(eu, "PATCH", f"tenants/{tenant}", {"oauth": oauth})
    await put_user(eu, tenant, "ann")
    token = jwt.encode({"sub": "ann", "aud": "meshmq", "exp": time.time() + 3600}, key, "ES256")
    session = await log_in(eu.nodes[0], basic("", token), f"?tenant={tenant}")
    assert await who(eu.nodes[1], session) == "ann"
    await call(eu, "PATCH", f"tenants/{tenant}", {"oauth": oauth | {"audience": "another"}})
    assert await who(eu.nodes[1], session) == 401


async def test_lists_are_searched_and_a_tenant_is_summed_up(eu, tenant):
    async def found(path, search, **more):
        query = URL().with_query(tenant=tenant, search=search, **more).raw_query_string
        page = await call(eu, "GET", f"{path}?{query}")
        return [each["name"] for each in page[path.replace("-", "_")]], page.get("next_cursor")

    for queue in ("a-Order", "b", "c-order"):
        await put_queue(eu, queue, "t/>", tenant=tenant)
    await call(eu, "PUT", f"topic-endpoints/x?tenant={tenant}", {"subscription": "u"})
    await put_user(eu, tenant, "ann")
    names, cursor = await found("queues", "ORDER", limit=1)
    assert names == ["a-Order"]
    assert await found("queues", "ORDER", cursor=cursor) == (["c-order"], None)
    assert [(await found("topic-endpoints", each))[0] for each in ("X", "end")] == [["x"], []]
    assert [(await found("users", each))[0] for each in ("nn", "b")] == [["ann"], []]

    for topic in ("t/1", "t/2/a"):
        await eu.nodes[0].request("POST", f"/TOPIC/{topic}?tenant={tenant}", data="1")
    overview = await call(eu, "GET", f"overview?tenant={tenant}")
    assert (overview["queues"], overview["depth"], overview["has_replay_log"]) == (5, 6, False)
    catalogue = await call(eu, "GET", f"catalogue?tenant={tenant}&matching=t/*")
    assert [each["topic"] for each in catalogue["topics"]] == ["t/1"]


async def test_a_rule_is_tried_before_it_is_saved(eu, tenant):
    async def tried(**sample):
        rule = {"subscriptions": ["t/>", "!t/x"]}
        return await call(eu, "POST", f"rules/new/test?tenant={tenant}", {"rule": rule} | sample)

    levels = [{"text": "out"}, {"value": "id"}]
    assert (await tried(levels=levels, topic="t/1", body={"id": 7}))["steps"][-1][
        "topic"
    ] == "out/7"
    assert (await tried(levels=levels, topic="t/x"))["outcome"] == "dropped"
    receiver = {"url": "https://receiver.invalid/in", "secret_headers": {"X-Key": "hush"}}
    posted = await tried(receiver=receiver, body=1)
    assert posted["steps"][-1]["url"] == receiver["url"] and "hush" not in json.dumps(posted)
    assert (await call(eu, "GET", f"rules?tenant={tenant}"))["rules"] == []


async def test_a_viewer_may_try_a_rule_and_the_audit_log_shows_no_dry_run_as_a_change(eu, tenant):
    node, viewer = eu.nodes[0], basic(await put_user(eu, tenant, "vi", role="viewer"))
    sample = {"rule": {"subscriptions": ["t"]}, "levels": [{"text": "out"}]}

    async def is_tried():
        status, _ = await node.request("POST", "/api/v1/rules/r/test", json=sample, headers=viewer)
        return status == 200

    await eventually(is_tried)
    for method, path in (("PUT", "rules/r%2Ftest"), ("POST", "queues/r/test")):
        assert (await node.request(method, f"/api/v1/{path}", json={}, headers=viewer))[0] == 403
    await call(node, "PUT", f"replay-log?tenant={tenant}", {})
    trim = {"before_time": None, "dry_run": True}
    await call(node, "POST", f"replay-log/trim?tenant={tenant}", trim)

    async def last_is_written():
        entries = await audit(node, tenant, "change")
        return "trim" in entries[-1]["action"] and entries

    entries = await eventually(last_is_written)
    assert entries[-1]["outcome"] == "dry run"
    assert "vi" not in [each["user"] for each in entries]


async def test_every_site_tells_of_the_callers_tenant_alone(eu, us, tenant):
    await call(us, "PUT", f"tenants/{tenant}", {})
    await put_queue(us, "far", "far", tenant=tenant)
    async with meshmq.connect(f"{eu.url}/{tenant}") as client:
        await client.publish("far", b"1")

    async def shows(name, depth, outboxes):
        found = await call(eu, "GET", f"mesh/traffic?tenant={name}")
        assert found["unanswered_sites"] == []
        here, there = found["sites"]["eu"], found["sites"]["us"]
        assert (there["depth"], here["outboxes"]) == (depth, outboxes)
        return there["round_trips_ms"].keys() == {"eu"}

    outbox = {"site": "us", "path": ["us"], "depth": 0, "forwarded": 1}
    await eventually(lambda: shows(tenant, 1, [outbox]))
    await eventually(lambda: shows("default", 0, []))


async def test_the_map_shows_far_nodes_and_follows_a_cut(eu, us):
    async def shows(reachable, states):
        found = await call(us, "GET", "mesh/map")
        nodes = {each["name"]: each["reachable"] for each in found["nodes"]}
        leaders = sorted(each["site"] for each in found["nodes"] if each["leader"])
        return (
            nodes == dict.fromkeys(("eu1", "eu2", "eu3"), reachable) | {"us1": True}
            and leaders == (["eu", "us"] if reachable else ["us"])
            and found["links"] == [{"sites": ["eu", "us"], "state": each} for each in states]
        )

    await eventually(lambda: shows(True, ["up"]))
    eu.cut_link(us)
    await eventually(lambda: shows(False, ["down"]))
    assert "eu" in (await call(us, "GET", "mesh/traffic"))["unanswered_sites"]
    eu.heal_link(us)
    await eventually(lambda: shows(True, ["up"]))
