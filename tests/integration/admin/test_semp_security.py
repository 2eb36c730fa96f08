"""SEMP v2: who may ask, and what its usernames, ACL profiles and permissions allow."""

import pytest

import meshmq
from meshmq.envelope import TIME_MS_MAX
from tests.support.load import take
from tests.support.semp import ON, Semp, guarded, guarded_node, semp_of_new_vpn  # noqa: F401

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def make_user(semp, name, **attributes):
    await semp(
        "PUT", f"clientUsernames/{name}", {"enabled": True, "password": "secret", **attributes}
    )


def exception(side, topic, syntax="smf"):
    body = {f"{side}TopicExceptionSyntax": syntax, f"{side}TopicException": topic}
    return "POST", f"aclProfiles/p/{side}TopicExceptions", body


async def allowed(client, *topics):
    found = []
    for topic in topics:
        try:
            await client.publish(topic)
            found.append(topic)
        except meshmq.Refused as error:
            assert error.code == "not-authorized"
    return found


async def is_bound(client, queue):
    try:
        async with client.consume(queue):
            return True
    except meshmq.Refused as error:
        assert error.code == "not-authorized"
        return False


async def test_a_failed_login_has_the_envelope_and_repeats_no_secret(semp):
    answer = await semp.by("nobody", "guess").ask("GET", "/about/api?opaquePassword=hush")
    assert answer["meta"]["responseCode"] == 401
    assert (answer["meta"]["error"]["code"], answer["meta"]["error"]["status"]) == (
        72,
        "UNAUTHORIZED",
    )
    assert "hush" not in str(answer) and "guess" not in str(answer)
    from_a_page = Semp(semp.node, semp.vpn, headers={"Origin": "http://page.invalid"})
    assert (await from_a_page.refused("PUT", "queues/q"))[0] == "NOT_ALLOWED"


async def test_roles_hold_and_another_tenants_admin_learns_nothing(semp):
    for role in ("none", "viewer", "admin"):
        await semp.native("PUT", f"users/{role}-user", {"password": "secret", "role": role})
    nobody, viewer, admin = (semp.by(f"{x}-user@{semp.vpn}") for x in ("none", "viewer", "admin"))
    await admin("PUT", "queues/q", ON)
    await admin("PUT", "replayLogs/log")
    assert await viewer.monitor("GET", "queues/q?select=bindCount") == {"bindCount": 0}
    assert await admin.monitor("GET", "queues/q/msgs") == []
    assert await viewer("GET", "/about/user/msgVpns") == [
        {"msgVpnName": semp.vpn, "accessLevel": "read-only"}
    ]
    assert await admin("GET", "/msgVpns?select=msgVpnName") == [{"msgVpnName": semp.vpn}]
    denials = [
        nobody.refused("GET", "queues"),
        viewer.refused("DELETE", "queues/q"),
        viewer.action.refused("PUT", "queues/q/deleteMsgs"),
        viewer.monitor.refused("GET", "queues/q/msgs"),
        viewer.monitor.refused("GET", "replayLogs/log/msgs"),
        admin.refused("PATCH", "", {"maxMsgSpoolUsage": 999_999}),
        admin.refused("DELETE"),
        admin.refused("POST", "/msgVpns", {"msgVpnName": "default"}),
    ]
    assert {(await each)[0] for each in denials} == {"UNAUTHORIZED"}

    await semp("PUT", "/msgVpns/default/queues/theirs")
    answers = set()
    for vpn in ("default", "absent"):
        for api, method, rest in [
            (admin, "GET", ""),
            (admin, "GET", "/clientUsernames"),
            (admin, "PUT", "/clientUsernames/intruder"),
            (admin, "DELETE", "/queues/theirs"),
            (admin.monitor, "GET", "/queues/theirs/msgs"),
            (admin.action, "PUT", "/queues/theirs/deleteMsgs"),
        ]:
            answers.add(await api.refused(method, f"/msgVpns/{vpn}{rest}"))
        answers.add(await admin.refused("GET", f"/about/user/msgVpns/{vpn}"))
    assert [status for status, _ in answers] == ["UNAUTHORIZED"]
    audit = (await semp.native("GET", "audit"))["audit"]
    made = f"PUT {semp.path('queues/q')}", "admin-user", "done"
    assert made in [(each["action"], each["user"], each["outcome"]) for each in audit]


async def test_a_password_is_never_shown_and_a_put_keeps_it_and_the_role(semp):
    await make_user(semp, "ann")
    await semp.native("PATCH", "users/ann", {"role": "viewer"})
    answer = await semp.ask("PUT", "clientUsernames/ann", {"enabled": True})
    assert "password" not in answer["data"] and "secret" not in str(answer)
    assert (await semp.by(f"ann@{semp.vpn}")("GET", "/about/user"))["username"] == "ann"


async def test_exceptions_invert_an_acl_profiles_default_action(semp):
    await semp("PUT", "queues/q", ON)
    await semp("PUT", "aclProfiles/p")
    await make_user(semp, "ann", aclProfileName="p")
    await semp(*exception("publish", "own/$client-username"))
    await semp(*exception("publish", "m/#", "mqtt"))
    topics = "own/ann", "m", "m/1", "own/bob", meshmq.queue_topic("q")
    async with semp.connect("ann", "secret") as client:
        assert await allowed(client, *topics) == [*topics[:3]]
        await semp("PATCH", "aclProfiles/p", {"publishTopicDefaultAction": "allow"})
        assert await allowed(client, *topics) == [*topics[3:]]
        await semp("DELETE", "aclProfiles/p/publishTopicExceptions/mqtt,m%2F%23")
        assert await allowed(client, *topics) == [*topics[1:]]
        await semp(*exception("subscribe", "own/>"))
        async with client.subscribe("own/bob") as stream:
            await client.publish("own/bob")
            await take(stream, 1)
        with pytest.raises(meshmq.Refused, match="subscribe"):
            async with client.subscribe("m"):
                pass
    assert (await semp.refused("DELETE", "aclProfiles/p"))[0] == "NOT_ALLOWED"


async def test_an_exception_that_would_not_hold_is_refused(semp):
    await semp("PUT", "aclProfiles/p", {"publishTopicDefaultAction": "allow"})
    for topic, syntax in [
        ("a/$client-id", "smf"),
        ("!a", "smf"),
        ("a*", "mqtt"),
        ("$queue/q", "mqtt"),
    ]:
        assert (await semp.refused(*exception("publish", topic, syntax)))[0] == "NOT_SUPPORTED"
    for topic, syntax in [("a/#/b", "mqtt"), ("a/+", "smf"), ("a", "amqp"), ("\ud800", "smf")]:
        assert (await semp.refused(*exception("publish", topic, syntax)))[0] == "INVALID_PARAMETER"
    address = {"clientConnectExceptionAddress": "office"}
    status, text = await semp.refused("POST", "aclProfiles/p/clientConnectExceptions", address)
    assert status == "INVALID_PARAMETER" and "clientConnectExceptionAddress" in text


async def test_changing_a_profile_keeps_the_denials_that_semp_cannot_show(semp):
    await semp.native("PUT", "profiles/p", {"publish": ["a/>", "!a/secret"], "description": "kept"})
    await semp(*exception("publish", "b"))
    profile = await semp.native("GET", "profiles/p")
    assert (profile["publish"], profile["description"]) == (["a/>", "!a/secret", "b"], "kept")


async def test_owner_and_permission_say_who_may_consume_but_not_who_may_publish(semp):
    await semp("PUT", "aclProfiles/p")
    for user in ("ann", "bob"):
        await make_user(semp, user, aclProfileName="p")
    await semp("PUT", "queues/q", {"owner": "ann", **ON})
    async with semp.connect("ann", "secret") as ann, semp.connect("bob", "secret") as bob:
        assert (await is_bound(ann, "q"), await is_bound(bob, "q")) == (True, False)
        await semp("PATCH", "queues/q", {"permission": "consume"})
        assert await allowed(bob, meshmq.queue_topic("q")) == []
        await semp.native("PATCH", "users/ann", {"queues": ["!q"]})
        assert not await is_bound(ann, "q")
        with pytest.raises(meshmq.Refused, match="may not use"):
            async with bob.consume("q") as consumer:
                await semp("PATCH", "queues/q", {"permission": "no-access"})
                await take(consumer, 1)


async def test_a_vpn_that_is_not_enabled_lets_no_client_in(semp):
    await make_user(semp, "ann")
    await semp("PATCH", "", {"enabled": False})
    await semp.monitor.shows("", state="down")
    with pytest.raises(meshmq.LoginFailed, match="paused"):
        async with semp.connect("ann", "secret"):
            pass
    await semp("PATCH", "", {"enabled": True})
    async with semp.connect("ann", "secret") as client:
        assert await allowed(client, "t") == ["t"]


async def test_a_setting_that_the_log_could_not_read_back_is_refused(semp):
    """SEMP rounds the longest time to live up to whole seconds, and so out of range."""
    await semp.native("PUT", "queues/q", {"ttl_ms": TIME_MS_MAX})
    await semp("PATCH", "queues/q", {"respectTtlEnabled": False})
    status, words = await semp.refused("PATCH", "queues/q", {"respectTtlEnabled": True})
    assert status == "INVALID_PARAMETER" and "at ttl_ms" in words
    assert (await semp.native("GET", "queues/q"))["ttl_ms"] is None
