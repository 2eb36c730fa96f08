"""A new pattern that would not match what it seems to is refused, with the one that would."""

import pytest

import meshmq
from meshmq import topics
from tests.support.admin import call
from tests.support.command_line import run
from tests.support.semp import Semp, guarded, guarded_node  # noqa: F401
from tests.support.tenancy import new_tenant  # noqa: F401

shared = pytest.mark.asyncio(loop_scope="module")

MEANT = {"sensors/#": "sensors/>", "sensors/+/t": "sensors/*/t", "orders/> ": "orders/>"}


@pytest.mark.parametrize(
    ("pattern", "meant"),
    [
        *MEANT.items(),
        ("#", ">"),
        ("a/#/b", "a/*/b"),
        (" !+/a/#\t", "!*/a/>"),
        ("! a", "!a"),
        ("#noexport/#", "#noexport/>"),
        ("a/>\xa0", "a/>"),
    ],
)
def test_the_right_pattern_is_suggested(pattern, meant):
    with pytest.raises(meshmq.InvalidInput) as raised:
        topics.check_new_patterns(["fine", pattern])
    assert raised.value.problem.remedy == f"Write {meant!r}."
    topics.check_new_patterns([meant, pattern], stored=[pattern])


@shared
async def test_those_characters_are_ordinary_anywhere_else(tenant):
    plain = ["c++/a+", "#P2P/QUE/>", "#noexport/a", "a/#1", "a b/ c /d", "a/+*"]
    assert (await tenant("PUT", "queues/q", {"subscriptions": plain}))["subscriptions"] == plain


@shared
@pytest.mark.parametrize(("pattern", "meant"), MEANT.items())
async def test_a_misleading_pattern_is_refused_on_every_road(tenant, pattern, meant):
    await tenant("PUT", "queues/old", {})
    await tenant("PUT", "topic-templates/t", {"levels": [{"text": "out"}]})
    listed, rule = [pattern], {"subscriptions": [pattern], "topic_template": "t"}
    objects = [
        ("queues/x", {"subscriptions": listed}),
        ("topic-endpoints/x", {"subscription": pattern}),
        ("replay-log", {"subscriptions": listed}),
        *(("users/x", {right: listed}) for right in ("publish", "subscribe", "queues")),
        ("profiles/x", {"subscribe": listed}),
        ("rules/x", rule),
        ("events/x", {"topic": pattern}),
        *(("mesh/policy", {key: listed}) for key in ("export", "import")),
        ("mesh/policy", {"export_to": {"us": listed}}),
    ]
    requests = [
        ("PATCH", "queues/old", {"add_subscriptions": listed}),
        ("POST", "rules/x/test", {"body": 1, "rule": rule}),
    ]
    for path, settings in objects:
        section, _, name = path.removeprefix("mesh/").replace("-", "_").partition("/")
        file = {section: {name: settings} if name else settings}
        requests += ("PUT", path, settings), ("POST", "definitions?dry_run=true", file)
    for request in requests:
        status, error = await tenant.ask(*request)
        assert (status, error.get("remedy")) == (400, f"Write {meant!r}."), request

    semp = Semp(tenant.node, tenant.name)
    await semp("PUT", "replayLogs/log")
    await semp("PUT", "aclProfiles/p")
    exception = {"publishTopicExceptionSyntax": "smf", "publishTopicException": pattern}
    for path, body in [
        ("queues/old/subscriptions", {"subscriptionTopic": pattern}),
        ("replayLogs/log/topicFilterSubscriptions", {"topicFilterSubscription": pattern}),
        ("aclProfiles/p/publishTopicExceptions", exception),
    ]:
        assert (await semp.refused("POST", path, body))[1].endswith(f"Write {meant!r}.")

    async with semp.connect() as client:
        for consumer in (client.consume_temporary(pattern), client.consume_endpoint("e", pattern)):
            with pytest.raises(meshmq.InvalidInput) as raised:
                async with consumer:
                    pass
            assert raised.value.problem.remedy == f"Write {meant!r}."


@shared
async def test_the_command_line_trims_what_is_typed(node):
    url, environment = node.http_url, {"MESHMQ_ADMIN_PASSWORD": node.password}
    await call(node, "PUT", "topic-templates/t", {"levels": [{"text": "out"}]})
    for words, key in [
        ("queue create typed --subscribe", "subscriptions"),
        ("user create typed --publish", "publish"),
        ("rule create typed --topic-template t --subscribe", "subscriptions"),
    ]:
        ended = await run(*words.split(), " a/> ", "--url", url, "--json", environment=environment)
        assert ended.document[key] == ["a/>"]
