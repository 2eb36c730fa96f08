"""The transaction drill: a worker moves messages between two queues, while it and the nodes die.

Left alone, the worker would finish during the first outage, and a worker that slept between its
transactions would be killed in its sleep. So it runs at full speed, but through one stretch of the
messages at a time, and each stretch has a kill.
"""

import asyncio
import contextlib
import signal
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import meshmq
from meshmq_node.tools.api_client import path_of
from meshmq_node.tools.drill import schedule, transaction_worker
from meshmq_node.tools.drill.local_nodes import (
    active_node,
    expect_running,
    nodes_with_role,
    site_of,
)
from meshmq_node.tools.drill.report import TransactionReport
from meshmq_node.tools.drill.runner import failure
from meshmq_node.tools.drill.schedule import STRETCH, Kill
from meshmq_node.tools.drill.sites import Site
from meshmq_node.tools.drill.transaction_check import Arrivals, body_of
from meshmq_node.tools.local import LocalMesh, LocalSite, wait_for
from meshmq_node.tools.local.polling import WAIT_S_MAX
from meshmq_node.tools.local.process import own_environment

_SOURCE, _DESTINATION, _DEAD_LETTERS = "drill-source", "drill-destination", "drill-dead-letters"
_OUTCOMES = "committed", "rolled_back", "refused", "unknown", "cut_off"
_PROGRESS_MESSAGES = 100_000


async def run(
    folder: Path, count: int, seed: int, note: Callable[[str], None]
) -> TransactionReport:
    """Raises MeshMQError if the queues could not be filled or read."""
    note(f"Starting site main (three nodes). The seed is {seed}.")
    async with LocalMesh(folder) as mesh:
        main = mesh.add_site("main", nodes=3)
        await mesh.start()
        site = await site_of(main.nodes)
        worker = _WorkerProcess(site.client_urls(), seed, folder / "worker.log")
        return await _Drill(main, site, worker, count, note).run(seed)


class _WorkerProcess:
    """Starts and kills the worker, and counts what it says in all its lives."""

    def __init__(self, urls: list[str], seed: int, log_path: Path) -> None:
        self.outcomes = dict.fromkeys(_OUTCOMES, 0)
        self.is_committing = False
        self._urls = urls
        self._seed = seed
        self._log_path = log_path
        self._lives = 0
        self._limit = 0
        self._reached = -1  # The last number of the latest commit.
        self._spoke = asyncio.Event()
        self._life: tuple[asyncio.subprocess.Process, asyncio.Task[None]] | None = None

    async def start(self) -> None:
        """Does nothing if the worker is running. Each life begins at the next node."""
        if self._life is not None:
            return
        self._lives += 1
        url, topic = self._urls[self._lives % len(self._urls)], meshmq.queue_topic(_DESTINATION)
        with self._log_path.open("ab") as log:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", transaction_worker.__name__),
                *(url, _SOURCE, topic, f"{self._seed}/{self._lives}"),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
                env=own_environment(),
                start_new_session=True,  # Only the drill gets Ctrl-C.
            )
        self._life = process, asyncio.create_task(self._listen(process))
        self.allow(self._limit)

    async def kill(self) -> None:
        if self._life is None:
            return
        process, listening = self._life
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await asyncio.wait([listening])
        self.outcomes["cut_off"] += self.is_committing
        self._life, self.is_committing = None, False

    def allow(self, limit: int) -> None:
        """Let the worker move the messages whose numbers are below `limit`."""
        self._limit = limit
        if self._life is not None and (pipe := self._life[0].stdin) is not None:
            pipe.write(b"%d\n" % limit)

    async def wait_for_commit_of(self, number: int) -> None:
        """Return as soon as the worker begins to commit this message, or a later one."""
        try:
            async with asyncio.timeout(WAIT_S_MAX):
                while self._reached < number:
                    self.expect_running()
                    self._spoke.clear()
                    await self._spoke.wait()
        except TimeoutError:
            message = f"The worker did not get to number {number:,} within {WAIT_S_MAX:g} s."
            raise failure(message) from None

    def expect_running(self) -> None:
        if self._life is None or self._life[1].done():
            raise failure(f"The worker ended by itself. See {self._log_path}.")

    async def _listen(self, process: asyncio.subprocess.Process) -> None:
        while process.stdout is not None and (line := await process.stdout.readline()):
            word, _, number = line.decode().strip().partition(" ")
            self.is_committing = word == "committing"
            if self.is_committing:
                self._reached = int(number)
            else:
                self.outcomes[word] += 1
            self._spoke.set()
        await process.wait()
        self._spoke.set()


class _Drill:
    def __init__(
        self,
        main: LocalSite,
        site: Site,
        worker: _WorkerProcess,
        count: int,
        note: Callable[[str], None],
    ) -> None:
        self._main = main
        self._site = site
        self._worker = worker
        self._count = count
        self._note = note
        self._clock = asyncio.get_running_loop().time
        self._started_at = self._clock()
        self._kills: Counter[str] = Counter()
        self._kills_in_commits: Counter[str] = Counter()

    async def run(self, seed: int) -> TransactionReport:
        await self._fill()
        problems = []
        try:
            await self._worker.start()
            for kill in schedule.kills(seed, self._count):
                await self._move_stretch(kill)
            expect_running(self._main.nodes)
        except meshmq.MeshMQError as error:
            problems.append(str(error.problem))
            self._say(problems[-1])
        finally:
            await self._worker.kill()
        await self._restart_nodes()
        arrivals = await self._read_destination()
        if late := await self._depth(_DESTINATION):
            problems.append(f"{late:,} more messages reached the destination during the check.")
        left, dead = await self._depth(_SOURCE), await self._depth(_DEAD_LETTERS)
        problems += arrivals.findings()
        if left or dead:
            problems.append(f"{left:,} messages are in the source, and {dead:,} are dead letters.")
        return TransactionReport(
            seed=seed,
            seconds=self._clock() - self._started_at,
            counts={
                "messages": self._count,
                **arrivals.counts(),
                "left": left,
                "dead_letters": dead,
            },
            transactions=self._worker.outcomes,
            kills=self._kills,
            kills_in_commits=self._kills_in_commits,
            problems=problems,
        )

    def _say(self, text: str) -> None:
        self._note(f"{self._clock() - self._started_at:6.1f} s  {text}")

    async def _fill(self) -> None:
        async with meshmq.connect(self._main.url) as client:
            await client.queue(_DEAD_LETTERS).create()
            for queue in _SOURCE, _DESTINATION:
                await client.queue(queue).create(dead_letter_queue=_DEAD_LETTERS)
            topic = meshmq.queue_topic(_SOURCE)
            for start in range(0, self._count, STRETCH):
                if start % _PROGRESS_MESSAGES == 0:
                    self._say(f"filling the source: {start:,} of {self._count:,}")
                numbers = range(start, min(start + STRETCH, self._count))
                await asyncio.gather(*(client.publish_nowait(topic, body_of(n)) for n in numbers))

    async def _move_stretch(self, kill: Kill) -> None:
        worker, victims = self._worker, []
        if kill.target is not None:
            consumer = partial(active_node, self._site, _SOURCE)
            victims = await nodes_with_role(
                self._main, self._main.nodes, kill.target, kill.choice, consumer
            )
        worker.allow(kill.stretch_end)
        await worker.wait_for_commit_of(kill.number)
        await asyncio.sleep(kill.delay_s)
        expect_running(self._main.nodes)
        worker.expect_running()
        self._kills[kill.victims] += 1
        self._kills_in_commits[kill.victims] += worker.is_committing
        for node in victims:
            node.send_signal(signal.SIGKILL)
        if kill.hits_worker:
            await worker.kill()
        names = f" ({', '.join(node.name for node in victims)})" if victims else ""
        self._say(f"{kill.number:,} of {self._count:,}: kill -9 {kill.victims}{names}")
        await worker.start()
        if victims:
            await asyncio.gather(*(node.exited() for node in victims))
            await asyncio.sleep(kill.hold_s)
            await self._restart_nodes()

        async def is_moved() -> bool:
            worker.expect_running()
            return await self._depth(_SOURCE) <= self._count - kill.stretch_end

        await wait_for(is_moved, f"{kill.stretch_end:,} messages to leave the source")

    async def _restart_nodes(self) -> None:
        for node in self._main.nodes:
            if not node.is_running:
                await node.start(wait=False)
        for node in self._main.nodes:
            await node.ready()

    async def _read_destination(self) -> Arrivals:
        arrivals, depth = Arrivals(self._count), await self._depth(_DESTINATION)
        async with meshmq.connect(self._main.url) as client, client.consume(_DESTINATION) as reader:
            for read in range(depth):
                if read % _PROGRESS_MESSAGES == 0:
                    self._say(f"checking the destination: {read:,} of {depth:,}")
                try:
                    message = await reader.receive(WAIT_S_MAX)
                except TimeoutError:
                    text = f"The destination gave only {read:,} of its {depth:,} messages."
                    raise failure(text) from None
                arrivals.add(message.body)
                await message.ack()
        return arrivals

    async def _depth(self, queue: str) -> int:
        return int(
            (await self._site.request_with_retries("GET", path_of("queues", queue)))["depth"]
        )
