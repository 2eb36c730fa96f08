"""The blocking client."""

import asyncio
import inspect
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest

import meshmq
from meshmq import sync
from meshmq_node.tools.local import LocalMesh
from tests.support.admin import start_site
from tests.support.logs import checked_logs
from tests.support.waiting import DEADLINE_S


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    mesh = LocalMesh(tmp_path_factory.mktemp("sync"))
    with asyncio.Runner() as runner, checked_logs(mesh):
        runner.run(mesh.__aenter__())
        try:
            yield runner.run(start_site(mesh, 1)).nodes[0]
        finally:
            runner.run(mesh.__aexit__())


@pytest.fixture
def client(node):
    with sync.connect(node.url) as client:
        yield client


@pytest.fixture
def queue(client, name):
    queue = client.queue(name)
    queue.create(subscriptions=[name])
    return queue


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in found]


@pytest.mark.parametrize("name", sync.__all__)
def test_the_blocking_client_has_the_names_and_arguments_of_the_asyncio_client(name):
    ours, theirs = getattr(sync, name), getattr(meshmq, name)
    if inspect.isfunction(theirs):
        assert parameters(ours) == parameters(theirs)
    for member in (each for each in dir(theirs) if not each.startswith("_")):
        assert hasattr(ours, member)
        if callable(getattr(theirs, member)):
            assert parameters(getattr(ours, member)) == parameters(getattr(theirs, member))


def test_publishing_browsing_and_every_disposition(client, queue, name):
    futures = [client.publish_nowait(name, [number]) for number in range(3)]
    ids = [future.result(DEADLINE_S).id for future in futures]
    assert [message.id for message in queue.browse()] == ids
    with client.consume(name, credit=1) as consumer:
        seen = []
        for disposition in ("release", "nack", "ack", "reject", "ack"):
            message = consumer.receive(DEADLINE_S)
            seen.append((*message.json(), message.failures))
            getattr(message, disposition)(confirm=disposition == "reject")
        with pytest.raises(TimeoutError):
            consumer.receive(0.01)
    assert seen == [(0, 0), (0, 0), (0, 1), (1, 0), (2, 0)]
    assert queue.describe()["depth"] == 0
    assert client.queue("#DEAD_MSG_QUEUE").get_message(ids[1]).dead_letter.reason == "rejected"
    with pytest.raises(meshmq.StaleEpoch):
        message.ack(confirm=True)


def test_errors_reach_the_caller_and_no_thread_is_left(node, name):
    before = set(threading.enumerate())
    with pytest.raises(meshmq.InvalidInput, match="Check the port"):
        sync.connect(f"{node.host}:{node.http_port}")
    with sync.connect(node.url) as client:
        with pytest.raises(meshmq.NotFound):
            client.consume(name)
        with pytest.raises(meshmq.InvalidInput):
            client.publish_nowait("")
        assert client.publish_nowait(name, mandatory=True).exception(DEADLINE_S).code == "no-match"
    client.close()
    with pytest.raises(meshmq.ClientClosed):
        client.publish(name)
    assert set(threading.enumerate()) <= before


def test_threads_share_a_client_and_closing_it_ends_their_loops(client, name):
    def answer(requests):
        for count, request in enumerate(requests):
            request.reply(f"{request.text} {count}")

    with ThreadPoolExecutor() as pool:
        with client:
            responder = pool.submit(answer, client.subscribe(name))
            replies = [client.request(name, text, timeout=DEADLINE_S).text for text in "ab"]
        responder.result(DEADLINE_S)
    assert replies == ["a 0", "b 1"]


def test_work_that_outlasts_the_heartbeat_timeout_keeps_its_message(node, queue, name):
    with sync.connect(node.url, heartbeat_timeout=2) as client, client.consume(name) as consumer:
        client.publish(name)
        message = consumer.receive(DEADLINE_S)
        time.sleep(3)  # The sleep stands for slow work, and is not a wait for a condition.
        message.ack(confirm=True)
    assert queue.describe()["counters"]["redelivered"] == 0


def test_a_callback_for_activity_may_use_the_client(client, queue, name):
    told = SimpleQueue()

    def note(active):
        told.put((active, queue.describe()["name"]))

    with client.consume(name, on_activity=note) as consumer:
        assert consumer.wait_active(DEADLINE_S) == consumer.epoch
    assert [told.get(timeout=DEADLINE_S) for _ in range(2)] == [(True, name), (False, name)]


def test_a_blocking_call_from_the_loop_is_refused_and_does_not_hang(node, client, name):
    errors = SimpleQueue()

    def flush(_):
        try:
            client.flush()
        except RuntimeError as error:
            errors.put(error)

    node.freeze()  # So that the future cannot be done before it has its callback.
    try:
        client.publish_nowait(name).add_done_callback(flush)
    finally:
        node.thaw()
    assert "blocking call" in str(errors.get(timeout=DEADLINE_S))


def test_ctrl_c_ends_a_waiting_consumer_and_commits_its_work(node, client, queue, name):
    program = f"""
import signal, meshmq
signal.signal(signal.SIGINT, signal.default_int_handler)
with meshmq.sync.connect({node.url!r}) as client, client.consume({name!r}) as consumer:
    for message in consumer:
        message.ack()
        print(message.text, flush=True)
"""
    client.publish(name, "done")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        try:
            assert process.stdout.readline() == "done\n"
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=DEADLINE_S)
        finally:
            process.kill()
    assert errors.endswith("KeyboardInterrupt\n") and errors.count("Traceback") == 1
    described = queue.describe()
    assert (described["depth"], described["consumers"]) == (0, [])


def test_a_script_that_never_closes_still_sends_what_it_queued(node, queue, name):
    program = f"""
import meshmq
client = meshmq.sync.connect({node.url!r})
for _ in range(30):
    client.publish_nowait({name!r}, bytes(1_000_000))
"""
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, timeout=DEADLINE_S
    )
    assert (result.returncode, result.stderr, queue.describe()["depth"]) == (0, b"", 30)
