"""Publishes to each node as another tenant, from a separate process that the load cannot delay.

The process prints a line once it is connected, and its longest wait in seconds when its input ends.
"""

import asyncio
import sys
import time

import meshmq

TENANT, TOPIC = "bystander", "orders/new"

_PAUSE_S = 0.02
_WAIT_S_MAX = 300


async def _publish(client: meshmq.Client, ended: "asyncio.Task[str]") -> float:
    worst_s = 0.0
    while not ended.done():
        started_at = time.monotonic()
        await client.publish(TOPIC, b"order")
        worst_s = max(worst_s, time.monotonic() - started_at)
        await asyncio.sleep(_PAUSE_S)
    await client.close()
    return worst_s


async def _main(urls: list[str]) -> None:
    clients = [await meshmq.connect(url, timeout=_WAIT_S_MAX).__aenter__() for url in urls]
    print("connected", flush=True)
    ended = asyncio.create_task(asyncio.to_thread(sys.stdin.read))
    print(max(await asyncio.gather(*(_publish(client, ended) for client in clients))))


if __name__ == "__main__":
    asyncio.run(_main(sys.argv[1:]))
