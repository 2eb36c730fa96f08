"""Other people's AMQP clients. Each runs its own script, from tests/clients/amqp."""

import sys

import pytest

from tests.support.admin import depth, put_queue
from tests.support.doc_examples import run_first_example
from tests.support.paths import ROOT
from tests.support.third_party_clients import run

pytestmark = [pytest.mark.system, pytest.mark.asyncio(loop_scope="module")]

TOURS = ROOT / "tests" / "clients" / "amqp"


@pytest.mark.parametrize(
    "part",
    [
        "messages",
        "outcomes",
        "subscriptions",
        "transactions",
        "refusals",
        "heartbeats",
        "slow_work",
    ],
)
async def test_proton(eu, name, part):
    await put_queue(eu, name)
    url = f"amqp://{eu.nodes[1].host}:{eu.nodes[1].amqp_port}"
    assert await run(sys.executable, TOURS / "with_proton.py", part, url, name) == b"done\n"
    assert await depth(eu, name) == 0


@pytest.mark.parametrize("url", ["amqp://{0.host}:{0.amqp_port}", "ws://{0.host}:{0.http_port}/"])
async def test_rhea(eu, name, url):
    await put_queue(eu, name)
    assert await run("node", TOURS / "with_rhea.js", url.format(eu.nodes[2]), name) == b"done\n"
    assert await depth(eu, name) == 0


async def test_the_example_of_the_amqp_page_runs_as_printed(eu):
    await put_queue(eu, "orders", "orders/>")
    program = await run_first_example("amqp.md", "5672", str(eu.nodes[0].amqp_port))
    assert (await program.communicate())[0] == b"2 chairs\n"
    assert (program.returncode, await depth(eu, "orders")) == (0, 0)
