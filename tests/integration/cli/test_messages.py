"""`meshmq publish`, `subscribe` and `consume`."""

import json
import os
import shlex
import signal
from base64 import b64decode

import pytest

import meshmq
from tests.support.command_line import PROGRAM, ended, line_with, run, started
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")


class Queue:
    """A queue of the test's own, which takes the topic of its name."""

    def __init__(self, node):
        self.node = node
        self.name = f"q{os.urandom(4).hex()}"
        self.url = f"--url={node.url}"

    async def create(self, count=0, **settings):
        settings["subscriptions"] = [self.name]
        await self.node.request("PUT", f"/api/v1/queues/{self.name}", json=settings)
        async with meshmq.connect(self.node.url) as client:
            for number in range(count):
                client.publish_nowait(self.name, b"%d" % number)

    async def depth(self):
        return (await self.node.probe(f"/api/v1/queues/{self.name}"))["depth"]

    async def first(self):
        async with meshmq.connect(self.node.url) as client, client.consume(self.name) as consumer:
            return await consumer.receive(timeout=30)


@pytest.fixture
def queue(shared_mesh):
    return Queue(shared_mesh.nodes[1])


async def test_a_body_comes_from_an_argument_a_file_or_standard_input(queue, tmp_path):
    await queue.create()
    (tmp_path / "body").write_bytes(b"\xff\x00file")
    options = "--property", "k=a=b", "--content-type=text/plain", "--json"
    receipt = (await run("publish", queue.name, "São", *options, queue.url)).document
    by_file = await run("publish", "--queue", queue.name, "--file", tmp_path / "body", queue.url)
    assert "for 1 queue." in by_file.text
    piped = await run("publish", queue.name, "--direct", queue.url, given=b"piped\n")
    assert piped.text == "Sent 1 direct message.\n"

    consumed = await run("consume", queue.name, "--count=3", "--json", queue.url)
    first, second, third = consumed.documents
    assert (first["id"], first["body"], first["properties"]) == (receipt["id"], "São", {"k": "a=b"})
    assert first["content_type"] == "text/plain"
    assert b64decode(second["body_base64"]) == b"\xff\x00file"
    assert third["body"] == "piped\n"
    assert await queue.depth() == 0


async def test_a_large_binary_body_comes_back_byte_for_byte(queue):
    await queue.create()
    body = os.urandom(1_000_000)
    assert (await run("publish", queue.name, queue.url, given=body)).status == 0
    assert (await run("consume", queue.name, "--count=1", "--raw", queue.url)).stdout == body


async def test_a_refusal_says_how_many_were_accepted(queue):
    await queue.create(max_messages=1500)
    error = (await run("publish", queue.name, "x", "--count=3000", queue.url)).error
    assert "1,500 of 3,000 messages were accepted" in error and queue.name in error
    assert await queue.depth() == 1500


async def test_a_message_that_matches_nothing_says_so_and_fails_if_mandatory(queue):
    assert "matched no queue" in (await run("publish", queue.name, "x", queue.url)).text
    refusal = await run("publish", queue.name, "x", "--mandatory", "--json", queue.url)
    assert json.loads(refusal.error)["code"] == "no-match"


async def test_a_subscriber_prints_each_message_as_one_harmless_line(queue):
    async with started("subscribe", f"{queue.name}/>", "--count=1", queue.url) as subscriber:
        await line_with(subscriber.stderr, "Subscribed")
        async with meshmq.connect(queue.node.url) as client:
            await client.publish(f"{queue.name}/\x1b[H", b"a\nb\x1b[2J\xff", persistent=False)
        assert (await ended(subscriber)).text == f"{queue.name}/\\x1b[H\ta\\nb\\x1b[2J\\xff\n"


@pytest.mark.parametrize("count", [3, 600])
async def test_a_count_takes_nothing_beyond_it(queue, count, tmp_path):
    await queue.create(1000)
    with (tmp_path / "out").open("wb") as file:
        await run("consume", queue.name, f"--count={count}", queue.url, stdout=file)
    lines = (tmp_path / "out").read_text().splitlines()
    assert lines == [f"{queue.name}\t{number}" for number in range(count)]
    following = await queue.first()
    assert (int(following.body), following.redelivered) == (count, False)


async def test_no_ack_leaves_the_messages(queue):
    await queue.create(3)
    peeked = await run("consume", queue.name, "--no-ack", "--count=2", "--raw", queue.url)
    assert (peeked.text, await queue.depth()) == ("01", 3)


async def test_a_time_out_is_a_failure_only_short_of_a_count(queue):
    await queue.create(2)
    short = await run("consume", queue.name, "--count=5", "--timeout=2", queue.url)
    assert short.status == 1 and "2 of 5 messages came" in short.stderr
    assert await queue.depth() == 0
    assert (await run("consume", queue.name, "--timeout=0.1", queue.url)).text == ""


async def test_a_reader_that_leaves_early_loses_nothing(queue):
    await queue.create(100)
    command = shlex.join([*PROGRAM, "consume", queue.name, queue.url])
    result = await run("-c", f"{command} | head -n 2", program=["sh"])
    assert result.text == f"{queue.name}\t0\n{queue.name}\t1\n"
    assert result.stderr == f"Bound to queue '{queue.name}'.\n"
    assert await queue.depth() == 98


async def test_a_slow_reader_that_leaves_loses_nothing(queue):
    await queue.create(100)
    command = shlex.join([*PROGRAM, "consume", queue.name, queue.url])
    result = await run("-c", f"{command} | (read first; sleep 1.5; head -n 1)", program=["sh"])
    assert (result.text, await queue.depth()) == (f"{queue.name}\t1\n", 98)


async def test_a_reader_that_looks_only_at_the_end_is_not_waited_for(queue):
    await queue.create(200)
    reading, writing = os.pipe()
    with open(reading, "rb") as reader, open(writing, "wb") as writer:
        result = await run("consume", queue.name, "--count=200", queue.url, stdout=writer)
        writer.close()
        assert (result.status, len(reader.readlines())) == (0, 200)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("redirection", [">/dev/full", ">&-"])
async def test_output_that_cannot_be_written_loses_nothing(queue, redirection):
    await queue.create(3)
    command = shlex.join([*PROGRAM, "consume", queue.name, queue.url])
    result = await run("-c", f"exec {command} {redirection}", program=["sh"])
    assert result.status == 1
    assert result.stderr.splitlines()[-1].startswith("meshmq: The output cannot be written")
    assert await queue.depth() == 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_a_waiting_consumer_has_acknowledged_and_ends_quietly(queue, number):
    await queue.create(2)
    async with started("consume", queue.name, "--count=5", queue.url) as consumer:
        await line_with(consumer.stderr, "Bound")

        async def is_empty():
            return await queue.depth() == 0

        await eventually(is_empty)
        consumer.send_signal(number)
        result = await ended(consumer)
    assert (result.status, result.stderr) == (128 + number, "")


@pytest.mark.parametrize(
    ("words", "part"),
    [
        (["publish"], "Give a TOPIC"),
        (["publish", "a", "two", "bodies"], "Give one body"),
        (["publish", "", "x"], "is empty"),
        (["publish", "a", "x", "--property", "k"], "NAME=VALUE"),
        (["publish", "a", "--file", "/absent/file"], "No such file"),
        (["publish", "--queue", "absent", "x"], "'absent'"),
        (["subscribe", "a", "--timeout", "nan"], "seconds above 0"),
        (["consume", "absent"], "'absent'"),
        (["consume", "a*"], "queue name"),
    ],
)
async def test_bad_input_is_one_line(queue, words, part):
    assert part in (await run(*words, queue.url)).error


async def test_an_http_url_is_explained(queue):
    error = (await run("consume", "q", "--url", queue.node.http_url)).error
    assert f"Pass --url meshmq://{queue.node.host}:5550" in error
