"""A tour with aio-pika, which passes against RabbitMQ too.

Usage: with_aio_pika.py PART URL NAME
"""

import asyncio
import sys

import aio_pika
from aio_pika.exceptions import PublishError
from aio_pika.patterns import JsonRPC

PART, URL, NAME = sys.argv[1:]


async def messages(connection):
    channel = await connection.channel(on_return_raises=True)
    await channel.set_qos(prefetch_count=10)
    exchange = await channel.declare_exchange(NAME, "direct", auto_delete=True)
    queue = await channel.declare_queue(NAME, durable=True, arguments={"x-queue-type": "quorum"})
    await queue.bind(exchange, "job")

    bodies = [b"%d" % number for number in range(200)]
    await asyncio.gather(*(exchange.publish(aio_pika.Message(body), "job") for body in bodies))
    try:
        await exchange.publish(aio_pika.Message(b""), "unbound")
    except PublishError as error:
        assert error.frame.reply_text == "NO_ROUTE"
    else:
        raise AssertionError("the message was not returned")

    first, again = [], []
    async with queue.iterator() as deliveries:
        async for message in deliveries:
            (again if message.redelivered else first).append(message.body)
            if message.body == b"7" and not message.redelivered:
                await message.nack()
            else:
                await message.ack()
            if len(first + again) > len(bodies):
                break
    assert (first, again) == (bodies, [b"7"])
    await queue.delete(if_unused=False, if_empty=False)


async def calls(connection):
    async def multiply(*, x, y):
        return x * y

    server = await JsonRPC.create(await connection.channel())
    await server.register(NAME, multiply, exclusive=True)
    client = await JsonRPC.create(await connection.channel())
    products = await asyncio.gather(*(client.call(NAME, {"x": x, "y": 3}) for x in range(20)))
    assert products == list(range(0, 60, 3))


async def reconnection(connection):
    """Prints "holding", and then expects its node to be killed and started again."""
    reconnected, received = asyncio.Event(), asyncio.Queue()
    connection.reconnect_callbacks.add(lambda _: reconnected.set())
    channel = await connection.channel()
    exchange = await channel.declare_exchange(NAME, "fanout", durable=True)
    lasting = await channel.declare_queue(NAME, durable=True)
    private = await channel.declare_queue(exclusive=True)
    for queue in lasting, private:
        await queue.bind(exchange)
        await queue.consume(received.put)

    held = aio_pika.Message(b"held", delivery_mode=aio_pika.DeliveryMode.PERSISTENT)
    await channel.default_exchange.publish(held, NAME)
    assert not (await received.get()).redelivered
    print("holding", flush=True)

    await reconnected.wait()
    message = await received.get()
    assert (message.body, message.redelivered) == (b"held", True)
    await message.ack()
    await exchange.publish(aio_pika.Message(b"to both"), "")
    copies = [await received.get(), await received.get()]
    assert [each.body for each in copies] == [b"to both"] * 2
    assert copies[0].consumer_tag != copies[1].consumer_tag
    for message in copies:
        await message.ack()


async def main():
    async with await aio_pika.connect_robust(URL, reconnect_interval=0.5) as connection:
        await globals()[PART](connection)
    print("done")


asyncio.run(main())
