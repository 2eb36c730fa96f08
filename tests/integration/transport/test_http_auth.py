"""What every HTTP request passes: its origin, its login and its role. And the audit log."""

import asyncio
import re

import aiohttp
import pytest
import pytest_asyncio
import structlog
from yarl import URL

from meshmq_node.base.settings import Settings
from meshmq_node.cluster import data_folder
from meshmq_node.server import server
from tests.support import raw
from tests.support.admin import call, start_site
from tests.support.disks import contents
from tests.support.logs import checked_logs, log_of
from tests.support.users import (
    ADMIN_PASSWORD,
    DENIED,
    LOGIN_FAILED,
    PASSWORD,
    PROTOCOLS,
    SECRET,
    audit,
    basic,
    guarded,
    outcome,
    put_user,
    try_login,
    visit,
)

shared = pytest.mark.asyncio(loop_scope="module")

# The health checks, the console's files, and the console's login route.
NEED_NO_LOGIN = {"/healthz", "/readyz", "/", "/console/x", "/session"}
NEED_NO_ROLE = r"\w+ /(topic|queue|pull|ack|nack|reject|release|events/\w+)/x|\w+ /x"
NEED_NO_ROLE += r"|GET /api/v1/(whoami|topic-templates/x)"
NEED_THE_OPERATOR = (
    r"\w+ /api/v1/(backup|links.*|mesh/policy|mesh/sites/x|site/.+|standby/.+|tenants/x.*)"
)
# A webhook's sender may ask for consent with no login. The answer changes and shows nothing.
HANDSHAKES = [("OPTIONS", path) for path in ("/queue/x", "/topic/x", "/x")]
RANKS = "none", "viewer", "admin", "operator"
HANDSHAKE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "A" * 22 + "==",
    "Sec-WebSocket-Protocol": "mqtt, amqp",
}


@pytest_asyncio.fixture(loop_scope="module")
async def node(secured_mesh, name):
    with checked_logs(secured_mesh):
        await call(secured_mesh.nodes[0], "PUT", f"tenants/{name}", {})
        yield secured_mesh.nodes[0]


@pytest.fixture
async def own_node(tmp_path, name):
    """For a test that floods the audit log, which then leaves out other tests' refusals."""
    async with guarded(tmp_path / "mesh", eu=1) as mesh:
        with checked_logs(mesh):
            await call(mesh.nodes[0], "PUT", f"tenants/{name}", {})
            yield mesh.nodes[0]


async def status_of(node, method, path, headers):
    """No route takes the body, so nothing is changed that needs one."""
    body = None if method in ("GET", "HEAD") else b"["
    url = URL(node.http_url + path, encoded=True)
    async with (
        aiohttp.ClientSession() as session,
        session.request(method, url, data=body, headers=headers) as response,
    ):
        # SEMP's clients expect a 400 where HTTP has a 403.
        is_denied = response.status == 400 and b'"UNAUTHORIZED"' in await response.read()
        return 403 if is_denied else response.status


async def every_request(data, tenant):
    """One for each route and method of the router that a node really builds."""
    with data_folder.hold(data) as disk:
        built = server._Server(Settings(data=data), disk)
        routes = list(built._http.app.router.routes())
        await built.close()
    structlog.contextvars.clear_contextvars()
    requests = set()
    for route in routes:
        path, pattern = route.resource.canonical, route.resource.get_info().get("pattern")
        verbs = re.search(r"\(\?ai:(.*?)\)", pattern.pattern if pattern else "")
        if path.startswith("/SEMP"):
            path = f"/SEMP/v2/config/msgVpns/{tenant}/queues/x"
        methods = ("GET", "POST", "PUT", "PATCH", "DELETE") if route.method == "*" else ()
        for verb in verbs[1].split("|") if verbs else [""]:
            filled = re.sub(r"\{\w+\}", "x", path.replace("{verb}", verb))
            requests |= {(method, filled) for method in methods or [route.method]}
    return sorted(requests)


def least_rank(method, path):
    request = f"{method.replace('HEAD', 'GET')} {path}"
    if re.fullmatch(NEED_NO_ROLE, request):
        return "none"
    if re.fullmatch(NEED_THE_OPERATOR, request):
        return "operator"
    return "viewer" if re.fullmatch(r"GET .*|POST /api/v1/rules/x/test", request) else "admin"


@shared
async def test_no_form_of_a_path_gets_past_the_role(node, name):
    headers = basic(await put_user(node, name, "boss", role="admin"))
    for path in (
        "/%61pi/v1/backup",
        "/api/v1/%62ackup",
        "/api/v1/queues/../backup",
        "/api/v1//backup",
        "/api%2Fv1/backup",
        "//api/v1/backup",
        "/API/v1/backup",
        "/healthz/../api/v1/backup",
        "/console/../api/v1/backup",
        "/api/v1/tenants/default",
    ):
        assert await status_of(node, "GET", path, headers) in (403, 404), path
    assert await status_of(node, "GET", "/api/v1/queues?tenant=default", headers) == 400
    assert await status_of(node, "PUT", f"/api/v1/tenants/{name}", headers) == 403


@shared
async def test_management_over_the_native_protocol_needs_the_same_roles(node, name):
    for role, expected in (
        ("admin", ["ok"] * 2),
        ("viewer", [DENIED, "ok"]),
        ("none", [DENIED] * 2),
    ):
        async with visit("native", node, await put_user(node, name, "u", role=role)) as visitor:
            queue = visitor.client.queue("q")
            assert [await outcome(queue.create()), await outcome(queue.describe())] == expected
    made = [each for each in await audit(node, name, "change") if each["user"] == "u"]
    assert [(each["action"], each["source"]) for each in made] == [("PUT queues/q", "127.0.0.1")]


@shared
async def test_a_request_that_outlasts_its_role_is_refused(node, name):
    login = basic(await put_user(node, name, "boss", role="admin"))["Authorization"]
    body = b'{"role": "admin", "password": "a way back in"}'
    head = f"PUT /api/v1/users/spare HTTP/1.1\r\nHost: h\r\nAuthorization: {login}\r\n"
    head += f"Expect: 100-continue\r\nContent-Length: {len(body)}\r\n\r\n"
    async with raw.dialled(node, node.http_port, head.encode()) as peer:
        assert (await peer.response())[0] == 100
        await put_user(node, name, "boss", "PATCH", role="viewer")
        peer.writer.write(body)
        assert (await peer.response())[0] == 403


@shared
async def test_the_audit_log_has_changes_failed_logins_and_denials(node, name):
    boss = await put_user(node, name, "boss", role="admin")
    ann = await put_user(node, name, "ann")
    for path, body in (("queues/q", {}), ("queues/q", {"access": "?"}), ("links/l", {})):
        await node.request("PUT", f"/api/v1/{path}", json=body, headers=basic(boss))
    for protocol in PROTOCOLS:
        assert await try_login(protocol, node, boss, "wrong") == LOGIN_FAILED
        async with visit(protocol, node, ann) as visitor:
            assert await outcome(visitor.send_to("q")) == DENIED

    async def seen(kind):
        entries = await audit(node, name, kind)
        assert {(each["source"], each["node"]) for each in entries} == {("127.0.0.1", "eu1")}
        return [(each["user"], each["action"], each["outcome"]) for each in entries]

    assert await seen("change") == [
        ("admin", "PUT /api/v1/users/boss", "done"),
        ("admin", "PUT /api/v1/users/ann", "done"),
        ("boss", "PUT /api/v1/queues/q", "done"),
        ("boss", "PUT /api/v1/queues/q", "invalid-setting"),
    ]
    assert await seen("login") == [("boss", "log in", "wrong password")] * 4
    denials = [("boss", "PUT links/l", DENIED), *[("ann", "use queue 'q'", DENIED)] * 4]
    assert await seen("denial") == denials
    assert "PUT /api/v1/users/ann" in log_of(node)

    shown, query = [], "limit=4"
    while query:
        _, page = await node.request("GET", f"/api/v1/audit?{query}", headers=basic(boss))
        shown += page["audit"]
        query = page["next_cursor"] and f"limit=4&cursor={page['next_cursor']}"
    # No entry is about the site or another tenant.
    assert [each["tenant"] for each in shown] == [name] * 13


async def test_a_flood_of_denials_is_cut_short_and_hides_no_failed_login(own_node, name):
    node = own_node
    ann = await put_user(node, name, "ann")
    async with visit("native", node, ann) as visitor:
        flood = [visitor.client.publish_nowait(f"t/{number}") for number in range(2000)]
        assert {await outcome(each) for each in flood} == {DENIED}
        assert await try_login("rest", node, f"@{name}", "") == LOGIN_FAILED
    assert len(await audit(node, name, "denial")) < 1000
    assert len(await audit(node, name, "login")) == 1


@shared
async def test_no_secret_is_in_a_log_an_answer_or_an_error(node, name):
    secret, path = "hunter2-of-ann", f"/api/v1/users/ann?tenant={name}"
    bodies = [
        f'{{"password": "{secret}"}}',
        f'{{"password": ["{secret}"]}}',
        f'{{"pasword": "{secret}"}}',
        f'{{"password": "{secret * 100}"}}',
        f'{{"password": "{secret}", "role": "king"}}',
        f'{{"password": "{secret}',
        f'{{"password": {secret}}}',
        f'"{secret}"',
    ]
    answers = [await node.request("PUT", path, data=body) for body in bodies]
    assert [status for status, _ in answers] == [200, *[400] * 7]
    for protocol in PROTOCOLS:
        # The password was typed as the user name.
        for login in (f"{secret}@{name}", f"nobody@{name}"):
            assert await try_login(protocol, node, login, secret) == LOGIN_FAILED
    for each in (
        *("/api/v1/" + rest for rest in ("users", "users/ann", "audit", "definitions", "clients")),
        f"/SEMP/v2/config/msgVpns/{name}/clientUsernames/ann",
    ):
        answers.append(await node.request("GET", f"{each}?tenant={name}"))
        assert answers[-1][0] == 200
    everything = f"{answers} {log_of(node)}"
    hidden = secret, "$argon2", PASSWORD.partition(":")[2], ADMIN_PASSWORD, SECRET
    assert [each for each in hidden if each in everything] == []
    files = contents(node)
    assert any(b"$argon2id$" in each for each in files)
    assert not any(text.encode() in each for each in files for text in (secret, ADMIN_PASSWORD))


@shared
async def test_a_page_cannot_use_a_login_that_the_browser_remembers(node):
    admin, page = basic("admin", ADMIN_PASSWORD), {"Origin": "https://page.example"}
    assert await status_of(node, "POST", "/TOPIC/t", admin | {"Host": "broker.example"}) == 200
    assert await status_of(node, "POST", "/TOPIC/t", admin | page) == 403
    # The client must still log in.
    assert await status_of(node, "GET", "/mqtt", HANDSHAKE | page) == 101
    assert await status_of(node, "GET", "/ws", HANDSHAKE | page) == 101
    assert await status_of(node, "POST", "/TOPIC/t", admin | HANDSHAKE | page) == 426


async def test_every_route_needs_a_login_and_its_role(own_node, name, tmp_path):
    node, requests = own_node, await every_request(tmp_path / "unserved", name)
    assert {("POST", "/pull/x"), ("PUT", "/api/v1/users/x"), ("GET", "/readyz")} < set(requests)
    rights = {"publish": [">"], "subscribe": [">"], "queues": [">"]}
    logins = [basic(await put_user(node, name, f"{r}-1", role=r, **rights)) for r in RANKS[:3]]
    logins.append(basic(f"admin@{name}", ADMIN_PASSWORD))
    closed = [each for each in requests if each[1] not in NEED_NO_LOGIN]
    for headers in ({}, basic(f"none-1@{name}x")):
        statuses = await asyncio.gather(*(status_of(node, *each, headers) for each in closed))
        admitted = [each for each, got in zip(closed, statuses, strict=True) if got != 401]
        assert admitted == ([] if headers else HANDSHAKES)
    wrong = []
    for method, path in closed:
        least = RANKS.index(least_rank(method, path))
        for rank, headers in enumerate(logins[: least + 1]):
            status = await status_of(node, method, path, headers)
            if status in (401, 500) or (status == 403) != (rank < least):
                wrong.append((RANKS[rank], method, path, status))
    assert wrong == []


async def test_the_open_node_is_out_of_a_web_pages_reach(mesh):
    (node,) = (await start_site(mesh, 1)).nodes
    own, rebound = f"{node.host}:{node.http_port}", f"page.example:{node.http_port}"
    refused = [
        {"Origin": "https://page.example"},
        {"Origin": "null"},
        {"Origin": f"http://{node.host}:1"},
        {"Host": rebound},
        {"Host": rebound, "Origin": f"http://{rebound}"},
        {"Host": "127.0.0.1.page.example"},
        {"Host": "localhost.page.example"},
        {"Sec-Fetch-Site": "cross-site"},  # An image or a form, which may come with no Origin.
    ]
    allowed = [{}, {"Origin": f"http://{own}"}, {"Host": "LocalHost:1"}, {"Host": "[::1]:1"}]
    requests = [("POST", "/TOPIC/t", {}, 200), ("GET", "/api/v1/site", {}, 200)]
    requests += [("GET", path, HANDSHAKE, 101) for path in ("/mqtt", "/amqp", "/")]
    for method, path, usual, success in requests:
        found = [await status_of(node, method, path, usual | each) for each in refused + allowed]
        assert found == [403] * len(refused) + [success] * len(allowed), path

    # Names count for nothing until the tenant has a user. From then on they are checked.
    assert await try_login("mqtt", node, "ann", "anything") == "ok"
    await put_user(node, "default", "ann", publish=["a"])
    assert await try_login("mqtt", node, "ann", "anything") == LOGIN_FAILED
    async with visit("mqtt", node, "ann") as visitor:
        assert [await outcome(visitor.publish(each)) for each in "ab"] == ["ok", DENIED]


@shared
async def test_one_connection_follows_each_change_of_its_credentials_and_its_user(node, name):
    writer = await put_user(node, name, "writer", publish=[">"])
    reader = await put_user(node, name, "reader")
    async with raw.dialled(node, node.http_port) as connection:

        async def post_as(*credentials):
            (line,) = (f"{key}: {value}" for key, value in basic(*credentials).items())
            head = f"POST /TOPIC/t HTTP/1.1\r\nHost: localhost\r\n{line}\r\n\r\n"
            connection.writer.write(head.encode())
            return (await connection.response())[0]

        logins = writer, writer, reader, writer
        assert [await post_as(each) for each in logins] == [200, 200, 403, 200]
        await put_user(node, name, "writer", "PATCH", enabled=False)
        assert await post_as(writer) == 401
