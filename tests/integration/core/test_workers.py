"""A worker's results reach the loop in order, and the loop steps the core when they need it."""

import asyncio
import threading
from math import inf
from types import SimpleNamespace

import pytest

from meshmq_mesh.network import Plane
from meshmq_node.server.event_loop import EventLoop
from meshmq_node.server.workers import ThreadWorker


async def test_results_come_in_order_and_no_job_runs_after_a_failure():
    finished, results, ran = asyncio.Queue(), [], []
    worker = ThreadWorker("test", finished.put_nowait)
    for number in range(100):
        worker.submit(lambda number=number: number, results.append)
    worker.submit(lambda: 1 / 0, results.append)
    worker.submit(lambda: ran.append("late"), results.append)
    for _ in range(100):
        (await finished.get())()
    with pytest.raises(ZeroDivisionError):
        (await finished.get())()
    worker.stop(60)
    assert (results, ran, finished.empty()) == (list(range(100)), [], True)


async def test_a_job_that_outlasts_its_worker_ends_without_a_callback():
    release, finished = threading.Event(), []
    worker = ThreadWorker("outlasting", finished.append)
    (thread,) = [each for each in threading.enumerate() if each.name == "outlasting"]
    worker.submit(release.wait, finished.append)
    worker.stop(0)
    release.set()
    await asyncio.to_thread(thread.join)
    assert finished == []


def counting_loop():
    event_loop, steps = EventLoop(), []
    event_loop.core = SimpleNamespace(
        step=lambda has_client_input: steps.append(has_client_input),
        due_at=inf,
        peer_frames=SimpleNamespace(receive=lambda *frame: None),
    )
    return event_loop, steps


@pytest.mark.pure
async def test_a_read_of_log_frames_and_a_sync_each_take_one_step_and_no_turn():
    event_loop, steps = counting_loop()
    for plane in (Plane.SITE, Plane.CONSENSUS, Plane.CONSENSUS):
        event_loop.peer_frame("peer", plane, memoryview(b""))
    assert steps == []
    event_loop.peer_drained()
    assert steps == [False]
    event_loop.run_quietly(lambda: None)
    event_loop.peer_drained()
    await asyncio.sleep(0)
    assert steps == [False, False]


@pytest.mark.pure
async def test_all_input_shares_a_step_that_is_already_planned():
    event_loop, steps = counting_loop()
    event_loop.peer_frame("peer", Plane.MESH, memoryview(b""))
    event_loop.peer_frame("peer", Plane.CONSENSUS, memoryview(b""))
    event_loop.peer_drained()
    event_loop.run_quietly(lambda: None)
    event_loop.wake()
    assert steps == []
    await asyncio.sleep(0)
    assert steps == [True]
