"""`meshmq drill`, with real processes. Some tests run it against a mutant broker."""

import asyncio
import contextlib
import json
import os
import signal
import sys
from collections.abc import AsyncIterator
from itertools import islice
from pathlib import Path
from typing import Any

import pytest

from meshmq_node.tools.drill import schedule
from meshmq_node.tools.local import LocalMesh, LocalNode, wait_for

Process = asyncio.subprocess.Process

# Every replica drops the same messages, so only an outside check can notice.
LOSING = """
def enqueue(state, queue, run, *rest, **options):
    if run.position % 11:
        sound(state, queue, run, *rest, **options)
"""
DYING = """
def enqueue(*arguments, **options):
    if "far1" in sys.orig_argv and not os.path.exists(__file__ + ".died"):
        open(__file__ + ".died", "w").close()
        os._exit(0)
    sound(*arguments, **options)
"""
# The worker publishes and then acknowledges, which is safe from loss, but not from duplicates.
NO_TRANSACTIONS = """
import asyncio, contextlib, types
import meshmq

@contextlib.asynccontextmanager
async def transaction(client):
    messages, receipts = [], []
    publish = lambda *arguments: receipts.append(client.publish_nowait(*arguments))
    yield types.SimpleNamespace(ack=messages.append, publish=publish, rollback=client.flush)
    await asyncio.gather(*receipts)
    for message in messages:
        await message.ack()

meshmq.Client.transaction = transaction
"""
# Each fault takes several seconds, and the drill without a mutant goes through every kind.
ONE_FAULT = """
if "drill" in sys.orig_argv:
    from meshmq_node.tools.drill import schedule
    schedule.OPENING_FAULTS = 1
"""


def mutant(folder: Path, enqueue: str) -> dict[str, str]:
    """Return an environment in which every node runs with another `message_lifecycle.enqueue`."""
    (folder / "mutant").mkdir()
    (folder / "mutant/sitecustomize.py").write_text(
        f"import os, sys\n{enqueue}\n"
        "if 'serve' in sys.orig_argv:\n"
        "    from meshmq_node.statemachine.apply import message_lifecycle\n"
        "    sound, message_lifecycle.enqueue = message_lifecycle.enqueue, enqueue\n"
    )
    return {"PYTHONPATH": str(folder / "mutant")}


@contextlib.asynccontextmanager
async def drilling(folder: Path, *arguments: str, **environment: str) -> AsyncIterator[Process]:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "meshmq_node.cli", "drill", *arguments),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(folder)} | environment,
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


async def drill(folder: Path, *arguments: str, **environment: str) -> tuple[int | None, str, str]:
    async with drilling(folder, *arguments, **environment) as process:
        output, notes = await process.communicate()
    return process.returncode, output.decode(), notes.decode()


async def note_with(process: Process, words: str) -> None:
    assert process.stderr is not None
    notes = ""
    while words not in notes:
        line = await process.stderr.readline()
        assert line, notes
        notes += line.decode()


async def drill_queues(node: LocalNode) -> list[dict[str, Any]]:
    _, answer = await node.request("GET", "/api/v1/queues")
    return [queue for queue in answer["queues"] if queue["name"].startswith("drill-")]


@pytest.mark.slow
async def test_a_short_drill_covers_each_kind_of_fault_and_passes(tmp_path: Path) -> None:
    status, output, notes = await drill(tmp_path, "--seconds", "1", "--seed", "3", "--json")
    assert status == 0, notes
    report = json.loads(output)
    assert (report["passed"], report["seed"], report["problems"]) == (True, 3, [])
    assert report["accepted"] > 1000
    assert report["refused"] > 0
    assert [report[name] for name in ("lost", "duplicated", "reordered", "invented")] == [0] * 4
    events = {event["fault"]: event for event in report["timeline"]}
    faults = [fault.action for fault in islice(schedule.faults(3), 4)]
    assert list(events) == [*faults, "region-sync", "region-async"]
    in_sync, in_async = report["regions"]
    assert (in_sync["destroyed"], in_sync["missing"]) == (["main1", "main2", "main3"], 0)
    assert in_async["salvaged"] >= in_async["missing"] > 0
    assert events["freeze"]["takeover_ms"] > 0
    assert events["cut"]["publish_pause_ms"] > 0
    assert "accepted" in notes
    assert not list(tmp_path.iterdir())


@pytest.mark.pure
async def test_a_mutant_that_loses_messages_fails_the_drill_and_keeps_the_logs(
    tmp_path: Path,
) -> None:
    environment = mutant(tmp_path, LOSING + ONE_FAULT)
    status, output, _ = await drill(tmp_path, "--seconds=1", "--seed=6", "--json", **environment)
    report = json.loads(output)
    assert (status, report["passed"]) == (1, False)
    assert 0 < report["lost"] < report["accepted"]
    assert "never delivered the accepted number" in report["problems"][0]
    assert (Path(report["logs"]) / "main1.log").stat().st_size


@pytest.mark.pure
async def test_a_node_that_ends_by_itself_fails_the_drill(tmp_path: Path) -> None:
    status, output, _ = await drill(tmp_path, "--seconds", "1", **mutant(tmp_path, DYING))
    assert status == 1
    assert "Node far1 ended by itself" in output
    assert f"logs and data are in {tmp_path}" in output
    assert output.splitlines()[-1].startswith("FAILED")


@pytest.mark.slow
async def test_a_worker_with_transactions_moves_each_message_once_through_every_kind_of_kill(
    tmp_path: Path,
) -> None:
    status, output, notes = await drill(tmp_path, "--transactions", "--messages=19999", "--json")
    assert status == 0, output + notes
    report = json.loads(output)
    assert (report["passed"], report["arrived"], report["problems"]) == (True, 19_999, [])
    assert (len(report["kills"]), sum(each["count"] for each in report["kills"])) == (8, 10)
    assert report["transactions"]["committed"] >= 40
    assert "of 19,999: kill -9 the whole site" in notes
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
async def test_the_same_worker_without_transactions_fails_the_drill(tmp_path: Path) -> None:
    (tmp_path / "sitecustomize.py").write_text(NO_TRANSACTIONS)
    arguments = "--transactions", "--messages=20000", "--json"
    status, output, _ = await drill(tmp_path, *arguments, PYTHONPATH=str(tmp_path))
    report = json.loads(output)
    assert (status, report["passed"], report["lost"]) == (1, False, 0)
    assert report["duplicated"] > 0
    assert (Path(report["logs"]) / "worker.log").exists()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="The processes are found in /proc.")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
async def test_an_interrupted_transaction_drill_leaves_no_process(
    tmp_path: Path, number: int
) -> None:
    async with drilling(tmp_path, "--transactions", "--seed=1") as process:
        await note_with(process, "kill -9 a follower")
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        process.send_signal(number)
        await process.communicate()

    async def have_ended() -> bool:
        return not any(Path(f"/proc/{child}/cwd").exists() for child in children)

    assert len(children) >= 3
    await wait_for(have_ended, "the worker and the nodes to end")
    if number == signal.SIGINT:
        assert (process.returncode, list(tmp_path.iterdir())) == (128 + number, [])


async def test_on_an_existing_mesh_it_sees_a_takeover_and_cleans_up_on_ctrl_c(
    mesh: LocalMesh, tmp_path: Path
) -> None:
    environment = {"MESHMQ_ADMIN_PASSWORD": "p@ss/word"}
    site = mesh.add_site("eu", nodes=3, environment=environment)
    await mesh.start()
    http = ",".join(node.http_url.removeprefix("http://") for node in site.nodes)
    arguments = "--url", site.url, "--http-url", f"http://{http}", "--seconds", "600", "--json"
    async with drilling(tmp_path, *arguments) as process:
        await note_with(process, "accepted")
        (queue,) = await drill_queues(site.nodes[0])
        (active,) = (consumer["node"] for consumer in queue["consumers"] if consumer["active"])
        await next(node for node in site.nodes if node.name == active).kill()
        await note_with(process, "took over")
        process.send_signal(signal.SIGINT)
        output, _ = await process.communicate()
    report = json.loads(output)
    assert (process.returncode, report["passed"]) == (128 + signal.SIGINT, True)
    assert "takeover" in [event["fault"] for event in report["timeline"]]
    assert await drill_queues(site.answering[0]) == []


async def test_the_drill_finds_linked_sites_from_their_http_urls(
    mesh: LocalMesh, tmp_path: Path
) -> None:
    eu = mesh.add_site("eu", nodes=1)
    mesh.add_site("us", nodes=1, link_to=eu)
    await mesh.start()
    urls = [f"--url={node.http_url}" for node in mesh.nodes]
    status, output, notes = await drill(tmp_path, *urls, "--seconds", "1", "--json")
    assert status == 0, notes
    assert json.loads(output)["accepted"] > 0
    assert [await drill_queues(node) for node in mesh.nodes] == [[], []]


@pytest.mark.pure
async def test_on_an_existing_mesh_it_catches_a_mutant_that_loses_messages(
    mesh: LocalMesh, tmp_path: Path
) -> None:
    (node,) = mesh.add_site("eu", nodes=1, environment=mutant(tmp_path, LOSING)).nodes
    await mesh.start()
    arguments = "--url", node.url, "--http-port", str(node.http_port), "--seconds", "600", "--json"
    async with drilling(tmp_path, *arguments) as process:

        async def has_dropped_some() -> bool:
            return bool((await node.probe("/api/v1/site"))["applied_index"] > 500)

        await wait_for(has_dropped_some, "the load to fill the log")
        process.send_signal(signal.SIGINT)
        output, _ = await process.communicate()
    report = json.loads(output)
    assert report["lost"] > 0
    assert not report["passed"]


async def test_a_drill_that_is_refused_everything_fails(mesh: LocalMesh, tmp_path: Path) -> None:
    (node,) = mesh.add_site("eu", nodes=1).nodes
    await mesh.start()
    await node.request("PUT", "/api/v1/tenants/tiny", json={"max_bytes": 1})
    status, output, _ = await drill(tmp_path, f"--url={node.http_url}/tiny", "--seconds=0.5")
    assert status == 1
    assert "No message was accepted" in output


async def test_a_site_that_is_down_is_one_line(mesh: LocalMesh, tmp_path: Path) -> None:
    (node,) = mesh.add_site("eu", nodes=1).nodes
    status, _, notes = await drill(tmp_path, "--url", node.url, f"--http-port={node.http_port}")
    assert (status, len(notes.splitlines())) == (1, 1)
    assert "--http-port" in notes


@pytest.mark.parametrize(
    "arguments",
    [
        *("--seconds 0", "--seed x", "--http-port 1", "--url 127.0.0.1:1 --seed 1"),
        *("--messages 5", "--transactions --seconds 5", "--transactions --url 127.0.0.1:1"),
    ],
)
async def test_bad_usage_is_one_line(tmp_path: Path, arguments: str) -> None:
    status, _, notes = await drill(tmp_path, *arguments.split())
    assert (status, len(notes.splitlines())) == (2, 1)
