"""Simulates a small shop while the demo keeps serving, so that the console has traffic to show."""

import asyncio
import contextlib
import json
import math
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from itertools import count

import meshmq
from meshmq_node.tools.local import LocalSite, wait_for

_TICK_S = 0.2
_COUNTRIES = "uk", "de", "br", "us", "jp"
_EVENTS = "created", "created", "paid", "shipped"
_REJECTED_SHARE = 0.002
# The demo may be left running for days, so each queue is bounded even if nobody consumes it.
_BOUNDED = {"max_messages": 5000, "overflow": "drop-oldest"}
_AT_HOME: dict[str, object] = {
    "replay-log": {"max_bytes": "20MB", "subscriptions": ["shop/orders/>"]},
    "queues/billing": {"subscriptions": ["shop/orders/*/paid"], **_BOUNDED},
    "queues/fulfilment": {
        "subscriptions": ["shop/orders/>"],
        "access": "non-exclusive",
        **_BOUNDED,
    },
    "queues/large-orders": {"subscriptions": ["shop/large/>"], **_BOUNDED},
    "topic-templates/large-by-country": {
        "levels": [{"text": "shop"}, {"text": "large"}, {"value": "country"}]
    },
    "rules/large-orders": {
        "description": "Picks out new orders of over 400.",
        "subscriptions": ["shop/orders/*/created"],
        "payload_filter": "total > `400`",
        "topic_template": "large-by-country",
    },
    "events/order-created": {
        "topic": "shop/orders/*/created",
        "description": "A customer has placed an order.",
        "terms": ["purchase", "sale"],
    },
}


@contextlib.asynccontextmanager
async def running(home: LocalSite, near: LocalSite, far: LocalSite) -> AsyncIterator[None]:
    """Run the shop. Orders are published at `home`, and consumed at all three sites."""
    for path, settings in _AT_HOME.items():
        await _put(home, path, settings)
    await _put(near, "queues/analytics", {"subscriptions": ["shop/orders/>"], **_BOUNDED})
    await _put(far, "queues/warehouse", {"subscriptions": ["shop/orders/*/shipped"], **_BOUNDED})
    consumers = [
        *[(home, "billing"), (home, "fulfilment")] * 2,
        (near, "analytics"),
        (far, "warehouse"),
    ]
    jobs = [(home, "shop", _publish_orders)]
    jobs += [
        (site, f"{queue}-{number}", partial(_consume_orders, queue))
        for number, (site, queue) in enumerate(consumers, 1)
    ]
    tasks = [asyncio.create_task(_keep_running(*job)) for job in jobs]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=1)


async def _put(site: LocalSite, path: str, settings: object) -> None:
    async def is_made() -> bool:
        status, _ = await site.nodes[0].request("PUT", f"/api/v1/{path}", json=settings)
        return status == 200

    await wait_for(is_made, f"{path} at site {site.name}")


async def _keep_running(
    site: LocalSite, client_id: str, job: Callable[[meshmq.Client], Awaitable[None]]
) -> None:
    """Restart the job after any error, since the user may kill a node or delete a queue."""
    while True:
        with contextlib.suppress(meshmq.MeshMQError):
            async with meshmq.connect(site.url, client_id=client_id) as client:
                await job(client)
        await asyncio.sleep(1)


async def _publish_orders(client: meshmq.Client) -> None:
    generator, numbers = random.Random(), count(1000)

    def order() -> Awaitable[meshmq.Receipt]:
        country = generator.choice(_COUNTRIES)
        body = {
            "id": next(numbers),
            "country": country,
            "total": round(generator.uniform(5, 500), 2),
        }
        return client.publish(
            f"shop/orders/{country}/{generator.choice(_EVENTS)}",
            json.dumps(body),
            content_type="application/json",
            properties={"region": country},
        )

    for tick in count():
        await asyncio.gather(*(order() for _ in range(round(6 + 4 * math.sin(tick / 25)))))
        await asyncio.sleep(_TICK_S)


async def _consume_orders(queue: str, client: meshmq.Client) -> None:
    generator = random.Random()
    async with client.consume(queue, credit=20) as consumer:
        async for message in consumer:
            is_bad = queue == "billing" and generator.random() < _REJECTED_SHARE
            await (message.reject() if is_bad else message.ack())
