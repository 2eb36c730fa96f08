"""What temporary queues, endpoints, replays and handles do when the client loses its node."""

import asyncio

import pytest

import meshmq
from tests.support.admin import call, queue_path, start_site
from tests.support.load import take
from tests.support.waiting import DEADLINE_S, eventually


async def test_consumers_carry_on_through_another_node_without_starting_afresh(mesh):
    site = await start_site(mesh)
    told = []
    async with meshmq.connect(site.url, timeout=DEADLINE_S) as client:
        await client.replay_log().create()
        queue = client.queue("replayed")
        await queue.create(subscriptions=["t"])
        await client.publish("t", "old", key="no")
        async with (
            client.consume("replayed", replay=True, on_activity=told.append) as replayed,
            client.consume_temporary("t") as temporary,
            client.consume_endpoint("e", "t", selector="@key = 'yes'") as endpoint,
        ):
            await (await take(replayed, 1))[0].ack(confirm=True)
            await client.publish("t", "skipped", key="no")
            await client.publish("t", "new", key="yes")
            (lost,) = [node for node in site.nodes if node.name == client.node]
            lost.freeze()
            reading = asyncio.ensure_future(queue.describe())
            changing = asyncio.ensure_future(queue.update(max_messages=99))
            await asyncio.sleep(0)  # Both are now queued for the frozen node.
            await lost.kill()
            with pytest.raises(meshmq.OutcomeUnknown):
                await changing
            assert (await reading)["depth"] == 2
            for consumer in (replayed, temporary):
                assert [each.text for each in await take(consumer, 2)] == ["skipped", "new"]
            assert (await take(endpoint, 1))[0].text == "new"
            await eventually(lambda: told == [True, False, True])


async def test_a_temporary_queue_that_outlasted_its_grace_is_not_made_again(mesh):
    site = await start_site(mesh, 1)
    (node,) = site.nodes
    async with meshmq.connect(site.url, timeout=DEADLINE_S) as client:
        lasting = await client.consume_temporary("t").__aenter__()
        fleeting = await client.consume_temporary("t", grace_ms=0).__aenter__()
        await client.publish("t", "kept")
        await node.kill()
        await node.start()
        with pytest.raises(meshmq.NotFound):
            await fleeting.receive(DEADLINE_S)
        assert (await lasting.receive(DEADLINE_S)).text == "kept"
        assert (await call(site, "GET", queue_path(lasting.queue)))["kind"] == "temporary"


async def test_a_request_that_never_left_is_refused(mesh):
    site = await start_site(mesh, 1)
    async with meshmq.connect(site.url, timeout=0.5) as client:
        await site.nodes[0].kill()
        await eventually(lambda: client.node is None)
        with pytest.raises(meshmq.Refused, match="Nothing was changed"):
            await client.queue("q").create()
