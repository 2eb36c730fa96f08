"""A message that comes again because a node failed says so, in every protocol."""

import contextlib

from meshmq_node.protocols.amqp import performatives as amqp
from tests.support import mqtt
from tests.support.admin import followers, put_queue, queue_reaches, start_site
from tests.support.amqp import opened
from tests.support.load import take
from tests.support.meshes import connect
from tests.support.rest import pull

QUEUES = "amqp", "native", "mqtt", "rest"


async def test_a_repeat_after_a_node_fails_is_marked_and_is_no_failure(mesh):
    site = await start_site(mesh)
    for queue in QUEUES:
        await put_queue(site, queue, "t", max_redeliveries=0)
    doomed, survivor = await followers(site)
    async with contextlib.AsyncExitStack() as stack:
        client = await stack.enter_async_context(connect(survivor))
        await client.publish("t", b"order")
        first = await stack.enter_async_context(opened(doomed))
        for queue in QUEUES:
            await first.receiver(queue, credit=1)
        assert {each.sections.header.delivery_count for each in await first.take(4)} == {0}
        await doomed.kill()
        for queue in QUEUES:
            await queue_reaches(survivor, queue, depth=1, in_flight=0)

        second = await stack.enter_async_context(opened(survivor))
        await second.receiver("amqp", credit=2)
        for _ in range(2):  # Releasing it counts for nothing.
            (again,) = await second.take(1)
            assert again.sections.header.delivery_count == 1
            second.settle([again], amqp.Released())
        (message,) = await take(await stack.enter_async_context(client.consume("native")), 1)
        assert (message.redelivered, message.failures) == (True, 0)
        device = await stack.enter_async_context(mqtt.connected(survivor))
        await device.subscribe("$queue/mqtt")
        assert (await device.receive()).dup
        assert (await pull(survivor, "rest")).headers["MeshMQ-Redelivered"] == "true"
