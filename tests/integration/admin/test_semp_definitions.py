"""SEMP's restrictions travel in an export, show in /api/v1, and last as long as their objects."""

import pytest

from tests.support.semp import ON, Semp, basic, guarded, guarded_node, semp_of_new_vpn  # noqa: F401

pytestmark = pytest.mark.asyncio(loop_scope="module")

RESTRICTED = {
    "clientProfiles/reader": {"allowGuaranteedMsgSendEnabled": False},
    "clientProfiles/default": {"maxEgressFlowCount": 0},
    "aclProfiles/lan": {
        "publishTopicDefaultAction": "allow",
        "clientConnectDefaultAction": "disallow",
    },
    "clientUsernames/ann": {
        "enabled": True,
        "clientProfileName": "reader",
        "aclProfileName": "lan",
    },
    "queues/q": {"maxBindCount": 1, **ON},
    "topicEndpoints/e": {"permission": "consume", "maxBindCount": 2, **ON},
    "replayLogs/default": {"maxSpoolUsage": 1, "egressEnabled": False},
}
EXCEPTIONS = {
    "aclProfiles/lan/clientConnectExceptions": {"clientConnectExceptionAddress": "127.0.0.0/8"},
    "aclProfiles/lan/subscribeShareNameExceptions": {
        "subscribeShareNameExceptionSyntax": "mqtt",
        "subscribeShareNameException": "audit",
    },
}
ANN = [
    "It may not publish persistent messages, by SEMP's client profile 'reader'.",
    "It may not connect from any address but 127.0.0.0/8, by SEMP's ACL profile 'lan'.",
    "It may not share under audit, by SEMP's ACL profile 'lan'.",
]


async def restrict(semp):
    for path, body in RESTRICTED.items():
        await semp("PUT", path, body)
    for path, body in EXCEPTIONS.items():
        await semp("POST", path, body)


async def restrictions(semp, path):
    return (await semp.native("GET", path))["restrictions"]


async def apply(semp, document, query=""):
    answer = await semp.native("POST", f"definitions{query}", document)
    return [(each["action"], each["kind"], each["name"]) for each in answer["changes"]]


async def status_of_publishing(semp):
    await semp.native("PATCH", "users/ann", {"password": "secret"})
    login = basic(f"ann@{semp.vpn}", "secret")
    return (await semp.node.request("POST", "/TOPIC/t", data="m", headers=login))[0]


async def test_a_copy_is_as_restricted_as_its_original(semp):
    await restrict(semp)
    exported, copy = await semp.native("GET", "definitions"), Semp(semp.node, f"{semp.vpn}-copy")
    assert exported["queues"]["q"]["semp"] == {"maxBindCount": 1}
    document = {"tenants": {copy.vpn: exported}}
    assert (await semp.node.request("POST", "/api/v1/definitions", json=document))[0] == 200
    assert await copy.native("GET", "definitions") == exported
    for path, body in RESTRICTED.items():
        await copy.shows(path, **body)
    for path, body in EXCEPTIONS.items():
        assert [each.items() >= body.items() for each in await copy("GET", path)] == [True]
    assert await restrictions(copy, "users/ann") == ANN
    assert await status_of_publishing(copy) == 403
    for each in (semp, copy):
        assert await apply(each, exported, "?prune=true") == []


async def test_the_api_says_which_restrictions_hold_and_a_put_keeps_them(semp):
    await restrict(semp)
    for path, wanted in {
        "users/ann": ANN,
        "profiles/lan": ANN[1:],
        "queues/q": ["SEMP's maxBindCount limits its clients to 1."],
        "topic-endpoints/e": [
            "SEMP's maxBindCount limits its clients to 2.",
            "SEMP's permission does not let other users change its topic, or delete it.",
        ],
    }.items():
        shown = await semp.native("GET", path)
        assert shown["restrictions"] == wanted
        assert (await semp.native("PUT", path, shown))["restrictions"] == wanted


async def test_an_endpoints_permission_outlasts_changes_to_its_other_settings(semp):
    await semp("PUT", "topicEndpoints/e", {"permission": "consume", "maxTtl": 5})
    await semp.native("PATCH", "topic-endpoints/e", {"ttl_ms": 9000, "max_bytes": 1000})
    await semp("PUT", "topicEndpoints/f", {"permission": "consume", "maxRedeliveryCount": 3})
    await semp("PATCH", "topicEndpoints/f", {"redeliveryEnabled": False})
    await semp.native("PATCH", "topic-endpoints/f", {"max_redeliveries": 7})
    for name in "ef":
        assert (await semp("PATCH", f"topicEndpoints/{name}", ON))["permission"] == "consume"
        assert len(await restrictions(semp, f"topic-endpoints/{name}")) == 1


async def test_only_a_file_that_says_so_lifts_a_restriction(semp):
    await restrict(semp)
    await semp("PATCH", "clientProfiles/reader", {"tcpKeepaliveCount": 2})
    await semp("PUT", "clientProfiles/unused")
    user = {"profile": "lan"}
    document = {"profiles": {"lan": {"publish": [">"]}}, "users": {"ann": user}}
    changes = await apply(semp, document, "?prune=true")
    assert [name for _, kind, name in changes if kind == "client profile"] == ["unused"]
    assert await restrictions(semp, "users/ann") == ANN
    assert await status_of_publishing(semp) == 403
    lifted = await apply(semp, {"client_profiles": {"reader": {}}})
    assert lifted == [("change", "client profile", "reader")]
    assert await status_of_publishing(semp) == 200
    await semp.shows("clientProfiles/reader", tcpKeepaliveCount=2)
    answer = await semp.native("POST", "definitions", {"users": {"ann": user | {"semp": {}}}})
    assert answer["changes"][0]["settings"] == {
        "semp": {"from": {"clientProfileName": "reader"}, "to": {}}
    }
    assert "client profile 'default'" in (await restrictions(semp, "users/ann"))[0]


@pytest.mark.parametrize("is_pruned", [False, True])
async def test_a_later_object_of_the_same_name_has_no_restriction(semp, is_pruned):
    await restrict(semp)
    await semp("PUT", "clientProfiles/default")
    paths = "users/ann", "profiles/lan", "queues/q", "topic-endpoints/e"
    if is_pruned:
        pruned = await apply(semp, {"queues": {}}, "?prune=true")
        assert ("delete", "client profile", "reader") in pruned
    else:
        for path in (*paths, "replay-log"):
            await semp.native("DELETE", path)
    for path in paths:
        body = {"subscription": "t", "open_to_all": True} if "endpoint" in path else {}
        assert (await semp.native("PUT", path, body))["restrictions"] == []
    await semp.native("PUT", "replay-log", {})
    assert "'semp'" not in str(await semp.native("GET", "definitions"))


@pytest.mark.parametrize(
    ("section", "given", "cause"),
    [
        ("users", {"clientProfileName": "missing"}, "no client profile 'missing'"),
        ("users", [], "SEMP's attributes"),
        ("queues", {"maxBindCont": 1}, "'maxBindCount'"),
        ("queues", {"maxBindCount": -1}, "maxBindCount"),
        ("profiles", {"clientConnectExceptions": ["lan"]}, "'lan' is not a network"),
        ("profiles", {"subscribeShareNameExceptions": ["team"]}, '"smf" or "mqtt"'),
    ],
)
async def test_a_faulty_restriction_is_placed_and_nothing_is_made(semp, section, given, cause):
    target, document = f"/api/v1/definitions?tenant={semp.vpn}", {section: {"x": {"semp": given}}}
    status, error = await semp.node.request("POST", target, json=document)
    assert status == 400 and cause in f"{error['message']} {error['remedy']}"
    assert error["key"][:3] == [section, "x", "semp"]
    assert not (await semp.native("GET", "definitions")).get(section)
