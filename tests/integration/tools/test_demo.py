"""`meshmq demo`, and the launcher beneath it."""

import json
import os
import signal
import socket
import sys
from pathlib import Path

import aiohttp
import pytest

from meshmq.addresses import parse_url
from meshmq_node.tools.demo.load import DeliveryCounts, DeliveryTracker
from meshmq_node.tools.local import LaunchError, Ports
from tests.support.command_line import ended, line_with, own_host, run, started
from tests.support.waiting import eventually

LAUNCHER = """
import asyncio, sys
from meshmq_node.tools.local import LocalMesh
async def main():
    async with LocalMesh(sys.argv[1]) as mesh:
        (node,) = mesh.add_site("eu", nodes=1).nodes
        await mesh.start()
        node.freeze()
        print(node.url, flush=True)
        await asyncio.Event().wait()
asyncio.run(main())
"""


def is_listening(url):
    with socket.socket() as probe:
        return probe.connect_ex(parse_url(url).addresses[0]) == 0


@pytest.mark.slow
async def test_the_demo_measures_then_serves_commands_that_work_then_cleans_up(tmp_path):
    host, temporary = own_host(), {"TMPDIR": str(tmp_path)}
    async with started("demo", "--json", "--host", host, environment=temporary) as demo:
        report = json.loads(await line_with(demo.stdout, '"ok"'))
        assert report["ok"]
        assert [list(count["received"].values()) for count in report["sales_orders"]] == [
            [count] * 6 for count in (1, 4, 6)
        ]
        failover = report["failover"]
        assert failover["accepted"] > 10_000 and failover["takeover_seconds"] > 0
        for counts in failover["sites"].values():
            assert (counts["received"], counts["lost"]) == (failover["accepted"], 0)

        cut = report["cut_link"]
        routes = [stage["route"] for stage in cut["stages"]]
        assert routes == [["eu", "ap"], ["eu", "us", "ap"], ["eu", "ap"]]
        assert [counts["received"] for counts in cut["sites"].values()] == [cut["accepted"]] * 3
        assert {place["site"] for place in report["trace"]["places"]} == {"eu", "us", "ap"}

        in_sync, in_async = report["region_loss"]["regions"]
        assert (in_sync["promoted"], in_sync["missing"], in_sync["lost"]) == ("ap-s1", 0, 0)
        assert in_async["salvaged"] >= in_async["missing"] > in_async["lost"] == 0

        assert report["nodes"][0]["url"] == f"meshmq://{host}:5550"
        assert [is_listening(node["url"]) for node in report["nodes"]] == [True] * 6
        outputs = [
            (await run("-c", command, program=["sh"], cwd=tmp_path)).text
            for command in report["commands"]
        ]
        assert outputs[3].endswith("\thello\n")
        assert "The standby is following" in outputs[5]
        async with aiohttp.ClientSession(report["console"]) as console:

            async def is_trading():
                billing = await (await console.get("/api/v1/queues/billing")).json()
                return billing["counters"]["acknowledged"] > 0

            assert "<title>MeshMQ" in await (await console.get("/")).text()
            await eventually(is_trading)

        demo.send_signal(signal.SIGINT)
        assert await ended(demo) == (0, b"", "")
    assert not any(is_listening(node["url"]) for node in report["nodes"])
    assert not Path(report["folder"]).exists()


async def test_a_demo_that_is_ended_halfway_leaves_nothing(tmp_path):
    async with started("demo", "--exit", environment={"TMPDIR": str(tmp_path)}) as demo:
        await line_with(demo.stdout, "2. Under load")
        pids = [int(lock.read_text()) for lock in tmp_path.glob("*/*/lock")]
        demo.terminate()
        result = await ended(demo)
    assert (result.status, result.stderr, len(pids)) == (128 + signal.SIGTERM, "", 5)
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
    assert list(tmp_path.iterdir()) == []


async def test_the_demo_fails_when_a_message_is_lost(tmp_path):
    code = (
        "from meshmq_node.cli import main; from meshmq_node.tools.demo import load; "
        "add = load.DeliveryTracker.add; "
        "load.DeliveryTracker.add = lambda self, n, **flags: n == 7 or add(self, n, **flags); "
        "load._ARRIVAL_S_MAX = 0.1; main()"
    )
    words, temporary = ("-c", code, "demo", "--exit", "--json"), {"TMPDIR": str(tmp_path)}
    result = await run(*words, program=[sys.executable], environment=temporary)
    assert json.loads(result.stdout)["failover"]["sites"]["eu"]["lost"] >= 1
    assert json.loads(result.stdout)["cut_link"]["sites"]["ap"]["lost"] >= 1
    assert json.loads(result.error)["code"] == "demo-failed"
    assert len(list(tmp_path.glob("*/*.log"))) == 5


def test_the_delivery_tracker_tells_each_fault_from_a_redelivery():
    tracker = DeliveryTracker()
    for number, redelivered in [(0, False), (2, False), (1, False), (2, True), (0, False)]:
        tracker.add(number, redelivered=redelivered)
    assert tracker.compare_with({0, 1, 2, 3}) == DeliveryCounts(
        received=3, lost=1, duplicated=1, reordered=1, redelivered=1
    )


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a child with its parent")
async def test_even_a_frozen_node_dies_with_a_killed_launcher(tmp_path):
    async with started("-c", LAUNCHER, tmp_path, program=[sys.executable]) as launcher:
        url = await line_with(launcher.stdout, "meshmq://")
        assert is_listening(url)
        launcher.kill()
        assert await eventually(lambda: not is_listening(url))


async def test_a_node_that_cannot_start_is_named_with_its_reason(mesh):
    mesh.add_site("eu", nodes=3).nodes[2].flags.append("--log-level=loud")
    with pytest.raises(LaunchError, match=r"eu3 ended with status 1: .*--log-level"):
        await mesh.start()


def test_a_claimed_port_is_not_given_out_again_until_it_is_released():
    first, second, host = Ports(), Ports(), own_host()
    port = first.claim(host)
    assert second.claim(host, preferred=port) != port
    first.close()
    assert second.claim(host, preferred=port) == port
    second.close()
