"""Failures that other MQTT brokers have had, and what must happen instead."""

import asyncio
import contextlib

from tests.support import mqtt_packets as packets
from tests.support.admin import (
    depth,
    far_site_reaches,
    get_queue,
    put_queue,
    queue_reaches,
    start_site,
)
from tests.support.load import take
from tests.support.meshes import connect, kill, start_mesh
from tests.support.mqtt import (
    LASTING,
    NO_LOCAL,
    connected,
    dialled,
    mqtt_facts,
    payloads,
    retained_at,
)
from tests.support.mqtt_packets import CONNACK, DISCONNECT, PUBACK, PUBCOMP, PUBLISH, PUBREC, PUBREL
from tests.support.partition import partitionable
from tests.support.waiting import eventually


async def test_an_exclusive_queue_has_one_consumer_whatever_their_protocols(mesh):
    site = await start_site(mesh)
    await put_queue(site, "q", "t")
    async with (
        connected(site.nodes[0], "old", 4) as old,
        connected(site.nodes[1], "new", 5) as new,
        connect(site.nodes[2]) as native,
        contextlib.AsyncExitStack() as stack,
    ):
        refusal = await new.subscribe("$queue/q", options=1 | NO_LOCAL)
        assert refusal.codes == b"\x83" and "No Local" in refusal.properties["reason_string"]
        binding = stack.enter_async_context(native.consume("q"))
        *_, consumer = await asyncio.gather(
            old.subscribe("$queue/q"), new.subscribe("$queue/q"), binding
        )
        await new.publish_all(("t", b"%d" % number) for number in range(5))
        await queue_reaches(site, "q", in_flight=5)
        for left in (3, 2, 1):
            active, *waiting = (await get_queue(site, "q"))["consumers"]
            assert (active["active"], active["in_flight"], len(waiting) + 1) == (True, 5, left)
            assert not any(each["active"] or each["in_flight"] for each in waiting)
            if client := {"old": old, "new": new}.get(active["client_id"]):
                bodies = payloads([await client.expect(PUBLISH) for _ in range(5)])
                await client.unsubscribe("$queue/q")
            else:
                bodies = [each.body for each in await take(consumer, 5)]
                await stack.aclose()
            assert bodies == [b"%d" % number for number in range(5)]


async def test_one_client_id_has_one_connection_even_across_a_partition(mesh):
    site = mesh.add_site("eu")
    async with partitionable(mesh, site) as partition, contextlib.AsyncExitStack() as stack:
        await mesh.start()
        rivals = [await stack.enter_async_context(dialled(node)) for node in site.nodes]
        for rival in rivals:
            rival.send(packets.connect(5, "c", **LASTING))
        ends = [asyncio.create_task(rival.until_closed()) for rival in rivals]
        await eventually(lambda: sum(end.done() for end in ends) == 2)
        (at,) = [at for at, end in enumerate(ends) if not end.done()]
        ends[at].cancel()
        await asyncio.gather(ends[at], return_exceptions=True)
        loser, cut_off, other = rivals[at], site.nodes[at], site.nodes[at - 1]
        await loser.subscribe("t")
        await loser.publish("t", b"m")
        held = await loser.expect(PUBLISH)

        partition.isolate(cut_off)
        loser.send(packets.ack(PUBACK, held.id))
        early = await stack.enter_async_context(dialled(cut_off))
        early.send(packets.connect(5, "d", **LASTING))

        async def take_over():
            client = await stack.enter_async_context(dialled(other))
            client.send(packets.connect(5, "c", **LASTING))
            client.connack = await client.expect(CONNACK)
            assert client.connack.reason == 0
            return client

        winner = await eventually(take_over)
        assert winner.connack.is_present and (await winner.expect(PUBLISH)).id == held.id
        assert await loser.farewell() == 0x89
        async with dialled(cut_off, 4) as late, connected(cut_off, "fleeting") as fleeting:
            late.send(packets.connect(4, "c", clean=False))
            await fleeting.subscribe("direct", options=0)
            await fleeting.publish("direct", b"goes on", 0)
            assert (await fleeting.receive()).payload == b"goes on"
            assert [(await each.expect(CONNACK)).reason for each in (late, early)] == [3, 0x88]

        partition.heal()
        await queue_reaches(cut_off, "#MQTT/c", depth=1, in_flight=1)
        winner.send(packets.ack(PUBACK, held.id))
        await queue_reaches(cut_off, "#MQTT/c", depth=0)
        await winner.commit()
        assert DISCONNECT not in [each.kind for each in winner.unread]
        async with connected(other, "d", **LASTING) as refused_before:
            assert not refused_before.connack.is_present


async def _stop_receiving(client, topic, qos, steps):
    """Take that many steps of an exchange. Returns the message's id, if it was read."""
    await client.subscribe(topic, options=qos)
    await client.publish(topic, b"m", qos)
    if not steps:
        return None
    packet_id = (await client.expect(PUBLISH)).id
    if steps >= 2:
        client.send(packets.ack(PUBACK if qos == 1 else PUBREC, packet_id))
    if steps >= 3:
        await client.expect(PUBREL)
    if steps >= 4:
        client.send(packets.ack(PUBCOMP, packet_id))
    return packet_id


async def _finish_receiving(client, topic, qos, steps, packet_id):
    """Go on as the specification has a receiver do. Returns how often it takes the message."""
    times, is_open = int(steps > 0), qos == 2 and 0 < steps < 3
    client.send_publish(topic, b"end")
    while (packet := await client.expect(PUBLISH, PUBREL)).payload != b"end":
        assert packet.id == (packet_id or packet.id)
        if packet.kind == PUBREL:
            is_open = False
            client.send(packets.ack(PUBCOMP, packet.id))
        else:
            assert packet.dup or not steps
            times += not is_open
            is_open = qos == 2
            client.send(packets.ack(PUBACK if qos == 1 else PUBREC, packet.id))
    if is_open:
        await client.expect(PUBREL)
    return times


async def _stop_sending(client, topic, steps):
    client.send_publish(topic, b"m", 2, id=7)
    if steps >= 1:
        await client.expect(PUBREC)
    if steps >= 3:
        client.send(packets.ack(PUBREL, 7))
    if steps >= 4:
        await client.expect(PUBCOMP)


async def _finish_sending(client, topic, steps):
    """At step 1 the PUBREC counts as lost on its way."""
    if steps < 2:
        await client.publish(topic, b"m", 2, id=7, dup=True)
    elif steps < 4:
        client.send(packets.ack(PUBREL, 7))
        await client.expect(PUBCOMP)
    await client.publish(topic, b"next", 2, id=7)


async def test_a_node_that_dies_at_any_step_of_an_exchange_costs_nothing(mesh):
    site = await start_site(mesh)
    doomed = await site.leader()
    survivor = next(node for node in site.nodes if node is not doomed)
    receivers = [(qos, steps) for qos in (1, 2) for steps in range(2 * qos + 1)]
    for steps in range(5):
        await put_queue(site, f"sent{steps}", f"sent{steps}")
    async with contextlib.AsyncExitStack() as stack:

        async def client(node, client_id, **options):
            return await stack.enter_async_context(connected(node, client_id, **LASTING, **options))

        watcher = await client(survivor, "watcher")
        await watcher.subscribe("wills")
        await client(doomed, "testator", will=packets.will(5, "wills", b"gone"))
        names = [f"got{qos}{steps}" for qos, steps in receivers]
        clients = {
            name: await client(doomed, name) for name in (*names, *(f"sent{n}" for n in range(5)))
        }
        ids = await asyncio.gather(
            *(
                _stop_receiving(clients[name], name, *each)
                for name, each in zip(names, receivers, strict=True)
            ),
            *(_stop_sending(clients[f"sent{steps}"], f"sent{steps}", steps) for steps in range(5)),
        )
        await doomed.kill()
        doomed.wipe()
        await site.leader()
        for name, (qos, steps), packet_id in zip(names, receivers, ids, strict=False):
            resumed = await client(survivor, name)
            times = await _finish_receiving(resumed, name, qos, steps, packet_id)
            assert resumed.connack.is_present and (times == 1 or (qos == 1 and times == 2)), name
        for steps in range(5):
            await _finish_sending(await client(survivor, f"sent{steps}"), f"sent{steps}", steps)
            assert await depth(survivor, f"sent{steps}") == 2

        async def will_is_kept():
            await watcher.commit()
            return watcher.unread

        await eventually(will_is_kept)
        assert (await watcher.receive()).payload == b"gone"
        assert (await mqtt_facts(survivor))["wills_published"] == 1


async def test_a_backlog_and_a_cleared_value_outlast_a_cut_link_and_a_restart(mesh):
    source, far = await start_mesh(mesh, "a-b", a=3)
    sent = [b"%d" % number for number in range(10_000)]
    async with (
        connected(source.nodes[0]) as publisher,
        connected(far.nodes[0], "c", **LASTING) as subscriber,
    ):
        await publisher.publish_all(
            [("state/cleared", b"old"), ("state/kept", b"kept")], retain=True
        )
        await subscriber.subscribe("state/+", "data")
        assert payloads([await subscriber.receive() for _ in range(2)]) == [b"old", b"kept"]
        source.cut_link()
        await publisher.publish_all(("data", each) for each in sent)
        await publisher.publish("state/cleared", b"", retain=True)
        await publisher.publish("data", b"end")
        await kill(source)
        for node in source.nodes:
            await node.start(wait=False)
        source.heal_link()
        assert payloads(await subscriber.receive_until()) == [*sent, b""]
    await mesh.start()
    await far_site_reaches(source, far.name, outbox_depth=0)
    for node in (far.nodes[0], source.nodes[1]):
        assert await retained_at(node, "state/+") == {"state/kept": b"kept"}


async def test_a_full_queue_refuses_for_all_and_a_retry_adds_no_copy(mesh):
    site = await start_site(mesh, 1)
    await put_queue(site, "full", "t", max_messages=2)
    for name in ("one", "other"):
        await put_queue(site, name, "t")

    async def depths():
        return [await depth(site, name) for name in ("full", "one", "other")]

    async with connected(site.nodes[0], version=4) as old:
        old.send(
            *(
                packets.publish(4, topic, b"", 1, at)
                for at, topic in enumerate(["t"] * 3 + ["$queue/one"], 1)
            )
        )
        assert [(each.kind, each.id) for each in await old.until_closed()] == [
            (PUBACK, 1),
            (PUBACK, 2),
        ]
    async with connected(site.nodes[0], "c", **LASTING) as new:
        for qos in (1, 2):
            new.send_publish("t", qos=qos, id=9)
            refusal = await new.expect(PUBACK, PUBREC)
            assert refusal.reason == 0x97 and "'full'" in refusal.properties["reason_string"]
        assert await depths() == [2, 2, 2]
        new.send(packets.PING)
        await new.expect(packets.PINGRESP)
        await new.subscribe("$queue/full")
        await new.receive()
        await new.unsubscribe("$queue/full")
        await new.publish("t", qos=2, id=9)
        assert await depths() == [2, 3, 3]
