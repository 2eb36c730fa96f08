"""SEMP v2: the envelope, queries, queues, replay and the monitor, and bad input."""

import asyncio

import pytest

from tests.support.admin import start_site
from tests.support.command_line import run
from tests.support.load import take
from tests.support.semp import (  # noqa: F401
    ON,
    Semp,
    escaped,
    guarded,
    guarded_node,
    semp_of_new_vpn,
)

shared = pytest.mark.asyncio(loop_scope="module")


async def make_queue(semp, name, *subscriptions, **attributes):
    await semp("POST", "queues", {"queueName": name, **ON, **attributes})
    for each in subscriptions:
        await semp("POST", f"queues/{escaped(name)}/subscriptions", {"subscriptionTopic": each})


async def depth(semp, path):
    return (await semp.monitor.ask("GET", path))["collections"]["msgs"]["count"]


@shared
async def test_a_new_queue_is_off_and_has_semps_defaults_and_links(semp):
    answer = await semp.ask("POST", "queues", {"queueName": "a/b c"})
    wanted = {
        "msgVpnName": semp.vpn,
        "queueName": "a/b c",
        "accessType": "exclusive",
        "ingressEnabled": False,
        "egressEnabled": False,
        "permission": "no-access",
        "maxMsgSpoolUsage": 5000,
        "maxMsgSize": 10_000_000,
        "deadMsgQueue": "#DEAD_MSG_QUEUE",
    }
    assert wanted.items() <= answer["data"].items()
    uri = semp.node.http_url + semp.path("queues/a%2Fb%20c")
    assert answer["links"] == {"uri": uri, "subscriptionsUri": f"{uri}/subscriptions"}
    native = await semp.native("GET", "queues/a%2Fb%20c")
    assert native["publishing_paused"] and native["delivery_paused"]
    assert await semp("PUT", "queues/a%2Fb%20c", answer["data"]) == answer["data"]
    assert list(await semp.ask("DELETE", "queues/a%2Fb%20c")) == ["meta"]
    error = (await semp.ask("GET", "queues/a%2Fb%20c"))["meta"]["error"]
    assert (error["code"], error["status"]) == (6, "NOT_FOUND")


@shared
@pytest.mark.parametrize(
    ("attributes", "settings"),
    [
        ({"maxMsgSpoolUsage": 7}, {"max_bytes": 7_000_000}),
        ({"maxMsgSpoolUsage": 0}, {"last_value": "one"}),
        ({"respectTtlEnabled": True, "maxTtl": 60}, {"ttl_ms": 60_000}),
        ({"maxTtl": 60}, {"ttl_ms": None}),
        ({"respectTtlEnabled": True}, {"ttl_ms": None}),
        ({"maxRedeliveryCount": 3}, {"max_redeliveries": 3}),
        ({"maxRedeliveryCount": 3, "redeliveryEnabled": False}, {"max_redeliveries": 0}),
        ({"redeliveryDelayInitialInterval": 5}, {"redelivery_delay_ms": None}),
        ({"redeliveryDelayEnabled": True}, {"redelivery_delay_ms": 1000}),
        ({"accessType": "non-exclusive", "partitionCount": 12}, {"order_by_key": True}),
        ({"owner": "ann", "permission": "consume"}, {"owner": "ann", "open_to_all": True}),
        ({"permission": "delete"}, {"open_to_all": True}),
        ({"permission": "modify-topic"}, {"open_to_all": True}),
        ({"permission": "read-only"}, {"open_to_all": False}),
        ({"partitionCount": 2}, {"order_by_key": False}),
        ({"deadMsgQueue": "later"}, {"dead_letter_queue": "#DEAD_MSG_QUEUE"}),
        ({"deadMsgQueue": "q"}, {"dead_letter_queue": "#DEAD_MSG_QUEUE"}),
        ({"deadMsgQueue": ""}, {"dead_letter_queue": None}),
    ],
)
async def test_attributes_become_settings_and_read_back(semp, attributes, settings):
    await semp("PUT", "queues/q", attributes)
    await semp.shows("queues/q", **attributes)
    assert settings.items() <= (await semp.native("GET", "queues/q")).items()


@shared
async def test_each_api_keeps_what_only_it_can_say_and_shows_the_others_changes(semp):
    native = {"subscriptions": ["a"], "ack_timeout_ms": 500, "max_bytes": 1234}
    await semp.native("PUT", "queues/q", native)
    await semp("PATCH", "queues/q", {"maxTtl": 60, "deliveryCountEnabled": True})
    assert native.items() <= (await semp.native("GET", "queues/q")).items()
    await semp.native("PATCH", "queues/q", {"ttl_ms": 5000})
    await semp.shows("queues/q", maxTtl=5, respectTtlEnabled=True, deliveryCountEnabled=True, **ON)
    await semp("PUT", "queues/q", {})
    found = await semp.native("GET", "queues/q")
    assert (found["ttl_ms"], found["subscriptions"], found["ack_timeout_ms"]) == (None, ["a"], 500)
    await semp("PATCH", "queues/q", {"maxTtl": 60})
    await semp.native("DELETE", "queues/q")
    await semp.native("PUT", "queues/q", {})
    await semp.shows("queues/q", maxTtl=0)


@shared
async def test_the_dead_message_queue_can_be_made_and_deleted_and_loses_nothing(semp):
    path = "queues/%23DEAD_MSG_QUEUE"
    assert await semp("GET", "queues") == []
    await make_queue(semp, "#DEAD_MSG_QUEUE")
    await make_queue(semp, "q", "t")
    await semp.publish("t")
    async with semp.connect() as client, client.consume("q") as consumer:
        await (await take(consumer, 1))[0].reject(confirm=True)
    await semp("DELETE", path)
    assert (await semp.refused("GET", path))[0] == "NOT_FOUND"
    assert await depth(semp, path) == 1


@shared
async def test_pages_select_and_where(semp):
    names = [f"q{number:02}" for number in range(23)]
    await asyncio.gather(*(make_queue(semp, each, maxTtl=at) for at, each in enumerate(names)))

    async def pages(query):
        found, path = [], f"queues?{query}"
        while path:
            answer = await semp.ask("GET", path)
            assert len(answer["links"]) == len(answer["data"])
            found.append([each["queueName"] for each in answer["data"]])
            path = answer["meta"].get("paging", {}).get("nextPageUri", "")
            path = path.removeprefix(f"{semp.node.http_url}/SEMP/v2/config")
        return found

    assert await pages("") == [names[:10], names[10:20], names[20:]]
    assert await pages("count=23") == await pages("count=99999") == [names]
    assert await pages("count=3&where=queueName==q1*,maxTtl>13") == [names[14:17], names[17:20]]
    assert await pages("where=maxTtl<=1,ingressEnabled==true,queueName!=*0") == [["q01"]]
    assert (await semp.ask("GET", "queues?count=1"))["meta"]["count"] == 23
    for select, wanted in {
        "queueName,*gressEnabled,-egress*": {"queueName": "q00", "ingressEnabled": True},
        "eventBindCountThreshold.setPercent": {"eventBindCountThreshold": {"setPercent": 80}},
        "": {},
    }.items():
        assert await semp("GET", f"queues/q00?select={select}") == wanted
    whole, rest = await semp("GET", "queues/q00"), await semp("GET", "queues/q00?select=-owner")
    assert whole.keys() - rest.keys() == {"owner"}


@shared
async def test_what_kedas_scaler_asks(semp):
    await make_queue(semp, "work/eu", "jobs/>")
    for _ in range(3):
        await semp.publish("jobs/1", "x" * 1000)
    assert await semp.monitor("GET", f"/msgVpns/{semp.vpn}?select=state") == {"state": "up"}
    path = "queues/work%2Feu?select=msgs,msgSpoolUsage,averageRxMsgRate"
    answer = await semp.monitor.ask("GET", path)
    assert answer["collections"] == {"msgs": {"count": 3}}
    assert answer["data"].keys() == {"msgSpoolUsage", "averageRxMsgRate"}
    assert 3000 <= answer["data"]["msgSpoolUsage"] < 4000
    assert type(answer["data"]["averageRxMsgRate"]) is int  # Clients read the rate into a Go int.


@shared
async def test_messages_and_flows_are_shown_and_acted_on(semp):
    await make_queue(semp, "q", "t")
    await make_queue(semp, "copies")
    async with semp.connect() as client:
        ids = [(await client.publish("t", b"12345", priority=7, key="k")).id for _ in range(3)]
        page = await semp.monitor.ask("GET", "queues/q/msgs?count=2")
        cursor = page["meta"]["paging"]["cursorQuery"]
        messages = page["data"] + await semp.monitor("GET", f"queues/q/msgs?cursor={cursor}")
        assert [each["replicationGroupMsgId"] for each in messages] == ids
        facts = {"attachmentSize": 5, "priority": 7, "partitionKey": "k", "undelivered": True}
        first = f"queues/q/msgs/{messages[0]['msgId']}"
        await semp.monitor.shows(first, msgId=messages[0]["msgId"], **facts)
        copying = {"sourceQueueName": "q", "replicationGroupMsgId": ids[1]}
        await semp.action("PUT", "queues/copies/copyMsgFromQueue", copying)
        await semp.action("PUT", f"{first}/delete", {})
        assert (await semp.action.refused("PUT", f"{first}/delete"))[0] == "NOT_FOUND"
        assert (await depth(semp, "queues/q"), await depth(semp, "queues/copies")) == (2, 1)
        async with client.consume("q") as active, client.consume("q", selector="a = 1"):
            assert [each.id for each in await take(active, 2)] == ids[1:]
            flows = await semp.monitor("GET", "queues/q/txFlows?select=activityState,selector")
            assert flows == [
                {"activityState": "active-consumer", "selector": ""},
                {"activityState": "inactive", "selector": "a = 1"},
            ]
            await semp.monitor.shows(
                "queues/q", txUnackedMsgCount=2, spooledMsgCount=3, durable=True
            )
    await semp.action("PUT", "queues/q/deleteMsgs")
    assert await depth(semp, "queues/q") == 0


@shared
async def test_a_topic_endpoint_has_no_topic_until_a_consumer_brings_one(semp):
    await semp("POST", "topicEndpoints", {"topicEndpointName": "e", "maxSpoolUsage": 3, **ON})
    await semp.publish("prices/early")
    await semp.monitor.shows("topicEndpoints/e", destinationTopic="", spooledMsgCount=0)
    async with semp.connect() as client, client.consume_endpoint("e", "prices/>") as consumer:
        await semp.publish("prices/late")
        assert (await take(consumer, 1))[0].topic == "prices/late"
    await semp.monitor.shows("topicEndpoints/e", destinationTopic="prices/>", maxSpoolUsage=3)
    assert await semp("GET", "queues") == []


@shared
async def test_a_replay_log_is_switched_on_filtered_replayed_and_trimmed(semp):
    log, filters = "replayLogs/log", "replayLogs/log/topicFilterSubscriptions"
    await make_queue(semp, "q", ">")
    await semp("POST", "replayLogs", {"replayLogName": "log"})
    await semp("POST", filters, {"topicFilterSubscription": "kept/>"})
    await semp.publish("kept/while-off")
    await semp("PATCH", log, {"ingressEnabled": True, "maxSpoolUsage": 10})
    await semp.publish("unfiltered")
    await semp("PATCH", log, {"topicFilterEnabled": True})
    for topic in ("filtered", "kept/1", "kept/2"):
        await semp.publish(topic)
    await semp("DELETE", f"{filters}/kept%2F%3E")
    await semp.publish("kept/with-an-empty-filter")
    await semp.shows(log, ingressEnabled=True, egressEnabled=False, topicFilterEnabled=True)
    assert (await semp.refused("PUT", "replayLogs/second"))[0] == "NOT_ALLOWED"
    assert "egressEnabled" in (await semp.action.refused("PUT", "queues/q/startReplay", {}))[1]
    await semp("PATCH", log, {"egressEnabled": True})

    async def replayed(**request):
        await semp.action("PUT", "queues/q/startReplay", {"replayLogName": "log", **request})
        await semp.monitor.shows("queues/q", replayState="pending-complete")
        return [
            each["topic"] for each in (await semp.native("GET", "queues/q/messages"))["messages"]
        ]

    first = (await semp.monitor("GET", f"{log}/msgs"))[0]
    assert await replayed(fromTime=first["spooledTime"]) == ["unfiltered", "kept/1", "kept/2"]
    assert await replayed(afterMsg=first["replicationGroupMsgId"]) == ["kept/1", "kept/2"]
    await semp.action("PUT", "queues/q/cancelReplay", {"forceComplete": True})
    queue = await semp.monitor("GET", "queues/q")
    assert queue["replayState"] == "failed" and "cancel" in queue["lastReplayFailureReason"]
    assert (await semp.action.refused("PUT", f"{log}/trimLoggedMsgs"))[0] == "MISSING_PARAMETER"
    await semp.action("PUT", f"{log}/trimLoggedMsgs", {"olderThanTime": first["spooledTime"]})
    assert await depth(semp, log) == 3
    await semp.action("PUT", f"{log}/trimLoggedMsgs", {"olderThanTime": 2**32})
    assert await depth(semp, log) == 0


@shared
async def test_a_vpn_that_holds_messages_is_not_deleted(semp):
    await make_queue(semp, "q", "t")
    await semp.publish("t")
    assert (await semp.refused("DELETE"))[0] == "NOT_ALLOWED"
    await semp("DELETE", "queues/q")
    await semp("DELETE")
    assert (await semp.refused("GET", "queues"))[0] == "NOT_FOUND"
    assert (await semp.refused("DELETE", "/msgVpns/default"))[0] == "NOT_ALLOWED"


BAD = [
    ("POST", "queues", {"queueName": "q"}, "ALREADY_EXISTS", "'q'"),
    ("POST", "queues", {}, "MISSING_PARAMETER", "queueName"),
    ("POST", "queues", {"queueName": 5}, "INVALID_PARAMETER", "queueName"),
    ("POST", "queues", {"queueName": "a*"}, "INVALID_PARAMETER", "'a*'"),
    ("POST", "queues", {"queueName": "\ud800"}, "INVALID_PARAMETER", "Unicode"),
    ("POST", "queues", {"queueName": "#P2P/QTMP/x"}, "INVALID_PARAMETER", "queueName"),
    ("POST", "queues", {"queueName": "r", "msgVpnName": "x"}, "INVALID_PARAMETER", "msgVpnName"),
    ("POST", "queues", b"{", "PARSE_ERROR", "JSON"),
    ("POST", "queues", b"[]", "PARSE_ERROR", "object"),
    ("POST", "queues", b"[" * 100_000, "PARSE_ERROR", "deep"),
    ("POST", "queues", b" " * (4 * 2**20 + 1), "PARSE_ERROR", "limit"),
    ("PATCH", "queues/r", {}, "NOT_FOUND", "queueName 'r'"),
    ("PUT", "queues/%FF", {}, "INVALID_PARAMETER", "Unicode"),
    ("PATCH", "queues/q", {"queueName": "r"}, "INVALID_PARAMETER", "queueName"),
    ("PATCH", "queues/q", {"ingresEnabled": True}, "INVALID_PARAMETER", "'ingressEnabled'"),
    ("PATCH", "queues/q", {"_made": True}, "INVALID_PARAMETER", "_made"),
    ("PATCH", "queues/q", {"egressEnabled": 1}, "INVALID_PARAMETER", "egressEnabled"),
    ("PATCH", "queues/q", {"maxTtl": True}, "INVALID_PARAMETER", "maxTtl"),
    ("PATCH", "queues/q", {"maxTtl": 2**70}, "INVALID_PARAMETER", "maxTtl"),
    ("PATCH", "queues/q", {"owner": "\ud800"}, "INVALID_PARAMETER", "owner"),
    ("PATCH", "queues/q", {"partitionCount": -2}, "INVALID_PARAMETER", "partitionCount"),
    ("PATCH", "queues/q", {"deadMsgQueue": "a*"}, "INVALID_PARAMETER", "a*"),
    ("PATCH", "queues/q", {"maxTtl": 9, "deliveryDelay": 5}, "NOT_SUPPORTED", "deliveryDelay"),
    ("PATCH", "queues/q", {"maxMsgSize": 0}, "INVALID_PARAMETER", "maxMsgSize"),
    ("PATCH", "queues/q", {"permission": "all"}, "NOT_SUPPORTED", "permission"),
    ("PUT", "queues/q", {"eventBindCountThreshold": {"set": 1}}, "INVALID_PARAMETER", "setValue"),
    (
        "PUT",
        "queues/q",
        {"eventBindCountThreshold": {"setPercent": 101}},
        "INVALID_PARAMETER",
        "100",
    ),
    ("PATCH", "queues/q?select=nothing", {"maxTtl": 9}, "INVALID_PARAMETER", "select"),
    ("PATCH", "", {"replicationEnabled": True}, "NOT_SUPPORTED", "replicationEnabled"),
    ("PATCH", "", {"maxEgressFlowCount": 0}, "INVALID_PARAMETER", "maxEgressFlowCount"),
    ("POST", "/msgVpns", {"msgVpnName": "a b"}, "INVALID_PARAMETER", "'a b'"),
    ("POST", "queues/r/subscriptions", {"subscriptionTopic": "a"}, "NOT_FOUND", "queueName"),
    ("POST", "queues/q/subscriptions", {"subscriptionTopic": "t"}, "ALREADY_EXISTS", "'t'"),
    (
        "POST",
        "queues/q/subscriptions",
        {"subscriptionTopic": "a" * 251},
        "INVALID_PARAMETER",
        "250",
    ),
    ("DELETE", "queues/q/subscriptions/a", None, "NOT_FOUND", "subscriptionTopic"),
    ("PUT", "queues/q/subscriptions/a", {}, "NOT_SUPPORTED", "PUT"),
    ("PUT", "replayLogs/%FF", {}, "INVALID_PARAMETER", "replayLogName"),
    ("PUT", "clientProfiles/%00", {}, "INVALID_PARAMETER", "clientProfileName"),
    ("PUT", "clientUsernames/admin", {}, "INVALID_PARAMETER", "admin"),
    ("PUT", "clientUsernames/u", {"aclProfileName": "p"}, "NOT_FOUND", "'p'"),
    ("PUT", "clientUsernames/u", {"clientProfileName": "p"}, "NOT_FOUND", "'p'"),
    ("DELETE", "aclProfiles/default", None, "NOT_ALLOWED", "default"),
    ("DELETE", "queues", None, "NOT_SUPPORTED", "DELETE"),
    (
        "POST",
        "bridges",
        {"bridgeName": "b", "bridgeVirtualRouter": "auto"},
        "NOT_SUPPORTED",
        "Link",
    ),
    ("GET", "brides", None, "INVALID_PATH", "brides"),
    ("GET", "queues/q/msgs", None, "INVALID_PATH", "msgs"),
    ("GET", "/vpns", None, "INVALID_PATH", "msgVpns"),
    ("GET", "queues?count=0", None, "INVALID_PARAMETER", "count"),
    ("GET", "queues?cursor=ff", None, "INVALID_PARAMETER", "cursor"),
    ("GET", "queues?where=owner", None, "INVALID_PARAMETER", "where"),
    ("GET", "queues?where=owner>1", None, "INVALID_PARAMETER", "owner"),
    ("GET", "queues?where=maxTtl==x", None, "INVALID_PARAMETER", "maxTtl"),
    ("GET", "clientUsernames?where=password==a*", None, "INVALID_PARAMETER", "password"),
    ("GET", "queues?opaquePassword=12345678", None, "INVALID_PARAMETER", "opaquePassword"),
]


@shared
async def test_bad_input_is_refused_by_name_and_changes_nothing(semp):
    await make_queue(semp, "q", "t")
    before = await semp("GET", "queues"), await semp("GET")
    for method, path, body, status, word in BAD:
        found = await semp.refused(method, path, body)
        assert found[0] == status and word in found[1], (method, path, found)
    assert (await semp.monitor.refused("DELETE", "queues/q"))[0] == "NOT_SUPPORTED"
    assert (await semp.action.refused("GET", "queues/q/deleteMsgs"))[0] == "NOT_SUPPORTED"
    assert (await semp.action.refused("PUT", "queues/q/startReplay"))[0] == "NOT_FOUND"
    assert (await semp.monitor.refused("GET", "queues/q/msgs/x"))[0] == "NOT_FOUND"
    assert (await semp("GET", "queues"), await semp("GET")) == before


async def test_changes_through_all_nodes_at_once_are_kept_and_outlast_a_snapshot(mesh, tmp_path):
    site = await start_site(mesh)
    apis = [Semp(node, "default") for node in site.nodes]
    await apis[0]("PUT", "aclProfiles/p")
    await apis[0]("PUT", "queues/q", {"maxTtl": 60})
    path, topics = "aclProfiles/p/publishTopicExceptions", [f"t{at:02}/+" for at in range(18)]
    bodies = ({"publishTopicExceptionSyntax": "mqtt", "publishTopicException": x} for x in topics)
    await asyncio.gather(*(apis[at % 3]("POST", path, body) for at, body in enumerate(bodies)))
    racing = await asyncio.gather(*(api.ask("POST", "queues", {"queueName": "r"}) for api in apis))
    assert sorted(each["meta"]["responseCode"] for each in racing) == [200, 400, 400]

    node, restored = site.nodes[0], apis[0]
    assert (await run("backup", tmp_path / "backup", "--url", node.http_url)).status == 0
    await asyncio.gather(*(each.kill() for each in site.nodes))
    node.wipe()
    assert (await run("restore", tmp_path / "backup", "--data", node.data)).status == 0
    await node.start()
    assert [
        each["publishTopicException"] for each in await restored("GET", f"{path}?count=99")
    ] == topics
    await restored.shows("queues/q", maxTtl=60)
