"""The subjects that real issuers write can name users, with rights of their own."""

from urllib.parse import quote, urlencode

import pytest

from meshmq_node.statemachine.access.patterns import Patterns
from tests.support import command_line
from tests.support.admin import call
from tests.support.oauth_issuer import KEYS, OAUTH, public, token
from tests.support.rest import post
from tests.support.users import (
    DENIED,
    LOGIN_FAILED,
    PASSWORD,
    PROTOCOLS,
    audit,
    basic,
    outcome,
    put_user,
    try_each_protocol,
    try_login,
    visit,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")

TILL = "system:serviceaccount:shop:till"
SUBJECTS = (
    TILL,
    "auth0|5f7c8ec7c33c6c004bbafe82",
    "sb-till!b1207|xsuaa!t99",
    "Zx81@clients",
    "repo:shop/till:ref:refs/heads/main",
    "spiffe://shop.example/ns/shop/sa/till",
    "CN=till,O=Shop 100%",
    "x" * 255,
)


@pytest.fixture
def oauth():
    return OAUTH | {"jwks": {"keys": [public(KEYS["old"])]}}


async def test_each_subject_has_its_own_rights_and_survives_an_export(node, name, oauth):
    await call(node, "PUT", f"tenants/{name}", {"oauth": oauth})
    for number, subject in enumerate(SUBJECTS):
        await put_user(node, name, subject, password=None, publish=[f"t/{number}"])
    exported = await call(node, "GET", f"definitions?tenant={name}")
    for subject in SUBJECTS:
        await call(node, "DELETE", f"users/{quote(subject, safe='')}?tenant={name}")
    await call(node, "POST", f"definitions?tenant={name}", exported)
    for number, subject in enumerate(SUBJECTS):
        async with visit("mqtt", node, f"@{name}", token(sub=subject)) as visitor:
            await visitor.publish(f"t/{number}")
            assert await outcome(visitor.publish(f"t/{number + 1}")) == DENIED
    assert tuple(each["user"] for each in await audit(node, name, "denial")) == SUBJECTS


async def test_a_name_with_colons_logs_in_by_password(node, name):
    await call(node, "PUT", f"tenants/{name}", {})
    till = await put_user(node, name, TILL, publish=["own/$client-username/>"])
    for protocol in PROTOCOLS:
        async with visit(protocol, node, till) as visitor:
            await visitor.publish(f"own/{TILL}/a")
            assert await outcome(visitor.publish("own/system/a")) == DENIED
    assert await try_each_protocol(node, till, "wrong") == {LOGIN_FAILED}


async def test_in_http_basic_no_name_shuts_out_another(node, name, oauth):
    async def whoami(login, password=PASSWORD):
        path = f"/api/v1/whoami?tenant={name}"
        return (await node.request("GET", path, headers=basic(login, password)))[1].get("user")

    await call(node, "PUT", f"tenants/{name}", {"oauth": oauth | {"default_user": "a"}})
    await put_user(node, name, "a", password="b:word")
    await put_user(node, name, "a:b")
    await put_user(node, name, "100%25")
    assert [await whoami("a", "b:word"), await whoami("a%3Ab")] == ["a", "a:b"]
    assert await whoami("100%25") == "100%25"
    assert await whoami(TILL, token(sub=TILL)) == TILL


async def test_a_token_logs_in_beside_its_subject_whoever_else_is_a_user(node, name, oauth):
    async def whoami(login, subject, query=""):
        headers = basic(login, token(sub=subject))
        return (await node.request("GET", f"/api/v1/whoami{query}", headers=headers))[1].get("user")

    await call(node, "PUT", f"tenants/{name}", {"oauth": oauth | {"default_user": "system"}})
    await put_user(node, name, "system", password=None)
    assert await whoami(f"{TILL}@{name}", TILL) == TILL
    # This is how the command line and the console write it.
    assert await whoami(quote(f"{TILL}@{name}", safe=""), TILL) == TILL
    assert await whoami("Zx81@clients", "Zx81@clients", f"?tenant={name}") == "Zx81@clients"


async def test_a_misspelt_tenant_is_not_taken_for_part_of_a_subject(node, oauth):
    await call(node, "PATCH", "tenants/default", {"oauth": oauth | {"default_user": "guest"}})
    await put_user(node, "default", "guest", password=None)
    mail = token(sub="bo@mail.example")
    assert await try_login("mqtt", node, "bo@mail.example", mail) == "ok"
    assert await try_login("mqtt", node, "bo@mail.example@shpo", mail) == LOGIN_FAILED


async def test_a_password_may_end_in_a_token_where_none_is_taken(node, name):
    await call(node, "PUT", f"tenants/{name}", {})
    ann = await put_user(node, name, "ann", password=(password := f"a:{token()}"))
    assert await try_login("rest", node, ann, password) == "ok"


async def test_the_longest_name_logs_in_with_its_tenant_after_it(node, name):
    await call(node, "PUT", f"tenants/{name}", {})
    assert await try_login("native", node, await put_user(node, name, "é" * 256)) == "ok"
    assert await try_login("native", node, "é" * 257) == "invalid-url"


async def test_a_webhooks_fixed_token_may_hold_such_a_name(node, name):
    await call(node, "PUT", f"tenants/{name}", {})
    till = await put_user(node, name, "shop:till/1", publish=["t/>"])

    async def status(login):
        query = urlencode({"access_token": f"{login}:{PASSWORD}"})
        return (await post(node, f"/TOPIC/t/a?{query}", b"")).status

    assert await status(till) == 200
    await put_user(node, name, "shop")
    assert await status(quote(till)) == 200


async def test_semp_and_the_command_line_take_such_a_name(node, name):
    await call(node, "PUT", f"tenants/{name}", {})
    subject, path = "repo:shop/till", f"/SEMP/v2/config/msgVpns/{name}/clientUsernames"
    user = {"clientUsername": subject, "password": "word", "enabled": True}
    assert (await node.request("POST", path, json=user))[0] == 200
    _, answer = await node.request("GET", f"{path}/{quote(subject, safe='')}")
    assert answer["data"]["clientUsername"] == subject
    await put_user(node, name, subject, "PATCH", role="viewer")
    await put_user(node, name, "repo")
    url = f"http://{quote(subject, safe='')}:word@{node.host}:{node.http_port}/{name}"
    shown = await command_line.run("user", "show", subject, "--json", "--url", url)
    assert shown.document["name"] == subject


async def test_a_name_that_looks_like_a_pattern_is_refused(node):
    for bad in ("a*", "a>", "!a", "#a", " a", "x" * 257):
        status, error = await node.request("PUT", f"/api/v1/users/{quote(bad)}", json={})
        assert (status, error["code"]) == (400, "invalid-user-name")


async def test_a_name_with_a_slash_widens_no_grant_and_escapes_no_exception():
    assert not Patterns(("own/$client-username/>",), "a/b").allows("own/a/b/c")
    patterns = Patterns((">", "!own/$client-username/pay"), "a/b")
    assert [patterns.allows(each) for each in ("own/a/b/pay", "other")] == [False, True]
