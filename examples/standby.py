"""An exclusive queue has one active consumer. When that one closes, a standby takes over.

Usage: python standby.py [URL]
"""

import asyncio
import sys

import meshmq


async def main():
    async with meshmq.connect(*sys.argv[1:]) as client:
        queue = client.queue("example-standby")
        await queue.create(subscriptions=["example/jobs"], access="exclusive")
        await client.publish("example/jobs", "a job")

        async with client.consume(queue.name) as first, client.consume(queue.name) as second:
            message = await first.receive()
            print("the first has", message.text, "and the second is active:", second.active)
            await first.close()  # Without acknowledging.

            await second.wait_active()
            message = await second.receive()
            print("the second has", message.text, "and it is redelivered:", message.redelivered)
            await message.ack()

        await queue.delete()


asyncio.run(main())
