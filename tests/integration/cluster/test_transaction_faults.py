"""Transactions whose connection or node is lost."""

import asyncio
import os

import pytest

import meshmq
from meshmq import envelope, wire
from tests.support import metrics
from tests.support.admin import depth, followers, put_queue, start_site
from tests.support.load import drain
from tests.support.raw import logged_in
from tests.support.waiting import DEADLINE_S

INVOICE = envelope.pack(b"invoices/1", b"", b"")


async def take_order(raw):
    """Return the frames that stage its acknowledgement and two invoices."""
    raw.send(wire.Consume(1, "orders", 1))
    order = await raw.expect(wire.Deliver)
    acks = wire.StageAcks(1, order.epoch, [(order.sequence, order.sequence + 1)])
    return acks, wire.StageMessages(False, [INVOICE] * 2)


async def test_a_commit_applies_once_through_any_node_and_outlasts_them_all(mesh):
    site = await start_site(mesh)
    for name in "orders", "invoices", "large":
        await put_queue(site, name, f"{name}/>")
    async with meshmq.connect(site.url) as client:
        await client.publish("orders/1")

    async with logged_in(site.nodes[0]) as dropped:
        dropped.send(*await take_order(dropped), wire.Flush(2))
        await dropped.expect(wire.Done)
    producer, answers = os.urandom(16), []
    async with logged_in(site.nodes[0], producer) as first:
        staged = await take_order(first)
        first.send(*staged, wire.Commit(0, 0, 0))
        answers.append(await first.expect(wire.Receipts))
    async with logged_in(site.nodes[1], producer) as second:
        second.send(*staged, wire.Commit(0, 0, 1))
        answers.append(await second.expect(wire.Receipts))
        # The refusal of a commit that arrives first here holds for its late original too.
        second.send(*staged, wire.Commit(2, 2, 1))
        refused = await second.expect(wire.Receipts)
    async with logged_in(site.nodes[2], producer) as late:
        late.send(staged[1], wire.Commit(2, 2, 0))
        assert await late.expect(wire.Receipts) == refused
    assert answers[0] == answers[1]
    scraped = [await metrics.scrape(each) for each in site.nodes]
    assert [metrics.value(each, "transactions_committed_total") for each in scraped] == [1, 0, 0]
    assert [(each.count, each.problem) for each in answers[0].outcomes] == [(2, None)]
    assert refused.outcomes[0].problem.code == "stale-consumer-epoch"
    assert (await depth(site, "orders"), await depth(site, "invoices")) == (0, 2)

    bodies = [os.urandom(50_000) for _ in range(60)]
    follower, _ = await followers(site)
    others = [each for each in site.nodes if each is not follower]
    url = "meshmq://" + ",".join(f"{each.host}:{each.port}" for each in site.nodes)
    async with meshmq.connect(url, timeout=DEADLINE_S) as client:
        transaction = client.transaction()
        for body in bodies:
            transaction.publish("large/1", body)
        for each in others:
            each.freeze()
        committing = asyncio.ensure_future(transaction.commit())
        await asyncio.sleep(0)
        for each in site.nodes:
            await each.kill()
        await asyncio.gather(*(each.start() for each in site.nodes))
        ids = [each.id for each in await committing]
    assert [(each.id, each.body) for each in await drain(site.url, "large")] == list(
        zip(ids, bodies, strict=True)
    )


async def test_a_lost_connection_refuses_the_commit_and_the_message_comes_again(mesh):
    site = await start_site(mesh, 1)
    await put_queue(site, "both", ">")
    async with meshmq.connect(site.url) as client, client.consume("both") as consumer:
        await client.publish("order")
        with pytest.raises(meshmq.StaleEpoch, match="'both'"):
            async with client.transaction() as transaction:
                transaction.ack(await consumer.receive(DEADLINE_S))
                transaction.publish("invoice")
                await site.nodes[0].kill()
                await site.nodes[0].start()
        assert (await consumer.receive(DEADLINE_S)).topic == "order"
        assert await depth(site, "both") == 1
