"""Selectors, templates and rules on text that MQTT or HTTP has carried without a type."""

import pytest

from tests.support import rest
from tests.support.admin import put_queue
from tests.support.meshes import connect
from tests.support.mqtt import connected
from tests.support.receivers import dead_letters, messages_in, put, rule_reaches

shared = pytest.mark.asyncio(loop_scope="module")

PREFIX = "Solace-User-Property-"


@shared
async def test_queues_consumers_and_rules_agree_even_after_a_rule_and_a_link(eu, us, name):
    wanted = "amount > 1000"
    await put_queue(eu, name, f"{name}/in", selector=wanted)
    await put_queue(eu, f"{name}-all", f"{name}/in")
    await put_queue(eu, f"{name}-out", f"{name}/out/uk", selector=wanted)
    levels = [{"text": name}, {"text": "out"}, {"property": "shipTo"}]
    await put(eu, "topic-templates", name, levels=levels)
    rule = {"event_filter": wanted, "topic_template": name, "fields": ["by"]}
    await put(eu, "rules", name, subscriptions=[f"{name}/in"], **rule)
    for by, amount in ("typed", "1500; type=string"), ("small", "900"), ("http", "1500"):
        sent = {PREFIX + "Amount": amount, PREFIX + "Shipto": "uk"}
        await rest.publish(us.nodes[0], f"/TOPIC/{name}/in", b'{"by":"%s"}' % by.encode(), sent)
    async with connected(us.nodes[0]) as client:
        user = [("amount", "1500"), ("shipTo", "uk")]
        await client.publish(f"{name}/in", b'{"by":"mqtt"}', user=user)
    await rule_reaches(eu, name, published=2, event_filtered=2)
    expected = ['{"by":"http"}', '{"by":"mqtt"}']
    for queue in name, f"{name}-out":
        assert [each["body"] for each in await messages_in(eu, queue)] == expected
    async with connect(eu) as native, native.consume(f"{name}-all", selector=wanted) as consumer:
        assert [(await consumer.receive(60)).body.decode() for _ in expected] == expected


@shared
async def test_a_rule_that_orders_text_against_a_number_keeps_the_event_as_dead(eu, name):
    await put(eu, "topic-templates", name, levels=[{"text": f"{name}-out"}])
    rule = {"payload_filter": "total > `10`", "topic_template": name}
    await put(eu, "rules", name, subscriptions=[name], **rule)
    async with connect(eu) as client:
        for body in '{"total": "11"}', '{"total": 11}', '{"total": 3}', "{}":
            await client.publish(name, body)
    await rule_reaches(eu, name, published=1, payload_filtered=2, dead_lettered=1)
    assert await dead_letters(eu, name) == [("expression-failed", '{"total": "11"}')]
