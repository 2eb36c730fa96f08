"""Mutants: deliberate bugs that the simulator must catch. Each takes a pytest MonkeyPatch.

`python -m tests.simulator.mutants` prints a fresh table of the seeds that catch them.
"""

import sys

import pytest
from msgspec.structs import replace

from meshmq.wire import MessageDisposition
from meshmq_consensus import hard_state
from meshmq_consensus.elections import Elections, era_of
from meshmq_consensus.leader import Leader
from meshmq_consensus.log import Log
from meshmq_consensus.messages import VoteRequest
from meshmq_mesh import topology
from meshmq_mesh.interest import InterestTable
from meshmq_mesh.policy import Policy
from meshmq_node.cluster import identity
from meshmq_node.cluster.fencing import Fencing
from meshmq_node.cluster.standby.takeover import Takeover
from meshmq_node.core.node import Core
from meshmq_node.delivery.consumers import Consumers
from meshmq_node.delivery.fan_out import FanOut
from meshmq_node.federation.forwarder import Forwarder
from meshmq_node.federation.forwarding_frames import Export
from meshmq_node.federation.remote_queues import frames as remote_frames
from meshmq_node.gateway.publish_order import PublishOrder
from meshmq_node.gateway.publishers import Publishers
from meshmq_node.rules.requests import Reply
from meshmq_node.rules.retries import RetryQueue
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.apply import (
    bulk_dead_letters,
    consumer_commands,
    displacement,
    late_commands,
    message_lifecycle,
    replay_commands,
    transaction_commands,
)
from meshmq_node.statemachine.history.message_history import Event
from meshmq_node.statemachine.mqtt import apply_commands
from meshmq_node.statemachine.producers import Producer, Producers
from meshmq_node.statemachine.queues import timetable
from meshmq_node.statemachine.queues.backlog import Column
from meshmq_node.statemachine.queues.keys import Keys
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.queues.ranges import Ranges
from meshmq_node.statemachine.rules.commands import Report
from meshmq_node.statemachine.tenant import Tenant
from tests.simulator import queue_workload, rule_workload, runner
from tests.simulator.events import Violation
from tests.simulator.faults import KINDS
from tests.simulator.host import Host
from tests.simulator.runner import has_remote_queues, run_seed, world_for
from tests.simulator.standby import operator
from tests.simulator.standby.world import StandbyWorld
from tests.simulator.transactions import clients as transactors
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
    patch.setattr(consumer_commands, "is_current", lambda consumer, epoch: True)


def releasing_an_outbox_early(patch):
    send = Forwarder._send

    def send_and_release(forwarder, site, content, *origin):
        send(forwarder, site, content, *origin)
        if isinstance(content, Export):
            end = content.number + sum(len(envelopes) for _, envelopes in content.runs)
            forwarder._batcher.submit(commands.Release(site, content.tenant, content.stream, end))

    patch.setattr(Forwarder, "_send", send_and_release)


def voting_with_a_wiped_disk(patch):
    """Keep a wiped node's identity, as a broker that knows its nodes by name would."""
    wipe = Host.wipe

    def wipe_all_but_identity(host):
        me = identity.read(host.disk)
        wipe(host)
        hard_state.create(host.disk, hard_state.HardState())
        identity.save(host.disk, me)

    patch.setattr(Host, "wipe", wipe_all_but_identity)


def ignoring_the_list_of_relays(patch):
    route = topology._Graph.route
    patch.setattr(topology._Graph, "route", lambda graph, node, relays: route(graph, node, None))


def relaying_past_the_export_list(patch):
    patch.setattr(Policy, "relays_for", lambda policy, *_: policy.relays)


def keeping_a_subscription_that_has_ended(patch):
    apply = InterestTable.apply
    patch.setattr(
        InterestTable, "apply", lambda table, change: apply(table, replace(change, removed=[]))
    )


def handing_out_a_key_twice(patch):
    patch.setattr(Keys, "chain", lambda keys, start, end: [(start, end)])


def replaying_one_message_too_few(patch):
    first_of = replay_commands.first_of
    patch.setattr(
        replay_commands, "first_of", lambda log, plan: min(first_of(log, plan) + 1, log.backlog.end)
    )


def dropping_dead_letters(patch):
    patch.setattr(
        message_lifecycle,
        "dead_letter",
        lambda state, queue, start, end, _: message_lifecycle.remove(
            state, queue, start, end, Event.DROPPED
        ),
    )


def emptying_a_queue_for_a_replay(patch):
    patch.setattr(displacement, "displace", message_lifecycle.purge)


def deleting_all_that_a_cancelled_replay_brought(patch):
    def withdraw(state, queue, replay, start, end):
        message_lifecycle.force_remove(state, queue, start, end, Event.REMOVED)

    patch.setattr(displacement, "withdraw", withdraw)


def ending_a_session_with_its_messages(patch):
    patch.setattr(bulk_dead_letters, "schedule_session_queue", lambda state, queue: 0)


def dead_lettering_once_for_each_session(patch):
    step = bulk_dead_letters.step

    def forget_and_step(state, queue):
        state.tenants[queue.tenant].mqtt.dead_positions = Ranges()
        return step(state, queue)

    patch.setattr(bulk_dead_letters, "step", forget_and_step)


def keeping_exchanges_out_of_the_log(patch):
    """Keep QoS 2 exchanges out of the log, so each node knows only its own clients' packet ids."""
    patch.setattr(apply_commands, "_record_exchanges", lambda session, command: None)


def republishing_in_two_steps(patch):
    """Republish as a client would: publish, and acknowledge once that is accepted."""

    def republish(publishers, login, run, source, answer, cost_ns):
        def acknowledge(outcomes):
            publishers._batcher.submit(Report(source.claim, [(source.start, source.fates)]))
            answer(outcomes)

        publishers.publish(login, run, acknowledge)

    patch.setattr(Publishers, "republish", republish)


def acknowledging_a_post_that_failed(patch):
    patch.setattr(
        RetryQueue, "_failed", lambda retry_queue, pending, reply: pending.done(Reply(200))
    )


def storing_nothing_in_a_temporary_queue(patch):
    enqueue = message_lifecycle.enqueue

    def enqueue_unless_temporary(state, queue, *rest, **options):
        if queue.lease is None:
            enqueue(state, queue, *rest, **options)

    patch.setattr(message_lifecycle, "enqueue", enqueue_unless_temporary)


def emptying_a_temporary_queue_when_its_client_returns(patch):
    bind = consumer_commands.bind

    def empty_and_bind(state, node, command, *rest):
        if (queue := state.find_queue(command.tenant, command.queue)) and queue.lease:
            message_lifecycle.purge(state, queue)
        return bind(state, node, command, *rest)

    patch.setattr(consumer_commands, "bind", empty_and_bind)


def halving_a_grace_period(patch):
    lease = consumer_commands.Lease
    patch.setattr(
        consumer_commands, "Lease", lambda owner, ms, *a, **k: lease(owner, ms // 2, *a, **k)
    )


def delivering_no_direct_message(patch):
    patch.setattr(FanOut, "deliver", lambda *_: None)
    patch.setattr(FanOut, "deliver_shared", lambda *_: None)


def delivering_no_direct_message_from_another_node(patch):
    patch.setattr(Core, "deliver_direct", lambda *_: None)


def freeing_the_key_of_a_message_that_will_expire(patch):
    """The message's back-off outlasts its time to live, so it is sure to end as a dead letter."""
    retry = message_lifecycle._retry

    def retry_and_free(state, queue, start, end, failures):
        retry(state, queue, start, end, failures)
        runs = [run for _, block in queue.expiry_times.blocks for run in block]
        expiring = {at for run in runs for at in range(*timetable._span(run))}
        for at in range(start, end):
            if at in expiring and at in queue.backing_off:
                for first in queue.keys.unchain(at, at + 1):
                    queue.offer(*first)
                queue.backlog.set_value(Column.AFTER, at, 0)

    patch.setattr(message_lifecycle, "_retry", retry_and_free)


def letting_a_late_bind_evict_the_consumer(patch):
    patch.setattr(late_commands, "is_superseded_claim", lambda *_: False)


def letting_qos_0_overtake(patch):
    patch.setattr(PublishOrder, "must_wait", lambda *_: False)


def keeping_a_message_for_a_member_that_is_away(patch):
    patch.setattr(Tenant, "_prospect", lambda tenant, site, group: bool(site))


def obeying_a_deposed_leader(patch):
    patch.setattr(late_commands, "is_of_other_term", lambda *_: False)


def two_active_consumers_at_two_sites(patch):
    """The remote consumer's lease outlasts the home's patience."""
    patch.setattr(remote_frames, "LEASE_S", 60)


def activating_a_standby_within_the_lease(patch):
    patch.setattr(Queue, "fence", lambda *_: None)


def committing_without_the_standby(patch):
    commit_max = Leader._commit_max

    def unless_swapping(leader):
        log = leader._log
        return commit_max(leader) if log.membership.is_swapping else log.synced_index

    patch.setattr(Leader, "_commit_max", unless_swapping)


def promoting_a_shorter_log(patch):
    """The standby node with the shortest log stands, and the others vote for it."""
    choose, receive = Takeover.choose, Elections.receive

    def choose_shortest(takeover):
        if not isinstance(chosen := choose(takeover), tuple):
            return chosen
        known = takeover.positions or {takeover._replica.id: takeover.position}
        return min(known.items(), key=lambda each: each[1].last)

    def vote_for_any_log(elections, peer, message, now):
        if isinstance(message, VoteRequest) and era_of(message.term) > era_of(message.last[0]):
            message = replace(message, last=elections._log.last)
        receive(elections, peer, message, now)

    patch.setattr(Takeover, "choose", choose_shortest)
    patch.setattr(Elections, "receive", vote_for_any_log)


def letting_an_old_generation_go_on(patch):
    hear = Fencing.hear

    def hear_only_as_an_heir(fencing, heard, *, is_established):
        hear(fencing, heard, is_established=False)

    patch.setattr(Fencing, "hear", hear_only_as_an_heir)


def committing_without_the_acknowledgements(patch):
    """A commit stores its messages, and gives back those that it should acknowledge."""
    commit = transaction_commands.commit

    def commit_and_release(state, boot, command, transaction, arrival):
        released = [
            replace(each, settle=replace(each.settle, verdict=MessageDisposition.RELEASE))
            for each in transaction.settlements
        ]
        return commit(state, boot, command, replace(transaction, settlements=released), arrival)

    patch.setattr(transaction_commands, "commit", commit_and_release)


def acknowledging_before_the_queues_are_checked(patch):
    """A transaction that a full queue refuses has acknowledged its messages all the same."""
    refusal = transaction_commands._settling_refusal

    def check_and_settle(boot, transaction, demand):
        if (problem := refusal(boot, transaction, demand)) is None:
            for each in transaction.settlements:
                consumer_commands.settle(demand._state, boot, each.settle)
        return problem

    patch.setattr(transaction_commands, "_settling_refusal", check_and_settle)


def applying_a_resent_commit_again(patch):
    """The client still gets the first answer, so only the queues can show it."""
    commit = transaction_commands._commit

    def commit_twice(*arguments):
        *others, repeats = arguments
        if repeats:
            commit(*others, 0)
        return commit(*arguments)

    patch.setattr(transaction_commands, "_commit", commit_twice)


def rewinding_nothing(patch):
    patch.setattr(Consumers, "rewind", lambda *_: False)


# What a world must have to show each bug, and the faults that show it best. Plain worlds run
# fastest, so no world has more than it needs.
_CONDITIONS = {
    answering_before_the_sync: (None, "site power cut"),
    no_duplicate_check: (None, "client dropped"),
    accepting_a_stale_epoch: (None, "consumer frozen with its node"),
    releasing_an_outbox_early: (None, "reset connection", "site power cut"),
    voting_with_a_wiped_disk: (None, "wiped node, with the only other copy away"),
    ignoring_the_list_of_relays: ("relays",),
    relaying_past_the_export_list: ("relays",),
    keeping_a_subscription_that_has_ended: (None, "client dropped"),
    handing_out_a_key_twice: ("queues",),
    replaying_one_message_too_few: ("queues",),
    dropping_dead_letters: ("queues",),
    emptying_a_queue_for_a_replay: ("queues",),
    deleting_all_that_a_cancelled_replay_brought: ("queues",),
    ending_a_session_with_its_messages: ("queues",),
    dead_lettering_once_for_each_session: ("queues",),
    keeping_exchanges_out_of_the_log: ("mqtt",),
    letting_qos_0_overtake: ("mqtt",),
    keeping_a_message_for_a_member_that_is_away: ("mqtt",),
    republishing_in_two_steps: ("rules", "handover", "site power cut", "power cut"),
    acknowledging_a_post_that_failed: ("rules",),
    storing_nothing_in_a_temporary_queue: ("queues",),
    emptying_a_temporary_queue_when_its_client_returns: ("queues", "site power cut"),
    halving_a_grace_period: ("queues",),
    delivering_no_direct_message: (None,),
    delivering_no_direct_message_from_another_node: (None,),
    freeing_the_key_of_a_message_that_will_expire: ("queues",),
    letting_a_late_bind_evict_the_consumer: ("queues", "temporary consumer cut off"),
    obeying_a_deposed_leader: ("mqtt", "leader cut off"),
    two_active_consumers_at_two_sites: ("remote",),
    activating_a_standby_within_the_lease: ("remote",),
    committing_without_the_standby: ("standby",),
    promoting_a_shorter_log: ("standby",),
    letting_an_old_generation_go_on: ("standby",),
    committing_without_the_acknowledgements: ("transactions",),
    acknowledging_before_the_queues_are_checked: ("transactions",),
    applying_a_resent_commit_again: ("transactions",),
    rewinding_nothing: ("transactions",),
}
MUTANTS = list(_CONDITIONS)

# The seed that last caught each mutant, if its first suitable seed does not. A change to the cores
# may move these seeds, and then the search takes a few seeds longer.
_FIRST_SEEDS = {
    answering_before_the_sync: 15,
    voting_with_a_wiped_disk: 16,
    ignoring_the_list_of_relays: 1171,
    relaying_past_the_export_list: 1171,
    keeping_a_subscription_that_has_ended: 21,
    deleting_all_that_a_cancelled_replay_brought: 140,
    letting_qos_0_overtake: 19,
    republishing_in_two_steps: 43,
    letting_a_late_bind_evict_the_consumer: 76,
    obeying_a_deposed_leader: 59,
    promoting_a_shorter_log: 520,
    two_active_consumers_at_two_sites: 166,
    activating_a_standby_within_the_lease: 50,
    rewinding_nothing: 11,
}


def bias_towards(mutant, patch):
    """Bias the worlds towards what shows this bug. The bias alone must break no invariant."""
    for kind in _CONDITIONS[mutant][1:]:
        patch.setitem(KINDS, kind, 200)
    if _CONDITIONS[mutant][0] == "standby":
        patch.setattr(operator, "FORCED_CHANCE", 1)
        patch.setattr(operator, "LAGGING_CHANCE", 1)
        patch.setattr(operator, "SPLIT_CHANCE", 0)
        patch.setattr(operator, "LOADS_S", [0.45])  # So that the nodes hear who lags.
        patch.setattr(operator, "ASYNC_CHANCE", int(mutant is letting_an_old_generation_go_on))
        patch.setattr(operator, "STANDBY_SIZES", [3 if mutant is promoting_a_shorter_log else 1])
    else:
        patch.setattr(runner, "has_standby", lambda seed: False)
    if _CONDITIONS[mutant][0] != "transactions":
        patch.setattr(runner, "has_transactions", lambda seed: False)
    patch.setattr(runner, "has_exchanges", lambda seed: False)
    if mutant is republishing_in_two_steps:
        patch.setattr(rule_workload, "DEPTHS_MAX", [None])  # So that only a fault can show it.
    if mutant is emptying_a_temporary_queue_when_its_client_returns:
        patch.setattr(queue_workload, "GRACES_MS", [max(queue_workload.GRACES_MS)])
    if mutant is freeing_the_key_of_a_message_that_will_expire:
        patch.setattr(queue_workload, "TTLS_MS", [None, 35])
        patch.setattr(queue_workload, "DISPOSITION_WEIGHTS", [45, 45, 5, 5])
    if mutant is acknowledging_before_the_queues_are_checked:
        # Otherwise a later commit shows it first, by being refused.
        patch.setattr(transactors, "KEEPING_CHANCE", 0)
    if mutant is applying_a_resent_commit_again:
        patch.setattr(transactors, "LOST_ANSWER_CHANCE", 0.2)
    if mutant is rewinding_nothing:
        patch.setattr(transactors, "ROLLBACK_CHANCE", 0.3)
    if mutant is obeying_a_deposed_leader:
        # A node that catches up from a snapshot drops the batches that it had sent.
        patch.setattr("tests.simulator.world.SNAPSHOTS_AFTER_BYTES", [2**20])


def seeds_for(mutant, first=None):
    for seed in range(_FIRST_SEEDS.get(mutant, 0) if first is None else first, 5000):
        if not isinstance(world := world_for(seed), World):
            continue
        parts = {
            "relays": len(world.sites) > 2,
            "queues": world.queue_workload,
            "mqtt": world.has_mqtt_workload,
            "rules": world.rules,
            "remote": has_remote_queues(seed),
            "standby": isinstance(world, StandbyWorld),
            "transactions": world.transactions,
        }
        has = [name for name, part in parts.items() if part]
        if (has or [None]) == [_CONDITIONS[mutant][0]] and len(world.sites) <= 6:
            yield seed


def run_until_caught(mutant, first=None):
    """Apply a mutant, and run seeds until one catches it. Return every run, with that one last."""
    runs = []
    with pytest.MonkeyPatch.context() as patch:
        bias_towards(mutant, patch)
        mutant(patch)
        for seed in seeds_for(mutant, first):
            runs.append(run_seed(seed))
            if isinstance(runs[-1].error, Violation):
                return runs
    raise AssertionError(f"no seed catches {mutant.__name__}")


def main(names):
    print("_FIRST_SEEDS = {")
    for mutant in (each for each in MUTANTS if each.__name__ in names or not names):
        *missed, caught = run_until_caught(mutant, 0)
        if missed:
            print(f"    {mutant.__name__}: {caught.seed},", flush=True)
        summary = f"{mutant.__name__}, after {len(missed)} misses: {caught.error}"
        print(summary[:200], file=sys.stderr)
    print("}")


if __name__ == "__main__":
    main(sys.argv[1:])
