"""`meshmq publish --lines` and `--transaction`."""

import pytest

from tests.support.admin import depth, put_queue
from tests.support.command_line import run
from tests.support.load import take
from tests.support.meshes import connect

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def test_a_transaction_has_every_line_accepted_or_none(node, name):
    await put_queue(node, name, name, max_messages=5)
    words, lines = ("publish", name, "--lines", f"--url={node.url}"), b"a\n\nb\r\nc"
    receipt = (await run(*words, "--transaction", "--key=k", "--json", given=lines)).document
    error = (await run(*words, "--transaction", given=lines)).error
    assert "Nothing of the transaction was done" in error and name in error
    assert receipt["published"] == await depth(node, name) == 3

    assert "2 of 3 messages were accepted" in (await run(*words, given=lines)).error
    async with connect(node) as client, client.consume(name) as consumer:
        messages = await take(consumer, 5)
    assert [each.body for each in messages] == [b"a", b"b", b"c", b"a", b"b"]
    assert (messages[2].id, messages[2].key) == (receipt["id"], "k")


@pytest.mark.parametrize(
    ("option", "body", "cause"),
    [
        ("--count=10001", b"x", "at most 10,000 operations. Send fewer messages"),
        ("--count=31", bytes(10**6), "at most 30,000,000 bytes. Send fewer messages"),
        ("--direct", b"x", "only persistent messages"),
        ("--lines", b"\n", "no line to publish"),
    ],
    ids=["operations", "bytes", "direct", "empty"],
)
async def test_what_cannot_be_a_transaction_sends_nothing(node, name, option, body, cause):
    await put_queue(node, name, name)
    ended = await run("publish", name, "--transaction", option, f"--url={node.url}", given=body)
    assert cause in ended.error
    assert await depth(node, name) == 0
