"""Rules that republish, their API, and the catalogue, on real nodes."""

import asyncio
import base64
import json
from urllib.parse import quote

import msgspec
import pytest

import meshmq
from meshmq_node.admin.api import rule_schemas
from tests.support.admin import call, put_queue, queue_reaches
from tests.support.receivers import dead_letters, messages_in, put, rule_reaches
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def by_country(site, name, **rule):
    """A rule from <name>/in/> to <name>/out/<country>, and a queue that takes its output."""
    levels = [{"text": name}, {"text": "out"}, {"value": "country"}]
    await put(site, "topic-templates", name, levels=levels)
    await put_queue(site, name, f"{name}/out", f"{name}/out/>")
    await put(site, "rules", name, subscriptions=[f"{name}/in/>"], topic_template=name, **rule)


async def refusal(node, method, path, document=None, **options):
    status, answer = await node.request(method, f"/api/v1/{path}", json=document, **options)
    assert status >= 400, answer
    return status, answer["code"], answer["message"]


async def test_a_rule_filters_shapes_and_republishes_what_any_site_sends(eu, us, name):
    filters = {"event_filter": "kind = 'order'", "payload_filter": "total > `10`"}
    await by_country(eu, name, fields=["total"], **filters)
    async with (
        meshmq.connect(us.url) as far,
        meshmq.connect(eu.url) as near,
        near.subscribe(f"{name}/out/>") as direct,
    ):
        for kind, country, total in ("order", "BR", 11), ("order", "BR", 3), ("x", "DE", 20):
            body = {"country": country, "total": total}
            await far.publish(f"{name}/in/1", body, properties={"kind": kind}, key="k", priority=7)
        heard = await direct.receive(60)
    assert (heard.topic, heard.body) == (f"{name}/out/BR", b'{"total":11}')
    await rule_reaches(eu, name, published=1, event_filtered=1, payload_filtered=1, depth=0)
    (stored,) = await messages_in(eu, name)
    assert (stored["id"], stored["key"], stored["priority"]) == (heard.id, "k", 7)
    assert (stored["properties"], stored["user"]) == ({"kind": "order"}, "admin")
    assert (await call(us, "GET", "rules"))["rules"] == []


async def test_a_bad_body_is_dead_lettered_with_its_reason_and_blocks_nothing(eu, name):
    await by_country(eu, name)
    deep, good = "[" * 65 + "]" * 65, '{"country": "São Paulo"}'
    large = json.dumps({"country": "large", "filler": "x" * 600_000}).encode()
    async with meshmq.connect(eu.url) as client:
        for body in "not json", deep, json.dumps({"country": "x" * 300}):
            await client.publish(f"{name}/in/1", body)
        await client.publish(f"{name}/in/1", good.encode("utf-16"))
        await client.publish(f"{name}/in/1", large)
        latin = "application/json; charset=ISO-8859-1"
        await client.publish(f"{name}/in/1", good.encode("latin-1"), content_type=latin)
        async with client.consume(name) as consumer:
            messages = [await consumer.receive(60) for _ in range(3)]
    assert [(each.topic.split("/")[-1], each.body) for each in messages] == [
        ("São Paulo", good.encode("utf-16")),
        ("large", large),
        ("São Paulo", good.encode("latin-1")),
    ]
    await rule_reaches(eu, name, published=3, dead_lettered=3, depth=0, state="running")
    reasons = [reason for reason, _ in await dead_letters(eu, name)]
    assert reasons == ["not-json", "too-deep", "bad-topic"]


async def test_a_cycle_stops_at_the_hop_limit(eu, name):
    for here, there in ("a", "b"), ("b", "a"):
        await put(eu, "topic-templates", name + here, levels=[{"text": name}, {"text": there}])
        settings = {"subscriptions": [f"{name}/{here}"], "topic_template": name + here}
        await put(eu, "rules", name + here, **settings)
    async with meshmq.connect(eu.url) as client:
        await client.publish(f"{name}/a", "round and round")
    await rule_reaches(eu, f"{name}a", published=4, dead_lettered=1, depth=0)
    await rule_reaches(eu, f"{name}b", published=4, dead_lettered=0, depth=0)
    assert await dead_letters(eu, f"{name}a") == [("hop-limit", "round and round")]


async def test_a_full_queue_holds_a_rule_up_and_then_gets_all_in_order(eu, name):
    await by_country(eu, name, payload_filter="country")
    await call(eu, "PATCH", f"queues/{name}", {"max_messages": 7})
    async with meshmq.connect(eu.url) as client:
        bodies = [{"n": n, "country": "BR" * (n % 3)} for n in range(45)]
        await asyncio.gather(*(client.publish_nowait(f"{name}/in/1", each) for each in bodies))
        rule = await rule_reaches(eu, name, state="retrying", published=7)
        assert "has no room" in rule["problem"]["message"]
        await call(eu, "PATCH", f"queues/{name}", {"max_messages": None})
    await rule_reaches(eu, name, state="running", published=30, payload_filtered=15, depth=0)
    numbers = [json.loads(each["body"])["n"] for each in await messages_in(eu, name)]
    assert numbers == [n for n in range(45) if n % 3]


async def test_a_disabled_rule_keeps_its_messages_and_its_queue_is_its_own(eu, name):
    await by_country(eu, name, enabled=False)
    node, queue = eu.nodes[0], f"#RULE/{name}"
    path = f"queues/{quote(queue, safe='')}"
    async with meshmq.connect(eu.url) as client:
        await client.publish(f"{name}/in/1", {"country": "BR"})
        await rule_reaches(eu, name, state="disabled", depth=1, source_queue=queue)
        with pytest.raises(meshmq.Refused, match="belongs to a rule"):
            await client.consume(queue).__aenter__()
        with pytest.raises(meshmq.Refused, match="belongs to a rule"):
            await client.publish(meshmq.queue_topic(queue), "x")
    assert (await refusal(node, "PATCH", path, {"subscriptions": []}))[0] == 403
    assert (await refusal(node, "DELETE", path))[:2] == (409, "queue-in-use")
    moved = {"subscriptions": [], "queue": name}
    assert (await refusal(node, "PATCH", f"rules/{name}", moved))[:2] == (409, "part-in-use")
    assert (await call(eu, "PATCH", path, {"max_messages": 5}))["kind"] == "rule"
    await call(eu, "PATCH", f"rules/{name}", {"enabled": True})
    await queue_reaches(eu, name, depth=1)
    await queue_reaches(eu, queue, depth=0, max_messages=5)


async def test_a_part_in_use_cannot_be_deleted(eu, name):
    await by_country(eu, name)
    status, code, message = await refusal(eu.nodes[1], "DELETE", f"topic-templates/{name}")
    assert (status, code) == (409, "part-in-use") and repr(name) in message
    assert (await call(eu, "GET", f"topic-templates/{name}"))["used_by"] == [name]
    rule = await call(eu, "GET", f"rules/{name}")
    msgspec.convert(rule, rule_schemas.PARTS["rule"])
    assert (await call(eu, "PUT", f"rules/{name}", rule))["topic_template"] == name
    assert await call(eu, "DELETE", f"rules/{name}") == {"name": name, "deleted_messages": 0}
    await call(eu, "DELETE", f"topic-templates/{name}")
    assert (await refusal(eu.nodes[2], "GET", f"rules/{name}"))[:2] == (404, "rule-not-found")
    assert (await refusal(eu.nodes[2], "GET", f"queues/%23RULE%2F{name}"))[0] == 404


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"event_filter": "a = = 1"}, "In 'event_filter'"),
        ({"payload_filter": "a = 1"}, "position 3"),
        ({"payload_filter": "lenght(a)"}, "length()"),
        ({"topic_template": "absent"}, "topic template 'absent'"),
        ({"receiver": "absent"}, "receiver 'absent'"),
        ({"lookup": {"receiver": "absent"}}, "receiver 'absent'"),
        ({"subscriptions": [], "queue": "absent"}, "queue 'absent'"),
        ({"owner": "absent"}, "user 'absent'"),
        ({"subscriptions": []}, "either subscriptions or a queue"),
        ({"subscriptions": ["!never"]}, "match nothing"),
        ({"subscriptions": ["a/\ud800"]}, "In 'subscriptions'"),
        ({"payload_filter": "&a"}, "a single &"),
        ({"path": ["?sig=hush"]}, "cannot be what was given"),
        ({"topic_template": None}, "nowhere to send"),
        ({"keys": "id"}, "no effect with the output"),
        ({"fields": ["a[0]"]}, "not a path"),
        ({"bundle_size": 5}, "without a receiver"),
        ({"bundle_size": 0}, "bundle_size"),
        ({"output": "all"}, "output"),
        ({"payload_fliter": "a"}, "payload_fliter"),
    ],
)
async def test_a_bad_rule_is_refused_when_it_is_saved(us, changes, words):
    await put(us, "topic-templates", "any", levels=[{"text": "a"}])
    rule = {"subscriptions": ["never"], "topic_template": "any"} | changes
    status, _, message = await refusal(us.nodes[0], "PUT", "rules/bad", rule)
    assert status == 400 and words in message
    assert (await refusal(us.nodes[0], "GET", "queues/%23RULE%2Fbad"))[0] == 404


async def test_patches_that_come_at_once_all_take_effect(eu, name):
    await call(eu, "PUT", f"tenants/{name}", {})
    await by_country(eu, name)
    limits = "max_bytes", "max_connections", "max_publish_rate", "max_subscriptions"
    texts = "description", "event_filter", "payload_filter"
    for path, settings in (
        (f"tenants/{name}", dict.fromkeys(limits, 77)),
        (f"rules/{name}", dict.fromkeys(texts, "a") | {"enabled": False}),
    ):
        asked = zip([*eu.nodes, eu.nodes[0]], settings.items(), strict=True)
        await asyncio.gather(*(call(node, "PATCH", path, dict([each])) for node, each in asked))
        shown = await call(eu, "GET", path)
        assert {key: shown[key] for key in settings} == settings
    assert (await refusal(eu.nodes[0], "PATCH", "tenants/absent", {}))[1] == "tenant-not-found"


async def test_a_rule_has_only_its_owners_present_rights(eu, name):
    await call(eu, "PUT", f"tenants/{name}", {})
    rights = {"subscribe": ["in/>", "!in/private"], "publish": ["out/BR"], "role": "admin"}
    await put(eu, "users", "ana", name, password="ana's password", **rights)
    await put(eu, "topic-templates", "t", name, levels=[{"text": "out"}, {"value": "country"}])
    await put_queue(eu, "out", "out/>", tenant=name)
    login = base64.b64encode(f"ana@{name}:ana's password".encode()).decode()
    as_ana, node = {"Authorization": f"Basic {login}"}, eu.nodes[0]
    rule = {"subscriptions": ["in/>"], "topic_template": "t"}
    forged = await refusal(node, "PUT", "rules/r", rule | {"owner": "admin"}, headers=as_ana)
    assert forged[1] == "not-authorized"
    assert (await node.request("PUT", "/api/v1/rules/r", json=rule, headers=as_ana))[0] == 200
    await put(eu, "users", "anonymous", name, publish=["in/>"])
    async with meshmq.connect(f"{eu.url}/{name}") as client:
        for topic, country in ("in/1", "BR"), ("in/1", "DE"), ("in/private", "BR"):
            await client.publish(topic, {"country": country})
        await rule_reaches(eu, "r", name, owner="ana", published=1, dead_lettered=2)
        await call(eu, "PATCH", f"users/ana?tenant={name}", {"subscribe": []})
        await client.publish("in/1", {"country": "BR"})
        await rule_reaches(eu, "r", name, state="not-authorized", depth=1, node=None)
        await call(eu, "PATCH", f"users/ana?tenant={name}", {"subscribe": ["in/>"]})
        await rule_reaches(eu, "r", name, state="running", published=2)
        assert (await client.topic_template("t")).name == "t"  # Reading a template needs no role.
    assert [each["user"] for each in await messages_in(eu, "out", name)] == ["ana", "ana"]
    dead = await messages_in(eu, "#DEAD_MSG_QUEUE", name)
    assert [each["dead_letter"]["reason"] for each in dead] == ["not-authorized"] * 2
    await call(eu, "DELETE", f"users/ana?tenant={name}")
    await call(eu, "PATCH", f"rules/r?tenant={name}", {"enabled": False})
    await rule_reaches(eu, "r", name, state="disabled", owner="ana")


async def test_a_client_publishes_with_a_template(eu, name):
    levels = [{"text": name}, {"system": "site"}, {"property": "p"}, {"value": "data.Country"}]
    await put(eu, "topic-templates", name, levels=levels)
    await put_queue(eu, name, f"{name}/>")

    def publish_blocking():
        with meshmq.sync.connect(eu.url) as client:
            client.publish(client.topic_template(name), {})

    async with meshmq.connect(eu.url) as client:
        template = await client.topic_template(name)
        await client.publish(template, {"data": {"Country": "B/R"}}, properties={"p": 1})
        with pytest.raises(meshmq.InvalidInput, match="not JSON"):
            await client.publish(template, "text")
        with pytest.raises(meshmq.NotFound):
            await client.topic_template("absent")
    await asyncio.to_thread(publish_blocking)
    topics = [each["topic"] for each in await messages_in(eu, name)]
    assert topics == [f"{name}/eu/1/B%2FR", f"{name}/eu"]


async def test_the_catalogue_finds_declared_events_and_topics_seen(eu, us, name):
    async def search(words, node=eu.nodes[0]):
        return await call(node, "GET", f"catalogue?search={words} {name}")

    topic = f"{name}/SalesOrder/Created"
    await put(eu, "events", name, topic=f"{topic}/*", description="Um pedido novo, de São Paulo")
    await put(eu, "topic-templates", name, levels=[{"text": "x"}], description="Per pedido")
    found = await search("SAO pedido")
    assert [(each["name"], each["count"], each["last_time"]) for each in found["events"]] == [
        (name, 0, None)
    ]
    assert [each["kind"] for each in (await search("pedido"))["parts"]] == ["topic-template"]
    await put_queue(eu, name, f"{name}/>")
    async with (
        meshmq.connect(eu.nodes[1].url) as client,
        meshmq.connect(us.url) as far,
        client.subscribe(f"{topic}/BR"),
    ):
        await client.publish(f"{topic}/BR", "1")
        await client.publish(f"{topic}/BR", "2", persistent=False)
        await far.publish(f"{topic}/US", "3")
        await client.publish(f"{name}/Invoice", "4")

        async def has_all():
            found = await search("sales order", eu.nodes[2])
            counts = [(each["topic"], each["count"]) for each in found["topics"]]
            assert counts == [(f"{topic}/BR", 2), (f"{topic}/US", 1)]
            msgspec.convert(found, rule_schemas.Catalogue)
            return found

        (event,) = (await eventually(has_all))["events"]
    assert (event["count"], event["last_time"] is None) == (3, False)
    takers = {"queues": [name], "rules": [], "sites": [], "direct": [f"{topic}/BR"]}
    assert event["subscribers"] == takers
    assert await search("delivery") == {"events": [], "topics": [], "parts": [], "more": False}
