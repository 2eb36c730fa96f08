"""A transaction is checked against every limit as a whole, and changes nothing if it is refused."""

import pytest

from meshmq import envelope
from meshmq.envelope import Header
from meshmq.wire import MessageDisposition
from meshmq_mesh.policy import Policy
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.commands import Publish, Settle, Settlement, Transaction
from meshmq_node.statemachine.settings import TenantSettings
from tests.support.state_machine import BYTES, TENANT, Site, bind, envelopes, far_interest, numbered

ACK = MessageDisposition.ACK


@pytest.fixture
def site():
    """Consumer 1 holds the three messages of `in`. `out` takes the topics `a` and `b`."""
    site = Site()
    site.run(commands.RaiseVersion(2))
    site.put("in")
    site.put("out", subscriptions=("a", "b"))
    site.put("only-b", subscriptions=("b",))
    site.publish(3)
    site.run(bind(1, "in"))
    return site


def commit(site, topics="", settled=0, *, verdict=ACK, epoch=1, packed=None, **options):
    """Return the problems' codes, or "ok". Each letter of `topics` is a message."""
    packed = packed or [envelopes(1, topic)[0] for topic in topics]
    settlements = [Settlement("in", Settle(1, epoch, verdict, [(0, settled)]))] * bool(settled)
    command = Publish(TENANT, "", "", packed, transaction=Transaction(settlements, []), **options)
    outcomes = site.run(command).outcomes
    assert sum(each.count for each in outcomes) == max(len(packed), 1)
    return " ".join(sorted({each.problem.code if each.problem else "ok" for each in outcomes}))


def depths(site):
    return [site.depth(name) for name in ("in", "out", "only-b")]


@pytest.mark.parametrize("limit", [{"max_messages": 3}, {"max_bytes": 3 * BYTES}])
def test_a_queue_s_limit_counts_the_messages_of_every_route(site, limit):
    site.put("out", subscriptions=("a", "b"), **limit)
    assert (commit(site, "abab", 3), depths(site)) == ("queue-full", [3, 0, 0])
    assert (commit(site, "aba", 3), depths(site)) == ("ok", [0, 3, 1])


def test_acknowledgements_make_room_in_their_queue_and_their_tenant(site):
    site.put("in", max_messages=3)
    site.run(commands.PutTenant(TENANT, TenantSettings(max_bytes=3 * BYTES)))
    assert commit(site, "tt", 1) == "queue-full"
    assert commit(site, "t", 1, verdict=MessageDisposition.RELEASE) == "queue-full"
    assert commit(site, "ab", 2) == "tenant-full"
    assert (commit(site, "tb", 3), depths(site)) == ("ok", [1, 1, 1])


def test_an_outbox_takes_its_messages_in_the_same_step_or_refuses_all(site):
    site.run(far_interest(1, "a", "b"))
    site.run(commands.PutPolicy(Policy(outbox_max_messages=2)))
    assert (commit(site, "aba", 1), depths(site)) == ("outbox-full", [3, 0, 0])
    assert commit(site, "ab", 1) == "ok"
    assert site.state.sites["far"].outboxes[TENANT].backlog.count == 2


def test_last_values_use_the_room_of_those_that_they_replace(site):
    def keyed(keys):
        return [envelope.pack(b"a", envelope.encode_header(Header(key=each)), b"") for each in keys]

    site.put("out", subscriptions=("a",), last_value="per-key", max_messages=2)
    assert commit(site, packed=keyed("xyxy")) == "ok"
    assert commit(site, packed=keyed("xz")) == "queue-full"
    assert (commit(site, packed=keyed("yyx")), site.depth("out")) == ("ok", 2)


def test_a_replaced_value_that_a_consumer_holds_frees_none_of_the_tenant(site):
    site.put("out", subscriptions=("a",), last_value="one")
    site.run(commands.PutTenant(TENANT, TenantSettings(max_bytes=4 * BYTES)))
    assert [commit(site, "a"), commit(site, "a")] == ["ok", "ok"]
    site.run(bind(2, "out"))
    assert commit(site, "a") == "tenant-full"


def test_a_message_that_its_consumer_no_longer_holds_refuses_all(site):
    assert commit(site, "a", 1, epoch=2) == "stale-consumer-epoch"
    site.run(Settle(1, 1, ACK, [(1, 2)]))
    assert (commit(site, "a", 3), depths(site)) == ("already-settled", [2, 0, 0])


@pytest.mark.parametrize("topics", ["", "ab"])
def test_a_resend_gets_the_first_answer_after_a_snapshot_too(site, topics):
    count = max(len(topics), 1)
    assert commit(site, topics, 1, numbering=numbered(0)) == "ok"
    assert commit(site, topics, 1, numbering=numbered(count)) == "already-settled"
    site.restore()
    assert commit(site, topics, 1, numbering=numbered(0)) == "ok"
    assert commit(site, topics, numbering=numbered(count)) == "already-settled"
    assert depths(site) == [2, len(topics), topics.count("b")]


def test_a_retiring_site_takes_acknowledgements_and_no_messages(site):
    site.run(far_interest(1))
    site.run(commands.SetRetiring(True))
    assert commit(site, "a", 1) == "site-retiring"
    assert commit(site, "", 1) == "ok"
