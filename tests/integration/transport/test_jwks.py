"""How a node gets an issuer's keys: ahead of logins, with a private authority, through a proxy."""

import asyncio
import base64
import ssl
from urllib.parse import unquote

import pytest
from structlog.testing import capture_logs
from yarl import URL

from meshmq import InvalidInput
from meshmq_node.base.proxies import read_proxy
from meshmq_node.cli.nodes import configuration
from meshmq_node.statemachine.commands import PutTenant
from meshmq_node.statemachine.settings import OAuthSettings, TenantSettings
from meshmq_node.transport.oauth import jwks, tokens
from meshmq_node.transport.oauth.jwks import Egress
from meshmq_node.transport.tls.authority import Authority
from tests.support.admin import call, start_site
from tests.support.oauth_issuer import KEYS, issuing, proxying, token
from tests.support.state_machine import Site
from tests.support.users import put_user, try_login
from tests.support.waiting import eventually


class Checker:
    """A node's checks of one tenant's tokens."""

    def __init__(self, oauth, egress):
        self.settings, self.tokens, self.site = (
            OAuthSettings(**oauth),
            tokens.TokenVerifier(egress),
            Site(),
        )
        self.set_oauth(self.settings)

    def set_oauth(self, settings):
        assert self.site.run(PutTenant("default", TenantSettings(oauth=settings))) is None
        self.tokens.follow(self.site.state)

    async def check(self, text):
        """The user, the reason for a refusal, or None if the login is deferred."""
        future = asyncio.get_running_loop().create_future()
        self.tokens("default", self.settings, text, future.set_result)
        result = await future
        return getattr(result, "user", result)


@pytest.fixture
async def checker(monkeypatch):
    monkeypatch.setattr(jwks, "_FETCH_GAP_S", 0.01)
    for name in ("https_proxy", "HTTPS_PROXY", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    made = []

    def make(oauth, **egress):
        made.append(Checker(oauth, Egress(**egress)))
        return made[-1]

    yield make
    for each in made:
        each.tokens.close()


@pytest.fixture
async def issuer():
    async with issuing() as issuer:
        yield issuer


@pytest.fixture
async def private_issuer(tmp_path):
    issued = Authority.create(tmp_path).issue("issuer", ["127.0.0.1", "issuer.test"])
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(issued.certificate, issued.key)
    async with issuing(context) as issuer:
        issuer.ca_file = tmp_path / "ca.crt"
        yield issuer


async def test_keys_are_fetched_and_renewed_with_no_login(checker, issuer, monkeypatch):
    monkeypatch.setattr(jwks, "_REFRESH_S", 0.02)
    node, old = checker(issuer.oauth), token()
    await eventually(lambda: issuer.fetches)
    assert await node.check(old) == "ann"
    issuer.listed, before = ["new"], issuer.fetches
    await eventually(lambda: issuer.fetches > before + 1)
    assert "does not list" in await node.check(old)
    node.set_oauth(None)
    await eventually(lambda: not [each for each in asyncio.all_tasks() if "_keep_" in repr(each)])


async def test_no_login_waits_for_a_slow_issuer(checker, issuer, monkeypatch):
    monkeypatch.setattr(jwks, "_REFRESH_S", 0.02)
    monkeypatch.setattr(jwks, "_FETCH_S_MAX", 3600)
    monkeypatch.setattr(tokens, "_KEYS_WAIT_S_MAX", 3600)
    node = checker(issuer.oauth)
    assert await node.check(token()) == "ann"
    issuer.may_answer.clear()
    before = issuer.fetches
    await eventually(lambda: issuer.fetches > before)
    assert await asyncio.wait_for(node.check(token(jti="another")), 30) == "ann"
    monkeypatch.setattr(tokens, "_KEYS_WAIT_S_MAX", 0.01)
    assert await node.check(token("new")) is None


async def test_old_keys_serve_through_an_outage_but_not_for_ever(checker, issuer, monkeypatch):
    node, text = checker(issuer.oauth), token()
    assert await node.check(text) == "ann"
    issuer.status = 503
    assert await node.check(token("new")) is None
    assert await node.check(token(key=KEYS["stranger"])) == "the token's signature is wrong"
    assert await node.check(text) == "ann"
    with monkeypatch.context() as later:
        later.setattr(jwks, "_STALE_S_MAX", 0)
        assert await node.check(text) is None
    issuer.status, issuer.listed = 200, []
    assert await node.check(token("new")) is None
    issuer.listed = ["new"]
    assert await node.check(token("new")) == "ann"


async def test_a_new_key_may_have_the_id_of_the_old_one(checker, issuer):
    node = checker(issuer.oauth)
    assert await node.check(token()) == "ann"
    issuer.listed, issuer.kid = ["new"], "old"
    assert await node.check(token("old", KEYS["new"])) == "ann"


async def test_a_redirect_is_followed_only_within_the_issuer(checker, issuer):
    async with issuing() as other:
        for target, result in ("/keys", "ann"), (f"{other.url}/keys", None):
            moved = issuer.oauth | {"jwks_url": f"{issuer.url}/moved?to={target}"}
            assert await checker(moved).check(token()) == result
        assert other.fetches == 0


async def test_a_private_authority_is_the_tenants_or_the_nodes(checker, private_issuer, tmp_path):
    oauth, ca_file = private_issuer.oauth, private_issuer.ca_file
    Authority.create(tmp_path / "other")
    own, wrong = {"ca": ca_file.read_text()}, {"ca": (tmp_path / "other/ca.crt").read_text()}
    assert await checker(oauth).check(token()) is None
    assert await checker(oauth | own).check(token()) == "ann"
    assert await checker(oauth, ca_file=ca_file).check(token()) == "ann"
    assert await checker(oauth | wrong, ca_file=ca_file).check(token()) is None
    for bad, words in (
        ({"ca": str(ca_file)}, "not a path"),
        ({"ca": own["ca"] + (tmp_path / "ca.key").read_text()}, "private key"),
        (own | {"jwks_url": "http://localhost/keys"}, "no effect"),
    ):
        with pytest.raises(InvalidInput, match=words):
            tokens.check_settings(OAuthSettings(**oauth | bad))


async def test_the_usual_variable_names_a_proxy_for_all_but_loopback(
    checker, private_issuer, issuer, monkeypatch
):
    local = private_issuer.oauth | {"ca": private_issuer.ca_file.read_text()}
    # Only the proxy is asked for this name, and it takes every name for loopback.
    remote = local | {"jwks_url": local["jwks_url"].replace("127.0.0.1", "issuer.test")}
    async with proxying() as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.address)
        assert await checker(local).check(token()) == "ann"
        assert await checker(issuer.oauth, proxy=f"http://{proxy.address}").check(token()) == "ann"
        assert proxy.heads == []
        assert await checker(remote).check(token()) == "ann"
        (head,) = proxy.heads
        assert head.startswith("CONNECT issuer.test:") and "Authorization" not in head


@pytest.mark.parametrize(
    ("no_proxy", "direct", "proxied"),
    [
        ("", "localhost localhost. 127.0.0.2 [::1]", "localhost.test"),
        ("a.test, .b.test *.C.test", "a.test x.a.test x.b.test x.c.test", "xa.test"),
        ("192.0.2.0/25,2001:db8::/64", "192.0.2.1 [2001:db8::1]", "192.0.2.200 a.test"),
        ("192.0.2.1,[2001:db8::1]", "192.0.2.1 [2001:db8::1]", "192.0.2.11"),
        ("a.test:8443,192.0.2.1:443", "a.test:8443 192.0.2.1", "a.test 192.0.2.1:8443"),
        ("a.test,*", "b.test", ""),
    ],
)
def test_no_proxy_names_hosts_domains_and_networks(no_proxy, direct, proxied, monkeypatch):
    monkeypatch.setenv("https_proxy", "127.0.0.1:3128")
    monkeypatch.setenv("no_proxy", no_proxy)
    hosts = f"{direct} {proxied}".split()
    assert [each for each in hosts if Egress().proxy_for(URL(f"https://{each}"))] == proxied.split()


@pytest.mark.parametrize(
    "login", ["bo:s3cret", r"CORP\bo:s3cret", "bo:s3cret[€@#/", "bo:s3cret%40"]
)
async def test_a_proxys_login_is_sent_and_never_logged(checker, private_issuer, login):
    oauth = private_issuer.oauth | {"ca": private_issuer.ca_file.read_text()}
    async with proxying() as proxy:
        url = read_proxy(f"{login}@{proxy.address}")
        assert await checker(oauth, proxy=url).check(token()) == "ann"
        assert f"Basic {base64.b64encode(unquote(login).encode()).decode()}" in proxy.heads[0]
        proxy.status = 407
        with capture_logs() as logs:
            refused = checker(oauth, proxy=url)
            assert await refused.check(token()) is None
        refused.tokens.close()
        assert {each["reason"] for each in logs} == {"the proxy answered 407"}


async def test_a_node_fetches_as_it_starts_by_its_own_settings(mesh, private_issuer):
    async with proxying() as proxy:
        settings = {"MESHMQ_JWKS_CA": str(private_issuer.ca_file)}
        settings["MESHMQ_JWKS_PROXY"] = proxy.address
        (node,) = (await start_site(mesh, 1, environment=settings)).nodes
        await call(node, "PUT", "tenants/shop", {"oauth": private_issuer.oauth})
        await put_user(node, "shop", "ann", password=None)
        await eventually(lambda: private_issuer.fetches == 1)
        await node.kill()
        await node.start()
        await eventually(lambda: private_issuer.fetches == 2)
        assert await try_login("mqtt", node, "@shop", token()) == "ok"
        assert len(proxy.heads) == 2


def test_a_bad_setting_stops_the_node_and_shows_no_password(tmp_path):
    with pytest.raises(InvalidInput, match="--jwks-proxy cannot be used") as caught:
        configuration.load({"jwks-proxy": ["socks5://bo:s3cret@localhost"]}, {})
    assert "s3cret" not in str(caught.value)
    with pytest.raises(InvalidInput, match=r"missing\.crt"):
        configuration.load({}, {"MESHMQ_JWKS_CA": str(tmp_path / "missing.crt")})
