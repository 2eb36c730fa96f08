"""Fuzzed AMQP 0-9-1 conversations, sent all at once to a real node."""

import asyncio
from random import Random

from tests.support import amqp091_wire as wire
from tests.support.admin import call, start_site
from tests.support.amqp091_conversations import CLOSING
from tests.support.amqp091_fuzzing import check_conversations
from tests.support.metrics import scrape, value
from tests.support.waiting import eventually

# The zeros complete any frame that was cut short, and then make a malformed one.
ENDING = wire.method_frame(0, "connection.close", **CLOSING) + bytes(wire.FRAME_BYTES_MAX + 8)


async def answers_to(node, data):
    reader, writer = await asyncio.open_connection(node.host, node.amqp_port)
    writer.write(data + ENDING)
    try:
        return wire.Reader().read(await reader.read())
    finally:
        writer.close()


async def test_each_gets_a_proper_close_and_leaves_nothing_behind(mesh):
    (node,) = (await start_site(mesh, 1)).nodes
    sockets = [
        each
        for seed in range(100, 104)
        for each in check_conversations(Random(seed).randbytes(3000))
    ]
    answers = await asyncio.gather(*(answers_to(node, bytes(each.sent)) for each in sockets))
    assert {each[-1].name for each in answers} == {"connection.close", "connection.closeok"}
    named = {
        each.fields["queue"] for some in answers for each in some if each.name == "queue.declareok"
    }
    exclusive = {each for each in named if each.startswith("amq.gen-")}
    assert exclusive

    async def is_clean():
        samples = await scrape(node)
        assert value(samples, "connections", protocol="amqp091") == 0
        assert not any(each.value for each in samples if each.name == "meshmq_buffer_bytes")
        for queue in (await call(node, "GET", "queues"))["queues"]:
            assert queue["name"] not in exclusive and not queue["consumers"]
        return True

    await eventually(is_clean)
    frames = [*wire.opening(), wire.method_frame(1, "channel.open")]
    frames.append(wire.method_frame(1, "queue.declare", queue="afterwards"))
    assert (await answers_to(node, b"".join(frames)))[-2].name == "queue.declareok"
