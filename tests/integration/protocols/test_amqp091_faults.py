"""AMQP 0-9-1's clients while nodes die, lose their quorum and run out of disk."""

import pytest

from tests.support.admin import followers, put_queue, queue_reaches, start_site
from tests.support.amqp091 import bodies, message, opened
from tests.support.command_line import run
from tests.support.disks import with_faulty_disk
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

DISK_BYTES = 32 * 2**20


async def fill_disk(node):
    with (node.data / "ballast").open("wb") as file:
        file.truncate(DISK_BYTES)

    async def is_full():
        return (await node.request("POST", "/TOPIC/t"))[1].get("code") == "disk-full"

    await eventually(is_full)


async def test_an_election_is_waited_out_and_a_node_without_quorum_sends_clients_away(mesh):
    site = await start_site(mesh)
    leader, (first, second) = await site.leader(), await followers(site)
    sent = [b"%d" % each for each in range(200)]
    async with opened(first) as publisher, opened(second) as consumer, opened(first) as idle:
        await publisher.declare("q", durable=True)
        await publisher.call("confirm.select")
        await consumer.consume("q")
        publisher.write(b"".join(message("q", each) for each in sent[:100]))
        await leader.kill()
        publisher.write(b"".join(message("q", each) for each in sent[100:]))
        assert all(await publisher.confirms(200))
        assert bodies(await consumer.take(200)) == sent
        consumer.send("basic.ack", delivery_tag=200, multiple=True)
        await consumer.close()
        assert await publisher.waiting("q") == 0

        await second.kill()
        publisher.write(message("q", b"in doubt"))
        closed = await publisher.refusal()
        assert closed.code == 320 and "no quorum" in closed.text and not publisher.inbox
        await first.stop()
        closed = await idle.refusal()
        assert closed.code == 320 and "stopping" in closed.text


async def test_a_full_disk_blocks_publishers_and_loses_none_of_their_messages(mesh):
    (node,) = mesh.add_site("eu", nodes=1).nodes
    with_faulty_disk(node).write_text(str(DISK_BYTES))
    await mesh.start()
    async with opened(node) as publisher, opened(node) as consumer:
        await publisher.fill("q", 1)
        await fill_disk(node)
        publisher.write(message("q", bytes(1000)) * 500)
        assert node.name in (await publisher.expect("connection.blocked")).fields["reason"]
        assert (await consumer.get("q", no_ack=True)).fields["message_count"] == 0
        (node.data / "ballast").unlink()
        await publisher.expect("connection.unblocked")
        assert await publisher.waiting("q") == 500


async def test_dead_letters_that_wait_for_a_full_disk_can_be_moved_and_consumed(mesh):
    (node,) = mesh.add_site("eu", nodes=1).nodes
    with_faulty_disk(node).write_text(str(DISK_BYTES))
    await mesh.start()
    await put_queue(node, "q", dead_letter_exchange="amq.fanout")
    await put_queue(node, "rescued")
    async with opened(node) as client:
        await client.fill("q", 20, passive=True)
        await fill_disk(node)
        await client.consume("q")
        sent = bodies(await client.take(20))
        client.send("basic.nack", delivery_tag=20, multiple=True, requeue=False)
        await queue_reaches(node, "#DLX/pending", depth=20)
        moved = await run(
            "queue", "move", "#DLX/pending", "--all", "--to=rescued", "--url", node.http_url
        )
        assert moved.status == 0, moved.stderr
        await client.consume("rescued")
        assert bodies(await client.take(20)) == sent
        await queue_reaches(node, "#DLX/pending", depth=0)


async def test_a_cancelled_remote_consumer_is_not_bound_again_when_its_home_restarts(mesh):
    eu = mesh.add_site("eu", nodes=1)
    us = mesh.add_site("us", nodes=1, link_to=eu)
    await mesh.start()
    await put_queue(us, "q", remote_sites=["eu"])
    await put_queue(eu, "q", home="us")
    async with opened(eu.nodes[0]) as client, opened(us.nodes[0]) as at_home:
        tag = await client.consume("q")
        at_home.write(message("q", b"1"))
        await client.take(1)
        await client.call("basic.cancel", consumer_tag=tag)
        await us.nodes[0].kill()
        await us.nodes[0].start()
        await client.consume("q")  # The queue serves one consumer, and the first would keep it.
        (again,) = await client.take(1)
        assert again.fields["redelivered"]
        client.send("basic.ack", delivery_tag=2, multiple=True)
        await queue_reaches(us, "q", depth=0)
