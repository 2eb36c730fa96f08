"""The API reports rules and receivers truly: in a dry run, after an edit, and in an outage."""

import asyncio
import json

import pytest
import pytest_asyncio
from aiohttp import web

import meshmq
from tests.support.admin import call, put_queue
from tests.support.receivers import put, rule_reaches, serving
from tests.support.users import basic, guarded, put_user
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

RULE = {"subscriptions": ["in/>"], "topic_template": "out"}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def _shared_mesh(tmp_path_factory):
    async with guarded(tmp_path_factory.mktemp("rules"), eu=1) as mesh:
        yield mesh


@pytest_asyncio.fixture(loop_scope="module")
async def tenant(eu, name):
    await call(eu, "PUT", f"tenants/{name}", {})
    for topic in ("in", "out"):
        await put(eu, "topic-templates", topic, name, levels=[{"text": topic}, {"text": "1"}])
    return name


async def ask(site, tenant, method, path, document, headers=None):
    path = f"/api/v1/{path}?tenant={tenant}"
    return (await site.nodes[0].request(method, path, json=document, headers=headers))[1]


async def tried(site, tenant, sample=None, **settings):
    sample = {"rule": RULE | settings, "body": {}} | (sample or {})
    return await ask(site, tenant, "POST", "rules/r/test", sample)


async def test_a_dry_run_needs_the_rights_and_the_queues_that_the_rule_would(eu, tenant):
    await put_user(eu, tenant, "ann", publish=[">"], subscribe=["in/>", "!in/private"])
    assert (await tried(eu, tenant, owner="ann"))["outcome"] == "published"
    barred = await tried(eu, tenant, owner="ann", subscriptions=["other/>"])
    assert barred["outcome"] == "not-authorized" and "may not subscribe" in barred["message"]
    part = {"topic": "other/1", "levels": [{"text": "a"}]}
    assert (await tried(eu, tenant, part, owner="ann", subscriptions=[">"]))["steps"][-1][
        "topic"
    ] == "a"
    unread = await tried(eu, tenant, {"topic": "in/private"}, owner="ann")
    assert unread["reason"] == "not-authorized"
    assert "user 'bob'" in (await tried(eu, tenant, owner="bob"))["message"]
    assert "queue 'q'" in (await tried(eu, tenant, queue="q", subscriptions=[]))["message"]
    to_queue = {"levels": [{"text": each} for each in meshmq.queue_topic("q").split("/")]}
    assert (await tried(eu, tenant, to_queue))["reason"] == "bad-topic"
    await put_queue(eu, "q", "in/>", tenant=tenant, selector="size = 1")
    assert (await tried(eu, tenant, to_queue))["outcome"] == "published"
    assert (await tried(eu, tenant, queue="q", subscriptions=[]))["outcome"] == "dropped"


async def test_a_dry_run_finds_a_cycle_only_if_the_event_would_keep_going_round(eu, tenant):
    alone = await tried(eu, tenant, topic_template="in")
    assert alone.get("reason") == "hop-limit" and "feeds itself" in alone["message"]
    once = {"topic_template": "in", "payload_filter": "new", "fields": ["id"]}
    assert (await tried(eu, tenant, {"body": {"new": True}}, **once))["outcome"] == "published"
    await put(eu, "rules", "back", tenant, subscriptions=["out/>"], topic_template="in")
    assert "through 'back'" in (await tried(eu, tenant))["message"]


async def test_only_a_named_owner_replaces_the_operator(eu, tenant):
    ann = basic(await put_user(eu, tenant, "ann", role="admin"))
    rule = await put(eu, "rules", "r", tenant, **RULE)
    for method, document in ("PATCH", {}), ("PUT", rule), ("PUT", RULE):
        saved = await ask(eu, tenant, method, "rules/r", document | {"description": method}, ann)
        assert (saved["owner"], saved["description"]) == ("admin", method)
    await rule_reaches(eu, "r", tenant, state="running")
    change = {"subscriptions": ["other"]}
    refusal = await ask(eu, tenant, "PATCH", "rules/r", change, ann)
    assert refusal["code"] == "not-authorized" and "another owner" in refusal["remedy"]
    saved = await ask(eu, tenant, "PATCH", "rules/r", change | {"owner": "ann"}, ann)
    assert saved["owner"] == "ann"


async def test_a_new_description_repeats_no_request(eu, tenant):
    async with serving() as server, meshmq.connect(f"{eu.url}/{tenant}") as client:
        release = asyncio.Event()

        async def answer(post):
            await release.wait()

        server.answer = answer
        await put(eu, "receivers", "to", tenant, url=server.url)
        await put(eu, "rules", "r", tenant, subscriptions=["in"], receiver="to")
        await client.publish("in", b"1")
        await eventually(lambda: server.asked)
        for path in ("rules/r", "receivers/to"):
            await ask(eu, tenant, "PATCH", path, {"description": "new"})
        release.set()
        await rule_reaches(eu, "r", tenant, posted=1)
        assert len(server.asked) == 1


@pytest.mark.parametrize("limits", [{}, {"max_attempts": 1}])
async def test_an_outage_shows_on_the_receiver_and_ends_with_its_next_answer(eu, tenant, limits):
    async def receiver_is(state):
        receiver = await ask(eu, tenant, "GET", "receivers/to", None)
        assert receiver["state"] == state
        return receiver

    async def answer(post):
        return web.Response(status=status)

    async with serving() as server, meshmq.connect(f"{eu.url}/{tenant}") as client:
        server.answer, status = answer, 503
        await put(eu, "receivers", "to", tenant, url=server.url, retry_delay_max_ms=20, **limits)
        await receiver_is("unused")
        await put(eu, "rules", "r", tenant, subscriptions=["in"], receiver="to")
        await client.publish("in", b"1")
        failing = await eventually(lambda: receiver_is("failing"))
        assert "answered 503" in failing["problem"]["message"]
        assert failing["depth"] == (0 if limits else 1)
        status = 200
        await client.publish("in", b"2")
        await rule_reaches(eu, "r", tenant, state="running", depth=0, problem=None)
        assert (await receiver_is("ok"))["problem"] is None


async def test_a_rules_problem_with_a_full_queue_ends_when_there_is_room(eu, tenant):
    await put_queue(eu, "out", "out/>", tenant=tenant, max_messages=1)
    await put(eu, "rules", "r", tenant, **RULE)
    async with meshmq.connect(f"{eu.url}/{tenant}") as client:
        for _ in range(2):
            await client.publish("in/1", b"1")
    assert (await rule_reaches(eu, "r", tenant, state="retrying"))["problem"]
    await put_queue(eu, "out", "out/>", tenant=tenant)
    await rule_reaches(eu, "r", tenant, published=2, problem=None)


@pytest.mark.parametrize(
    "typed",
    [
        {"auth": {"type": "bearer", "token": "(secret)more"}},
        {"secret_headers": {"X-Hush": "more(secret)"}},
        {"headers": {"X-Plain": "(secret)"}},
        {"url": "https://receiver.invalid/in?sig=(secret)more"},
    ],
)
async def test_text_that_is_added_to_a_hidden_secret_is_refused(eu, tenant, typed):
    await put(eu, "receivers", "to", tenant, url="https://receiver.invalid/in?sig=1")
    refusal = await ask(eu, tenant, "PATCH", "receivers/to", typed)
    assert refusal.get("code") == "invalid-setting" and "more" not in json.dumps(refusal)


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"max_attempts": "a"}, "It must be a whole number above 0, of at most 9 digits, or null."),
        ({"dead_letter_statuses": [1]}, "each a whole number from 300 to 599."),
        ({"method": "GET"}, '"POST" or "PUT".'),
        ({"auth": {"type": "basic", "username": 1}}, "Give a string in auth.username."),
        ({"auth": {"type": "bearer"}}, "It needs 'token'."),
    ],
)
async def test_a_refusal_says_in_words_what_a_setting_takes(eu, tenant, settings, remedy):
    assert (await ask(eu, tenant, "PUT", "receivers/to", settings))["remedy"].endswith(remedy)
