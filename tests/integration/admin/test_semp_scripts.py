"""SEMP v2: requests of the kinds that tutorials and provisioning scripts send."""

import pytest

from tests.support.load import take
from tests.support.semp import ON, Semp, guarded, guarded_node, semp_of_new_vpn  # noqa: F401

pytestmark = pytest.mark.asyncio(loop_scope="module")

TUNING = {
    "": {
        "jndiEnabled": True,
        "maxEgressFlowCount": 250,
        "maxTransactionCount": 4000,
        "serviceMqttPlainTextListenPort": 1884,
        "sempOverMsgBusShowEnabled": True,
        "eventMsgSpoolUsageThreshold": {"clearPercent": 50, "setPercent": 90},
    },
    "clientProfiles/default": {
        "allowTransactedSessionsEnabled": True,
        "allowBridgeConnectionsEnabled": True,
        "compressionEnabled": False,
        "maxConnectionCountPerClientUsername": 20,
    },
    "clientUsernames/u": {"subscriptionManagerEnabled": True},
    "queues/q": {
        "maxMsgSize": 65_536,
        "maxDeliveredUnackedMsgsPerFlow": 50,
        "partitionRebalanceDelay": 1,
        "redeliveryDelayMultiplier": 150,
        "rejectMsgToSenderOnDiscardBehavior": "never",
        "respectDmqEligibleEnabled": True,
        "eventBindCountThreshold": {"clearValue": 3, "setValue": 5},
    },
    "topicEndpoints/e": {"permission": "delete", "maxBindCount": 1},
    "queueTemplates/t": {"queueNameFilter": "jobs/>", "permission": "consume", "maxTtl": 5},
    "topicEndpointTemplates/t": {"maxMsgSpoolUsage": 10, "respectTtlEnabled": True},
    "jndiQueues/%2Fjms%2Fq": {"physicalName": "q"},
    "jndiConnectionFactories/%2Fjms%2Fcf%2Fa": {
        "xaEnabled": True,
        "transportConnectRetryCount": -1,
    },
    "mqttRetainCaches/c": {"enabled": True},
    "authorizationGroups/g": {"enabled": True},
}


@pytest.mark.parametrize("path", TUNING)
async def test_values_are_read_back_and_the_whole_object_can_be_written_again(semp, path):
    await semp("PUT", path, TUNING[path])
    shown = await semp("GET", path)
    assert {name: shown[name] for name in TUNING[path]} == TUNING[path]
    assert await semp("PATCH", path, shown) == await semp("PUT", path, shown) == shown
    assert await semp("PUT", path, {}) != shown


async def test_the_default_connection_factory_can_be_changed_without_being_made(node):
    semp = Semp(node, "default")
    path = "jndiConnectionFactories/%2Fjms%2Fcf%2Fdefault"
    await semp("PATCH", path, {"transportDirectTransportEnabled": False})
    await semp.shows(path, transportDirectTransportEnabled=False, transportPort=-1)


async def test_a_new_vpn_gets_a_user_and_a_queue_that_it_can_consume_from(semp):
    await semp("PATCH", "", {"authenticationBasicType": "internal", "maxMsgSpoolUsage": 900})
    await semp("PATCH", "clientProfiles/default", {"allowGuaranteedMsgReceiveEnabled": True})
    await semp("PATCH", "clientUsernames/default", {"enabled": True, "password": "secret"})
    await semp("POST", "queues", queue := {"queueName": "work", "permission": "delete", **ON})
    assert "already exists" in (await semp.refused("POST", "queues", queue))[1]
    async with semp.connect("default", "secret") as client, client.consume("work") as consumer:
        await client.publish("#P2P/QUE/work", b"job")
        assert (await take(consumer, 1))[0].body == b"job"


async def test_a_dead_message_queue_may_be_made_after_the_queue_that_names_it(semp):
    for name in ("q", "moved"):
        await semp("PUT", f"queues/{name}", {"deadMsgQueue": "dmq", **ON})
    await semp("PATCH", "queues/q", {"maxTtl": 5})
    await semp.native("PATCH", "queues/moved", {"dead_letter_queue": "q"})
    await semp("PUT", "queues/dmq", ON)
    await semp.shows("queues/q", deadMsgQueue="dmq", maxTtl=5)
    await semp.shows("queues/moved", deadMsgQueue="q")
    async with semp.connect() as client, client.consume("q") as consumer:
        await client.publish("#P2P/QUE/q", b"bad")
        await (await take(consumer, 1))[0].reject(confirm=True)
    assert len(await semp.monitor("GET", "queues/dmq/msgs")) == 1


async def test_deprecated_exceptions_are_the_topic_exceptions(semp):
    await semp("PUT", "aclProfiles/p")
    old = {"topicSyntax": "smf", "publishExceptionTopic": "a/>"}
    await semp("POST", "aclProfiles/p/publishExceptions", old)
    assert (await semp.native("GET", "profiles/p"))["publish"] == ["a/>"]
    await semp("DELETE", "aclProfiles/p/publishTopicExceptions/smf,a%2F%3E")
    assert await semp("GET", "aclProfiles/p/publishExceptions") == []


async def test_a_usernames_attributes_outlast_a_put(semp):
    await semp("PUT", "clientUsernames/u")
    label = {"attributeName": "team", "attributeValue": "a,b"}
    await semp("POST", "clientUsernames/u/attributes", label)
    await semp("PUT", "clientUsernames/u", {"enabled": True})
    assert await semp("GET", "clientUsernames/u/attributes?select=attribute*") == [label]


async def test_an_authorization_group_is_refused_where_tokens_could_name_it(semp):
    oauth = {"audience": "a", "jwks": {"keys": []}}
    await semp.native("PATCH", f"tenants/{semp.vpn}", {"oauth": oauth})
    assert "groups" in (await semp.refused("PUT", "authorizationGroups/g", {"enabled": True}))[1]


async def test_a_tool_can_follow_every_link_and_ask_for_statistics_that_are_lacking(semp):
    assert "msgVpnsUri" in (await semp.ask("GET", "/"))["links"]
    links = (await semp.ask("GET"))["links"]
    assert "bridgesUri" in links
    for name in links.keys() - {"uri"}:
        assert isinstance(await semp("GET", name.removesuffix("Uri")), list)
    assert await semp.monitor("GET", "?select=state,dataRxMsgCount") == {"state": "up"}
    assert (await semp.monitor.refused("GET", "?select=dataRxMsgCount"))[0] == "INVALID_PARAMETER"
