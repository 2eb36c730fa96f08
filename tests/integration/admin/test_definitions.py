"""`meshmq export` and `meshmq apply`, and the commands for users, tenants and the audit log."""

import json
import os
import pty
from base64 import b64encode
from functools import partial

import pytest
import pytest_asyncio

import meshmq
from meshmq_node.admin.definitions import file_formats, planning
from meshmq_node.tools.local import LocalMesh
from tests.support.admin import call, depth, get_queue, put_queue
from tests.support.command_line import ended, line_with, run, started
from tests.support.load import publish_all
from tests.support.logs import checked_logs
from tests.support.meshes import connect

pytestmark = pytest.mark.asyncio(loop_scope="module")

PASSWORD = "the operator's password"
SITE = """\
tenants:
  default:
    queues:
      orders:
        subscriptions: [orders/>, "!orders/test/>"]
        max_bytes: 400MB
        dead_letter_queue: zürich
      zürich: {dead_letter_queue: orders, max_bytes: null}
      "#DEAD_MSG_QUEUE": {max_bytes: 5GB}
    topic_endpoints:
      audit: {subscription: orders/>}
    replay_log: {max_age_ms: 7d}
  acme:
    settings: {max_connections: 50}
    users:
      bob: {password: {env: BOB}, profile: staff, role: viewer}
      eve: {password: {file: eve.txt}, role: viewer}
    profiles:
      staff: {publish: [a/>]}
policy: {export_to: {us: null}, compress: true}
"""


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def _pair(tmp_path_factory):
    async with LocalMesh(tmp_path_factory.mktemp("pair")) as mesh:
        for site in ("eu", "us"):
            mesh.add_site(site, 1, environment={"MESHMQ_ADMIN_PASSWORD": PASSWORD})
        await mesh.start()
        yield mesh


@pytest_asyncio.fixture(loop_scope="module")
async def node(_pair):
    with checked_logs(_pair):
        yield _pair.nodes[0]
        for each in _pair.nodes:
            await reset(each)


async def reset(node):
    default = {"settings": {}, "queues": {"#DEAD_MSG_QUEUE": {}}}
    empty = {"tenants": {"default": default}, "policy": {}}
    await call(node, "POST", "definitions?prune=true&discard=1000", empty)


@pytest.fixture
def environment(node):
    return {"MESHMQ_URL": node.http_url, "MESHMQ_ADMIN_PASSWORD": PASSWORD}


@pytest.fixture
def manage(environment):
    return partial(run, environment=environment)


async def apply(node, document, query="", **options):
    body = document if isinstance(document, str) else json.dumps(document)
    return await node.request("POST", f"/api/v1/definitions?{query}", data=body, **options)


def login(user, password):
    return {
        "headers": {"Authorization": f"Basic {b64encode(f'{user}:{password}'.encode()).decode()}"}
    }


async def logs_in(node, user, password):
    return (await node.request("GET", "/api/v1/whoami", **login(user, password)))[0] == 200


def actions(answer):
    return [(each["action"], each["kind"], each["name"]) for each in answer["changes"]]


async def test_an_export_applies_though_what_it_names_has_gone_or_is_local(node, _pair):
    queues = {
        "gone": {},
        "own": {"local": True},
        "a": {"dead_letter_queue": "gone", "subscriptions": ["a", "b"]},
        "b": {"dead_letter_queue": "own"},
    }
    rule = {"subscriptions": ["in"], "topic_template": "t", "owner": "ann"}
    sections = {
        "queues": queues,
        "topic_endpoints": {"e": {"subscription": "e", "dead_letter_queue": "gone"}},
        "replay_log": {},
        "users": {"ann": {}},
        "topic_templates": {"t": {"levels": [{"text": "out"}]}},
        "rules": {"r": rule},
    }
    await call(node, "POST", "definitions", {"tenants": {"worn": sections}})
    for path in ("queues/gone", "users/ann"):
        await call(node, "DELETE", f"{path}?tenant=worn")
    await call(node, "PATCH", "tenants/worn", {"max_subscriptions": 1, "replay_max_bytes": 1})
    exported, other = await call(node, "GET", "definitions"), _pair.nodes[1]
    await call(other, "POST", "definitions", exported)
    assert await call(other, "GET", "definitions") == exported
    assert (await call(other, "GET", "rules/r?tenant=worn"))["state"] == "not-authorized"
    for each in (node, other):
        assert (await call(each, "POST", "definitions?prune=true", exported))["changes"] == []
    await call(node, "DELETE", "tenants/worn")


async def test_a_file_is_applied_once_and_its_export_carries_all_but_secrets(
    node, _pair, environment, manage, tmp_path
):
    (file := tmp_path / "site.yaml").write_text(SITE, "utf-16", newline="\r\n")
    (tmp_path / "eve.txt").write_text("eve's secret\r\n", "utf-8-sig")
    assert (
        "line 16: tenants.acme.users.bob.password: The variable 'BOB'"
        in (await manage("apply", file)).error
    )
    environment["BOB"], before = "bob's secret", await call(node, "GET", "definitions")
    planned = (await manage("apply", file, "--dry-run")).text
    assert '~ policy\n    export_to: {} -> {"us": null}\n    compress: false -> true\n' in planned
    assert planned.endswith("Would make 10 changes. Nothing was changed.\n")
    assert await call(node, "GET", "definitions") == before

    made = (await manage("apply", file, "--yes")).text
    assert made.splitlines() == [*planned.splitlines()[:-1], "Made 10 changes."]
    assert (await get_queue(node, "orders"))["max_bytes"] == 400_000_000
    assert await logs_in(node, "bob@acme", "bob's secret")
    assert await logs_in(node, "eve@acme", "eve's secret")
    assert (await manage("apply", file)).text == "Nothing to change.\n"

    exported, other = await call(node, "GET", "definitions"), _pair.nodes[1]
    assert exported["tenants"]["acme"]["users"]["bob"] == {"role": "viewer", "profile": "staff"}
    for form in file_formats.FORMATS:
        await manage("export", copy := tmp_path / f"copy.{form}")
        text = copy.read_text("utf-8")
        assert "'s secret" not in made + text and "argon" not in text
        assert (await apply(node, text, "prune=true"))[1]["changes"] == []
        assert (await apply(other, text, "confirm=true"))[0] == 200
        assert await call(other, "GET", "definitions") == exported
        await reset(other)
        _, served = await node.request("GET", f"/api/v1/definitions?format={form}")
        assert served == (exported if form == "json" else text)
    assert await logs_in(node, "bob@acme", "bob's secret")


async def test_a_changed_secret_is_a_change_that_shows_nothing_of_it(node):
    def document(secret):
        return {"users": {"bob": {"password": secret}}, "links": {"us": {"secret": secret}}}

    await apply(node, document("first one"))
    assert (await apply(node, document("first one")))[1]["unchanged"] == 2
    assert (await apply(node, {"links": {"us": {}}}))[1]["unchanged"] == 1
    _, answer = await apply(node, document("second one"))
    hidden = {"from": "(secret)", "to": "(secret)"}
    assert [each["settings"] for each in answer["changes"]] == [
        {"password": hidden},
        {"secret": hidden},
    ]
    assert await logs_in(node, "bob", "second one")
    assert (await call(node, "GET", "definitions"))["links"] == {"us": {}}
    status, error = await apply(node, document({"env": "MESHMQ_ADMIN_PASSWORD"}))
    assert (status, error["key"]) == (400, ["users", "bob", "password"])


@pytest.mark.parametrize(
    ("fault", "key", "cause"),
    [
        ("queues:\n  q:\n    acess: exclusive", "queues q acess", "Did you mean 'access'"),
        ("queues:\n  q:\n    dead_letter_queue:", "queues q dead_letter_queue", "be empty"),
        ("queues:\n  q:\n    ttl_ms: soon", "queues q ttl_ms", '"soon"'),
        ("queues:\n  q:\n    selector: a ==\n    ttl_ms: 1", "queues q selector", "selector"),
        ("\nqueues:\n  q: {dead_letter_queue: nowhere}", "queues q", "'nowhere'"),
        ("\nqueues:\n  held: {order_by_key: true}", "queues held", "'held'"),
        ("\nqueues:\n  '#OUTBOX/us': {}", "queues #OUTBOX/us", "by hand"),
        ("\nusers:\n  bob: {profile: missing}", "users bob", "'missing'"),
        ("users:\n  bob:\n    password: 271828", "users bob password", "what was given"),
        ("\n\nquues: {}", "quues", "Did you mean 'queues'"),
        ("\n\nqueues: [q]", "queues", "under its name"),
    ],
)
async def test_a_fault_is_placed_and_nothing_else_is_changed(node, fault, key, cause):
    await put_queue(node, "held", "held/>")
    await node.request("POST", "/TOPIC/held/1")
    before = await call(node, "GET", "definitions")
    sound = "\nsettings: {max_bytes: 1GB}\ntopic_endpoints: {e: {subscription: a}}\npolicy: {}"
    status, error = await apply(node, fault + sound, "prune=true&discard=1")
    assert 400 <= status < 500
    assert (error["key"], error["line"]) == (key.split(), 3)
    assert cause in f"{error['message']} {error['remedy']}" and "271828" not in str(error)
    assert await call(node, "GET", "definitions") == before
    assert await depth(node, "held") == 1


async def test_the_command_names_the_file_line_and_key(manage, tmp_path):
    (file := tmp_path / "site.toml").write_text('[queues.a]\n\n[queues."b.c"]\nmax_bytes = 0\n')
    error = (await manage("apply", file)).error
    assert error.startswith(f"meshmq: {file}, line 4: queues.'b.c'.max_bytes: The setting")


async def test_pruning_counts_the_messages_and_asks(node, environment, manage, tmp_path):
    (file := tmp_path / "site.yaml").write_text("queues: {new: {}}")
    await put_queue(node, "old", "old/>")
    await call(node, "PUT", "replay-log", {})
    async with connect(node) as client:
        await publish_all(client, "old/1", 2)
        assert "would destroy 4 messages" in (await manage("apply", file, "--prune")).error
        status, error = await apply(node, file.read_text(), "prune=true&discard=3")
        assert (status, error["code"]) == (409, "messages-would-be-lost")

        async def answer(reply, arrivals=0):
            keyboard, terminal = pty.openpty()
            words = "apply", file, "--prune"
            async with started(*words, environment=environment, stdin=terminal) as process:
                line = await line_with(process.stderr, "- queue 'old'")
                assert f"with {await depth(node, 'old')} messages" in line
                await publish_all(client, "old/1", arrivals)
                os.write(keyboard, reply)
                result = await ended(process)
            os.close(keyboard), os.close(terminal)
            return result

        asked_again = await answer(b"y\nn\n", arrivals=1)
        assert asked_again.status == 1 and "would destroy 6 messages" in asked_again.stderr
        assert (await answer(b"n\n")).status == 1
        assert await depth(node, "old") == 3
        assert (await node.request("GET", "/api/v1/queues/new"))[0] == 404
        assert (await answer(b"y\n")).text.endswith("Made 3 changes, destroying 6 messages.\n")
    assert await call(node, "GET", "definitions?tenant=default") == {
        "settings": {},
        "queues": {"new": {}},
    }


@pytest.mark.parametrize(
    ("tighter", "path", "lost"),
    [
        ({"queues": {"q": {"overflow": "drop-oldest", "max_messages": 2}}}, "queues/q", 3),
        ({"queues": {"q": {"overflow": "drop-oldest", "max_bytes": 3500}}}, "queues/q", 2),
        ({"replay_log": {"max_bytes": 1500}}, "replay-log", 4),
    ],
)
async def test_a_limit_that_would_drop_messages_needs_consent_too(node, tighter, path, lost):
    await apply(node, {"queues": {"q": {"subscriptions": ["a"]}}, "replay_log": {}})
    async with connect(node) as client:
        await publish_all(client, "a", 5, size=1000)
    assert (await apply(node, tighter))[1]["code"] == "messages-would-be-lost"
    assert (await apply(node, tighter, f"discard={lost}"))[1]["deleted_messages"] == lost
    assert (await call(node, "GET", path))["depth"] == 5 - lost


async def test_what_is_local_or_a_clients_own_is_neither_exported_nor_pruned(node):
    local, shared = {"local": True}, {"queues": {"q": {}}}
    default = {"queues": {"mine": local}, "users": {"me": local}, "replay_log": local}
    tenants = {"default": default, "mine": {"settings": local} | shared, "gone": shared}
    tenants["part"] = {"queues": {"q": {}, "mine": local}}
    links = {"mine": {"secret": "a link's secret"} | local}
    assert (await apply(node, {"tenants": tenants, "links": links, "policy": local}))[0] == 200
    async with connect(node) as client, client.consume_temporary("a"):
        usual = {"settings": {}}
        assert await call(node, "GET", "definitions") == {
            "tenants": {"default": usual, "gone": usual | shared, "part": usual | shared}
        }
        _, answer = await apply(node, {"tenants": {}}, "prune=true")
    assert actions(answer) == [("delete", "queue", "q"), ("delete", "tenant", "gone")]
    assert answer["changes"][0]["tenant"] == "part"
    await apply(node, {"queues": {"mine": {"ttl_ms": 5}}})
    assert (await get_queue(node, "mine"))["local"]
    for path in ("queues/mine", "users/me", "replay-log", "tenants/mine", "tenants/part"):
        await call(node, "DELETE", path)
    await call(node, "DELETE", "links/mine")
    await call(node, "PUT", "mesh/policy?confirm=true", {})


async def test_a_tenants_administrator_reaches_only_its_own(node):
    users = {
        "boss": {"password": "pw", "role": "admin"},
        "eye": {"password": "pw", "role": "viewer"},
    }
    await apply(node, {"tenants": {"acme": {"users": users}, "rival": {"queues": {"q": {}}}}})
    boss = login("boss@acme", "pw")
    _, own = await node.request("GET", "/api/v1/definitions", **boss)
    assert own == {"settings": {}, "users": {"boss": {"role": "admin"}, "eye": {"role": "viewer"}}}
    for beyond in (
        {"tenants": {"rival": {}}},
        {"tenants": {"new": {}}},
        {"settings": {"max_bytes": None}},
        {"policy": {}},
        {"links": {}},
    ):
        assert (await apply(node, beyond, "dry_run=true", **boss))[0] == 403, beyond
    assert (await apply(node, own, **login("eye@acme", "pw")))[0] == 403
    wanted = {"tenants": {"acme": own | {"queues": {"q": {}}}}}
    _, answer = await apply(node, wanted, "prune=true", **boss)
    assert actions(answer) == [("create", "queue", "q")]
    assert await depth(node, "q", "rival") == 0


async def test_a_name_that_utf8_cannot_hold_is_refused(node):
    status, error = await apply(node, '{"queues": {"a\\ud800": {}}}')
    assert (status, error["key"]) == (400, ["queues", "a?"])


async def test_a_diff_shows_the_headers_that_are_no_secret(node):
    async def diff(plain, key):
        receiver = {"url": "http://127.0.0.1", "headers": {"X-Plain": plain, "X-Key": key}}
        _, answer = await apply(node, {"receivers": {"r": receiver}})
        return answer["changes"][0]["settings"]["headers"]["to"]

    assert await diff("a", "hush") == {"X-Plain": "a", "X-Key": "(secret)"}
    assert await diff("a", "shush") == "(secret)"


async def test_too_many_changes_at_once_are_refused(node):
    queues = {f"q{number}": {} for number in range(planning.CHANGES_MAX + 1)}
    status, error = await apply(node, {"queues": queues})
    assert (status, error["code"]) == (409, "limit-reached")


async def test_users_profiles_tenants_clients_and_the_audit_log(node, manage):
    assert (await manage("tenant", "create", "acme", "--max-bytes", "1GB")).status == 0
    changed = await manage("tenant", "update", "acme", "--max-connections", "9", "--json")
    assert (changed.document["max_bytes"], changed.document["max_connections"]) == (10**9, 9)

    def inside(*words, **options):
        return manage(*words, "--url", f"{node.http_url}/acme", **options)

    assert (await inside("profile", "create", "staff", "--publish", "a/>")).status == 0
    words = "user", "create", "bob", "--profile", "staff", "--queue", "q", "--password-file", "-"
    assert (await inside(*words, given=b"pw\n")).text == "Created user 'bob'.\n"
    assert "exists already" in (await inside("user", "create", "bob")).error
    assert (await inside("user", "update", "bob", "--queue", "", "--role", "viewer")).status == 0
    row = (await inside("user", "list")).text.splitlines()[1]
    assert row.split() == ["bob", "viewer", "yes", "yes", "staff", "-"]

    async with meshmq.connect(f"meshmq://bob:pw@{node.host}:{node.port}/acme") as client:
        await client.publish("a/1", b"")
        (found,) = (await inside("client", "list", "--json")).document["clients"]
        assert found["user"] == "bob"
        assert (await inside("client", "disconnect", found["id"])).text.startswith("Disconnected")
    assert not await logs_in(node, "bob@acme", "wrong")
    (entry,) = (await inside("audit", "--kind", "login", "--json")).document["audit"]
    assert entry["user"] == "bob"

    assert "0 queues, 1 user and 0 messages" in (await manage("tenant", "delete", "acme")).error
    assert (await manage("tenant", "delete", "acme", "--yes")).status == 0
    assert "acme" not in (await manage("tenant", "list")).text
