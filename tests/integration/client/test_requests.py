"""Request and reply, across sites."""

import asyncio

import pytest

import meshmq
from tests.support.admin import put_queue
from tests.support.load import take
from tests.support.meshes import connect, forecast_reaches, put_policy, subscribed
from tests.support.waiting import DEADLINE_S, eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def exchange(client, topic, stream, count=1, **options) -> list[bytes]:
    """Send requests together, and answer the last first. Returns the replies' bodies."""

    async def respond() -> None:
        for request in reversed(await take(stream, count)):
            await request.reply(b"re " + request.body)
            await request.ack()

    asked = [client.request(topic, b"%d" % n, timeout=DEADLINE_S, **options) for n in range(count)]
    *replies, _ = await asyncio.gather(*asked, respond())
    assert {reply.correlation_id for reply in replies} == {options.get("correlation_id")}
    return [reply.body for reply in replies]


async def test_each_request_gets_its_own_reply_on_every_node(chain, name):
    a, _, c = chain
    async with subscribed(c.nodes[0], name) as stream:
        for node in *a.nodes, *c.nodes:
            await forecast_reaches(node, name, ("c", None))
            async with connect(node) as client:
                replies = await exchange(client, name, stream, 3, correlation_id="id")
            assert replies == [b"re 0", b"re 1", b"re 2"]


async def test_a_request_through_a_queue_is_answered_whatever_the_import_list(chain, name):
    a, _, c = chain
    await put_queue(a, name, name)
    await put_policy(c, imports=[])
    async with connect(a) as responder, responder.consume(name) as consumer:
        for node in c.nodes:
            async with connect(node) as client:
                assert await exchange(client, name, consumer, persistent=True) == [b"re 0"]


async def test_a_request_times_out_and_its_late_reply_answers_no_other(chain, name):
    a, _, _ = chain
    async with subscribed(a, name) as stream, connect(a) as client:
        await exchange(client, name, stream)
        with pytest.raises(meshmq.NoReply, match=name):
            await client.request(name, timeout=0.05)
        (late,) = await take(stream, 1)
        asking = asyncio.create_task(client.request(name, timeout=DEADLINE_S))
        (request,) = await take(stream, 1)
        await late.reply(b"late")
        await request.reply(b"in time")
        assert (await asking).body == b"in time"


async def test_a_message_that_is_no_request_cannot_be_answered(chain, name):
    async with subscribed(chain[0], name) as stream, connect(chain[0]) as client:
        await client.publish(name)
        with pytest.raises(meshmq.InvalidInput, match="no reply_to"):
            await (await take(stream, 1))[0].reply()
        for address in "#P2P/INBOX/", "#P2P/INBOX/a", "#P2P/INBOX/c/nobody/1", "#P2P/INBOX/x/y":
            await client.publish(address, persistent=False)
        assert await exchange(client, name, stream) == [b"re 0"]


async def test_replies_follow_a_client_to_its_next_node(chain, name):
    a, _, c = chain
    await put_queue(a, name, name)
    async with connect(a) as responder, responder.consume(name) as consumer, connect(c) as client:
        assert await exchange(client, name, consumer, persistent=True) == [b"re 0"]
        (first,) = (node for node in c.nodes if node.name == client.node)
        await first.kill()
        await eventually(lambda: client.node not in (None, first.name))
        assert await exchange(client, name, consumer, persistent=True) == [b"re 0"]
