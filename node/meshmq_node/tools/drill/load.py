"""The drill's publishers and consumers, which record every message in the ledger."""

import asyncio
import os
import struct
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

import meshmq
from meshmq_node.tools.drill.ledger import Delivery, Ledger
from meshmq_node.tools.drill.pause_timer import PauseTimer

RATE = 4000  # Messages a second in all: enough that some are in flight at every fault.

_CREDIT = 1000
_UNANSWERED_MAX = 2000  # For each publisher.
_TICK_S = 0.01
_CATCH_UP_S_MAX = 0.1
_CLOSE_S_MAX = 3.0
_SALVAGED = "meshmq_salvaged"  # A property.
_STAMP = struct.Struct("!HQ")
_FILLER_BYTES = 100 - _STAMP.size


class SiteClients(NamedTuple):
    """The load's clients at one site. Each URL is one client, which tries its nodes in order."""

    site: str
    queue: str
    topic: str
    publisher_urls: Sequence[str]
    consumer_urls: Sequence[str]  # The first is active, and the rest stand by.
    # A topic that also matches a full queue, so that publishing to it is refused.
    refused_topic: str | None = None


class Load:
    """Publishes at a steady rate to a queue at each site, within its `async with` block."""

    def __init__(
        self,
        clients_by_site: Sequence[SiteClients],
        rate: int = RATE,
        *,
        with_consumers: bool = True,
    ) -> None:
        """Without consumers, the queues fill until `start_consumers` is called."""
        self._clients_by_site = clients_by_site
        self._with_consumers = with_consumers
        self._publishers = [(each, url) for each in clients_by_site for url in each.publisher_urls]
        self._rate = rate / len(self._publishers)
        self._loop = asyncio.get_running_loop()
        self._filler = os.urandom(_FILLER_BYTES)
        self._unanswered = [0] * len(self._publishers)
        self._refusals_due: set[int] = set()
        self._is_publishing = True
        self._clients: list[meshmq.Client] = []
        self._consumers: list[meshmq.Consumer] = []
        self._tasks: list[asyncio.Task[None]] = []
        self.ledger = Ledger(
            len(self._publishers), [each.queue for each in clients_by_site], _CREDIT
        )
        self.pause_timer = self._new_pause_timer()

    async def __aenter__(self) -> Self:
        try:
            if self._with_consumers:
                await self.start_consumers()
            clients = [await self._connect(url, "publisher") for _, url in self._publishers]
        except BaseException:
            await self.__aexit__()
            raise
        # The time spent connecting must not count as a pause.
        self.pause_timer = self._new_pause_timer()
        self._tasks += (asyncio.create_task(self._publish(*each)) for each in enumerate(clients))
        return self

    async def __aexit__(self, *exception: object) -> None:
        for task in self._tasks:
            task.cancel()
        # With the mesh down, a client would wait out its whole time-out for the last receipts.
        closings = [asyncio.wait_for(client.close(), _CLOSE_S_MAX) for client in self._clients]
        await asyncio.gather(*self._tasks, *closings, return_exceptions=True)

    @property
    def unanswered(self) -> int:
        return sum(self._unanswered)

    @property
    def is_consuming(self) -> bool:
        """Whether every queue has an active consumer."""
        served = {consumer.queue for consumer in self._consumers if consumer.active}
        return len(served) == len(self._clients_by_site)

    async def start_consumers(self) -> None:
        for site_clients in self._clients_by_site:
            for url in site_clients.consumer_urls:
                client = await self._connect(url, "consumer")
                consumer = await client.consume(site_clients.queue, credit=_CREDIT).__aenter__()
                self._consumers.append(consumer)
                self._tasks.append(asyncio.create_task(self._consume(site_clients, consumer)))

    def check(self) -> None:
        """Raise the error, if any, that ended a publisher or a consumer."""
        for task in self._tasks:
            if task.done():
                task.result()

    def provoke_refusals(self) -> None:
        """Have each publisher send one message that must be refused, and so never appear."""
        self._refusals_due.update(range(len(self._publishers)))

    def stop_publishing(self) -> None:
        self._is_publishing = False

    def _new_pause_timer(self) -> PauseTimer:
        sites = [site_clients.site for site_clients in self._clients_by_site]
        return PauseTimer([each.site for each, _ in self._publishers], sites, self._loop.time())

    async def _connect(self, url: str, role: str) -> meshmq.Client:
        client = await meshmq.connect(url, client_id=f"drill-{role}-{len(self._clients)}")
        self._clients.append(client)
        return client

    async def _publish(self, publisher: int, client: meshmq.Client) -> None:
        site_clients, _ = self._publishers[publisher]
        due, ticked_at = 0.0, self._loop.time()
        while self._is_publishing:
            now = self._loop.time()
            due += min(now - ticked_at, _CATCH_UP_S_MAX) * self._rate
            count, due, ticked_at = int(due), due % 1, now
            for _ in range(min(count, _UNANSWERED_MAX - self._unanswered[publisher])):
                topic = site_clients.topic
                if publisher in self._refusals_due:
                    self._refusals_due.remove(publisher)
                    topic = site_clients.refused_topic or topic
                number = self.ledger.next_number(publisher)
                answer = client.publish_nowait(topic, _STAMP.pack(publisher, number) + self._filler)
                answer.add_done_callback(partial(self._answered, publisher, number))
                self._unanswered[publisher] += 1
            await asyncio.sleep(_TICK_S)

    def _answered(
        self, publisher: int, number: int, answer: "asyncio.Future[meshmq.Receipt]"
    ) -> None:
        self._unanswered[publisher] -= 1
        if (error := answer.exception()) is None:
            self.ledger.answered(publisher, number, "accepted")
            self.pause_timer.accepted(publisher, self._loop.time())
        else:
            is_refused = isinstance(error, meshmq.Refused)
            self.ledger.answered(publisher, number, "refused" if is_refused else "unknown")

    async def _consume(self, site_clients: SiteClients, consumer: meshmq.Consumer) -> None:
        async for message in consumer:
            body, epoch = message.body, message.epoch
            if body[_STAMP.size :] == self._filler:
                publisher, number = _STAMP.unpack_from(body)
                self.ledger.delivered(
                    Delivery(
                        site_clients.queue,
                        publisher,
                        number,
                        message.id,
                        epoch,
                        message.redelivered,
                        _SALVAGED in message.properties,
                    )
                )
            else:
                self.ledger.delivered_unknown_body(site_clients.queue)
            self.pause_timer.delivered(site_clients.site, epoch, self._loop.time())
            await message.ack()
