"""The programs in examples/ run, twice over, and print what they should."""

import sys

import pytest

from tests.support.admin import call
from tests.support.command_line import run
from tests.support.paths import ROOT

EXAMPLES = ROOT / "examples"
OUTPUTS = {
    "dead_letters.py": [
        *(f"attempt {number} fails" for number in (1, 2, 3)),
        "max-redeliveries in example-payments",
        "paid 12",
    ],
    "hello.py": ["example/hello/uk Good morning"],
    "replay.py": ["to replay: 2", "an order for 500", "an order for 900", "a live order"],
    "request_reply.py": ["{'sum': 6}"],
    "scheduling.py": [
        "urgent",
        "routine",
        "in half a second",
        "still scheduled: tomorrow",
        "left after cancelling: 0",
    ],
    "standby.py": [
        "the first has a job and the second is active: False",
        "the second has a job and it is redelivered: True",
    ],
    "transactions.py": [
        "order 1: committed",
        "order 2: rolled back, because the tax service is down",
        "order 2, again: committed",
        "invoice {'order': 1, 'due': 40}",
        "invoice {'order': 2, 'due': 75}",
        "orders left: 0",
    ],
    "with_pika.py": ["rejected: order.uk.new", "on the second try: 2 chairs"],
}

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.mark.parametrize("example", sorted(path.name for path in EXAMPLES.glob("*.py")))
async def test_an_example(us, example):
    url, python = us.url, [sys.executable]
    if example == "with_pika.py":
        url = f"amqp://{us.nodes[0].host}:{us.nodes[0].amqp_port}"
        python += "-W", "ignore:BlockingConnection is deprecated"
    for _ in range(2):
        result = await run(url, program=[*python, EXAMPLES / example])
        assert (result.text.splitlines(), result.stderr) == (OUTPUTS[example], "")
    queues = (await call(us, "GET", "queues"))["queues"]
    assert [queue["name"] for queue in queues if not queue["name"].startswith("#")] == []
