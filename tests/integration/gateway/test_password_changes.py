"""A password is changed with no outage, and a client that is refused meanwhile keeps trying."""

import asyncio
import contextlib
import time

import aiohttp
import pytest
import pytest_asyncio

import meshmq
import meshmq.sync
from meshmq.client.credentials import Credential
from meshmq_node.tools.local import LocalMesh
from tests.support import command_line
from tests.support.admin import call, depth, put_queue
from tests.support.load import take
from tests.support.oauth_issuer import token
from tests.support.old_site import start_old_site
from tests.support.releases import Release
from tests.support.users import (
    DENIED,
    LOGIN_FAILED,
    PASSWORD,
    PROTOCOLS,
    audit,
    basic,
    outcome,
    publish_as_admin,
    put_user,
    try_each_protocol,
    try_login,
    visit,
)
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

KEEP = {"keep_old_password": True}


@pytest_asyncio.fixture(loop_scope="module")
async def ann(node, name):
    await call(node, "PUT", f"tenants/{name}", {})
    return await put_user(node, name, "ann", publish=["t/>"], subscribe=["t/>"], queues=["q"])


def url_of(node, tenant, login="ann"):
    return f"meshmq://{login}@{node.host}:{node.port}/{tenant}"


async def working(node, login, *passwords):
    results = await asyncio.gather(*(try_login("rest", node, login, each) for each in passwords))
    return [each for each, result in zip(passwords, results, strict=True) if result == "ok"]


async def test_both_passwords_work_until_the_old_one_is_retired(node, name, ann):
    async with contextlib.AsyncExitStack() as stack:

        async def listen(password):
            visits = [visit(each, node, ann, password) for each in PROTOCOLS]
            return [await (await stack.enter_async_context(each)).listen("t/>") for each in visits]

        early = await listen(PASSWORD)
        await put_user(node, name, "ann", "PATCH", password="new", **KEEP)
        assert await try_each_protocol(node, ann) == {"ok"}
        late = await listen("new")
        await publish_as_admin(node, name, "t/a")
        assert {await read() for read in early + late} == {b"a"}
        user = await call(node, "DELETE", f"users/ann/old-password?tenant={name}")
        assert (user["has_password"], user["has_old_password"]) == (True, False)
        endings = [await outcome(read()) for read in early]
        assert endings == [LOGIN_FAILED, "hung up", DENIED, LOGIN_FAILED]
        await publish_as_admin(node, name, "t/b")
        assert {await read() for read in late} == {b"b"}
    assert await try_each_protocol(node, ann) == {LOGIN_FAILED}
    assert (await audit(node, name, "change"))[-1]["action"].endswith("users/ann/old-password")


async def test_what_each_change_makes_of_the_old_password(node, name, ann):
    async def after(method, **change):
        await call(node, method, f"users/ann?tenant={name}", change)
        return await working(node, ann, "a", "b")

    async def refusal(**change):
        status, error = await node.request("PATCH", f"/api/v1/users/ann?tenant={name}", json=change)
        assert status == 400
        return error["message"]

    assert await after("PATCH", password="b", old_password="a") == ["a", "b"]
    assert await after("PUT", description="no word of passwords") == ["a", "b"]
    assert await after("PUT", password="b", **KEEP) == ["a", "b"]
    shown = await call(node, "GET", f"users/ann?tenant={name}")
    assert shown["has_old_password"] and "argon" not in str(shown)
    assert await after("PUT", **shown) == ["a", "b"]
    assert "still has an old password" in await refusal(password="c", **KEEP)
    assert "null old_password" in await refusal(password="c", old_password=None, **KEEP)
    assert "cannot have an old one" in await refusal(password=None, old_password="a")
    assert await after("PATCH", password="a", **KEEP) == ["a", "b"]  # The password is changed back.
    assert await after("PATCH", password="c") == []


async def test_a_console_session_lasts_as_long_as_its_password(node, name, ann):
    jar, headers = aiohttp.CookieJar(unsafe=True), {"X-Requested-With": "MeshMQ"}
    async with aiohttp.ClientSession(node.http_url, cookie_jar=jar, headers=headers) as browser:

        async def status(method="GET", path="/api/v1/whoami", **options):
            async with browser.request(method, path, **options) as response:
                return response.status

        await status("POST", "/session", headers=basic(ann))
        await put_user(node, name, "ann", "PATCH", password="new", **KEEP)
        assert await status() == 200
        await status("POST", "/session", headers=basic(ann))
        assert await status() == 200
        await put_user(node, name, "ann", "PATCH", old_password=None)
        assert await status() == 401


async def test_definitions_change_and_retire_a_password_and_never_show_one(node, name, ann):
    async def apply(**user):
        document = {"tenants": {name: {"users": {"ann": user}}}}
        answer = await call(node, "POST", "definitions", document)
        assert "argon" not in str(answer)
        return [sorted(each["settings"]) for each in answer["changes"]]

    await apply()
    assert await apply(password="new", **KEEP) == [["old_password", "password"]]
    assert await apply(password="new", **KEEP) == await apply() == []
    assert await apply(password="new", old_password=PASSWORD) == []
    assert "password" not in str(await call(node, "GET", f"definitions?tenant={name}"))
    assert await working(node, ann, PASSWORD, "new") == [PASSWORD, "new"]
    assert await apply(old_password=None) == [["old_password"]]
    assert await working(node, ann, PASSWORD, "new") == ["new"]


@pytest.mark.system
async def test_commands_change_a_password_under_a_command_that_runs(node, name, ann, tmp_path):
    async def manage(*words, **options):
        url = f"http://admin:{node.password}@{node.host}:{node.http_port}/{name}"
        return (await command_line.run("user", *words, "--json", "--url", url, **options)).document

    (file := tmp_path / "password").write_text(PASSWORD, encoding="utf-8")
    await put_queue(node, "q", "t/>", tenant=name)
    words = "consume", "q", "--count", "2", "--raw", "--url", url_of(node, name)
    environment = {"MESHMQ_ADMIN_PASSWORD_FILE": str(file)}
    async with command_line.started(*words, environment=environment) as consumer:
        await publish_as_admin(node, name, "t/first\n")
        await command_line.line_with(consumer.stdout, "first")
        change = "update", "ann", "--password-file", "-", "--keep-old-password"
        assert (await manage(*change, given=b"new"))["has_old_password"]
        assert not (await manage("retire-password", "ann"))["has_old_password"]
        await command_line.line_with(consumer.stderr, "still trying")
        file.write_text("new")
        await publish_as_admin(node, name, "t/second")
        assert "second" in (await command_line.ended(consumer)).text


async def test_a_client_that_is_refused_keeps_trying_and_takes_its_new_password(node, name, ann):
    await put_queue(node, "q", "t/>", tenant=name)
    vault, refusals = [PASSWORD], []
    options = {"password": lambda: vault[0], "on_refused": refusals.append}
    async with (
        meshmq.connect(url_of(node, name), **options) as client,
        client.consume("q") as queue,
    ):
        await put_user(node, name, "ann", "PATCH", password="new")
        await eventually(lambda: len(refusals) >= 2)
        receipt = client.publish_nowait("t/a", "waited")
        vault[0] = "new"
        await receipt
        assert (await take(queue, 1))[0].text == "waited"
    assert {type(each) for each in refusals} == {meshmq.LoginFailed}


async def test_a_fixed_password_outlasts_a_user_that_is_disabled_for_a_while(node, name, ann):
    await put_user(node, name, "ann", "PATCH", password="word")
    await put_queue(node, "q", "t/>", tenant=name)
    refusals, url = [], url_of(node, name, "ann:word")
    client = await asyncio.to_thread(meshmq.sync.connect, url, on_refused=refusals.append)
    try:
        async with meshmq.connect(url, timeout=0.5) as hasty:
            await put_user(node, name, "ann", "PATCH", enabled=False)
            await eventually(lambda: refusals and hasty._session.refusal)
            calls = hasty.publish("t/a"), hasty.consume("q").__aenter__()
            for error in await asyncio.gather(*calls, return_exceptions=True):
                assert error.code == "not-sent" and "could not log in again" in str(error)
        await put_user(node, name, "ann", "PATCH", enabled=True)
        await asyncio.to_thread(client.publish, "t/a")
    finally:
        await asyncio.to_thread(client.close)
    assert await depth(node, "q", name) == 1


async def test_a_first_login_with_a_wrong_password_fails_at_once(node, name, ann):
    with pytest.raises(meshmq.LoginFailed):
        await meshmq.connect(url_of(node, name), password=lambda: "wrong", timeout=3600)
    assert len(await audit(node, name, "login")) == 1
    with pytest.raises(meshmq.InvalidInput, match="only one"):
        meshmq.connect(url_of(node, name, "ann:word"), password="word")


async def test_only_a_fixed_token_past_its_expiry_counts_as_expired():
    sources = token(exp=time.time() - 1), token(), "a.b.c", "word", lambda: token(seconds=-1)
    expired = [Credential("token", each).has_expired() for each in sources]
    assert expired == [True, False, False, False, False]


async def test_the_operators_old_password_and_its_sessions_work_beside_the_new(tmp_path):
    new, old = tmp_path / "new", tmp_path / "old"
    new.write_text("first")
    files = {"MESHMQ_ADMIN_PASSWORD_FILE": str(new), "MESHMQ_OLD_ADMIN_PASSWORD_FILE": str(old)}
    jar, headers = aiohttp.CookieJar(unsafe=True), {"X-Requested-With": "MeshMQ"}
    async with LocalMesh(tmp_path / "mesh") as mesh:
        (node,) = mesh.add_site("eu", 1, environment=files).nodes
        await node.start()
        async with aiohttp.ClientSession(node.http_url, cookie_jar=jar, headers=headers) as browser:

            async def is_active():
                return (await (await browser.get("/session")).json())["active"]

            async def has_ended():
                return not await is_active()

            await browser.post("/session", headers=basic("admin", "first"))
            old.write_text("first")
            new.write_text("second")
            await eventually(lambda: working(node, "admin", "second"))
            assert await working(node, "admin", "first") and await is_active()
            old.unlink()
            await eventually(has_ended)


@pytest.mark.system
async def test_a_node_of_the_last_release_follows_new_names_and_plain_changes(tmp_path):
    async with LocalMesh(tmp_path / "mesh") as mesh:
        site = await start_old_site(mesh, release := Release("0.1.0", tmp_path / "release"))
        old, new, _ = site.nodes
        await new.stop()
        release.uninstall(new)
        await mesh.start()
        till = await put_user(new, "default", "shop:till/1")
        await put_user(new, "default", "shop:till/1", "PATCH", password="new", old_password=None)
        assert await try_login("mqtt", old, till, "new") == "ok"
        change = {"password": "newer", **KEEP}
        _, error = await new.request("PATCH", "/api/v1/users/shop:till%2F1", json=change)
        assert error["code"] == "upgrade-unfinished"
