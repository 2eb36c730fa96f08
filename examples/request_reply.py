"""Send a request, and wait for the reply.

Usage: python request_reply.py [URL]
"""

import asyncio
import sys

import meshmq


async def answer(requests):
    async for request in requests:
        await request.reply({"sum": sum(request.json())})


async def main():
    async with meshmq.connect(*sys.argv[1:]) as client, client.subscribe("example/add") as requests:
        responder = asyncio.create_task(answer(requests))
        reply = await client.request("example/add", [1, 2, 3])
        print(reply.json())
        responder.cancel()


asyncio.run(main())
