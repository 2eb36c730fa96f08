"""Bugs to plant, each of which the simulator must catch. Each takes a pytest MonkeyPatch."""

from msgspec.structs import replace

from consensus import mark
from consensus.log import Log
from mesh import topology
from mesh.interest import InterestTable
from node import identity
from node.broker import commands, consuming, flow, replaying
from node.broker.history import Event
from node.broker.keys import Keys
from node.broker.mqtt import applying
from node.broker.producers import Producer, Producers
from node.broker.rules.commands import Report
from node.forwarding.forwarder import Forwarder
from node.forwarding.letters import Export
from node.publishers import Publishers
from node.rules.errands import Errands
from tests.simulator import rules
from tests.simulator.faults import KINDS
from tests.simulator.host import Host
from tests.simulator.world import World


def answering_before_the_sync(patch):
    sync = Log.sync

    def hasty_sync(log):
        sync(log)
        log.durable_version, log.synced_index = log.version, log.last_index

    patch.setattr(Log, "sync", hasty_sync)


def no_duplicate_check(patch):
    patch.setattr(
        Producers, "admit", lambda _, tenant, numbering, *rest: Producer(numbering.sequence, 0)
    )


def accepting_a_stale_epoch(patch):
    patch.setitem(KINDS, "consumer frozen with its node", 100)  # Few other faults can show it.
    patch.setattr(consuming, "is_current", lambda consumer, epoch: True)


def releasing_an_outbox_early(patch):
    post = Forwarder._post

    def post_and_release(forwarder, site, content):
        post(forwarder, site, content)
        if isinstance(content, Export):
            end = content.number + sum(len(envelopes) for _, envelopes in content.runs)
            forwarder._batcher.submit(commands.Release(site, content.tenant, content.stream, end))

    patch.setattr(Forwarder, "_post", post_and_release)


def voting_with_a_wiped_disk(patch):
    """As in a broker that knows its nodes by name."""
    wipe = Host.wipe

    def wipe_all_but_identity(host):
        me = identity.read(host.disk)
        wipe(host)
        mark.create(host.disk, mark.Mark())
        identity.save(host.disk, me)

    patch.setattr(Host, "wipe", wipe_all_but_identity)


def ignoring_the_list_of_relays(patch):
    route = topology._Graph.route
    patch.setattr(topology._Graph, "route", lambda graph, node, relays: route(graph, node, None))


def keeping_a_subscription_that_has_ended(patch):
    apply = InterestTable.apply
    patch.setattr(
        InterestTable, "apply", lambda table, change: apply(table, replace(change, removed=[]))
    )


def handing_out_a_key_twice(patch):
    patch.setattr(Keys, "chain", lambda keys, start, end: [(start, end)])


def replaying_one_message_too_few(patch):
    first_of = replaying.first_of
    patch.setattr(
        replaying, "first_of", lambda log, plan: min(first_of(log, plan) + 1, log.backlog.end)
    )


def dropping_dead_letters(patch):
    patch.setattr(
        flow,
        "dead_letter",
        lambda state, queue, start, end, _: flow.remove(state, queue, start, end, Event.DROPPED),
    )


def keeping_exchanges_out_of_the_log(patch):
    """As in a broker whose nodes each know only their own clients' packet ids."""
    patch.setattr(applying, "_note_exchanges", lambda session, command: None)


def republishing_in_two_steps(patch):
    """As a client would: it publishes, and acknowledges once that is accepted."""

    def republish(publishers, login, run, source, answer, cost_ns):
        def acknowledge(outcomes):
            publishers._core.batcher.submit(Report(source.claim, [(source.start, source.fates)]))
            answer(outcomes)

        publishers.publish(login, run, acknowledge)

    patch.setattr(Publishers, "republish", republish)
    patch.setattr(rules, "DEPTHS_MAX", [None])  # So that only a fault can show it, and no refusal.


def acknowledging_a_post_that_failed(patch):
    patch.setattr(Errands, "_failed", lambda errands, errand, reply: errand.done(reply))


PLANTS = [
    answering_before_the_sync,
    no_duplicate_check,
    accepting_a_stale_epoch,
    releasing_an_outbox_early,
    voting_with_a_wiped_disk,
    ignoring_the_list_of_relays,
    keeping_a_subscription_that_has_ended,
    handing_out_a_key_twice,
    replaying_one_message_too_few,
    dropping_dead_letters,
    keeping_exchanges_out_of_the_log,
    republishing_in_two_steps,
    acknowledging_a_post_that_failed,
]

# What a world must have to show a bug. The others need nothing, and plain worlds run fastest.
_NEEDS = {
    ignoring_the_list_of_relays: "relays",
    handing_out_a_key_twice: "workshop",
    replaying_one_message_too_few: "workshop",
    dropping_dead_letters: "workshop",
    keeping_exchanges_out_of_the_log: "devices",
    republishing_in_two_steps: "rules",
    acknowledging_a_post_that_failed: "rules",
}


# Where the bugs that few worlds show were last found. A change to the cores may move them, and
# then the search only takes longer.
_FIRST_SEEDS = {
    accepting_a_stale_epoch: 57,
    releasing_an_outbox_early: 16,
    voting_with_a_wiped_disk: 35,
    ignoring_the_list_of_relays: 607,
    keeping_a_subscription_that_has_ended: 31,
    replaying_one_message_too_few: 25,
}


def seeds_for(plant):
    for seed in range(_FIRST_SEEDS.get(plant, 0), 5000):
        world = World(seed)
        parts = {
            "relays": len(world.sites) > 2,
            "workshop": world.workshop,
            "devices": world.has_devices,
            "rules": world.rules,
        }
        has = [name for name, part in parts.items() if part]
        if (has or [None]) == [_NEEDS.get(plant)] and len(world.sites) <= 6:
            yield seed
