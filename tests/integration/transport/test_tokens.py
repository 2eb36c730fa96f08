"""OAuth tokens, from an issuer of the test's own on loopback."""

import asyncio
import itertools
import sys
import time

import jwt
import pytest
import pytest_asyncio

import meshmq
import meshmq.sync
from meshmq.wire import TOKEN_CHARACTERS_MAX
from tests.support import command_line, mqtt, mqtt_packets
from tests.support.admin import call, depth, put_queue
from tests.support.load import take
from tests.support.logs import checked_logs, log_of
from tests.support.oauth_issuer import KEYS, OAUTH, issuing, public, token
from tests.support.users import (
    DENIED,
    LOGIN_FAILED,
    PROTOCOLS,
    NodeRefused,
    audit,
    outcome,
    put_user,
    try_each_protocol,
    try_login,
    visit,
)
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

BRIEF_S = 3
PROTON = """
import sys
from proton.handlers import MessagingHandler
from proton.reactor import Container

class Program(MessagingHandler):
    def on_start(self, event):
        url, user, token = sys.argv[1:]
        options = {"allowed_mechs": "PLAIN", "allow_insecure_mechs": True}
        connection = event.container.connect(url, user=user, password=token, **options)
        event.container.create_sender(connection, None)

    def on_disconnected(self, event):
        print("turned away")

    def on_sendable(self, event):
        print("may send")

Container(Program()).run()
"""


@pytest.fixture
def node(secured_mesh):
    with checked_logs(secured_mesh):
        yield secured_mesh.nodes[0]
    assert "eyJ" not in log_of(secured_mesh.nodes[0])


@pytest_asyncio.fixture(loop_scope="module", autouse=True)
async def issuer(node, name):
    """This test's tenant takes its tokens, and has the user ann."""
    async with issuing() as issuer:
        await call(node, "PUT", f"tenants/{name}", {"oauth": issuer.oauth})
        await put_user(node, name, "ann", password=None, publish=["t/>"], subscribe=["t/>"])
        yield issuer
    await call(node, "DELETE", f"tenants/{name}?discard={2**62}")


async def lose_keys(node, name, issuer):
    """The issuer goes down, and the node has none of its keys."""
    issuer.status = 500
    oauth = issuer.oauth | {"jwks_url": f"{issuer.url}/keys?again"}
    await call(node, "PUT", f"tenants/{name}", {"oauth": oauth})


def url_of(node, tenant):
    return f"meshmq://{node.host}:{node.port}/{tenant}"


async def test_a_bad_token_is_refused_with_a_logged_reason(node, name):
    bad = [
        (token(seconds=-1), "has expired"),
        (token(algorithm="none"), "is unsigned"),
        (token(algorithm="HS256", key="k" * 32), "not signed with a public key"),
        (token(aud="another"), "another audience"),
        (token(iss="another"), "another issuer"),
        (token(iss="issuer"), "another issuer"),  # This is a substring of the right issuer.
        (token(key=KEYS["stranger"]), "signature is wrong"),
        (token("stranger"), "a key that the issuer does not list"),
        (token(exp=None), "lacks exp"),
        (token(nbf=time.time() + 3600), "not valid yet"),
        (token(sub="bob"), "names no user"),
        (token(sub="admin"), "names no user"),
        (token(sub="#rest"), "starts with #"),
        ("eyJ.e30.", "malformed"),
    ]
    for text, reason in bad:
        start, before = len(log_of(node)), len(await audit(node, name, "login"))
        assert await try_each_protocol(node, f"@{name}", text) == {LOGIN_FAILED}
        entries = (await audit(node, name, "login"))[before:]
        assert [reason in each["outcome"] for each in entries] == [True] * len(PROTOCOLS)
        assert log_of(node)[start:].count(reason) == len(PROTOCOLS)
    for protocol in PROTOCOLS:
        async with visit(protocol, node, f"someone-else@{name}", token()) as visitor:
            await visitor.publish("t/a")
            assert await outcome(visitor.publish("u/a")) == DENIED
    assert await try_each_protocol(node, "@default", token()) == {LOGIN_FAILED}


async def test_a_connection_ends_when_its_token_expires(node, name):
    async def ending(protocol, seconds):
        async with visit(protocol, node, f"@{name}", token(seconds=seconds)) as visitor:
            return await outcome((await visitor.listen("t/a"))())

    async def attempt(protocol):
        """On a busy machine, a brief token may not last until its client is listening."""
        try:
            return await ending(protocol, BRIEF_S)
        except (NodeRefused, meshmq.LoginFailed):
            return await ending(protocol, 20)

    endings = await asyncio.gather(*map(attempt, PROTOCOLS))
    assert endings == [LOGIN_FAILED, "hung up", DENIED, LOGIN_FAILED]


async def test_keys_rotate_and_outlast_their_issuer(node, name, issuer):
    login, old = f"@{name}", token()
    assert await try_login("native", node, login, old) == "ok"
    assert await try_login("mqtt", node, login, f"OAUTH~profile~{token()}") == "ok"
    assert issuer.fetches == 1
    issuer.listed = ["new"]
    assert await try_login("native", node, login, token("new")) == "ok"
    assert await try_login("native", node, login, old) == LOGIN_FAILED
    issuer.status, before = 500, issuer.fetches
    strangers = [try_login("rest", node, login, token("stranger")) for _ in range(10)]
    assert set(await asyncio.gather(*strangers)) == {"overloaded"}
    assert before < issuer.fetches < before + 10
    assert await try_login("native", node, login, token("new")) == "ok"
    assert "could not fetch a tenant's JWKS" in log_of(node)


async def test_with_no_keys_yet_a_login_is_deferred_and_not_called_wrong(node, name, issuer):
    async def by_mqtt_3():
        async with mqtt.dialled(node) as client:
            client.send(mqtt_packets.connect(4, "c", login=[f"@{name}", token()]))
            return (await client.expect(mqtt_packets.CONNACK)).reason

    await lose_keys(node, name, issuer)
    logins = [try_login(each, node, f"@{name}", token()) for each in ("rest", "amqp", "mqtt")]
    assert await asyncio.gather(*logins, by_mqtt_3()) == ["overloaded", "overloaded", "0x89", 3]


async def test_clients_and_commands_wait_for_an_issuer_that_is_down(node, name, issuer):
    def blocking():
        with meshmq.sync.connect(url_of(node, name), token=token()) as client:
            client.publish("t/a")

    await put_user(node, name, "ann", "PATCH", role="viewer")
    await put_queue(node, "q", "t/>", tenant=name)
    await lose_keys(node, name, issuer)
    login = f"ann:{token()}@{node.host}"
    async with (
        command_line.started("publish", "t/a", "x", "--url", f"{login}:{node.port}/{name}") as one,
        command_line.started("user", "list", "--url", f"{login}:{node.http_port}/{name}") as two,
    ):
        others = asyncio.gather(asyncio.to_thread(blocking), command_line.ended(two))
        hasty = meshmq.connect(url_of(node, name), token=token(), timeout=0.01)
        assert await outcome(hasty) == "connection-failed"
        assert "issuer is unreachable" in await command_line.line_with(one.stderr, "Trying again")
        issuer.status = 200
        assert (await command_line.ended(one)).text
        assert "ann" in (await others)[1].text
    assert await depth(node, "q", name) == 2


@pytest.mark.system
async def test_proton_keeps_trying_while_the_issuer_is_down(node, name, issuer):
    await lose_keys(node, name, issuer)
    login = f"amqp://{node.host}:{node.amqp_port}", f"@{name}", token(groups="g" * 40_000)
    async with command_line.started(*login, program=(sys.executable, "-uc", PROTON)) as proton:
        await command_line.line_with(proton.stdout, "turned away")
        issuer.status = 200
        await command_line.line_with(proton.stdout, "may send")


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_token_may_have_60_kib_and_a_longer_one_is_not_quoted(node, name, protocol):
    longest, too_long = (token(groups="g" * size) for size in (45_850, 46_100))
    assert 61_300 < len(longest) <= TOKEN_CHARACTERS_MAX < len(too_long)
    assert await try_login(protocol, node, f"@{name}", longest) == "ok"
    if protocol == "native":
        with pytest.raises(
            meshmq.InvalidInput, match=r"^The token has [\d,]+ bytes, and the limit"
        ):
            await meshmq.connect(url_of(node, name), token=too_long)
        return
    assert await try_login(protocol, node, f"@{name}", too_long) == LOGIN_FAILED
    assert [each["outcome"] for each in await audit(node, name, "login")] == [
        "the token is too long"
    ]


async def test_a_default_user_lends_its_rights_to_any_name(node, name, issuer):
    oauth = OAUTH | {"jwks": {"keys": [public(KEYS["old"])]}, "default_user": "guest"}
    await call(node, "PUT", f"tenants/{name}", {"oauth": oauth | {"username_claim": "email"}})
    await put_user(node, name, "guest", publish=["own/$client-username/>"])
    await put_queue(node, "q", "own/>", tenant=name)
    async with visit("native", node, f"@{name}", token(email="bo@b.example")) as visitor:
        await visitor.publish("own/bo@b.example/a")
        assert await outcome(visitor.publish("own/guest/a")) == DENIED
    for wide in ("*", "bo@b.example/a", ">"):
        async with visit("native", node, f"@{name}", token(email=wide)) as visitor:
            assert await outcome(visitor.publish("own/bo@b.example/a/b")) == DENIED
    (stored,) = (await call(node, "GET", f"queues/q/messages?tenant={name}"))["messages"]
    assert stored["user"] == "bo@b.example"


async def test_a_client_with_a_token_function_outlives_its_tokens(node, name, issuer):
    await put_queue(node, "q", "t/>", tenant=name)
    calls = itertools.count()
    given = []

    async def fresh():
        if (number := next(calls)) == 2:
            raise OSError("the issuer is down")
        if number == 3:
            return ""  # As from a file that is being rewritten.
        given.append(token(seconds=1 if number == 1 else 3600))
        return given[-1]

    async with meshmq.connect(url_of(node, name), token=fresh) as client:
        sent = 0
        async with client.subscribe("t/end") as subscription:
            # This ends the first login. A busy machine might not get this far with a brief token.
            oauth = issuer.oauth | {"default_user": "ann"}
            await call(node, "PUT", f"tenants/{name}", {"oauth": oauth})
            while len(given) < 3:
                sent += len(await asyncio.gather(*(client.publish("t/a") for _ in range(5))))
                await asyncio.sleep(0.005)
            await eventually(lambda: client.node)
            await client.publish("t/end")
            assert (await take(subscription, 1))[0].topic == "t/end"
    assert await depth(node, "q", name) == sent + 1


async def test_the_blocking_client_takes_a_token_or_a_function(node, name):
    def publish(given, timeout=30):
        with meshmq.sync.connect(url_of(node, name), token=given, timeout=timeout) as client:
            return client.publish("t/a").id

    divisors = itertools.count()
    for given in (token(), token, lambda: token(jti=str(1 / next(divisors)))):
        assert await asyncio.to_thread(publish, given)
    for given, code in ((lambda: "", "invalid-setting"), (lambda: 1 / 0, "no-token")):
        assert await outcome(asyncio.to_thread(publish, given, 0.5)) == code
    with pytest.raises(meshmq.InvalidInput, match="not both"):
        meshmq.connect(node.url, token=token())


async def test_settings_that_would_let_others_in_are_refused(node, name, issuer):
    private = jwt.get_algorithm_by_name("ES256").to_jwk(KEYS["old"], as_dict=True)
    for oauth in (
        issuer.oauth | {"audience": ""},
        OAUTH,
        OAUTH | {"jwks": {"keys": [private]}},
        OAUTH | {"jwks": {"keys": "none"}},
        OAUTH | {"jwks_url": "http://issuer.invalid/keys"},
    ):
        status, error = await node.request("PUT", f"/api/v1/tenants/{name}", json={"oauth": oauth})
        assert (status, error["code"]) == (400, "invalid-setting")
        assert private["d"] not in str(error)
