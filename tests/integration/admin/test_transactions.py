"""What an operator sees of transactions: metrics, the list of clients, and traces."""

import re

import pytest

import meshmq
from meshmq import envelope, wire
from tests.support.admin import call, put_queue
from tests.support.command_line import run
from tests.support.load import take
from tests.support.meshes import connect
from tests.support.metrics import scrape, value
from tests.support.raw import logged_in
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def figures(node):
    samples = await scrape(node)
    return {
        "committed": value(samples, "transactions_committed_total"),
        "rolled_back": value(samples, "transactions_rolled_back_total"),
        "full": value(samples, "transactions_refused_total", reason="queue-full"),
        "open": value(samples, "transactions_open"),
        "held": value(samples, "buffer_bytes", buffer="transactions"),
    }


async def test_the_metrics_count_each_ending_once(node, name):
    await put_queue(node, name, name, max_messages=3)
    before = await figures(node)
    async with connect(node) as client:
        transactions = [client.transaction() for _ in range(3)]
        for each in transactions * 2:
            each.publish(name, b"")
        await transactions[0].commit()
        await transactions[1].rollback()
        with pytest.raises(meshmq.Refused):
            await transactions[2].commit()
    changes = {key: figure - before[key] for key, figure in (await figures(node)).items()}
    assert changes == {"committed": 1, "rolled_back": 1, "full": 1, "open": 0, "held": 0}


async def test_a_stuck_transaction_is_found_from_another_node_and_ended(eu):
    holder, asked, _ = eu.nodes
    message = envelope.pack(b"a", b"", b"x" * 996)

    async def listed():
        clients = (await call(asked, "GET", "clients"))["clients"]
        stuck, idle = (each for each in clients if each["client_id"] == "raw")
        assert stuck["transactions"] and stuck["transactions"]["oldest_age_ms"] > 0
        return stuck, idle

    # The two connections have equal logins.
    async with logged_in(holder) as raw, logged_in(holder):
        raw.send(wire.StageMessages(False, [message] * 3))
        stuck, idle = await eventually(listed)
        assert stuck["transactions"].pop("oldest_age_ms") < 300_000
        assert stuck["transactions"] == {"count": 1, "operations": 3, "bytes": 3000}
        assert idle["transactions"] is None
        table = (await run("client", "list", f"--url={asked.http_url}")).text
        assert re.search(rf"{stuck['id']} .* 1 open, oldest \w+: 3 operations, 3,000 bytes", table)
        during = await figures(holder)
        assert during["open"] == 1 and during["held"] >= 3000

        await call(asked, "DELETE", f"clients/{stuck['id']}")
        ended = {"open": 0, "held": 0, "rolled_back": during["rolled_back"] + 1}
        assert await figures(holder) == during | ended


@pytest.mark.parametrize("size", [10, 700_000], ids=["in one entry", "in parts"])
async def test_a_trace_tells_what_a_transaction_acknowledged_and_published(eu, node, name, size):
    orders, invoices = f"{name}-orders", f"{name}-invoices"
    for queue in (orders, invoices):
        await put_queue(eu, queue, queue)
    async with connect(node) as client, client.consume(orders) as consumer:
        order = await client.publish(orders, b"")
        async with client.transaction() as transaction:
            transaction.ack(*await take(consumer, 1))
            for _ in range(3):
                transaction.publish(invoices, bytes(size))
        async with client.consume(invoices, credit=1) as billing:
            (first,) = await take(billing, 1)
            assert first.id == transaction.receipts[0].id
            ids = [order.id, *(each.id for each in transaction.receipts)]
            places = [(await call(eu, "GET", f"messages/{each}"))["places"] for each in ids]
        assert [(each["queue"], each["state"], each["deliveries"]) for (each,) in places] == [
            (orders, "acknowledged", 1),
            (invoices, "delivered", 1),
            *[(invoices, "waiting", 0)] * 2,
        ]
    assert {each["arrived_at"] for (each,) in places[1:]} == {places[0][0]["ended_at"]}
    table = (await run("trace", ids[-1], f"--url={node.http_url}")).text
    assert ["eu", invoices, "waiting", "0"] in [line.split()[:4] for line in table.splitlines()]
