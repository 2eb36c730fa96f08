"""Runs the demo's scenarios in order, and prints their results."""

import asyncio
import contextlib
import shlex
import shutil
import sys
import sysconfig
from dataclasses import asdict, astuple, fields
from pathlib import Path

from meshmq.errors import MeshMQError, Problem
from meshmq_node.tools import output
from meshmq_node.tools.api_client import Document
from meshmq_node.tools.demo import cut_link, failover, sales_orders, sample_shop
from meshmq_node.tools.demo.load import DeliveryCounts
from meshmq_node.tools.drill import region_loss
from meshmq_node.tools.drill.report import Report
from meshmq_node.tools.local import LocalMesh, LocalSite, wait_for
from meshmq_node.tools.trace_table import place_rows


class DemoRunner:
    def __init__(self, mesh: LocalMesh, *, keep_serving: bool, as_json: bool) -> None:
        self._mesh = mesh
        self._keep_serving = keep_serving
        self._as_json = as_json

    async def run(self) -> None:
        """Raises MeshMQError if a count is wrong."""
        async with self._mesh as mesh, contextlib.AsyncExitStack() as stack:
            eu = mesh.add_site("eu", nodes=3, default_ports=self._keep_serving)
            us = mesh.add_site("us", nodes=1, link_to=eu)
            ap = mesh.add_site("ap", nodes=1, link_to=[eu, us])
            self._say(
                f"Starting three regions on {mesh.host}: eu, of three nodes, us and ap.",
                "Each is linked to the other two.",
            )
            await mesh.start()
            counts = await self._show_filtering(eu, us, ap)
            cut = await self._show_cut_link(eu, us, ap)
            trace = await self._show_trace(us, cut.detoured_id)
            result = await self._show_failover(eu, us, ap)
            site_counts = (*cut.sites.values(), *result.sites.values())
            is_right = all(count.is_right for count in counts) and all(
                each.is_right for each in site_counts
            )
            regions = None
            if is_right:  # Otherwise, destroying a region would destroy the evidence.
                regions = await self._show_region_loss(ap, us)
                is_right = regions.passed
            report: dict[str, object] = {
                "ok": is_right,
                "sales_orders": [asdict(count) for count in counts],
                "cut_link": asdict(cut),
                "trace": trace,
                "failover": asdict(result),
                "region_loss": regions.document() if regions else None,
            }
            if is_right:
                self._say("Every count is right, and nothing was lost.")
            if is_right and self._keep_serving:
                await mesh.start()
                await stack.enter_async_context(sample_shop.running(eu, us, ap))
                self._say(
                    "", f"{result.killed} is back, and {ap.nodes[1].name} is a standby again."
                )
                report |= self._show_how_to_explore(_commands(eu, ap, trace["id"]))
            if self._as_json:
                output.say_json(report)
            if not is_right:
                message = "Messages were lost, duplicated or reordered: see the counts."
                message = regions.problems[0] if regions else message
                raise MeshMQError(Problem("demo-failed", message))
            if self._keep_serving:
                with contextlib.suppress(asyncio.CancelledError):  # Ctrl-C is the normal end.
                    await asyncio.Event().wait()

    async def _show_filtering(self, *sites: LocalSite) -> list[sales_orders.Count]:
        self._say("", f"1. Six sales orders are published at eu, under {sales_orders.PREFIX}.", "")
        counts = await sales_orders.run(*sites)
        rows = [
            (
                count.subscription.removeprefix(sales_orders.PREFIX),
                count.expected,
                *count.received.values(),
            )
            for count in counts
        ]
        self._table(("subscription", "expected", *counts[0].received), *rows)
        return counts

    async def _show_cut_link(
        self, eu: LocalSite, us: LocalSite, ap: LocalSite
    ) -> cut_link.CutLinkResult:
        self._say("", "2. Under load, the link between eu and ap is cut, and then healed.", "")
        result = await cut_link.run(eu, us, ap)
        rows = [
            (stage.link, " > ".join(stage.route), f"{stage.pause_seconds:.2f} s")
            for stage in result.stages
        ]
        self._table(("link", "route", "longest pause at ap"), *rows)
        self._show_counts(result.accepted, result.sites)
        return result

    async def _show_trace(self, site: LocalSite, message_id: str | None) -> Document:
        self._say("", f"3. Site {site.name} is asked what became of message {message_id}.", "")
        path = f"/api/v1/messages/{message_id}"
        trace: Document = await wait_for(lambda: site.nodes[0].probe(path), "a message's trace")
        self._table(*place_rows(trace))
        return trace

    async def _show_failover(self, *sites: LocalSite) -> failover.FailoverResult:
        self._say("", "4. Under load, the active consumer's node is killed with SIGKILL.", "")
        result = await failover.run(*sites)
        takeover = f"{result.takeover_seconds:.2f} s"
        self._say(
            f"   Killed {result.killed}, which also led the site and served the publisher.",
            f"   The consumer on {result.successor} took over in {takeover}.",
        )
        self._show_counts(result.accepted, result.sites)
        self._say("", "   Redelivered: unacknowledged at the kill, so given again and marked.")
        return result

    async def _show_region_loss(self, home: LocalSite, far: LocalSite) -> Report:
        self._say(
            "",
            f"5. Under load, site {home.name} loses its region and fails over to a standby, twice.",
            f"   Each message is published at {home.name} or {far.name}, for a queue at both.",
            "",
        )
        (standby,) = home.add_standby()
        report = await region_loss.run(home, standby, far, lambda line: self._say(f"  {line}"))
        heading, *rows = report.regions_table()
        self._say("")
        self._table(tuple(each.lower() for each in heading), *map(tuple, rows))
        self._say("", "   Missing: accepted, but only on the old region's disk until salvaged.", "")
        return report

    def _show_counts(self, accepted: int, site_counts: dict[str, DeliveryCounts]) -> None:
        rows = [
            (site, *(f"{count:,}" for count in (accepted, *astuple(counts))))
            for site, counts in site_counts.items()
        ]
        self._say("")
        self._table(
            ("queue at", "accepted", *(each.name for each in fields(DeliveryCounts))), *rows
        )

    def _show_how_to_explore(self, commands: list[str]) -> dict[str, object]:
        nodes = [
            {"name": node.name, "pid": node.pid, "url": node.url, "http_url": node.http_url}
            for node in self._mesh.nodes
        ]
        self._say(f"Data and logs are in {self._mesh.folder}.", "")
        self._table(
            ("node", "process", "clients", "HTTP"), *(tuple(node.values()) for node in nodes)
        )
        self._say("", "Try these in another terminal:", "", *(f"   {each}" for each in commands))
        console = f"{self._mesh.nodes[0].http_url}/"
        self._say("", f"Open the console at {console} to watch a small shop's orders flow.")
        self._say("", "Ctrl-C stops the nodes and deletes their data.")
        folder = str(self._mesh.folder)
        return {"folder": folder, "nodes": nodes, "commands": commands, "console": console}

    def _say(self, *lines: str) -> None:
        for line in () if self._as_json else lines:
            output.say(line)

    def _table(self, *rows: tuple[object, ...]) -> None:
        if not self._as_json:
            output.say_table([(" ", *row) for row in rows])


def _commands(home: LocalSite, far: LocalSite, message_id: str) -> list[str]:
    program, here, there = _program(), home.nodes[0], far.nodes[0]
    topic, queue = sales_orders.TOPICS[0], sales_orders.ALL_ORDERS_QUEUE
    commands = [
        [*program, "status", "--url", here.http_url],
        [*program, "publish", topic, "hello", "--url", here.url],
        [*program, "queue", "list", "--url", there.http_url],
        [*program, "consume", queue, "--count", "1", "--url", there.url],
        [*program, "mesh", "--url", there.http_url],
        [*program, "standby", "status", "--url", there.http_url],
        [*program, "trace", message_id, "--url", there.http_url],
        [*program, "trace", "--topic", topic, "--url", here.http_url],
    ]
    if shutil.which("curl"):
        commands.append(["curl", "--noproxy", "*", "-d", "hello", f"{here.http_url}/TOPIC/{topic}"])
    return list(map(shlex.join, commands))


def _program() -> list[str]:
    """Return the command that runs `meshmq`, by its full path: another shell's PATH may lack it."""
    script = Path(sysconfig.get_path("scripts"), "meshmq")
    return [str(script)] if script.exists() else [sys.executable, "-m", "meshmq"]
