"""Destroys a local site's primary region under load and promotes its standby, once in each mode.

The site first fails over in `sync`. One of the lost machines is then replaced and becomes the
standby, and the site fails back to it in `async`.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

from meshmq.errors import MeshMQError
from meshmq_node.tools.drill.load import Load
from meshmq_node.tools.drill.local_nodes import expect_running, run_command, site_of
from meshmq_node.tools.drill.report import Event, RegionLoss, Report
from meshmq_node.tools.drill.runner import DrillRunner, failure
from meshmq_node.tools.drill.sites import Site, create_queues
from meshmq_node.tools.local import LocalNode, LocalSite, wait_for

_PATH = "/api/v1/standby"
_RATE = 2000  # Half the usual rate, since nodes must start beside this load.
_RECEIPTS_PER_STEP = 300


async def run(
    home: LocalSite,
    standby: LocalNode,
    far: LocalSite,
    note: Callable[[str], None],
    started_at: float | None = None,
) -> Report:
    """Raises MeshMQError if a load could not be started.

    `standby` belongs to `home`, and has not been started. If all goes well, only the first node of
    `home` is left running, and `standby` is salvaged and can be started again.
    """
    started_at = started_at or asyncio.get_running_loop().time()
    primary = [node for node in home.nodes if node is not standby]
    report = await _Scenario("sync", home, primary, standby, far).run(note, started_at)
    if not report.passed:
        return report
    primary[0].stand_by_for([standby])
    back = await _Scenario("async", home, [standby], primary[0], far).run(note, started_at)
    return report.followed_by(back)


class _Scenario:
    """One loss of a region. It has its own queues and load, so that its counts are its own."""

    _site: Site
    _load: Load
    _runner: DrillRunner

    def __init__(
        self,
        mode: Literal["sync", "async"],
        home: LocalSite,
        primary: Sequence[LocalNode],
        standby: LocalNode,
        far: LocalSite,
    ) -> None:
        self._mode = mode
        self._home = home
        self._primary = primary
        self._standby = standby
        self._far = far
        self._up = {*primary, *far.nodes}  # The nodes that should be running.
        self._names = ", ".join(node.name for node in primary)
        self._missing = self._salvaged = 0

    async def run(self, note: Callable[[str], None], started_at: float) -> Report:
        is_sync = self._mode == "sync"
        self._site = await site_of([*self._primary, self._standby])
        sites = [self._site, await site_of(self._far.nodes)]
        clients = await create_queues(sites, f"region-{self._mode}", with_refusals=False)
        # What the old region has delivered is not missing, so in async the consumers come late.
        async with Load(clients, _RATE, with_consumers=is_sync) as self._load:
            pairs = list(zip(sites, clients, strict=True))
            self._runner = runner = DrillRunner(self._load, pairs, note, started_at)
            steps = self._lose_in_sync() if is_sync else self._lose_in_async()
            await runner.supervise(steps, lambda: expect_running(self._up))
            report = runner.report(seed=None)
        loss = RegionLoss(
            self._mode,
            [node.name for node in self._primary],
            self._standby.name,
            self._missing,
            self._salvaged,
            report.counts,
        )
        return replace(report, regions=[loss])

    async def _lose_in_sync(self) -> None:
        await self._join()
        await self._lose_region()
        await self._count_missing()

    async def _lose_in_async(self) -> None:
        self._runner.say("a new load starts, whose consumers wait until after the promotion")
        await self._join()
        self._runner.say(f"kill -9 {self._standby.name}, so that it falls behind")
        await self._kill([self._standby])
        await self._wait_for_receipts()
        self._runner.say(f"cut the link to {self._far.name}, so that the outbox fills too")
        self._home.cut_link()
        await self._wait_for_receipts()
        await self._lose_region()
        await self._load.start_consumers()
        await self._count_missing()
        if not self._missing:
            raise failure("The standby lacked nothing in async, so salvage was not shown.")
        (old,) = self._primary
        self._runner.say(f"{self._missing:,} are missing: meshmq standby salvage --data {old.name}")
        salvage = await run_command(self._standby, "standby", "salvage", "--data", str(old.data))
        self._salvaged = salvage["salvaged"]
        await self._runner.drain()

    async def _join(self) -> None:
        standby = self._standby
        self._runner.say(f"{standby.name} joins as the standby of {self._names}, in {self._mode}")
        await standby.start()
        self._up.add(standby)

        async def is_following() -> bool:
            try:
                await self._site.request_with_retries("POST", f"{_PATH}/mode", {"mode": self._mode})
            except MeshMQError as error:
                if error.code != "membership-busy":  # The joining may not be committed yet.
                    raise
            view = await standby.probe(_PATH)
            return view is not None and (view["state"], view["mode"]) == ("following", self._mode)

        await wait_for(is_following, f"node {standby.name} to follow in {self._mode} mode")
        await self._wait_for_receipts()

    async def _lose_region(self) -> None:
        """In sync, the disks are destroyed too. In async, they are kept for salvage."""
        runner, pause_timer, is_sync = self._runner, self._load.pause_timer, self._mode == "sync"
        description = f"kill -9 {'and wipe ' * is_sync}the region ({self._names}) in {self._mode}"
        at_s = runner.elapsed
        runner.say(f"{description} ...")
        pause_timer.take_pauses()
        try:
            await self._kill(self._primary)
            if is_sync:
                for node in self._primary:
                    await asyncio.to_thread(node.wipe)
            else:
                await self._restart_standby()
            runner.say(f"meshmq standby promote --force --yes, at {self._standby.name}")
            await run_command(self._standby, "standby", "promote", "--force", "--yes")
            await self._wait_for_receipts()
        except BaseException:
            description += ", cut short"
            raise
        finally:
            runner.record(
                Event(at_s, f"region-{self._mode}", description, pause_timer.take_pauses())
            )

    async def _restart_standby(self) -> None:
        standby = self._standby
        await standby.start(wait=False)  # It has no leader, so it cannot become ready.
        self._up.add(standby)
        self._home.heal_link()
        await wait_for(lambda: standby.probe(_PATH), f"node {standby.name} to answer")

    async def _kill(self, nodes: Sequence[LocalNode]) -> None:
        expect_running(self._up)
        self._up.difference_update(nodes)
        await asyncio.gather(*(node.kill() for node in nodes))

    async def _count_missing(self) -> None:
        await self._runner.drain()
        self._missing = self._load.ledger.counts().lost

    async def _wait_for_receipts(self) -> None:
        """Wait until every client has moved, and a good many more messages are accepted."""
        ledger, pause_timer, now = self._load.ledger, self._load.pause_timer, self._runner.clock()
        wanted = ledger.counts().accepted + _RECEIPTS_PER_STEP
        has_moved = (
            pause_timer.all_moved_since if self._mode == "sync" else pause_timer.all_accepted_since
        )

        async def is_flowing() -> bool:
            return has_moved(now) and ledger.counts().accepted >= wanted

        await wait_for(is_flowing, "every client to go on")
