"""A drill that starts its own mesh on this machine, and injects the faults itself."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from meshmq_node.tools.drill import region_loss, schedule
from meshmq_node.tools.drill.load import Load
from meshmq_node.tools.drill.local_nodes import (
    active_node,
    expect_running,
    nodes_with_role,
    site_of,
)
from meshmq_node.tools.drill.report import Event, Report
from meshmq_node.tools.drill.runner import DrillRunner, failure
from meshmq_node.tools.drill.schedule import Action, Fault, Target
from meshmq_node.tools.drill.sites import create_queues
from meshmq_node.tools.local import LocalMesh, LocalNode, LocalSite, wait_for

_QUIET_S = 0.7  # The pause between faults, so that a late effect of one is not blamed on the next.
_OUTBOX_FILL_S = 0.3
_VERBS = {
    Action.KILL: "kill -9",
    Action.STOP: "SIGTERM",
    Action.FREEZE: "freeze",
    Action.CUT: "cut",
    Action.WIPE: "kill -9 and wipe",
}


async def run(folder: Path, seconds: float, seed: int, note: Callable[[str], None]) -> Report:
    """Raises MeshMQError if the load could not be started."""
    note(f"Starting site main (three nodes) and site far (one). The seed is {seed}.")
    async with LocalMesh(folder) as mesh:
        main = mesh.add_site("main", nodes=3)
        primary, standby = list(main.nodes), main.add_standby()
        far = mesh.add_site("far", nodes=1, link_to=main)
        await mesh.start(without=standby)
        sites = [await site_of(primary), await site_of(far.nodes)]
        clients_by_site = await create_queues(sites, "drill", with_refusals=True)
        async with Load(clients_by_site) as load:
            runner = DrillRunner(load, list(zip(sites, clients_by_site, strict=True)), note)
            consumer_node = partial(active_node, sites[0], clients_by_site[0].queue)
            faults = _FaultInjector(runner, main, primary, far, consumer_node)
            await runner.supervise(faults.inject_all(seed, seconds), faults.check_nodes)
            await runner.supervise(faults.restore_all())
            await runner.supervise(runner.drain())
            runner.confirm(faults.check_nodes)  # This comes last, so that the counts are complete.
            report = runner.report(seed)
        if not report.passed:  # Destroying the region would destroy the evidence.
            return report
        return report.followed_by(
            await region_loss.run(main, standby[0], far, note, runner.started_at)
        )


class _FaultInjector:
    """Injects the scheduled faults, and undoes them.

    Each fault starts only once the mesh is healthy again, so a wipe never destroys a copy that the
    site still needs.
    """

    def __init__(
        self,
        runner: DrillRunner,
        main: LocalSite,
        primary: list[LocalNode],
        far: LocalSite,
        consumer_node: Callable[[], Awaitable[str | None]],
    ) -> None:
        self._course = runner
        self._main = main
        self._primary = primary
        self._far = far
        self._consumer_node = consumer_node
        self._nodes = [*primary, *far.nodes]
        self._down: list[LocalNode] = []  # The nodes that the drill itself has stopped.
        self._wiped_id: str | None = None

    def check_nodes(self) -> None:
        expect_running(node for node in self._nodes if node not in self._down)

    async def inject_all(self, seed: int, seconds: float) -> None:
        runner = self._course
        await self._wait_until_healthy()
        runner.load.pause_timer.take_pauses()
        for count, fault in enumerate(schedule.faults(seed)):
            if count >= schedule.OPENING_FAULTS and runner.elapsed >= seconds:
                return
            victims = await self._victims(fault)
            at_s, description = runner.elapsed, _describe(fault, victims)
            runner.say(f"{description} ...")
            try:
                await self._inject(fault, victims)
                await asyncio.sleep(fault.hold_s)
                await self._undo()
                await self._wait_until_healthy()
            except BaseException:
                description += ", cut short"
                raise
            finally:
                runner.record(
                    Event(at_s, fault.action, description, runner.load.pause_timer.take_pauses())
                )

    async def restore_all(self) -> None:
        """Undo every fault, even if the drill has failed, so that no delay is counted as a loss."""
        self._course.confirm(self.check_nodes)
        self._down = [node for node in self._nodes if node in self._down or not node.is_running]
        await self._undo()

    async def _undo(self) -> None:
        self._main.heal_link()
        for node in self._nodes:
            node.thaw()
        while self._down:
            await self._down[-1].kill()  # If the drill was cut short, it may still be stopping.
            await self._down[-1].start(wait=False)
            self._down.pop()

    async def _victims(self, fault: Fault) -> list[LocalNode]:
        if fault.target is Target.FAR_SITE:
            return self._far.nodes
        return await nodes_with_role(
            self._main, self._primary, fault.target, fault.choice, self._consumer_node
        )

    async def _inject(self, fault: Fault, victims: list[LocalNode]) -> None:
        if fault.action is Action.WIPE:
            members = await wait_for(partial(self._voters, victims[0]), "three voters")
            self._wiped_id = members[victims[0].name]
        if fault.link_is_cut or fault.action is Action.CUT:
            self._main.cut_link()
            await asyncio.sleep(_OUTBOX_FILL_S)
        self.check_nodes()
        self._course.load.provoke_refusals()
        if fault.action is Action.FREEZE:
            for node in victims:
                node.freeze()
            return
        self._down += victims
        if fault.action is Action.STOP:
            for node in victims:
                if status := await node.stop():
                    raise failure(f"Node {node.name} ended with status {status} on SIGTERM.")
            return
        await asyncio.gather(*(node.kill() for node in victims))
        if fault.action is Action.WIPE:
            await asyncio.to_thread(victims[0].wipe)

    async def _wait_until_healthy(self) -> None:
        for node in self._nodes:
            await node.ready()
        for node in self._primary:
            await wait_for(partial(self._voters, node), f"node {node.name} to list three voters")
        await self._main.linked()
        await self._far.linked()
        await asyncio.sleep(_QUIET_S)
        whole_at = self._course.clock()

        async def is_flowing() -> bool:
            return self._course.load.pause_timer.all_moved_since(whole_at)

        await wait_for(is_flowing, "every publisher and every queue to move again")

    async def _voters(self, node: LocalNode) -> dict[str, str] | None:
        """Return the ids by name once all three nodes vote, and a wiped node has its new id."""
        site = await node.probe("/api/v1/site")
        if site is None or site["stale"]:
            return None
        ids = {member["name"]: member["id"] for member in site["nodes"] if member["voter"]}
        is_whole = len(ids) == len(site["nodes"]) == len(self._primary)
        return ids if is_whole and self._wiped_id not in ids.values() else None


def _describe(fault: Fault, victims: list[LocalNode]) -> str:
    names = f" ({', '.join(node.name for node in victims)})" if victims else ""
    link = ", link cut" if fault.link_is_cut else ""
    return f"{_VERBS[fault.action]} {fault.target}{names} for {fault.hold_s:.1f} s{link}"
