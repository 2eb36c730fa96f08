"""A restriction that is set through SEMP is enforced or refused, and reads back as it is."""

import pytest

import meshmq
from node.tls.authority import Authority
from tests.support.admin import start_site
from tests.support.semp import ON, Semp, guarded, guarded_node, semp_of_new_vpn  # noqa: F401

shared = pytest.mark.asyncio(loop_scope="module")

# The path, the attribute, a value that would restrict, and what is in force. None is not shown.
NOT_ENFORCED = [
    ("aclProfiles/p", "clientConnectDefaultAction", "disallow", "allow"),
    ("clientProfiles/c", "allowGuaranteedMsgSendEnabled", False, True),
    ("clientProfiles/c", "allowGuaranteedMsgReceiveEnabled", False, True),
    ("clientProfiles/c", "allowGuaranteedEndpointCreateEnabled", False, True),
    ("clientProfiles/c", "allowSharedSubscriptionsEnabled", False, True),
    ("clientProfiles/c", "maxEndpointCountPerClientUsername", 1000, None),
    ("topicEndpoints/e", "permission", "consume", "no-access"),
    ("topicEndpoints/e", "maxBindCount", 1, 1000),
    ("", "serviceAmqpPlainTextEnabled", False, True),
    ("", "serviceMqttPlainTextEnabled", False, True),
    ("", "serviceMqttWebSocketEnabled", False, True),
    ("", "serviceRestIncomingPlainTextEnabled", False, True),
    ("", "dmrEnabled", False, True),
    ("", "exportSubscriptionsEnabled", False, True),
    ("", "authenticationBasicType", "radius", "internal"),
    ("", "maxEndpointCount", 1000, None),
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
    assert "maxMsgSize" in (await semp.refused("PATCH", "queues/q", {"maxMsgSize": 10_000_000}))[1]
