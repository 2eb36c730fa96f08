"""The steps that every drill shares: run the load during faults, drain the queues, and report."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from meshmq.errors import ConnectionFailed, MeshMQError, OutcomeUnknown, Problem, Refused
from meshmq_node.tools.api_client import path_of
from meshmq_node.tools.drill.load import Load, SiteClients
from meshmq_node.tools.drill.report import Event, Report
from meshmq_node.tools.drill.sites import Site

_POLL_S = 0.1
_PROGRESS_S = 5.0
_STUCK_S_MAX = 60.0
_EVENTS_MAX = 100_000


def failure(message: str) -> MeshMQError:
    return MeshMQError(Problem("drill-failed", message))


class DrillRunner:
    """Collects one drill's timeline and problems, and prints its progress."""

    def __init__(
        self,
        load: Load,
        clients_by_site: Sequence[tuple[Site, SiteClients]],
        note: Callable[[str], None],
        started_at: float | None = None,
    ) -> None:
        """`started_at` is the event loop's time at the start of an earlier part of this drill."""
        self.load = load
        self.clock = asyncio.get_running_loop().time
        self.started_at = started_at or self.clock()
        self._problems: list[str] = []
        self._clients_by_site = clients_by_site
        self._note = note
        self._timeline: deque[Event] = deque(maxlen=_EVENTS_MAX)
        self._progress_at = self.clock()

    @property
    def elapsed(self) -> float:
        return self.clock() - self.started_at

    def say(self, text: str) -> None:
        self._note(f"{self.elapsed:6.1f} s  {text}")

    def record(self, event: Event) -> None:
        self._timeline.append(event)
        self.say(event.summary())

    async def supervise(
        self, work: Coroutine[Any, Any, None], check: Callable[[], None] = lambda: None
    ) -> None:
        """Show progress until `work` ends. An error from `work` or `check` fails the drill."""
        task = asyncio.create_task(work)
        try:
            while not task.done():
                await asyncio.wait([task], timeout=_POLL_S)
                self.load.check()
                check()
                self._show_progress()
            task.result()
        except MeshMQError as error:
            self._fail(error)
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    def confirm(self, check: Callable[[], None]) -> None:
        """Call `check` once. An error from it fails the drill."""
        try:
            check()
        except MeshMQError as error:
            self._fail(error)

    async def drain(self) -> None:
        """Stop publishing, and wait for the queues to empty. Fails if they stop making progress."""
        self.load.stop_publishing()
        self.say("draining the queues")
        least, moved_at = None, self.clock()
        while self.load.unanswered or not await self._has_drained():
            left = self.load.unanswered + self.load.ledger.counts().lost
            if least is None or left < least:
                least, moved_at = left, self.clock()
            if self.clock() - moved_at > _STUCK_S_MAX:
                raise failure(
                    f"The queues did not drain: nothing moved for {_STUCK_S_MAX:g} s. "
                    "What is counted as lost may still be stored."
                )
            await asyncio.sleep(_POLL_S)

    def report(self, seed: int | None) -> Report:
        ledger = self.load.ledger
        counts, problems = ledger.counts(), self._problems + ledger.findings()
        if not counts.accepted:
            problems.append("No message was accepted, so nothing was shown.")
        return Report(seed, self.elapsed, counts, list(self._timeline), problems)

    async def _has_drained(self) -> bool:
        """Whether every queue is empty.

        Having seen every message is not enough, because a duplicate may still follow the last one.
        """
        is_complete = not self.load.ledger.counts().lost
        names = {site.name for site, _ in self._clients_by_site}
        try:
            # Check the outboxes before the queues, because messages move from the one to the other.
            # An outbox may carry other traffic and never be empty, so outboxes are checked only
            # while a message is missing.
            for site, _ in [] if is_complete else self._clients_by_site:
                mesh = await site.get("/api/v1/mesh")
                owed = (each["outbox_depth"] for each in mesh["sites"] if each["name"] in names)
                if mesh["stale"] or any(owed):
                    return False
            for site, site_clients in self._clients_by_site:
                if (await site.get(path_of("queues", site_clients.queue)))["depth"]:
                    return False
        except ConnectionFailed:
            # The site may be healthy even though the only node whose HTTP port is known is down for
            # good.
            return is_complete and self.load.is_consuming
        except (OutcomeUnknown, Refused):
            return False
        return True

    def _fail(self, error: MeshMQError) -> None:
        if (problem := str(error.problem)) not in self._problems:
            self._problems.append(problem)
            self.say(problem)

    def _show_progress(self) -> None:
        if self.clock() - self._progress_at >= _PROGRESS_S:
            self._progress_at = self.clock()
            counts = self.load.ledger.counts()
            self.say(
                f"{counts.accepted:,} accepted, {counts.lost:,} not yet delivered, "
                f"{counts.duplicated:,} duplicated, {counts.reordered:,} reordered"
            )
