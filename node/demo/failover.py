"""Kills the active consumer's node under load, and accounts for every message."""

import asyncio
import contextlib
import time
from collections import deque
from dataclasses import dataclass, field

import meshmq
from node.demo import queues
from node.local import LocalNode, LocalSite, wait_for
from node.local.polling import LaunchError

_QUEUE = "orders"
_TOPIC = "orders/load"
_BODY_BYTES = 100
_IN_FLIGHT = 1000
_MESSAGES_PER_CONSUMER = 10_000
_MESSAGES_MAX = 2_000_000
_ARRIVAL_S_MAX = 30.0


@dataclass(slots=True)
class Tally:
    """What came out of one queue, whichever consumer got it."""

    seen: set[int] = field(default_factory=set)
    redelivered: int = 0  # Came again and said so, as unacknowledged messages must.
    duplicated: int = 0  # Came again without saying so.
    reordered: int = 0
    _highest: int = -1

    def add(self, number: int, *, redelivered: bool) -> None:
        if number not in self.seen:
            self.seen.add(number)
            self.reordered += number < self._highest
            self._highest = max(self._highest, number)
        elif redelivered:
            self.redelivered += 1
        else:
            self.duplicated += 1

    def against(self, accepted: set[int]) -> "Account":
        lost = len(accepted - self.seen)
        return Account(len(self.seen), lost, self.duplicated, self.reordered, self.redelivered)


@dataclass(frozen=True, slots=True)
class Account:
    received: int
    lost: int
    duplicated: int
    reordered: int
    redelivered: int

    @property
    def is_right(self) -> bool:
        return not (self.lost or self.duplicated or self.reordered)


@dataclass(frozen=True, slots=True)
class Outcome:
    killed: str
    successor: str
    takeover_seconds: float  # From the kill to the first message for the consumer that stood by.
    accepted: int
    sites: dict[str, Account]


class _Reader:
    def __init__(self, consumer: meshmq.Consumer, tally: Tally) -> None:
        self.count = 0
        self.first_at = 0.0
        self._consumer = consumer
        self._tally = tally

    async def read(self) -> None:
        async for message in self._consumer:
            self.first_at = self.first_at or time.monotonic()
            self.count += 1
            self._tally.add(int(message.body), redelivered=message.redelivered)
            await message.ack()

    async def has_had_its_share(self) -> bool:
        return self.count >= _MESSAGES_PER_CONSUMER


async def run(home: LocalSite, far: LocalSite) -> Outcome:
    """The victim also leads the site and serves the publisher, which is the hardest case."""
    for site in (home, far):
        await queues.create(site, _QUEUE, "orders/>")
    victim = await home.leader()
    others = [node for node in home.nodes if node is not victim]
    tallies = {home.name: Tally(), far.name: Tally()}
    async with contextlib.AsyncExitStack() as stack:
        active = await _start_reader(stack, victim, tallies[home.name])
        standby = await _start_reader(stack, others[0], tallies[home.name])
        await _start_reader(stack, far.nodes[0], tallies[far.name])
        hosts = ",".join(node.url.removeprefix("meshmq://") for node in (victim, *others))
        publisher = await stack.enter_async_context(meshmq.connect(hosts))
        enough = asyncio.Event()
        load = asyncio.create_task(_publish(publisher, enough))
        stack.callback(load.cancel)

        await wait_for(active.has_had_its_share, "the active consumer to be under load")
        killed_at = time.monotonic()
        await victim.kill()
        await wait_for(standby.has_had_its_share, "the second consumer to take over")
        enough.set()
        accepted = await load

        async def all_arrived() -> bool:
            return all(accepted <= tally.seen for tally in tallies.values())

        with contextlib.suppress(LaunchError):  # What has not come by then is counted as lost.
            await wait_for(all_arrived, "every message", _ARRIVAL_S_MAX)
    accounts = {name: tally.against(accepted) for name, tally in tallies.items()}
    takeover_seconds = round(standby.first_at - killed_at, 3)
    return Outcome(victim.name, others[0].name, takeover_seconds, len(accepted), accounts)


async def _start_reader(stack: contextlib.AsyncExitStack, node: LocalNode, tally: Tally) -> _Reader:
    client = await stack.enter_async_context(meshmq.connect(node.url))
    reader = _Reader(await stack.enter_async_context(client.consume(_QUEUE)), tally)
    stack.callback(asyncio.create_task(reader.read()).cancel)
    return reader


async def _publish(client: meshmq.Client, enough: asyncio.Event) -> set[int]:
    """Return the numbers of the messages, all accepted. Raises MeshMQError if one was not."""
    in_flight: deque[asyncio.Future[meshmq.Receipt]] = deque()
    sent = 0
    try:
        while not enough.is_set() and sent < _MESSAGES_MAX:
            in_flight.append(client.publish_nowait(_TOPIC, b"%0*d" % (_BODY_BYTES, sent)))
            sent += 1
            if len(in_flight) >= _IN_FLIGHT:
                await in_flight.popleft()
        while in_flight:
            await in_flight.popleft()
    finally:
        for future in in_flight:
            future.cancel()
    return set(range(sent))
