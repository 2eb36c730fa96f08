"""A drill on a mesh that is already running. The user causes the faults."""

import asyncio
from collections.abc import Callable, Sequence

from meshmq_node.tools.drill.load import Load
from meshmq_node.tools.drill.report import Event, Report
from meshmq_node.tools.drill.runner import DrillRunner
from meshmq_node.tools.drill.sites import Site, temporary_queues

_POLL_S = 0.1
_NOTABLE_S = 0.25  # A shorter pause, with no takeover, is the ordinary noise of a busy machine.
_QUIET_S = 1.0  # Pauses closer together than this are taken for one fault.


async def run(
    sites: Sequence[Site],
    seconds: float,
    note: Callable[[str], None],
    show: Callable[[Report], None],
) -> Report:
    """Run the drill. If cancelled, stop early and still show a report, unless cancelled again."""
    async with temporary_queues(sites, note) as clients_by_site, Load(clients_by_site) as load:
        runner = DrillRunner(load, list(zip(sites, clients_by_site, strict=True)), note)
        queues = ", ".join(site_clients.queue for site_clients in clients_by_site)
        note(f"The load is running, into {queues}, for {seconds:g} s. Cause faults now.")
        try:
            await runner.supervise(_watch(runner, seconds))
        except asyncio.CancelledError:
            note("Checking what was sent so far. Press Ctrl-C again to skip that.")
            await _finish(runner, show)
            raise
        return await _finish(runner, show)


async def _finish(runner: DrillRunner, show: Callable[[Report], None]) -> Report:
    await runner.supervise(runner.drain())
    _record(runner)
    report = runner.report(seed=None)
    show(report)
    return report


async def _watch(runner: DrillRunner, seconds: float) -> None:
    pause_timer, noticed_at = runner.load.pause_timer, None
    while runner.elapsed < seconds:
        await asyncio.sleep(_POLL_S)
        if noticed_at is None and _is_notable(runner):
            noticed_at = runner.clock()
        if noticed_at is not None and pause_timer.all_moved_since(noticed_at + _QUIET_S):
            _record(runner)
            noticed_at = None
        elif not _is_notable(runner):
            # Discard short pauses, or they would count towards the next fault and set its start
            # time.
            pause_timer.take_pauses()


def _is_notable(runner: DrillRunner) -> bool:
    pauses = runner.load.pause_timer.pauses
    return pauses.longest >= _NOTABLE_S or bool(pauses.takeover)


def _record(runner: DrillRunner) -> None:
    if _is_notable(runner):
        pauses = runner.load.pause_timer.take_pauses()
        sites = list(pauses.takeover) or [
            site
            for table in (pauses.publish, pauses.delivery)
            for site, length in table.items()
            if length >= _NOTABLE_S
        ]
        kind = "takeover" if pauses.takeover else "pause"
        description = f"a {kind} at {', '.join(dict.fromkeys(sites))}"
        runner.record(Event(pauses.began_at - runner.started_at, kind, description, pauses))
