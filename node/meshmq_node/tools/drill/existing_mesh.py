"""A drill on a mesh that is already running. The user causes the faults."""

import asyncio
from collections.abc import Callable, Sequence

from meshmq_node.tools.drill.load import Load
from meshmq_node.tools.drill.report import Event, Report
from meshmq_node.tools.drill.runner import Course
from meshmq_node.tools.drill.sites import Site, own_queues

_POLL_S = 0.1
_NOTABLE_S = 0.25  # A shorter pause, with no takeover, is the ordinary noise of a busy machine.
_CALM_S = 1.0  # Pauses closer together than this are taken for one fault.


async def run(
    sites: Sequence[Site],
    seconds: float,
    note: Callable[[str], None],
    show: Callable[[Report], None],
) -> Report:
    """Run the drill. If cancelled, stop early and still show a report, unless cancelled again."""
    async with own_queues(sites, note) as stations, Load(stations) as load:
        course = Course(load, list(zip(sites, stations, strict=True)), note)
        queues = ", ".join(station.queue for station in stations)
        note(f"The load is running, into {queues}, for {seconds:g} s. Cause faults now.")
        try:
            await course.follow(_watch(course, seconds))
        except asyncio.CancelledError:
            note("Checking what was sent so far. Press Ctrl-C again to skip that.")
            await _finish(course, show)
            raise
        return await _finish(course, show)


async def _finish(course: Course, show: Callable[[Report], None]) -> Report:
    await course.follow(course.drain())
    _record(course)
    report = course.report(seed=None)
    show(report)
    return report


async def _watch(course: Course, seconds: float) -> None:
    stopwatch, noticed_at = course.load.stopwatch, None
    while course.elapsed < seconds:
        await asyncio.sleep(_POLL_S)
        if noticed_at is None and _is_notable(course):
            noticed_at = course.clock()
        if noticed_at is not None and stopwatch.all_moved_since(noticed_at + _CALM_S):
            _record(course)
            noticed_at = None
        elif not _is_notable(course):
            # Discard short pauses, or they would count towards the next fault and set its start
            # time.
            stopwatch.lap()


def _is_notable(course: Course) -> bool:
    pauses = course.load.stopwatch.pauses
    return pauses.longest >= _NOTABLE_S or bool(pauses.takeover)


def _record(course: Course) -> None:
    if _is_notable(course):
        pauses = course.load.stopwatch.lap()
        sites = list(pauses.takeover) or [
            site
            for table in (pauses.publish, pauses.delivery)
            for site, length in table.items()
            if length >= _NOTABLE_S
        ]
        kind = "takeover" if pauses.takeover else "pause"
        description = f"a {kind} at {', '.join(dict.fromkeys(sites))}"
        course.record(Event(pauses.began_at - course.started_at, kind, description, pauses))
