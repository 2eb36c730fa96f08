"""A restriction that is set through SEMP is enforced or refused, and reads back as it is."""

import aiohttp
import pytest

import meshmq
from meshmq_node.transport.tls.authority import Authority
from tests.support.admin import start_site
from tests.support.amqp import dialled
from tests.support.load import take
from tests.support.mqtt import connected
from tests.support.releases import Release
from tests.support.semp import ON, Semp, basic, guarded, guarded_node, semp_of_new_vpn  # noqa: F401

shared = pytest.mark.asyncio(loop_scope="module")

# The path, the attribute, a value that would restrict, and what is in force.
NOT_ENFORCED = [
    ("", "serviceAmqpPlainTextEnabled", False, True),
    ("", "serviceMqttPlainTextEnabled", False, True),
    ("", "serviceMqttWebSocketEnabled", False, True),
    ("", "serviceRestIncomingPlainTextEnabled", False, True),
    ("", "authenticationBasicType", "radius", "internal"),
    ("", "authenticationBasicType", "ldap", "internal"),
    ("", "authenticationBasicEnabled", False, True),
    ("", "authenticationClientCertCertificateMatchingRulesEnabled", True, False),
    ("", "restTlsServerCertEnforceTrustedCommonNameEnabled", True, False),
]


@shared
@pytest.mark.parametrize(("path", "attribute", "value", "in_force"), NOT_ENFORCED)
async def test_a_restriction_that_would_not_hold_is_refused(semp, path, attribute, value, in_force):
    for method in ("PUT", "PATCH"):
        status, words = await semp.refused(method, path, {attribute: value})
        assert status == "NOT_SUPPORTED" and attribute in words
        shown = await semp("PUT", path, {})
        assert shown.get(attribute) == in_force
    assert await semp("PUT", path, shown) == shown


@shared
@pytest.mark.parametrize("attribute", ["maxTransactedSessionCount", "maxTransactionCount"])
async def test_a_vpn_cannot_be_given_a_quota_of_no_transactions(semp, attribute):
    assert attribute in (await semp.refused("PATCH", "", {attribute: 0}))[1]
    assert (await semp("GET", ""))[attribute] > 0


@shared
async def test_logins_read_back_as_they_are_checked(semp):
    await semp("PATCH", "", {"authenticationBasicType": "none", "serviceSmfTlsEnabled": True})
    plain = {"authenticationBasicType": "internal", "serviceSmfTlsEnabled": False}
    await semp.shows("", **plain, authenticationOauthEnabled=False)
    oauth = {"audience": "a", "jwks": {"keys": []}}
    await semp.native("PATCH", f"tenants/{semp.vpn}", {"oauth": oauth})
    await semp.shows("", authenticationOauthEnabled=True)
    _, words = await semp.refused("PATCH", "", {"authenticationOauthEnabled": False})
    assert "authenticationOauthEnabled" in words


@shared
async def test_a_shut_replay_log_is_shut_on_every_road(semp):
    await semp("PUT", "queues/q", ON)
    await semp("PUT", "replayLogs/log", {"ingressEnabled": True, "maxSpoolUsage": 1})
    target = f"/api/v1/queues/q/replay?tenant={semp.vpn}"
    status, error = await semp.node.request("POST", target, json={})
    assert status == 403 and "egressEnabled" in error["remedy"]
    async with semp.connect() as client:
        with pytest.raises(meshmq.Refused, match="shut"):
            async with client.consume("q", replay=True):
                pass
    await semp("PATCH", "replayLogs/log", {"egressEnabled": True})
    await semp.native("POST", "queues/q/replay", {})


async def make_user(semp, name, **attributes):
    await semp(
        "PUT", f"clientUsernames/{name}", {"enabled": True, "password": "secret"} | attributes
    )


async def refusal(opening):
    """The code that a consumer, a subscription or a transaction is refused with, or None."""
    try:
        async with opening:
            return None
    except meshmq.MeshMQError as error:
        return error.code


@shared
@pytest.mark.parametrize(
    ("profile", "denied"),
    [
        ({}, set()),
        ({"allowGuaranteedMsgSendEnabled": False}, {"send", "transaction"}),
        ({"maxIngressFlowCount": 0}, {"send", "transaction"}),
        ({"allowGuaranteedMsgReceiveEnabled": False}, {"queue", "temporary", "endpoint", "browse"}),
        ({"allowGuaranteedEndpointCreateEnabled": False}, {"temporary", "endpoint"}),
        ({"allowGuaranteedEndpointCreateDurability": "durable"}, {"temporary"}),
        ({"allowGuaranteedEndpointCreateDurability": "non-durable"}, {"endpoint"}),
        ({"allowSharedSubscriptionsEnabled": False}, {"share"}),
        ({"allowTransactedSessionsEnabled": False}, {"transaction"}),
        ({"maxTransactedSessionCount": 0}, {"transaction"}),
        ({"maxTransactionCount": 0}, {"transaction"}),
        ({"maxTransactedSessionCount": 1, "maxMsgsPerTransaction": 1}, set()),
    ],
)
async def test_a_client_profile_takes_away_just_what_it_switches_off(semp, profile, denied):
    await semp("PUT", "clientProfiles/c", profile)
    await semp.shows("clientProfiles/c", **profile)
    await make_user(semp, "ann", clientProfileName="c")
    await semp.native("PATCH", "users/ann", {"queues": ["q", "e"], "role": "viewer"})
    await semp("PUT", "queues/q", ON)
    login, tenant = basic(f"ann@{semp.vpn}", "secret"), f"tenant={semp.vpn}"
    sent, _ = await semp.node.request("POST", f"/TOPIC/t?{tenant}", data="m", headers=login)
    read, _ = await semp.node.request("GET", f"/api/v1/queues/q/messages?{tenant}", headers=login)
    async with semp.connect("ann", "secret") as client:
        transaction = client.transaction()
        transaction.publish("t", b"1")
        transaction.publish("t", b"2")
        outcomes = {
            "send": {200: None, 403: "not-authorized"}[sent],
            "browse": {200: None, 403: "not-authorized"}[read],
            "queue": await refusal(client.consume("q")),
            "temporary": await refusal(client.consume_temporary("t")),
            "endpoint": await refusal(client.consume_endpoint("e", "t")),
            "share": await refusal(client.subscribe("#share/g/t")),
            "direct": await refusal(client.subscribe("t")),
            "transaction": await refusal(transaction),
        }
    assert outcomes == dict.fromkeys(outcomes) | dict.fromkeys(denied, "not-authorized")


@shared
async def test_a_change_to_a_client_profile_reaches_a_client_that_is_connected(semp):
    await make_user(semp, "ann")
    async with semp.connect("ann", "secret") as client:
        await client.publish("t", b"")
        for attributes, code in [
            ({"rejectMsgToSenderOnNoSubscriptionMatchEnabled": True}, "no-match"),
            ({"allowGuaranteedMsgSendEnabled": False}, "not-authorized"),
        ]:
            await semp("PUT", "clientProfiles/default", attributes)
            with pytest.raises(meshmq.Refused) as caught:
                await client.publish("t", b"")
            assert caught.value.code == code
        await semp("PUT", "clientProfiles/default", {})
        await client.publish("t", b"")


@shared
@pytest.mark.parametrize(
    ("action", "network", "is_admitted"),
    [
        ("disallow", "127.0.0.0/8", True),
        ("disallow", "192.0.2.0/24", False),
        ("allow", "127.0.0.1/8", False),
        ("allow", "2001:db8::/32", True),
    ],
)
async def test_an_acl_profile_admits_clients_by_address(semp, action, network, is_admitted):
    await semp("PATCH", "aclProfiles/default", {"clientConnectDefaultAction": action})
    address = {"clientConnectExceptionAddress": network}
    await semp("POST", "aclProfiles/default/clientConnectExceptions", address)
    await semp.shows("aclProfiles/default", clientConnectDefaultAction=action)
    await make_user(semp, "ann")
    login = basic(f"ann@{semp.vpn}", "secret")
    status, _ = await semp.node.request("POST", "/TOPIC/t", data="m", headers=login)
    assert status == (200 if is_admitted else 401)
    assert await refusal(semp.connect("ann", "secret")) == (None if is_admitted else "login-failed")


@shared
@pytest.mark.parametrize("action", ["allow", "disallow"])
async def test_an_acl_profile_limits_share_names(semp, action):
    await semp("PATCH", "aclProfiles/default", {"subscribeShareNameDefaultAction": action})
    body = {"subscribeShareNameExceptionSyntax": "smf", "subscribeShareNameException": "team*"}
    await semp("POST", "aclProfiles/default/subscribeShareNameExceptions", body)
    await make_user(semp, "ann")
    taken, refused = ("other", "team1") if action == "allow" else ("team1", "other")
    async with semp.connect("ann", "secret") as client:
        assert await refusal(client.subscribe(f"#share/{taken}/t")) is None
        assert await refusal(client.subscribe(f"#share/{refused}/t")) == "not-authorized"
    async with connected(semp.node, "c", login=(f"ann@{semp.vpn}", "secret")) as device:
        answer = await device.subscribe(f"$share/{taken}/t/#", f"$share/{refused}/t/#")
        assert list(answer.codes) == [1, 0x80]


@shared
@pytest.mark.parametrize(
    ("path", "attributes", "code"),
    [
        ("clientProfiles/default", {"allowGuaranteedMsgReceiveEnabled": False}, "not-authorized"),
        ("queues/q", {"maxBindCount": 0}, "limit-reached"),
    ],
)
async def test_pulls_and_event_streams_are_restricted_too(semp, path, attributes, code):
    await make_user(semp, "ann")
    await semp("PUT", "queues/q", {"permission": "consume", **ON})
    await semp("PATCH", path, attributes)
    login = basic(f"ann@{semp.vpn}", "secret")
    for method, target in [("POST", "/PULL/q"), ("GET", "/EVENTS/QUEUE/q")]:
        assert (await semp.node.request(method, target, headers=login))[1]["code"] == code


@shared
async def test_a_rule_by_address_holds_for_a_console_session(semp):
    await make_user(semp, "ann")
    await semp.native("PATCH", "users/ann", {"role": "viewer"})
    url, console = semp.node.http_url, {"X-Requested-With": "MeshMQ"}
    jar = aiohttp.CookieJar(unsafe=True)
    async with aiohttp.ClientSession(url, headers=console, cookie_jar=jar) as browser:
        await browser.post("/session", headers=basic(f"ann@{semp.vpn}", "secret"))
        assert (await browser.get("/api/v1/queues")).status == 200
        await semp("PATCH", "aclProfiles/default", {"clientConnectDefaultAction": "disallow"})
        assert (await browser.get("/api/v1/queues")).status == 401


@shared
@pytest.mark.parametrize(
    ("path", "attributes"),
    [
        ("aclProfiles/default", {"subscribeShareNameDefaultAction": "disallow"}),
        ("clientProfiles/default", {"allowSharedSubscriptionsEnabled": False}),
    ],
)
async def test_a_new_rule_on_shares_ends_an_mqtt_client_that_is_in_one(semp, path, attributes):
    await make_user(semp, "ann")
    async with connected(semp.node, "c", login=(f"ann@{semp.vpn}", "secret")) as device:
        assert list((await device.subscribe("$share/team/t/#")).codes) == [1]
        await semp("PATCH", path, attributes)
        await semp.publish("t/1")
        assert await device.farewell() == 0x87


@shared
async def test_permission_to_consume_from_an_endpoint_is_none_to_change_or_delete_it(semp):
    await semp("PUT", "topicEndpoints/e", {"permission": "consume", "owner": "bob", **ON})
    for name in ("ann", "bob"):
        await make_user(semp, name)
    async with semp.connect("ann", "secret") as ann, semp.connect("bob", "secret") as bob:
        assert await refusal(ann.consume_endpoint("e", "a")) is None
        await semp.publish("a", "kept")
        assert await refusal(ann.consume_endpoint("e", "b")) == "not-authorized"
        async with ann.consume_endpoint("e", "a") as consumer:
            assert (await take(consumer, 1))[0].body == b"kept"
        assert await refusal(bob.consume_endpoint("e", "b")) is None
        await semp("PATCH", "topicEndpoints/e", {"permission": "delete"})
        assert await refusal(ann.consume_endpoint("e", "c")) is None


@shared
@pytest.mark.parametrize(("permission", "remains"), [("consume", ["app/e"]), ("delete", [])])
async def test_only_a_higher_permission_lets_a_client_unsubscribe(semp, permission, remains):
    await make_user(semp, "ann")
    await semp("PUT", "topicEndpoints/app%2Fe", {"permission": permission, **ON})
    async with dialled(semp.node) as client:
        assert await client.sasl(response=f"\0ann@{semp.vpn}\0secret".encode()) == 0
        await client.open("app")
        link = await client.receiver("topic://t", name="e", durable=2, expiry_policy="never")
        await client.detach(link)
    assert [each["topicEndpointName"] for each in await semp("GET", "topicEndpoints")] == remains


@shared
async def test_max_bind_count_turns_away_further_clients(semp):
    await semp("PUT", "queues/q", {"accessType": "non-exclusive", "maxBindCount": 1, **ON})
    async with semp.connect() as first, semp.connect() as second:
        async with first.consume("q"):
            assert await refusal(second.consume("q")) == "limit-reached"
        await semp.monitor.shows("queues/q", bindCount=0)
        assert await refusal(second.consume("q")) is None


async def test_propagation_can_be_off_only_where_there_is_no_other_site(mesh):
    semp = Semp((await start_site(mesh, 1)).nodes[0], "default")
    off = {"dmrEnabled": False, "exportSubscriptionsEnabled": False}
    assert (await semp("PATCH", "", off)).items() >= off.items()
    await semp("PATCH", "", {"dmrEnabled": True})
    link = {"secret": "a-long-secret-that-both-sites-have"}
    assert (await semp.node.request("PUT", "/api/v1/links/us", json=link))[0] == 200
    await semp.shows("", dmrEnabled=True, exportSubscriptionsEnabled=True)
    for attribute in off:
        assert attribute in (await semp.refused("PATCH", "", {attribute: False}))[1]


async def test_services_and_sizes_read_back_as_the_node_is_set_up(mesh, tmp_path):
    authority = Authority.create(tmp_path)
    certificate, key = authority.issue("node", ["127.0.0.1"])[:2]
    flags = ["--tls-cert", certificate, "--tls-key", key, "--tls-client-ca", authority.path]
    flags += ["--allow-plain-clients", "--max-body-bytes", "20MB"]
    semp = Semp((await start_site(mesh, 1, flags=list(map(str, flags)))).nodes[0], "default")
    for attribute in ("serviceMqttTlsEnabled", "authenticationClientCertEnabled"):
        await semp.shows("", **{attribute: True})
        assert attribute in (await semp.refused("PATCH", "", {attribute: False}))[1]
    assert (await semp("PUT", "queues/q"))["maxMsgSize"] == 20_000_000
    assert (await semp("PATCH", "queues/q", {"maxMsgSize": 10_000_000}))["maxMsgSize"] == 10_000_000


async def test_a_restriction_waits_until_every_node_can_enforce_it(mesh, tmp_path):
    site, old = mesh.add_site("eu", nodes=3), Release("0.1.0", tmp_path / "old")
    for each in site.nodes:
        old.install(each)
    await mesh.start()
    semp = Semp(node := site.nodes[0], "default")
    # The old release stored this attribute, but did not enforce it.
    await semp("PUT", "aclProfiles/p", {"clientConnectDefaultAction": "disallow"})
    await semp("PUT", "clientProfiles/old", {"allowTransactedSessionsEnabled": False})
    await node.stop()
    old.uninstall(node)
    await node.start()
    await semp.shows("aclProfiles/p", clientConnectDefaultAction="allow")
    await semp.shows("clientProfiles/old", allowTransactedSessionsEnabled=True)
    for path, body in [
        ("aclProfiles/p", {"clientConnectDefaultAction": "disallow"}),
        ("clientProfiles/c", {"allowGuaranteedMsgSendEnabled": False}),
        ("clientProfiles/c", {"allowTransactedSessionsEnabled": False}),
        ("queues/q", {"maxBindCount": 1}),
        ("topicEndpoints/e", {"permission": "consume"}),
    ]:
        assert "version 1" in (await semp.refused("PUT", path, body))[1]
    await semp("PUT", "queues/q", {"permission": "delete", "maxMsgSize": 5})
    await semp("PUT", "clientProfiles/c", {"tcpKeepaliveCount": 2})
    exported = await semp.native("GET", "definitions")
    assert (await semp.native("POST", "definitions?prune=true", exported))["changes"] == []
    limited = {"queues": {"q": {"semp": {"maxBindCount": 1}}}}
    _, error = await node.request("POST", "/api/v1/definitions", json=limited)
    assert error["code"] == "upgrade-unfinished"
    await Semp(site.nodes[1], "default").shows("queues/q", permission="delete")
