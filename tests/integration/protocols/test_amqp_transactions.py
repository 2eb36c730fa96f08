"""AMQP's local transactions on real nodes."""

from meshmq_node.protocols.amqp import performatives as amqp
from tests.support.admin import depth, followers, put_queue, start_site
from tests.support.amqp import bodies, message, opened

ACCEPTED = amqp.Accepted()


async def test_a_transaction_outlasts_its_leader_and_is_rolled_back_with_its_node(mesh):
    site = await start_site(mesh)
    await put_queue(site, "orders")
    await put_queue(site, "invoices", "invoices/>")
    leader, (first, second) = await site.leader(), await followers(site)
    sent = [b"0" * 1_200_000, b"1", b"2"]

    async def forward(client, count):
        coordinator, sender = await client.coordinator(), await client.sender("topic://invoices/a")
        await client.receiver("orders", credit=count)
        id, held = (await client.ask(coordinator, amqp.Declare())).txn_id, await client.take(count)
        client.settle(held, amqp.TransactionalState(id, ACCEPTED))
        payloads = map(message, bodies(held))
        await client.publish(sender, *payloads, state=amqp.TransactionalState(id))
        return coordinator, id

    async with opened(leader) as doomed, opened(first) as survivor, opened(second) as reader:
        await doomed.store("orders", *sent)
        await forward(doomed, 2)
        coordinator, receiver = await reader.coordinator(), await reader.receiver("invoices")
        early = (await reader.ask(coordinator, amqp.Declare())).txn_id
        state = amqp.TransactionalState(early)
        await reader.publish(await reader.sender("invoices"), message(b"early"), state=state)
        await leader.kill()
        own, id = await forward(survivor, 3)
        assert await reader.drain(receiver) == []
        assert await survivor.ask(own, amqp.Discharge(id)) == ACCEPTED
        assert await reader.ask(coordinator, amqp.Discharge(early)) == ACCEPTED
        assert bodies(await reader.drain(receiver)) == [*sent, b"early"]
    assert await depth(site, "orders") == 0
