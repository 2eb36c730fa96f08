"""Every kind of command, applied after what it was meant for has changed."""

import pytest
from msgspec.structs import replace

from meshmq import envelope
from meshmq.topics import DEAD_MESSAGE_QUEUE, ENDPOINT_PREFIX, TEMPORARY_PREFIX
from meshmq.wire import QueueDeclaration
from meshmq_mesh.policy import Policy
from meshmq_node.base.context import Clock
from meshmq_node.base.memory import Pool
from meshmq_node.cluster.batching import Batcher
from meshmq_node.cluster.log_view import LogView
from meshmq_node.statemachine import commands, effects
from meshmq_node.statemachine.access.users import AuditEntry, Profile, User
from meshmq_node.statemachine.apply import late_commands
from meshmq_node.statemachine.commands import Batch, Bind, Guard
from meshmq_node.statemachine.entries import make_entry, open_entry
from meshmq_node.statemachine.mqtt.commands import Sender
from meshmq_node.statemachine.queues.lease import LeaseClaim
from meshmq_node.statemachine.queues.replay import ReplayPlan
from meshmq_node.statemachine.rules.commands import DeletePart, PutPart
from meshmq_node.statemachine.rules.parts import Receiver
from meshmq_node.statemachine.settings import LinkSettings, ReplayLogSettings, TenantSettings
from meshmq_node.statemachine.sites import withdrawn_subscriptions
from meshmq_node.statemachine.sites.forwarding_flags import Routing
from meshmq_node.statemachine.snapshot import state_snapshot
from tests.support import state_machine
from tests.support.state_machine import (
    TENANT,
    far_interest,
    imported,
    publish,
    put,
    snapshot_of,
)

ENTRY = AuditEntry(0, "eu1", "change", TENANT, "ann", "", "DELETE", "done")
ENDPOINT = ENDPOINT_PREFIX + "e"


class Site(state_machine.Site):
    def __init__(self):
        super().__init__()
        self.run(commands.RaiseVersion(2))

    def run_at(self, node, *batch, term=0, **knowledge):
        """Return the last command's result."""
        boot = self.state.boots.get(node)
        self.machine.node, self.index = node, self.index + 1
        whole = Batch(node, 1, boot.next_batch if boot else 0, list(batch), **knowledge)
        self.effects = self.machine.apply(self.index, self.now_ms, whole, term)
        self.machine.node = "node"
        return self.made(effects.Answered)[0].results[-1]


LOG = commands.PutReplayLog(TENANT, ReplayLogSettings())
REPLAY = commands.StartReplay(TENANT, "q", ReplayPlan())
QUEUE = put("q"), commands.DeleteQueue(TENANT, "q")
ENDPOINTS = put(ENDPOINT), commands.Retire(TENANT, ENDPOINT)
TENANT_T = commands.PutTenant("t", TenantSettings()), commands.DeleteTenant("t")
LOGS = LOG, commands.PutReplayLog(TENANT, None)
USER = commands.PutUser(TENANT, "u", User()), commands.PutUser(TENANT, "u", None)
PROFILE = commands.PutProfile(TENANT, "p", Profile()), commands.PutProfile(TENANT, "p", None)
PART = PutPart(TENANT, "r", Receiver()), DeletePart(TENANT, "receiver", "r")
LINK = commands.PutLink("l", LinkSettings()), commands.PutLink("l", None)
SITE = far_interest(1), commands.ForgetSite("far")
# What makes an object and what deletes it, and then a command that must not reach its successor.
CASES = [
    *((each, command) for each in (USER, PROFILE, PART, LINK) for command in each),
    (TENANT_T, TENANT_T[1]),
    (TENANT_T, commands.PutTenant("t", TenantSettings(max_bytes=1))),
    (LOGS, LOGS[1]),
    (LOGS, commands.PutReplayLog(TENANT, ReplayLogSettings(max_bytes=1))),
    (SITE, SITE[1]),
    (LOGS, commands.TrimReplayLog(TENANT, None)),
    (TENANT_T, commands.PutUser("t", "u", User())),
    (ENDPOINTS, ENDPOINTS[1]),
    ((REPLAY, commands.Barrier()), commands.CancelReplay(TENANT, "q")),
    *((QUEUE, command) for command in (QUEUE[1], REPLAY, commands.Purge(TENANT, "q"))),
    (QUEUE, put("q", max_messages=1, overflow="drop-oldest")),
    (ENDPOINTS, Bind(1, TENANT, ENDPOINT, 1, "", create=QueueDeclaration(("other",)))),
    (QUEUE, commands.Move(TENANT, DEAD_MESSAGE_QUEUE, 0, "q", False, [])),
    (QUEUE, Bind(1, TENANT, "q", 1, "", replay=ReplayPlan())),
    (QUEUE, commands.Apply([commands.PutPolicy(Policy()), QUEUE[1]], 100)),
    (QUEUE, commands.Noted(TENANT, 0, [QUEUE[1]], [])),
]


@pytest.mark.parametrize(("life", "late"), CASES, ids=[type(each).__name__ for _, each in CASES])
def test_a_command_acts_only_on_the_object_that_its_caller_saw(life, late):
    site, (make, delete) = Site(), life
    for command in (LOG, QUEUE[0], publish(1), make):
        site.run(command)
    seen_index = site.index
    for command in (delete, make, publish(3)):
        site.run(command)
    site.restore()
    assert site.run_at("away", Guard(seen_index=seen_index, audit=ENTRY), late) == (
        late_commands.OBJECT_REPLACED
    )
    assert site.depth("q") >= 3 and site.state.audit.entries() == []
    result = site.run_at("away", Guard(seen_index=site.index), late)
    assert result != late_commands.OBJECT_REPLACED


@pytest.mark.parametrize(
    "declare",
    [QUEUE[0], TENANT_T[0], LOG, Bind(1, TENANT, ENDPOINT, 1, "", create=QueueDeclaration(("t",)))],
)
def test_two_callers_can_declare_the_same_object_at_once(declare):
    site = Site()
    guard = Guard(seen_index=site.index)
    for node in ("one", "other"):
        assert not site.run_at(node, guard, declare)


def test_a_command_is_applied_and_audited_up_to_its_deadline_and_void_after_it():
    site = Site()
    site.put("q")
    site.publish(2)
    purge = commands.Purge(TENANT, "q")
    passed = Guard(deadline_ms=site.now_ms - 1, audit=ENTRY)
    assert site.run_at("away", passed, purge) == late_commands.DEADLINE_PASSED
    in_time = Guard(deadline_ms=site.now_ms, audit=ENTRY)
    assert site.run_at("away", in_time, commands.Purge(TENANT, "other")).code == "queue-not-found"
    assert (site.depth("q"), site.state.audit.entries()) == (2, [])
    assert site.run_at("away", passed, commands.Barrier(), in_time, purge) == 2
    assert site.state.audit.entries() == [replace(ENTRY, time_ms=site.now_ms)]


def test_interest_that_a_deposed_leader_took_from_an_earlier_incarnation_is_ignored():
    site, earlier = Site(), far_interest(5, "old")
    present = replace(far_interest(1, "new"), incarnation="second-life")
    site.run_at("node", Guard(term=2), present, term=2)
    assert site.run_at("away", Guard(term=1), earlier, term=2) == late_commands.OTHER_TERM
    assert list(site.state.sites["far"].interest) == present.added


def test_changes_from_semp_are_all_made_and_audited_or_none_is_made():
    site = Site()
    site.put("q")
    both = commands.Noted(TENANT, 0, [QUEUE[1], commands.DeleteQueue(TENANT, "other")], [])
    assert site.run_at("node", Guard(audit=ENTRY), both).code == "queue-not-found"
    assert site.state.find_queue(TENANT, "q") and site.state.audit.entries() == []


def test_what_waited_through_a_snapshot_still_says_when_it_was_asked():
    site, clock = Site(), Clock()
    batcher = Batcher(
        "away", 1, LogView(clock, lambda: site.state, lambda: site.index), Pool(2**30)
    )
    batcher.take_proposals("node", 1, clock.now)
    batcher.answer([None], clock.now)
    batcher.submit(publish(1))
    clock.now += 60
    batcher.start_next_boot()
    assert len(batcher.take_proposals("node", 2, clock.now)) == 1
    site.state.now_ms += 60_000
    batcher.answer([None], clock.now)
    entry = make_entry(0, batcher.take_proposals("node", 2, clock.now)[0].batch)
    assert open_entry(entry)[1].asked_ms == site.now_ms


def test_a_void_large_message_leaves_no_parts_for_the_next():
    site = Site()
    site.put("q")
    site.run_at("away", commands.Part(bytes(1000)))
    site.run_at("away", Guard(term=1), replace(imported(0, 1), large=True), term=2)
    assert (site.depth("q"), site.state.boots["away"].parts) == (0, [])


def test_what_a_deleted_tenants_clients_sent_never_reaches_its_namesake():
    site = Site()
    site.run(TENANT_T[0])
    known, entry = site.state.newest_tenant_index, replace(ENTRY, tenant="t")
    site.run(TENANT_T[1])
    site.run_at("away", commands.Audit([entry]), tenant_index=known)
    site.run(TENANT_T[0])
    site.run(replace(put("q"), tenant="t"))
    for late in (publish(1), imported(0, 1), Bind(1, TENANT, "q", 1, "")):
        result = site.run_at("away", replace(late, tenant="t"), tenant_index=known)
        assert result.code == "tenant-not-found"
    site.run_at("away", commands.Audit([entry]), tenant_index=known)
    assert site.state.audit.entries() == [entry.for_operator()] * 2
    assert site.state.tenants["t"].queued_bytes == 0


@pytest.mark.parametrize("order", [("old", "new"), ("new", "old")])
def test_the_later_connection_keeps_a_temporary_queue_whichever_is_applied_first(order):
    site, name = Site(), TEMPORARY_PREFIX + "mine"

    def bind(node, number):
        claim = LeaseClaim(1, 0, {"old": 10, "new": 20}[node])
        command = Bind(
            number, TENANT, name, 1, node, "", b"me", QueueDeclaration((), 1000), claim=claim
        )
        return site.run_at(node, command)

    for node in order:
        bind(node, 1)
    site.restore()
    assert bind("old", 2).code == "taken-over"
    site.run_at("new", commands.Unbind(1))
    # The queue has no consumer, but the old one must yield to the new one again.
    assert bind("old", 3) is None
    assert bind("new", 2) is None
    assert [each.node for each in site.state.find_queue(TENANT, name).consumers] == ["new"]


@pytest.mark.parametrize("is_retained", [True, False])
def test_a_late_value_replaces_an_older_one_and_its_own_nodes_but_no_newer(is_retained):
    site = Site()
    site.put("q", subscriptions=("a", "b"), last_value="none" if is_retained else "per-key")

    def send(node, topic, asked_ms):
        header = envelope.encode_header(envelope.Header(key=topic))
        packed = [envelope.pack(topic.encode(), header, b"value")]
        command = commands.Publish(TENANT, "", "", packed, sender=Sender(retain=is_retained))
        return site.run_at(node, command, asked_ms=asked_ms).outcomes[0].problem

    asked_ms = site.now_ms
    assert send("node", "a", asked_ms) is None
    site.now_ms += 1
    # This command was in flight as the node was cut off.
    assert send("away", "a", asked_ms) is None
    site.now_ms += 60_000
    assert send("node", "b", site.now_ms) is None
    site.run_at("away", commands.Barrier(), asked_ms=site.now_ms)  # Others' commands may go first.
    assert [send("away", topic, asked_ms) for topic in "aab"] == [
        None,
        None,
        late_commands.VALUE_OVERTAKEN,
    ]
    asked_ms, site.now_ms = site.now_ms, site.now_ms + 60_000  # The node is cut off a second time.
    assert send("node", "a", site.now_ms) is None
    site.restore()
    assert send("away", "a", asked_ms) == late_commands.VALUE_OVERTAKEN
    assert send("away", "b", site.now_ms) is None


def test_only_an_import_whose_own_queue_has_gone_is_a_dead_letter(monkeypatch):
    monkeypatch.setattr(withdrawn_subscriptions, "_PATTERNS_MAX", 2)
    site = Site()
    site.run(far_interest(1))
    site.put("picky", subscriptions=("t", "u"), selector="colour = 'red'")
    site.put("q")
    before = Routing("life", site.state.interest_version)
    site.run(QUEUE[1])
    after = Routing("life", site.state.interest_version)
    site.restore()

    def is_dead(topic, routing, published_ms=0):
        far, dead = site.state.sites["far"], site.depth(DEAD_MESSAGE_QUEUE)
        number = far.imported.get((TENANT, "far-life"), 0)
        command = replace(imported(number, 1, topic), routing=routing)
        site.run(replace(command, stamp=replace(command.stamp, time_ms=published_ms)))
        assert far.unselected + site.depth(DEAD_MESSAGE_QUEUE) == number + 1
        return site.depth(DEAD_MESSAGE_QUEUE) > dead

    assert [is_dead("t", before), is_dead("t", after), is_dead("u", before)] == [True, False, False]
    assert is_dead("t", None, site.now_ms) and not is_dead("t", None, site.now_ms + 3_600_000)
    assert is_dead("u", Routing("a life that was lost", 99))
    # Once the record of withdrawn subscriptions has overflowed, a doubtful message is kept.
    for name in "xy":
        site.put(name, subscriptions=(name,))
        site.run(commands.DeleteQueue(TENANT, name))
    assert is_dead("t", before) and not is_dead("t", after)


def test_epochs_of_a_new_incarnation_pass_all_earlier_ones_even_by_a_clock_that_is_behind():
    site = Site()
    site.put("q")
    backup, epochs = snapshot_of(site.state), []
    for wall_ms in (4_000_000_000_000, 4_000_000_000_001):
        state = state_snapshot.restore(backup)
        state.advance_epochs(wall_ms)
        epochs.append(state.find_queue(TENANT, "q").epoch)
    state.advance_epochs(0)
    epochs.append(state.add_tenant("t", TenantSettings()).dead_queue.epoch)
    assert 0 < epochs[0] < epochs[1] < epochs[2] < 2**53


def test_after_a_recovery_no_export_that_may_be_uncommitted_passes_for_accepted():
    site = Site()
    site.run(far_interest(1, "t"))
    keys = [{"once": commands.IdempotencyKey(bytes([each]) * 16, bytes(8))} for each in (1, 2)]
    numbers = [{"numbering": state_machine.numbered(each)} for each in (0, 1)]
    sure = site.publish(**keys[0]) + site.publish(**numbers[0])
    committed_index = site.index
    doubtful = site.publish(**keys[1]) + site.publish(**numbers[1])
    site.state.producers.doubt_exports_after(committed_index)
    site.state.accepted_keys.forget_exports_after(committed_index)
    assert site.publish(**keys[0]) + site.publish(**numbers[0]) == sure
    assert site.publish(**keys[1]) != doubtful[:1]
    assert site.publish(**numbers[1]) == ["outcome-unknown"]
