"""Changes that depend on what their caller saw: an object's ETag, or a count of messages."""

import asyncio
import os
import pty
from functools import partial

import aiohttp
import pytest
import pytest_asyncio
from yarl import URL

import meshmq
from meshmq_node.tools.local import LocalMesh
from tests.support.admin import call, depth, put_queue
from tests.support.command_line import ended, run, started
from tests.support.receivers import put

pytestmark = pytest.mark.asyncio(loop_scope="module")

URL_OF_NOTHING = "https://receiver.invalid/in"
RULE = {"subscriptions": ["in"], "topic_template": "t", "enabled": False}
# Each object's path, its first settings, and a change to them.
OBJECTS = [
    ("queues/q", {"subscriptions": ["in"]}, {"max_messages": 50}),
    ("topic-endpoints/e", {"subscription": "in"}, {"max_messages": 50}),
    ("users/u", {"password": "first"}, {"password": "second"}),
    ("profiles/p", {}, {"publish": ["a"]}),
    ("topic-templates/u", {"levels": [{"text": "a"}]}, {"description": "new"}),
    ("receivers/r", {"url": URL_OF_NOTHING, "signing_secret": "a"}, {"signing_secret": "b"}),
    ("rules/r", RULE, {"description": "new"}),
    ("events/e", {"topic": "in"}, {"description": "new"}),
    ("replay-log", {}, {"paused": True}),
    ("tenants/another", {}, {"max_connections": 5}),
    ("links/far", {"secret": "first"}, {"secret": "second"}),
]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def _shared_mesh(tmp_path_factory):
    async with LocalMesh(tmp_path_factory.mktemp("conditional")) as mesh:
        mesh.add_site("eu", nodes=3)
        await mesh.start()
        yield mesh


@pytest_asyncio.fixture(loop_scope="module")
async def tenant(eu, name):
    await call(eu, "PUT", f"tenants/{name}", {})
    await put(eu, "topic-templates", "t", name, levels=[{"text": "out"}])
    return name


async def ask(node, tenant, method, path, document=None, **headers):
    """Returns the status, the ETag and the answer."""
    url = URL(f"{node.http_url}/api/v1/{path}", encoded=True).update_query(tenant=tenant)
    sent = {name.replace("_", "-"): value for name, value in headers.items()}
    async with aiohttp.request(method, url, json=document, headers=sent) as response:
        return response.status, response.headers.get("ETag"), await response.json()


async def publish(site, tenant, count):
    async with meshmq.connect(f"{site.url}/{tenant}") as client:
        for _ in range(count):
            await client.publish("in", b"0123456789" * 10)


@pytest.mark.parametrize(("path", "settings", "change"), OBJECTS)
async def test_a_change_is_made_only_to_the_settings_that_were_read(
    eu, tenant, path, settings, change
):
    one, other = (partial(ask, node, tenant) for node in eu.nodes[:2])
    assert (await one("PUT", path, settings, If_Match="*"))[0] == 412
    status, first, _ = await one("PUT", path, settings, If_None_Match="*")
    assert status == 200 and first
    assert (await other("PUT", path, settings, If_None_Match="*"))[0] == 412
    await publish(eu, tenant, 1)
    assert (await other("GET", path))[1] == first

    status, second, _ = await other("PUT", path, settings | change, If_Match=f'"x", {first}')
    assert status == 200 and second != first
    for method, tag in ("PUT", first), ("DELETE", first), ("PUT", f"W/{second}"):
        status, _, refusal = await one(method, path, settings, If_Match=tag)
        assert (status, refusal["code"]) == (412, "precondition-failed")
    assert (await one("GET", path))[1] == second

    assert (await one("DELETE", path, If_Match=second))[0] == 200
    assert (await one("PUT", path, settings))[1] not in (first, second)


async def test_of_changes_at_once_on_every_node_only_one_is_made(eu, tenant):
    for path, key in ("mesh/policy", "outbox_max_messages"), ("replay-log", "max_bytes"):
        _, tag, _ = await ask(eu.nodes[0], tenant, "PUT", path, {})
        rivals = (
            ask(eu.nodes[number % 3], tenant, "PUT", path, {key: 1000 + number}, If_Match=tag)
            for number in range(9)
        )
        statuses = [status for status, _, _ in await asyncio.gather(*rivals)]
        assert sorted(statuses) == [200, *[412] * 8]
        assert (await ask(eu.nodes[0], tenant, "GET", path))[2][key] == 1000 + statuses.index(200)


async def test_a_tag_says_nothing_of_the_settings_and_outlasts_a_repeated_declaration(eu, tenant):
    one = partial(ask, eu.nodes[0], tenant)
    tags = [(await one("PUT", "queues/q", {}))[1] for _ in range(2)]
    assert tags[0] and tags[0] == tags[1]
    receivers = ({"url": URL_OF_NOTHING, "signing_secret": each} for each in "aba")
    assert len({(await one("PUT", "receivers/r", each))[1] for each in receivers}) == 3


async def test_a_precondition_is_never_ignored(eu, tenant):
    one = partial(ask, eu.nodes[0], tenant)
    _, tag, _ = await one("PUT", "queues/q", {})
    for path, text in ("queues/q", "bare"), ("queues/q", ""), ("queues/q/messages", tag or "*"):
        status, _, refusal = await one("DELETE", path, If_Match=text)
        assert (status, refusal.get("code")) == (400, "invalid-header")


async def test_the_openapi_document_has_the_tag_of_every_object(eu):
    paths = (await call(eu, "GET", "openapi.json"))["paths"]
    replaceable = [operations for operations in paths.values() if "put" in operations]
    assert len(replaceable) >= len(OBJECTS) + 1
    for operations in replaceable:
        assert "ETag" in operations["get"]["responses"]["200"]["headers"]
        for method in operations.keys() - {"get"}:
            assert "If-Match" in [each["name"] for each in operations[method]["parameters"]]
            assert "412" in operations[method]["responses"]


@pytest.mark.parametrize(
    ("method", "path", "document", "count"),
    [
        ("DELETE", "queues/q", None, 3),
        ("DELETE", "queues/q/messages", None, 3),
        ("DELETE", "topic-endpoints/e", None, 3),
        ("DELETE", "rules/r", None, 3),
        ("PATCH", "queues/q", {"overflow": "drop-oldest", "max_messages": 1}, 2),
        ("POST", "queues/q/replay", {}, 3),
        ("POST", "replay-log/trim", {"before_time": None}, 3),
        ("PUT", "replay-log", {"max_bytes": 1}, 3),
        ("DELETE", "replay-log", None, 3),
    ],
)
async def test_no_more_messages_are_destroyed_than_were_agreed_to(
    eu, tenant, method, path, document, count
):
    one = partial(ask, eu.nodes[0], tenant)
    held = {"queues": {"q": {"subscriptions": ["in"]}}, "rules": {"r": RULE}, "replay_log": {}}
    await one("POST", "definitions", held | {"topic_endpoints": {"e": {"subscription": "in"}}})
    await publish(eu, tenant, 3)
    status, _, refusal = await one(method, f"{path}?discard={count - 1}", document)
    assert (status, refusal["code"]) == (409, "messages-would-be-lost")
    assert refusal["messages"] == count
    for each in ("queues/q", "topic-endpoints/e", "rules/r", "replay-log"):
        assert (await one("GET", each))[2]["depth"] == 3
    assert (await one(method, f"{path}?discard={count}", document))[0] == 200


@pytest.mark.parametrize(
    "words",
    [
        "queue purge q",
        "rule delete r",
        "replay start q",
        "replay-log trim --all",
        "replay-log delete",
        "apply no-log.yaml",
    ],
)
async def test_the_command_line_asks_again_if_more_have_arrived(eu, tenant, words, tmp_path):
    (tmp_path / "no-log.yaml").write_text("replay_log: {max_bytes: 1}")
    await put_queue(eu, "q", "in", tenant=tenant)
    await put(eu, "rules", "r", tenant, **RULE)
    await call(eu, "PUT", f"replay-log?tenant={tenant}", {})
    await publish(eu, tenant, 1)
    keyboard, terminal = pty.openpty()
    url = f"--url={eu.nodes[0].http_url}/{tenant}"
    try:
        async with started(*words.split(), url, stdin=terminal, cwd=tmp_path) as process:
            assert b" 1 message" in await process.stderr.readuntil(b"[y/N]")
            await publish(eu, tenant, 2)
            os.write(keyboard, b"y\n")
            assert b"destroy 3 messages" in await process.stderr.readuntil(b"[y/N]")
            assert await depth(eu, "q", tenant) == await depth(eu, "#RULE/r", tenant) == 3
            os.write(keyboard, b"y\n")
            assert "3 messages" in (await ended(process)).text
    finally:
        os.close(keyboard)
        os.close(terminal)


async def test_what_depends_on_an_object_is_named(eu, tenant):
    async def dependents(path):
        found = (await call(eu, "GET", f"{path}/dependents?tenant={tenant}"))["dependents"]
        return [(each["kind"], *each["names"], each["blocks"]) for each in found]

    await put(eu, "profiles", "p", tenant)
    await put(eu, "users", "ann", tenant, profile="p")
    await put_queue(eu, "q", tenant=tenant, owner="ann")
    await put_queue(eu, "work", tenant=tenant, dead_letter_queue="q")
    await put(eu, "rules", "r", tenant, queue="q", topic_template="t", owner="ann")
    assert await dependents("queues/q") == [("rule", "r", True), ("queue", "work", False)]
    assert await dependents("queues/work") == []
    assert await dependents("users/ann") == [("rule", "r", False), ("queue", "q", False)]
    assert await dependents("profiles/p") == [("user", "ann", True)]
    assert await dependents("topic-templates/t") == [("rule", "r", True)]
    assert ("rule", "r", False) in await dependents(f"tenants/{tenant}")
    deleted = await run("user", "delete", "ann", f"--url={eu.nodes[0].http_url}/{tenant}")
    assert deleted.status == 0 and "Rule 'r' will stop" in deleted.stderr
