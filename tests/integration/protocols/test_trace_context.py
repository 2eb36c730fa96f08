"""W3C trace context goes in by any protocol, and comes out of every other, at another site."""

import pytest

from meshmq_node.transport.http import message_headers
from tests.support import amqp, mqtt, rest
from tests.support.admin import put_queue
from tests.support.load import take
from tests.support.meshes import connect

PARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
CONTEXT = {"traceparent": PARENT, "tracestate": "one=50%41,two=a;b"}


@pytest.mark.asyncio(loop_scope="module")
async def test_trace_context_passes_from_every_protocol_to_every_protocol(eu, us, name):
    near, (far,) = eu.nodes[0], us.nodes
    for protocol in ("native", "amqp", "rest"):
        await put_queue(far, f"{name}-{protocol}", name)
    async with mqtt.connected(far, name) as subscriber:
        await subscriber.subscribe(name)
        # Once this is answered, `eu` knows of all the subscriptions.
        await put_queue(far, f"{name}-rest", name)
        async with connect(near) as client:
            await client.publish(name, b"native", properties=CONTEXT)
        async with mqtt.connected(near) as device:
            await device.publish(name, b"mqtt", user=list(CONTEXT.items()))
        async with amqp.opened(near) as peer:
            handle = await peer.sender(f"topic://{name}")
            await peer.publish(handle, amqp.message(b"amqp", properties=CONTEXT))
        await rest.publish(near, f"/TOPIC/{name}", b"rest", CONTEXT)
        seen = [dict((await subscriber.receive()).properties["user"]) for _ in range(4)]
    async with connect(far) as client, client.consume(f"{name}-native") as consumer:
        seen += [dict(message.properties) for message in await take(consumer, 4)]
    for _ in range(4):
        answer = await rest.pull(far, f"{name}-rest")
        seen.append({key: answer.headers[key] for key in CONTEXT})
        await rest.settle(far, answer.receipt)
    async with amqp.opened(far) as peer:
        await peer.receiver(f"{name}-amqp", credit=4)
        seen += [dict(each.sections.application_properties) for each in await peer.take(4)]
    assert seen == [CONTEXT] * 16


@pytest.mark.parametrize(
    ("lines", "kept"),
    [
        (
            [("TraceParent", PARENT), ("tracestate", "a=1"), ("tracestate", "b=2")],
            {"traceparent": PARENT, "tracestate": "a=1,b=2"},
        ),
        ([("traceparent", PARENT), ("tracestate", "\udcff")], {"traceparent": PARENT}),
        ([("tracestate", "a=1")], {}),
        ([("traceparent", PARENT), ("traceparent", PARENT)], {}),
        (
            [*CONTEXT.items(), ("Solace-User-Property-traceparent", "own")],
            {"traceparent": "own"},
        ),
    ],
)
def test_the_headers_refuse_no_message_and_yield_to_its_own_properties(lines, kept):
    assert list(message_headers.read(lines).header.properties) == list(kept.items())


@pytest.mark.asyncio(loop_scope="module")
async def test_a_property_that_no_header_can_hold_is_only_escaped(eu, name):
    await put_queue(eu, name, name)
    async with connect(eu.nodes[0]) as client:
        await client.publish(name, b"", properties={"traceparent": "a\r\nb: c"})
    answer = await rest.pull(eu.nodes[0], name)
    assert "traceparent" not in answer.headers
    assert answer.headers["Solace-User-Property-traceparent"] == "a%0D%0Ab: c"
