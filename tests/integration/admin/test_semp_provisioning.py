"""SEMP v2: the requests of Terraform's provider, and REST delivery points at work."""

import itertools
from base64 import b64encode

import pytest
from aiohttp import web

from tests.support.receivers import serving
from tests.support.semp import ON, Semp, guarded, guarded_node, semp_of_new_vpn  # noqa: F401
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

POINT = "restDeliveryPoints/my%20point"
CONSUMER, BINDING = f"{POINT}/restConsumers/c", f"{POINT}/queueBindings/q%2F1"
SECRETS = {"password", "authenticationHttpBasicPassword"}

# The provider creates by PUT, or by POST to the collection where there is no PUT.
RESOURCES = [
    ("PUT", "", {"enabled": True, "maxMsgSpoolUsage": 10, "authenticationBasicType": "internal"}),
    ("PUT", "queues/%23DEAD_MSG_QUEUE", {"queueName": "#DEAD_MSG_QUEUE", **ON}),
    ("PUT", "queues/q%2F1", {"queueName": "q/1", "permission": "consume", "maxTtl": 5, **ON}),
    ("POST", "queues/q%2F1/subscriptions/a%2F%2A%2C%2F%3E", {"subscriptionTopic": "a/*,/>"}),
    ("PUT", "topicEndpoints/e", {"topicEndpointName": "e", "permission": "modify-topic"}),
    ("PUT", "replayLogs/log", {"replayLogName": "log", "maxSpoolUsage": 5, **ON}),
    ("POST", "replayLogs/log/topicFilterSubscriptions/a%2F%3E", {"topicFilterSubscription": "a/>"}),
    ("PUT", "aclProfiles/p", {"aclProfileName": "p", "subscribeTopicDefaultAction": "allow"}),
    (
        "POST",
        "aclProfiles/p/publishTopicExceptions/smf,%3E",
        {"publishTopicExceptionSyntax": "smf", "publishTopicException": ">"},
    ),
    (
        "POST",
        "aclProfiles/p/subscribeTopicExceptions/mqtt,a%2Cb%2F+%2F%23",
        {"subscribeTopicExceptionSyntax": "mqtt", "subscribeTopicException": "a,b/+/#"},
    ),
    ("PUT", "clientProfiles/c", {"clientProfileName": "c", "allowGuaranteedMsgSendEnabled": True}),
    (
        "PUT",
        "clientUsernames/u",
        {"aclProfileName": "p", "clientProfileName": "c", "password": "x"},
    ),
    ("PUT", POINT, {"restDeliveryPointName": "my point", "clientProfileName": "c"}),
    ("PUT", BINDING, {"queueBindingName": "q/1", "postRequestTarget": "/in?a=${b"}),
    ("PUT", f"{BINDING}/requestHeaders/X-Id", {"headerName": "X-Id", "headerValue": "${msgId()}"}),
    ("PUT", CONSUMER, {"remoteHost": "127.0.0.1", "authenticationHttpBasicPassword": "x"}),
]


async def test_terraform_applies_sees_no_drift_updates_and_destroys(node, name):
    semp = Semp(node, name)
    about = await semp("GET", "/about/api")
    assert about["platform"] == "VMR"
    assert tuple(map(int, about["sempVersion"].split("."))) >= (2, 33)
    made = {}
    for method, path, body in RESOURCES:
        assert (await semp.refused("GET", path))[0] == "NOT_FOUND"
        target = path if method == "PUT" else path.rpartition("/")[0]
        made[path] = await semp(method, target, {"msgVpnName": name, **body})
        assert {key: made[path].get(key) for key in body} == body | dict.fromkeys(SECRETS & {*body})
    for _ in ("after creating", "after updating"):
        assert {path: await semp("GET", path) for path in made} == made
        for method, path, body in RESOURCES:
            if method == "PUT":
                await semp(method, path, body)
    for path in reversed(made):
        await semp("DELETE", path)
        assert (await semp.refused("DELETE", path))[0] == "NOT_FOUND"


async def make_point(semp, server, consumer, binding, order=(0, 1, 2)):
    await semp("PUT", "queues/q%2F1", ON)
    await semp("POST", "queues/q%2F1/subscriptions", {"subscriptionTopic": "orders/>"})
    await semp("PUT", POINT)
    reached = {"enabled": True, "remoteHost": "127.0.0.1", "remotePort": server.port}
    steps = [
        ("PUT", CONSUMER, reached | consumer),
        ("PUT", BINDING, binding),
        ("PATCH", POINT, {"enabled": True}),
    ]
    for at in order:
        await semp(*steps[at])


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
async def test_a_delivery_point_delivers_whatever_order_it_is_made_in(semp, order):
    async with serving() as server:
        await make_point(semp, server, {}, {"postRequestTarget": "/in"}, order)
        await semp.publish("orders/1", "hello")
        (post,) = await server.has_taken(1)
        assert (post.method, post.target, post.body) == ("POST", "/in", b"hello")
        await semp("DELETE", POINT)
    assert (await semp.native("GET", "receivers"))["receivers"] == []
    await semp("DELETE", "queues/q%2F1")


async def test_a_delivery_point_logs_in_fills_in_expressions_and_shows_no_secret(semp):
    consumer = {
        "httpMethod": "put",
        "authenticationScheme": "http-basic",
        "authenticationHttpBasicUsername": "ann",
        "authenticationHttpBasicPassword": "hush-1",
    }
    binding = {
        "postRequestTarget": "/in/${topic(2)}",
        "requestTargetEvaluation": "substitution-expressions",
    }
    async with serving() as server:
        await make_point(semp, server, consumer, binding)
        await semp("PUT", f"{BINDING}/requestHeaders/X-Kind", {"headerValue": "is-${topic(1)}"})
        await semp("PUT", f"{BINDING}/protectedRequestHeaders/X-Key", {"headerValue": "hush-2"})
        await semp("PUT", CONSUMER, await semp("GET", CONSUMER))
        await semp.publish("orders/uk")
        (post,) = await server.has_taken(1)
    assert (post.method, post.target) == ("PUT", "/in/uk")
    assert post.headers["Authorization"] == f"Basic {b64encode(b'ann:hush-1').decode()}"
    assert (post.headers["X-Kind"], post.headers["X-Key"]) == ("is-orders", "hush-2")
    for path in (POINT, CONSUMER, BINDING, f"{BINDING}/protectedRequestHeaders"):
        for api in (semp, semp.monitor):
            assert "hush" not in str(await api.ask("GET", f"{path}?select=*"))


async def test_a_stored_secret_cannot_be_pointed_at_another_host(semp):
    """No queue is bound, so nothing is dialled."""
    basic = {"authenticationScheme": "http-basic", "authenticationHttpBasicUsername": "ann"}
    password = {"authenticationHttpBasicPassword": "hush"}
    await semp("PUT", "restDeliveryPoints/p")
    await semp("PUT", path := "restDeliveryPoints/p/restConsumers/c", basic | password)
    await semp("PATCH", path, {"enabled": True, "remoteHost": "127.0.0.1", "tlsEnabled": True})
    hosts = [{"remoteHost": each} for each in ("127.0.0.2", "")]
    for move in (*hosts, {"remotePort": 9}, {"tlsEnabled": False}):
        assert "BasicPassword" in (await semp.refused("PATCH", path, move))[1]
        assert (await semp.refused("PUT", path, await semp("GET", path) | move))[0] == "NOT_ALLOWED"
    await semp("PATCH", path, hosts[0] | password)

    await semp("PATCH", path, {"authenticationScheme": "none", "remotePort": 9})
    await semp("PATCH", path, basic)
    assert (await semp.native("GET", "receivers/semp:p"))["auth"]["password"] == ""

    await semp.native("PATCH", "receivers/semp:p", {"signing_secret": "hush"})
    await semp("PATCH", path, {"retryDelay": 5})
    assert "signing_secret" in (await semp.refused("PATCH", path, {"remotePort": 10}))[1]
    moved = {"url": "https://127.0.0.2:10", "signing_secret": "hush"}
    await semp.native("PATCH", "receivers/semp:p", moved)
    await semp("PATCH", path, {"remotePort": 10})

    await semp("PUT", path, {"authenticationOauthClientSecret": "hush"})
    for port, ask in ((1, semp), (2, semp.refused)):
        endpoint = {"authenticationOauthClientTokenEndpoint": f"https://127.0.0.1:{port}"}
        await ask("PATCH", path, endpoint | {"authenticationScheme": "oauth-client"})


async def test_messages_wait_while_it_is_off_and_a_rejected_one_is_dead_lettered(semp):
    async def answer(post):
        return web.Response(status=422) if post.body == b"bad" else None

    async with serving() as server:
        server.answer = answer
        await make_point(semp, server, {"rejectedStatusCodeList": "400,420-425"}, {})
        for path in (POINT, CONSUMER):
            await semp.monitor.shows(POINT, up=True)
            await semp("PATCH", path, {"enabled": False})
            await semp.monitor.shows("queues/q%2F1", bindCount=0)
            assert "enabled" in (await semp.monitor("GET", BINDING))["lastFailureReason"]
            await semp.publish("orders/1", "bad" if path == POINT else "good")
            await semp("PATCH", path, {"enabled": True})
        assert (await server.has_taken(1))[0].body == b"good"
        await eventually(lambda: semp.monitor("GET", "queues/%23DEAD_MSG_QUEUE/msgs"))


async def test_what_a_delivery_point_cannot_do_is_refused_by_name(semp):
    expressions = {"requestTargetEvaluation": "substitution-expressions"}
    async with serving() as server:
        await make_point(semp, server, {}, {})
        before = await semp("GET", CONSUMER), await semp("GET", BINDING)
        for path, body, status, word in [
            (CONSUMER, {"authenticationScheme": "aws"}, "NOT_SUPPORTED", "authenticationScheme"),
            (CONSUMER, {"remoteHost": "127.0.0.1/path"}, "INVALID_PARAMETER", "remoteHost"),
            (CONSUMER, {"rejectedStatusCodeList": "200"}, "INVALID_PARAMETER", "rejectedStatus"),
            (
                BINDING,
                {"postRequestTarget": "http://127.0.0.1/"},
                "INVALID_PARAMETER",
                "postRequestTarget",
            ),
            (
                BINDING,
                {"postRequestTarget": "/${now()}"} | expressions,
                "NOT_SUPPORTED",
                "postReq",
            ),
            (f"{POINT}/queueBindings/a*", {}, "INVALID_PARAMETER", "a*"),
            (f"{BINDING}/requestHeaders/Host", {}, "INVALID_PARAMETER", "Host"),
            (
                f"{BINDING}/requestHeaders/X",
                {"headerValue": "a\r\nb"},
                "INVALID_PARAMETER",
                "header",
            ),
        ]:
            found = await semp.refused("PUT", path, body)
            assert found[0] == status and word in found[1], (path, found)
        assert (await semp("GET", CONSUMER), await semp("GET", BINDING)) == before


async def test_a_binding_may_come_before_its_queue_and_outlast_it(semp):
    async with serving() as server:
        await make_point(semp, server, {"outgoingConnectionCount": 8}, {"postRequestTarget": "in"})
        await semp("PUT", f"{BINDING}/requestHeaders/X-Id", {"headerValue": "${uuid()}"})
        await semp("DELETE", "queues/q%2F1")
        await semp("PUT", BINDING, await semp("GET", BINDING))
        await semp.monitor.shows(BINDING, up=False, lastFailureReason="Its queue does not exist.")
        await semp("PUT", "queues/q%2F1", ON)
        async with semp.connect() as client:
            sent = await client.publish("#P2P/QUE/q/1", b"hello")
        (post,) = await server.has_taken(1)
    assert (post.target, post.headers["X-Id"]) == ("/in", sent.id)


async def test_a_second_consumer_stands_by_until_the_first_is_disabled(semp):
    async with serving() as first, serving() as second:
        await make_point(semp, first, {}, {})
        standby = {"enabled": True, "remoteHost": "127.0.0.1", "remotePort": second.port}
        await semp("PUT", f"{CONSUMER}2", standby)
        await semp(
            "POST", f"{CONSUMER}/tlsTrustedCommonNames", {"tlsTrustedCommonName": "*.a.test"}
        )
        assert "stands by" in (await semp.monitor("GET", f"{CONSUMER}2"))["lastFailureReason"]
        await semp.publish("orders/1", "one")
        assert (await first.has_taken(1))[0].body == b"one"
        await semp.monitor.shows("queues/q%2F1", msgSpoolUsage=0)
        await semp("PATCH", CONSUMER, {"enabled": False})
        await semp.publish("orders/1", "two")
        assert (await second.has_taken(1))[0].body == b"two"
