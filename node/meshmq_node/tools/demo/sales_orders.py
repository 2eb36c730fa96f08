"""Shows wildcards: six sales orders go through three subscriptions, at every site."""

import asyncio
import contextlib
from dataclasses import dataclass

import meshmq
from meshmq_node.tools.demo import queues
from meshmq_node.tools.local import LocalSite, wait_for

PREFIX = "BusinessSuite/Sales/SalesOrder/"
TOPICS = (
    *(f"{PREFIX}{event}/v1/BR01/10/01" for event in ("Created", "Updated", "Blocked", "Released")),
    *(f"{PREFIX}{event}/v1/US01/99/01" for event in ("Created", "Updated")),
)
ALL_ORDERS_QUEUE = "sales-all"
# Each queue's name, its subscription, and how many of the topics that matches.
_FILTERS = (
    ("sales-created-br", f"{PREFIX}Created/v1/BR01/10/01", 1),
    ("sales-br", f"{PREFIX}*/v1/BR01/10/01", 4),
    (ALL_ORDERS_QUEUE, f"{PREFIX}*/v1/>", 6),
)
# Every stream also subscribes to this topic, which is published last. Its arrival shows that a
# count is final, so no fixed wait is needed.
_END = "demo/end"
_PROBE = "demo/probe"
_ARRIVAL_S_MAX = 20.0


@dataclass(frozen=True, slots=True)
class Count:
    subscription: str
    expected: int
    received: dict[str, int]  # Keyed by the receiver, such as "eu queue".

    @property
    def is_right(self) -> bool:
        return all(count == self.expected for count in self.received.values())


async def run(home: LocalSite, *far: LocalSite) -> list[Count]:
    """Publish on one node of `home`, and receive on another and at each far site."""
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        publisher = await enter(meshmq.connect(home.nodes[0].url))
        streams: dict[str, dict[str, meshmq.Subscription | meshmq.Consumer]] = {}
        for site in (home, *far):
            client = await enter(meshmq.connect(site.nodes[-1].url))
            for name, subscription, _ in _FILTERS:
                await queues.create(site, name, subscription, _END)
                streams.setdefault(subscription, {}).update(
                    {
                        f"{site.name} direct": await enter(client.subscribe(subscription, _END)),
                        f"{site.name} queue": await enter(client.consume(name)),
                    }
                )
            await _wait_for_propagation(publisher, client)
        for topic in (*TOPICS, _END):
            await publisher.publish(topic, b'{"SalesOrder": "4711"}')
        return [
            Count(
                subscription,
                expected,
                {label: await _count(stream) for label, stream in streams[subscription].items()},
            )
            for _, subscription, expected in _FILTERS
        ]


async def _wait_for_propagation(publisher: meshmq.Client, listener: meshmq.Client) -> None:
    """Wait until the listener's subscriptions have reached the publisher's node.

    A node's subscriptions propagate in order, so once its newest one works, all of them do.
    """
    async with listener.subscribe(_PROBE) as probes:

        async def probe() -> meshmq.Message | None:
            await publisher.publish(_PROBE, persistent=False)
            with contextlib.suppress(TimeoutError):
                return await probes.receive(timeout=0.05)
            return None

        await wait_for(probe, "subscriptions to spread")


async def _count(stream: meshmq.Subscription | meshmq.Consumer) -> int:
    count = 0
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_ARRIVAL_S_MAX):
            async for message in stream:
                await message.ack()
                if message.topic == _END:
                    break
                count += 1
    return count
