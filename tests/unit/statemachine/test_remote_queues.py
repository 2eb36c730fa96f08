"""What the state machine does for remote queues, at their home and at the site that names them."""

import pytest
from msgspec.structs import replace

from meshmq.topics import DEAD_MESSAGE_QUEUE, queue_topic
from meshmq_mesh.generations import Generation
from meshmq_node.statemachine import commands, effects, formats
from meshmq_node.statemachine.apply import generation_commands
from meshmq_node.statemachine.rules.commands import PutPart
from meshmq_node.statemachine.rules.parts import Rule
from meshmq_node.statemachine.sites.forwarding_flags import Addressed
from meshmq_node.statemachine.sites.remote_queues import IS_REMOTE
from tests.support.state_machine import TENANT, Site, bind, far_interest, imported, put


@pytest.fixture
def site():
    site = Site()
    site.run(commands.RaiseVersion(2))
    site.run(far_interest(1))
    return site


def with_remote_consumer(site, **settings):
    """Consumer 1 is at the other site and holds a message, in epoch 1. Consumer 2 is local."""
    site.put("q", remote_sites=("far",), **settings)
    site.run(replace(bind(1), site="far"))
    site.publish()
    site.run(bind(2))


def time_out(site):
    site.now_ms += 100
    site.run(commands.Barrier())


ENDINGS = {
    "its node lost its quorum": lambda site: site.run(commands.Unbind(1, is_interrupted=True)),
    "its site is no longer listed": lambda site: site.put("q"),
    "its time ran out": time_out,
}


@pytest.mark.parametrize("cause", ENDINGS)
def test_nobody_takes_over_from_a_remote_consumer_until_it_has_let_go(site, cause):
    with_remote_consumer(site, ack_timeout_ms=100)
    ENDINGS[cause](site)
    site.restore()
    site.now_ms += 86_400_000  # The log's time plays no part.
    site.run(commands.LiftFence(TENANT, "q", 7))
    assert not site.made(effects.Activated) and not site.handed()
    assert [queue.name for queue in site.state.fenced] == ["q"]
    site.run(commands.LiftFence(TENANT, "q", 1))
    assert site.handed() == [(2, 0, True)]
    site.run(commands.LiftFence(TENANT, "q", 2))  # Only a remote consumer can be ended so.
    assert not site.made(effects.Evicted)


@pytest.mark.parametrize(
    "command", [commands.Unbind(1, has_let_go=True), commands.LiftFence(TENANT, "q", 1)]
)
def test_a_remote_consumer_that_has_let_go_is_replaced_at_once(site, command):
    with_remote_consumer(site)
    site.run(command)
    assert site.handed() == [(2, 0, True)]


@pytest.mark.parametrize("is_keyed", [False, True])
def test_a_shared_queue_waits_for_the_lease_only_if_it_has_keys(site, is_keyed):
    with_remote_consumer(site, access="non-exclusive", order_by_key=is_keyed)
    site.run(commands.Unbind(1))
    assert bool(site.handed()) != is_keyed


def test_a_generation_that_may_lack_entries_waits_out_any_lease(site):
    site.put("q", remote_sites=("far",))
    site.publish()
    generation = Generation(("life", "next-life"), 2)
    generation_commands.begin(site.state, generation, site.index + 1, is_in_doubt=True)
    site.run(bind(1))
    assert not site.handed()
    (epoch,) = site.state.find_queue(TENANT, "q").fences
    site.run(commands.LiftFence(TENANT, "q", epoch))
    assert site.handed() == [(1, 0, False)]


def test_a_remote_queue_holds_nothing_and_its_outbox_remembers_the_queue(site):
    site.put("here", subscriptions=(), home="far", home_queue="there")
    site.publish(2, queue_topic("here"))
    assert site.run(bind(1, "here")) == IS_REMOTE
    site.run(commands.DeleteQueue(TENANT, "here"))
    site.restore()
    outbox = site.state.sites["far"].outboxes[TENANT]
    assert outbox.backlog.count == 2
    assert outbox.flags.at(1)[0] == Addressed(name="here", home_queue="there")


def test_publishing_is_refused_while_paused_or_once_the_home_is_forgotten(site):
    site.put("here", subscriptions=(), home="far", publishing_paused=True)
    assert site.publish(1, queue_topic("here")) == ["queue-paused"]
    site.run(commands.ForgetSite("far"))
    assert site.publish(1, queue_topic("here")) == ["site-not-found"]


def test_only_a_queue_that_lists_the_origin_takes_what_was_sent_to_it(site):
    site.put("open", remote_sites=("far",))
    site.put("closed")
    site.put("onward", subscriptions=(), home="far")
    for number, name in enumerate(["open", "closed", "onward", "missing"]):
        site.run(replace(imported(number, 1), queue=name))
    assert [site.depth(name) for name in ("open", "closed", DEAD_MESSAGE_QUEUE)] == [1, 0, 3]
    assert not site.state.sites["far"].outboxes


def test_a_queue_in_use_cannot_become_remote_and_no_rule_consumes_one(site):
    site.put("q")
    site.publish()
    assert site.put("q", subscriptions=(), home="far").code == "queue-in-use"
    site.put("here", subscriptions=(), home="far")
    refusal = site.run(PutPart(TENANT, "r", Rule(queue="here")))
    assert refusal.code == "unsupported-by-remote-queue"


def test_a_dead_letter_queue_cannot_become_remote_nor_be_made_again_as_one(site):
    site.put("dead", subscriptions=())
    site.put("q", dead_letter_queue="dead")
    assert "'q'" in site.put("dead", subscriptions=(), home="far").message
    site.run(commands.DeleteQueue(TENANT, "dead"))
    assert site.put("dead", subscriptions=(), home="far").code == "invalid-setting"
    assert site.state.find_queue(TENANT, "dead") is None


@pytest.mark.parametrize("setting", [{"home": "far"}, {"remote_sites": ("far",)}])
def test_version_1_cannot_store_either_end(setting):
    with pytest.raises(formats.NotStorable):
        formats.encode(put("q", **setting), 1)
