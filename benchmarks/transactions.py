"""Compares a worker that turns orders into invoices in transactions with one that uses none.

Neither can lose a message: the plain one acknowledges an order only after its invoice's receipt.
Only the worker is timed. The orders are queued before it starts, and the invoices checked after.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial

import meshmq
from benchmarks import site
from benchmarks.eventload import LoadSpec
from benchmarks.results import (
    BenchmarkFailed,
    Figure,
    Options,
    median_of,
    run_alternating,
    share_of,
)
from meshmq_node.tools.bench.shapes import Orders
from meshmq_node.tools.local import LocalSite

_Worker = Callable[[meshmq.Client, meshmq.Consumer, int], Awaitable[None]]

_BATCH = 100
_BATCHES_IN_FLIGHT = 10
_CREDIT = 5000  # Acknowledgements that are on their way must not hold up the plain worker.
_SHARE_MIN = 0.7
_MESSAGES_PER_ROUND_SECOND = 20_000
_FILL_WINDOW = 5000
_RATE_MIN = 500  # A slower round has stalled.
_INVOICES = "invoices"
_INVOICE_PREFIX = "Billing/"
_ORDERS = Orders("", 1, *LoadSpec(persistent=True).sizes)


async def run(options: Options) -> list[Figure]:
    pairs: dict[str, tuple[_Worker, _Worker]] = {
        f"{_BATCH} at a time": (_plain, _transacted),
        f"{_BATCH * _BATCHES_IN_FLIGHT:,} in flight": (_plain_stream, _transacted_stream),
    }
    async with site.running(3) as nodes:
        await site.put_queue(nodes, site.QUEUE, [_ORDERS.subscription(0)])
        await site.put_queue(nodes, _INVOICES, [_INVOICE_PREFIX + _ORDERS.subscription(0)])
        rounds = {
            f"{pace}, {kind}": partial(_round, nodes, worker)
            for pace, pair in pairs.items()
            for kind, worker in zip(("plain", "in transactions"), pair, strict=True)
        }
        rates = await run_alternating(rounds, options)
    figures = []
    for pace in pairs:
        names = f"{pace}, plain", f"{pace}, in transactions"
        plain, transacted = (median_of(name, rates[name], "msg/s") for name in names)
        figures += [plain, transacted, share_of(f"{pace}, share", transacted, plain, _SHARE_MIN)]
    return figures


async def _round(nodes: LocalSite, worker: _Worker, seconds: int) -> float:
    count = seconds * _MESSAGES_PER_ROUND_SECOND
    async with meshmq.connect((await nodes.leader()).url) as client:
        try:
            async with asyncio.timeout(count / _RATE_MIN):
                await _queue_orders(client, count)
                started_at = time.monotonic()
                async with client.consume(site.QUEUE, credit=_CREDIT) as consumer:
                    await worker(client, consumer, count)
                # Leaving the block has waited for the last acknowledgements to be committed.
                rate = count / (time.monotonic() - started_at)
                await _check_invoices(client, count)
        except TimeoutError:
            raise BenchmarkFailed(f"A round of {count:,} messages did not end.") from None
        for queue in site.QUEUE, _INVOICES:
            if depth := (await client.queue(queue).describe())["depth"]:
                raise BenchmarkFailed(f"Queue {queue} has {depth:,} messages too many.")
    return rate


async def _queue_orders(client: meshmq.Client, count: int) -> None:
    for start in range(0, count, _FILL_WINDOW):
        numbers = range(start, min(start + _FILL_WINDOW, count))
        for receipt in [
            client.publish_nowait(_ORDERS.topic(n, 0), _ORDERS.body(n)) for n in numbers
        ]:
            await receipt


async def _check_invoices(client: meshmq.Client, count: int) -> None:
    async with client.consume(_INVOICES, credit=_CREDIT) as consumer:
        for number in range(count):
            message = await anext(consumer)
            if message.body != _ORDERS.body(number):
                raise BenchmarkFailed(f"Expected invoice {number:,}, but got {message!r}.")
            await message.ack()


def _invoice(order: meshmq.Message) -> tuple[str, bytes]:
    return _INVOICE_PREFIX + order.topic, order.body


async def _plain(client: meshmq.Client, consumer: meshmq.Consumer, count: int) -> None:
    for _ in range(count // _BATCH):
        orders = [await anext(consumer) for _ in range(_BATCH)]
        for receipt in [client.publish_nowait(*_invoice(order)) for order in orders]:
            await receipt
        for order in orders:
            await order.ack()


async def _plain_stream(client: meshmq.Client, consumer: meshmq.Consumer, count: int) -> None:
    """This has no batches: it takes another order as soon as one is acknowledged."""
    waiting: deque[tuple[asyncio.Future[meshmq.Receipt], meshmq.Message]] = deque()
    for left in reversed(range(count)):
        order = await anext(consumer)
        waiting.append((client.publish_nowait(*_invoice(order)), order))
        while len(waiting) >= (_BATCH * _BATCHES_IN_FLIGHT if left else 1):
            receipt, order = waiting.popleft()
            await receipt
            await order.ack()


async def _transacted(client: meshmq.Client, consumer: meshmq.Consumer, count: int) -> None:
    for _ in range(count // _BATCH):
        await (await _next_transaction(client, consumer)).commit()


async def _transacted_stream(client: meshmq.Client, consumer: meshmq.Consumer, count: int) -> None:
    commits: deque[asyncio.Task[list[meshmq.Receipt]]] = deque()
    for left in reversed(range(count // _BATCH)):
        commits.append(asyncio.create_task((await _next_transaction(client, consumer)).commit()))
        while len(commits) >= (_BATCHES_IN_FLIGHT if left else 1):
            await commits.popleft()


async def _next_transaction(client: meshmq.Client, consumer: meshmq.Consumer) -> meshmq.Transaction:
    transaction = client.transaction()
    for _ in range(_BATCH):
        order = await anext(consumer)
        transaction.ack(order)
        transaction.publish(*_invoice(order))
    return transaction
