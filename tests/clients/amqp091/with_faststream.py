"""A small FastStream service, which passes against RabbitMQ too.

Usage: with_faststream.py URL NAME
"""

import asyncio
import sys

from faststream.rabbit import ExchangeType, RabbitBroker, RabbitExchange, RabbitQueue
from pydantic import BaseModel

URL, NAME = sys.argv[1:]

broker = RabbitBroker(URL, logger=None)
shop = RabbitExchange(NAME, ExchangeType.TOPIC)
to_failed = {"x-dead-letter-exchange": NAME, "x-dead-letter-routing-key": "failed"}
invoices, failures = asyncio.Queue(), asyncio.Queue()


class Order(BaseModel):
    number: int
    items: int


def queue(suffix, key="", **options):
    return RabbitQueue(f"{NAME}.{suffix}", durable=True, routing_key=key, **options)


@broker.subscriber(queue("orders", "order.*", arguments=to_failed), shop)
@broker.publisher(exchange=shop, routing_key="invoice")
async def bill(order: Order) -> dict:
    if not order.items:
        raise ValueError("an empty order")
    return {"order": order.number, "due": order.items * 5}


@broker.subscriber(queue("invoices", "invoice"), shop)
async def keep_invoice(invoice: dict) -> None:
    invoices.put_nowait(invoice)


@broker.subscriber(queue("failed", "failed"), shop)
async def keep_failure(order: Order) -> None:
    failures.put_nowait(order.number)


@broker.subscriber(queue("prices"))
async def price(items: int) -> int:
    return items * 5


async def main():
    async with broker:
        await broker.start()
        for number, items in enumerate([2, 0, 3]):
            await broker.publish(
                Order(number=number, items=items), exchange=shop, routing_key="order.uk"
            )
        billed = [await invoices.get(), await invoices.get()]
        assert {each["order"]: each["due"] for each in billed} == {0: 10, 2: 15}
        assert await failures.get() == 1

        # Each request consumes from the direct reply-to queue afresh.
        for items in range(1, 4):
            reply = await broker.request(items, f"{NAME}.prices", timeout=60)
            assert await reply.decode() == items * 5
    print("done")


asyncio.run(main())
