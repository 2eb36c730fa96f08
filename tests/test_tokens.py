"""OAuth tokens, from an issuer of the test's own on loopback."""

import asyncio
import itertools
import time

import jwt
import pytest
import pytest_asyncio
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

import meshmq
import meshmq.sync
from node.broker.settings import OAuthSettings
from node.security import tokens
from tests.support.admin import call, depth, put_queue
from tests.support.load import take
from tests.support.logs import checked_logs, log_of
from tests.support.users import (
    DENIED,
    LOGIN_FAILED,
    PROTOCOLS,
    TurnedAway,
    audit,
    guarded,
    outcome,
    put_user,
    try_login,
    visit,
)
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

KEYS = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("old", "new", "stranger")}
OAUTH = {"audience": "meshmq", "issuer": "the-issuer"}
BRIEF_S = 3


def public(key, algorithm="ES256", **more):
    return jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True) | more


def token(kid="old", key=None, algorithm="ES256", seconds=3600, **claims):
    usual = {"sub": "ann", "aud": "meshmq", "iss": "the-issuer", "exp": time.time() + seconds}
    given = {name: value for name, value in (usual | claims).items() if value is not None}
    key = None if algorithm == "none" else key or KEYS[kid]
    return jwt.encode(given, key, algorithm, {"kid": kid})


class Issuer:
    def __init__(self):
        self.listed, self.fetches, self.status = ["old"], 0, 200

    async def serve(self, request):
        self.fetches += 1
        keys = [public(KEYS[each], kid=each) for each in self.listed]
        return web.json_response({"keys": keys}, status=self.status)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def _mesh(tmp_path_factory):
    async with guarded(tmp_path_factory.mktemp("tokens"), eu=1) as mesh:
        yield mesh


@pytest.fixture
def node(_mesh):
    with checked_logs(_mesh):
        yield _mesh.nodes[0]
    assert "eyJ" not in log_of(_mesh.nodes[0])


@pytest_asyncio.fixture(loop_scope="module", autouse=True)
async def issuer(node, name):
    """This test's tenant takes its tokens, and has the user ann."""
    issuer, app = Issuer(), web.Application()
    app.router.add_get("/keys", issuer.serve)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    issuer.oauth = OAUTH | {"jwks_url": f"http://127.0.0.1:{runner.addresses[0][1]}/keys"}
    await call(node, "PUT", f"tenants/{name}", {"oauth": issuer.oauth})
    await put_user(node, name, "ann", password=None, publish=["t/>"], subscribe=["t/>"])
    yield issuer
    await runner.cleanup()


def url_of(node, tenant):
    return f"meshmq://{node.host}:{node.port}/{tenant}"


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_bad_token_is_refused_with_a_logged_reason(node, name, protocol):
    bad = [
        (token(seconds=-1), "has expired"),
        (token(algorithm="none"), "is unsigned"),
        (token(algorithm="HS256", key="k" * 32), "not signed with a public key"),
        (token(aud="another"), "another audience"),
        (token(iss="another"), "another issuer"),
        (token(key=KEYS["stranger"]), "signature is wrong"),
        (token("stranger"), "a key that the issuer does not list"),
        (token(exp=None), "lacks exp"),
        (token(nbf=time.time() + 3600), "not valid yet"),
        (token(sub="bob"), "names no user"),
        (token(sub="admin"), "names no user"),
        (token(sub="#rest"), "starts with #"),
        ("eyJ.e30.", "malformed"),
    ]
    start = len(log_of(node))
    for text, _ in bad:
        assert await try_login(protocol, node, f"@{name}", text) == LOGIN_FAILED
    entries = await audit(node, name, "login")
    for (_, reason), entry in zip(bad, entries, strict=True):
        assert reason in entry["outcome"]
        assert reason in log_of(node)[start:]
    async with visit(protocol, node, f"someone-else@{name}", token()) as visitor:
        await visitor.publish("t/a")
        assert await outcome(visitor.publish("u/a")) == DENIED
    assert await try_login(protocol, node, "@default", token()) == LOGIN_FAILED


async def test_a_connection_ends_when_its_token_expires(node, name):
    async def ending(protocol, seconds):
        async with visit(protocol, node, f"@{name}", token(seconds=seconds)) as visitor:
            return await outcome((await visitor.listen("t/a"))())

    async def attempt(protocol):
        """On a busy machine, a brief token may not last until its client is listening."""
        try:
            return await ending(protocol, BRIEF_S)
        except (TurnedAway, meshmq.LoginFailed):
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
    assert set(await asyncio.gather(*strangers)) == {LOGIN_FAILED}
    assert before < issuer.fetches < before + 10
    assert await try_login("native", node, login, token("new")) == "ok"
    assert "could not fetch a tenant's JWKS" in log_of(node)


async def test_with_no_keys_yet_a_login_is_put_off_and_not_called_wrong(node, name, issuer):
    issuer.status = 500
    assert await try_login("rest", node, f"@{name}", token()) == "overloaded"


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


async def test_a_client_with_a_token_function_outlives_its_tokens(node, name):
    await put_queue(node, "q", "t/>", tenant=name)
    calls = itertools.count()
    given = []

    async def fresh():
        if (number := next(calls)) == 1:
            raise OSError("the issuer is down")
        given.append(token(seconds=3600 if number else BRIEF_S * 2))
        return given[-1]

    async with meshmq.connect(url_of(node, name), token=fresh) as client:
        sent = 0
        async with client.subscribe("t/end") as subscription:
            while len(given) < 2:
                sent += len(await asyncio.gather(*(client.publish("t/a") for _ in range(5))))
                await asyncio.sleep(0.005)
            await eventually(lambda: client.node)
            await client.publish("t/end")
            assert (await take(subscription, 1))[0].topic == "t/end"
    assert await depth(node, "q", name) == sent + 1


async def test_the_blocking_client_takes_a_token_or_a_function(node, name):
    def publish(given):
        with meshmq.sync.connect(url_of(node, name), token=given) as client:
            return client.publish("t/a").id

    for given in (token(), token):
        assert await asyncio.to_thread(publish, given)
    for given, code in ((lambda: "", "invalid-setting"), (lambda: 1 / 0, "no-token")):
        assert await outcome(asyncio.to_thread(publish, given)) == code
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


async def test_each_kind_of_key_is_found_among_others_and_among_broken_ones():
    keys = {"ES256": KEYS["old"], "EdDSA": ed25519.Ed25519PrivateKey.generate()}
    keys["RS256"] = keys["PS256"] = rsa.generate_private_key(65537, 2048)
    listed = [{}, {"kty": "OKP"}, {"kty": "RSA", "n": 1, "e": []}, {"kty": "EC", "x": "", "y": ""}]
    listed += [public(key, algorithm) for algorithm, key in keys.items()]
    for algorithm, key in keys.items():
        verdict = tokens.verify(token("any", key, algorithm), listed, OAuthSettings(**OAUTH))
        assert getattr(verdict, "user", verdict) == "ann"
