"""AMQP clients while nodes die, restart and lose their quorum."""

from meshmq_node.protocols.amqp import performatives as amqp
from tests.support.admin import followers, put_queue, queue_reaches, start_site
from tests.support.amqp import bodies, cause, message, opened
from tests.support.load import numbered
from tests.support.meshes import kill, start_mesh

ACCEPTED = amqp.Accepted()


async def test_a_standby_takes_over_and_a_node_without_quorum_accepts_nothing(mesh):
    site = await start_site(mesh)
    await put_queue(site, "q")
    leader, (first, second) = await site.leader(), await followers(site)
    sent = [numbered(each) for each in range(10)]
    async with opened(leader) as active, opened(first) as standby, opened(first) as publisher:
        await active.receiver("q", credit=4)
        receiver = await standby.receiver("q", credit=3)
        await publisher.store("q", *sent)
        active.settle((await active.take(4))[:2], ACCEPTED)
        await queue_reaches(site, "q", depth=8, in_flight=2)
        await leader.kill()
        held = await standby.take(3)
        assert [each.sections.header.first_acquirer for each in held] == [False, False, True]
        assert bodies(held + await standby.drain(receiver)) == sent[2:]

        async with opened(first) as direct:
            await direct.receiver("topic://t", credit=1, mode=amqp.SETTLED)
            sender = await publisher.sender("q")
            await second.kill()
            publisher.transfer(sender, message(b"in doubt"))
            for client in (publisher, standby):
                closed = await client.expect(amqp.Close)
                assert cause(closed) == ("connection:forced", "outcome-unknown")
            assert not [each for each in publisher.inbox if isinstance(each, amqp.Disposition)]
            direct.transfer(await direct.sender("topic://t"), message(b"direct"), settled=True)
            assert bodies(await direct.take(1)) == [b"direct"]
            await first.stop()
            assert cause(await direct.expect(amqp.Close)) == ("connection:forced", "node-stopping")


async def test_a_backlog_for_another_site_outlasts_a_restart_of_its_origin(mesh):
    eu, us = await start_mesh(mesh, "eu-us")
    await put_queue(us, "far", "t")
    eu.cut_link()
    sent = [numbered(each) for each in range(10_000)]
    async with opened(eu.nodes[0]) as client:
        for start in range(0, len(sent), 2500):
            await client.store("topic://t", *sent[start : start + 2500])
    await kill(eu)
    await mesh.start()
    eu.heal_link()
    async with opened(us.nodes[0]) as client:
        receiver = await client.receiver("far", credit=len(sent))
        received = await client.take(len(sent))
        await client.store("far", b"last")
        assert bodies(await client.drain(receiver)) == [b"last"]
    assert bodies(received) == sent  # Only now, since no heartbeat goes out while it decodes them.
