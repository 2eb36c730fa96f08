"""MeshMQ against a real RabbitMQ. `make differential` runs many more seeds."""

import re

import pytest
import pytest_asyncio

from meshmq_node.tools.local import LocalMesh
from tests.differential.comparison import Comparison
from tests.differential.deliberate import DELIBERATE
from tests.differential.generator import THEMES
from tests.differential.planted import PLANTED
from tests.differential.rabbitmq import running_rabbitmq
from tests.differential.scripts import SCRIPTS
from tests.support.logs import checked_logs
from tests.support.paths import ROOT

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("rabbitmq"), pytest.mark.timeout(400)]

PAGE = ROOT / "docs" / "rabbitmq-differences.md"
SEEDS = range(2 * len(THEMES))
METHODS = {
    "exchange": "declare delete bind unbind",
    "queue": "declare delete purge bind unbind",
    "basic": "publish get consume cancel qos ack nack reject recover",
    "tx": "select commit rollback",
    "confirm": "select",
    "channel": "close",
    "connection": "close",
}
OUTCOMES = {
    *(f"{kind}.{each}" for kind, names in METHODS.items() for each in names.split()),
    *("basic.ack of many", "basic.nack of many", "redelivered"),
    *(f"got basic.{each}" for each in ("ack", "nack", "return 312", "cancel", "getok", "getempty")),
    *(f"got channel.close {each}" for each in (403, 404, 405, 406)),
    "got connection.close 540",
    *(f"delivered through {each}" for each in ("default", "direct", "fanout", "topic", "headers")),
    *(f"dead letter: {each}" for each in ("rejected", "expired", "maxlen", "delivery_limit")),
    "dead letter: twice for one reason",
    *("queue gone after basic.cancel", "queue gone after connection.close"),
    *("x-message-ttl", "x-expires", "x-max-length", "x-max-length-bytes", "x-overflow"),
    *("x-dead-letter-exchange", "x-dead-letter-routing-key", "x-max-priority"),
    *("x-single-active-consumer", "x-delivery-limit", "x-queue-type"),
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def brokers(tmp_path_factory):
    async with LocalMesh(tmp_path_factory.mktemp("differential")) as mesh:
        node = mesh.add_site("eu", nodes=1).nodes[0]
        await mesh.start()
        with running_rabbitmq() as rabbitmq_url:
            yield mesh, (rabbitmq_url, f"amqp://{node.host}:{node.amqp_port}")


@pytest.fixture
def comparison(brokers):
    mesh, urls = brokers
    with checked_logs(mesh), Comparison(*urls) as comparison:
        yield comparison


def test_random_sequences_show_no_difference_and_reach_every_outcome(comparison):
    for seed in SEEDS:
        if found := comparison.run_seed(seed):
            pytest.fail(f"Seed {seed}. {comparison.shrink(found)}", pytrace=False)
    assert sorted(OUTCOMES - comparison.counts.keys()) == []


@pytest.mark.parametrize("title", SCRIPTS)
def test_a_script_shows_no_difference(comparison, title):
    found = comparison.run_script(SCRIPTS[title])
    assert not found, str(found)


def test_each_deliberate_difference_is_as_documented(comparison):
    rows = re.findall(r"^\| (.+?) \|.*\|.*\|$", PAGE.read_text(), re.MULTILINE)
    assert set(rows) - {"Case"} == {each.title for each in DELIBERATE}
    found = {
        each.title: [*map(each.found_in, comparison.results(each.operations))]
        for each in DELIBERATE
    }
    assert found == {each.title: [each.theirs, each.ours] for each in DELIBERATE}


def test_a_planted_difference_is_found_and_shrunk(comparison):
    _, comparison.tamper = PLANTED["mandatory is ignored"]
    comparison.patience_s = 0.1
    found = next(filter(None, map(comparison.run_seed, SEEDS)))
    shrunk = comparison.shrink(found)
    assert len(shrunk.operations) <= 2 < len(found.operations)
    assert "mandatory=True" in str(shrunk) and "basic.return" in str(shrunk)
