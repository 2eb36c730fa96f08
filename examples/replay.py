"""A new queue gets earlier messages from the replay log, and then live ones.

Usage: python replay.py [URL]
"""

import asyncio
import sys
import uuid

import meshmq


async def main():
    async with meshmq.connect(*sys.argv[1:]) as client:
        log = client.replay_log()
        try:
            await log.describe()  # A tenant has one log, so leave an existing one as it is.
        except meshmq.NotFound:
            await log.create(max_bytes="100MB")

        topic = f"example/orders/{uuid.uuid4()}"
        for total in (5, 500, 900):
            await client.publish(topic, f"an order for {total}", properties={"total": total})

        queue = client.queue("example-large-orders")
        await queue.create(subscriptions=[topic], selector="total > 100")
        print("to replay:", (await queue.replay(dry_run=True))["messages"])

        async with client.consume(queue.name, replay=True) as consumer:
            await client.publish(topic, "a live order", properties={"total": 700})
            for _ in range(3):
                message = await consumer.receive()
                print(message.text)
                await message.ack()

        await queue.delete()


asyncio.run(main())
