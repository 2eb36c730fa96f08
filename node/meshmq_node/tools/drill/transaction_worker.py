"""The process that the transaction drill kills: it moves numbered messages, in transactions.

It uses only the public client, and keeps nothing between its lives. Each line of its input is the
number below which it may work. Each line of its output says what became of a transaction.
"""

import asyncio
import contextlib
import random
import sys

import meshmq

_SIZE_MAX = 500
_ROLLBACK_SHARE = 0.05
_GATHER_S_MAX = 0.5
_RETRY_S = 0.1
# A commit outlasts an election, and is resent. It does not outlast most outages of the site, so
# that some outcomes are unknown.
_TIMEOUT_S = 2.0


def number_of(body: bytes) -> int:
    return int.from_bytes(body[:8])


class _Worker:
    def __init__(self, url: str, queue: str, topic: str, seed: str) -> None:
        self._url = url
        self._queue = queue
        self._topic = topic
        self._random = random.Random(seed)
        self._limit = 0
        self._limit_rose = asyncio.Event()

    async def run(self) -> None:
        """Work until the input ends, as it does if the drill itself is killed."""
        lines = asyncio.StreamReader()
        loop = asyncio.get_running_loop()
        await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), sys.stdin)
        async with asyncio.TaskGroup() as group:
            working = group.create_task(self._work())
            async for line in lines:
                self._limit = int(line)
                self._limit_rose.set()
            working.cancel()

    async def _work(self) -> None:
        while True:
            try:
                async with (
                    meshmq.connect(self._url, timeout=_TIMEOUT_S) as client,
                    client.consume(self._queue) as consumer,
                ):
                    async for first in consumer:
                        _tell(await self._move(client, await self._gather(consumer, first)))
            except (meshmq.ConnectionFailed, meshmq.Refused) as error:
                # Only the start can fail. After it, the client reconnects by itself.
                print(error, file=sys.stderr)
                await asyncio.sleep(_RETRY_S)

    async def _gather(
        self, consumer: meshmq.Consumer, first: meshmq.Message
    ) -> list[meshmq.Message]:
        while (room := self._limit - number_of(first.body)) <= 0:
            self._limit_rose.clear()
            await self._limit_rose.wait()
        # Small sizes are as likely as large ones: 1 to 9 as often as 10 to 99.
        size, batch = min(int((_SIZE_MAX + 1) ** self._random.random()), room), [first]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GATHER_S_MAX):
                while len(batch) < size:
                    batch.append(await anext(consumer))
        return batch

    async def _move(self, client: meshmq.Client, batch: list[meshmq.Message]) -> str:
        """No outcome needs handling, since what was not moved comes again."""
        try:
            async with client.transaction() as transaction:
                for message in batch:
                    transaction.ack(message)
                    transaction.publish(self._topic, message.body)
                if self._random.random() < _ROLLBACK_SHARE:
                    await transaction.rollback()
                    return "rolled_back"
                _tell(f"committing {number_of(batch[-1].body)}")
        except meshmq.Refused:
            return "refused"
        except meshmq.OutcomeUnknown:
            return "unknown"
        return "committed"


def _tell(line: str) -> None:
    print(line, flush=True)


if __name__ == "__main__":
    asyncio.run(_Worker(*sys.argv[1:]).run())
