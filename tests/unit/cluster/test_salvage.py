"""What salvage takes from an old generation's folders, and what it knows to pass over."""

import msgspec
import pytest

from meshmq import envelope
from meshmq.envelope import Header, Stamp
from meshmq.errors import MeshMQError
from meshmq.wire import DeadLetter, MessageDisposition
from meshmq_consensus.membership import Member, Membership
from meshmq_consensus.segment import MEMBERSHIP
from meshmq_node.cluster.recovery import salvage, salvage_mark
from meshmq_node.protocols.amqp import composites, message_mapping, sections
from meshmq_node.protocols.amqp.value_types import Map
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.commands import ProducerSequence
from meshmq_node.statemachine.effects import DeliveryHistory
from meshmq_node.statemachine.mqtt.commands import Sender
from meshmq_node.statemachine.rules import commands as rule_commands
from meshmq_node.statemachine.rules.parts import Rule
from meshmq_node.statemachine.salvage import apply_commands
from meshmq_node.statemachine.salvage.commands import OldStreamConfirmed
from meshmq_node.statemachine.salvage.ledger import SalvageLedger
from meshmq_node.statemachine.settings import TenantSettings
from tests.support.memory_node import STAMP
from tests.support.old_folders import Folder, message, packed, quiet
from tests.support.state_machine import TENANT, bind, connect, far_interest, snapshot_of

DEAD = "#DEAD_MSG_QUEUE"


@pytest.fixture
def old():
    site = Folder().start()
    site.put("q")
    return site


def settle(site, name, start, end, verdict=MessageDisposition.ACK):
    site.run(bind(1, name, credit=100))
    epoch = site.state.find_queue(TENANT, name).epoch
    site.run(commands.Settle(1, epoch, verdict, [(start, end)]))
    site.run(commands.Unbind(1))


def numbered(site, sequence, floor=0, is_resend=False):
    return {"numbering": ProducerSequence(bytes(16), sequence, floor, site.now_ms, not is_resend)}


def imported(number, *bodies, lowest=0):
    stamp = Stamp("far-life", 7, number, 1_000_000, "", "")
    return commands.Import(TENANT, "far", "far-life", number, (0, lowest), stamp, packed(*bodies))


def dead_letters(site, name=DEAD):
    backlog = site.state.find_queue(TENANT, name).backlog
    return [backlog.dead_letter(at) for span in backlog.held for at in range(*span)]


def test_a_message_goes_only_where_it_was_still_owed_and_keeps_its_id_and_header(old):
    old.put("twin")
    old.run(far_interest(1, "t"))
    old.put_out("0")
    live = old.twin().promote()
    live.put("newcomer")
    header = Header((("colour", "red"),), key="k", priority=7)
    old.put_out("1", "2", "3", "4", header=header)
    settle(old, "q", 0, 3)
    settle(old, "twin", 4, 5, MessageDisposition.REJECT)
    old.run(commands.Release("far", TENANT, "life", 4))

    assert live.salvaged(old) == 4
    held = {name: live.bodies(name) for name in ("q", "twin", "far", "newcomer", DEAD)}
    assert held == {"q": "0 3 4", "twin": "0 1 2 3", "far": "0 4", "newcomer": "", DEAD: "4"}
    assert dead_letters(live) == [DeadLetter("rejected", "twin")]
    stamp, last = live.held("q")[-1]
    assert stamp == old.held("q")[-1][0]
    marked = (("colour", "red"), ("meshmq_salvaged", True))
    assert envelope.header_of(last) == Header(marked, key="k", priority=7)


def test_the_mark_keeps_unknown_fields_and_never_overfills_a_header():
    unknown = envelope.pack(b"t", msgspec.msgpack.encode({"zz": [1]}), b"body")
    once = salvage_mark.marked(unknown)
    fields = {"zz": [1], "p": [["meshmq_salvaged", True]]}
    assert once == envelope.pack(b"t", msgspec.msgpack.encode(fields), b"body")
    assert salvage_mark.marked(once) == once
    (full,) = packed("body", header=Header((("a", "x" * 65_520),)))
    assert salvage_mark.marked(full) == full


@pytest.mark.parametrize("given", [[], [("colour", "red")]])
def test_an_amqp_consumer_sees_the_mark_on_an_amqp_publishers_message(given):
    sent = sections.encode(sections.APPLICATION_PROPERTIES, Map(given)) if given else b""
    sent = composites.encode(sections.Properties(subject="s")) + sent
    sent += sections.encode(sections.DATA, b"body")
    stored = salvage_mark.marked(message_mapping.to_envelope(sent, "t", 100)[0])
    delivered = message_mapping.from_envelope(stored, STAMP, DeliveryHistory(), 0)
    found = sections.split(delivered)
    assert list(found.application_properties) == [*given, ("meshmq_salvaged", True)]
    assert found.properties.subject == "s" and delivered.endswith(b"body")


def test_a_last_value_that_was_long_on_its_way_replaces_the_inherited_one(old):
    old.put("last", last_value="one")
    old.run(imported(0, "first"))
    live = old.twin().promote()
    old.run(imported(1, "second"))
    live.salvage(old)
    assert live.bodies("last") == "second"


@pytest.mark.parametrize("is_longest_first", [False, True])
def test_folders_whose_logs_end_at_different_places_give_each_message_once(old, is_longest_first):
    live = old.twin().promote()
    old.put_out("1", "2")
    short = old.twin()
    settle(old, "q", 0, 1)
    old.commits = False
    old.put_out("3")
    for folder in (old, short, old) if is_longest_first else (short, old, short):
        live.salvage(folder)
    # Only the longer log knows that the first was delivered.
    assert live.bodies("q") == ("2 3" if is_longest_first else "1 2 3")


@pytest.mark.parametrize("is_deposed_first", [False, True])
def test_a_batch_that_two_leaders_logged_at_different_places_is_stored_once(old, is_deposed_first):
    old.send("other", 0)
    live, deposed = old.twin().promote(), old.twin()
    deposed.commits = False
    deposed.send("other", 1, message("resent"))
    old.term += 1
    old.put_out("first")
    old.send("other", 1, message("resent"))
    for folder in (deposed, old) if is_deposed_first else (old, deposed):
        live.salvage(folder)
    assert sorted(live.bodies("q").split()) == ["first", "resent"]


def test_entries_that_the_old_site_replaced_within_the_fork_are_salvaged(old):
    old.run(far_interest(1, "t"))
    old.commits = False
    old.put_out("shared")
    live = old.twin()
    live.commits = False
    live.put_out("replaced")
    live.promote()
    old.term, old.commits = old.term + 1, True
    old.put_out("accepted")
    # That site may have confirmed the live site's message, which has the same number.
    live.run(OldStreamConfirmed("far", TENANT, "life", 2))
    live.salvage(old)
    assert live.bodies("q") == live.bodies("far") == "shared replaced accepted"


def test_what_another_site_is_known_to_have_is_not_sent_to_it_again(old):
    old.run(far_interest(1, "t"))
    live = old.twin().promote()
    old.put_out("1", "2", "3")
    live.run(OldStreamConfirmed("far", TENANT, "life", 2))
    live.salvage(old)
    assert (live.bodies("q"), live.bodies("far")) == ("1 2 3", "3")


def test_a_live_site_several_generations_on_takes_from_each_earlier_one(old):
    second = old.twin().promote()
    old.put_out("first's")
    second.put_out("inherited")
    third = second.twin().promote("third")
    second.salvage(old)
    second.put_out("second's")
    third.salvage(second)
    assert third.bodies("q") == "inherited first's second's"


def test_a_clients_resend_is_stored_once_whether_it_comes_before_salvage_or_after(old):
    old.put_out("0", **numbered(old, 0))
    live = old.twin().promote()
    old.put_out("1", "2", "3", "4", **numbered(old, 1))
    live.put_out("2", **numbered(live, 2, floor=2, is_resend=True))
    assert live.salvaged(old) == 3
    answer = live.put_out("3", "4", "5", **numbered(live, 3, floor=3, is_resend=True))
    assert live.bodies("q") == "0 2 1 3 4 5"
    assert [(each.count, each.incarnation) for each in answer.outcomes] == [
        (2, "life"),
        (1, "second"),
    ]


def test_a_resend_is_remembered_after_its_client_is_forgotten_unless_it_was_refused(old):
    live = old.twin().promote()
    old.put_out("0", "1", **numbered(old, 0))
    live.put("q", max_messages=1)
    live.put_out("0", "1", **numbered(live, 0, is_resend=True))
    live.put("q")
    live.state.producers.by_id.clear()
    live.salvage(old)
    assert live.bodies("q") == "0 1"


def test_a_retry_with_an_idempotency_key_is_stored_once(old):
    live = old.twin().promote()
    keys = [{"once": commands.IdempotencyKey(bytes([each]) * 16, bytes(8))} for each in range(2)]
    old.put_out("early", **keys[0])
    old.put_out("late", **keys[1])
    live.put_out("early", **keys[0])
    live.salvage(old)
    live.put_out("late", **keys[1])
    assert live.bodies("q") == "early late"


def test_a_batch_that_a_promoted_node_sent_to_both_leaders_is_stored_once(old):
    old.send("heir", 0)
    live = old.twin().promote(heirs=("heir",))
    for site in (old, live):
        site.send("heir", 1, message("both"))
    live.apply(commands.Batch("heir", 2, 0, []))
    assert (live.salvaged(old), live.bodies("q")) == (0, "both")


def invoice_for_an_order(site):
    """Hand an order to a consumer on node "heir", and return the transaction that it makes."""
    site.put("orders", subscriptions=("order",))
    site.put_out("order", topic="order")
    site.send("heir", 0, bind(1, "orders"))
    epoch = site.state.find_queue(TENANT, "orders").epoch
    ack = commands.Settle(1, epoch, MessageDisposition.ACK, [(0, 1)])
    transaction = commands.Transaction([commands.Settlement("orders", ack)], [])
    return message("invoice", transaction=transaction)


@pytest.mark.parametrize(("is_numbered", "salvaged"), [(True, "invoice"), (False, "")])
def test_a_transaction_that_the_live_site_refused_is_salvaged_if_a_resend_may_have_been_accepted(
    old, is_numbered, salvaged
):
    commit = invoice_for_an_order(old)
    commit.numbering = numbered(old, 0)["numbering"] if is_numbered else None
    live = old.twin().promote(heirs=("heir",))
    for site in (old, live):
        site.send("heir", 1, commit)
    assert (old.bodies("q"), live.bodies("q")) == ("invoice", "")
    live.salvage(old)
    assert live.bodies("q") == salvaged


@pytest.mark.parametrize(
    ("is_async", "is_committed", "heirs", "salvaged"),
    [
        (False, False, ("standby",), "plain"),
        (True, False, ("standby",), "invoice plain"),
        (False, True, ("standby",), "invoice plain"),
        (False, False, (), "invoice plain"),
    ],
    ids=["sync", "async chosen unheard", "committed", "restored"],
)
def test_a_transaction_is_left_out_only_if_sync_mode_kept_it_from_committing(
    old, is_async, is_committed, heirs, salvaged
):
    members = Member("node", "eu1", ""), Member("standby", "eu2", "", is_standby=True)

    def choose_mode(site, *, is_async):
        change = MEMBERSHIP + msgspec.msgpack.encode(Membership(members, is_async=is_async))
        site.index += 1
        site.store.log.append((site.index, site.term, change))

    commit = invoice_for_an_order(old)
    live = old.twin()
    for site in (old, live):
        choose_mode(site, is_async=False)
        site.run(commands.Barrier())
    live.promote(heirs=heirs, is_in_doubt=False)
    old.commits = is_committed
    choose_mode(old, is_async=is_async)
    old.send("heir", 1, commit)
    old.send("heir", 2, message("plain"))
    live.salvage(old)
    assert (live.bodies("orders"), live.bodies("q")) == ("order", salvaged)


@pytest.mark.parametrize("is_resent_first", [False, True])
def test_imports_that_were_confirmed_come_back_and_those_resent_are_stored_once(
    old, is_resent_first
):
    old.run(imported(0, "0"))
    live = old.twin().promote()
    old.run(imported(1, "1", "2", "3"))
    resend = imported(3, "3", "4", lowest=3)
    if is_resent_first:
        live.run(resend)
    live.salvage(old)
    live.run(resend)
    assert live.bodies("q") == ("0 3 4 1 2" if is_resent_first else "0 1 2 3 4")


def test_a_rules_output_is_salvaged_only_if_the_live_rule_lacks_its_input(old):
    old.run(rule_commands.PutPart(TENANT, "r", Rule(subscriptions=("in",))))
    old.put_out("a", topic="in")
    live = old.twin().promote()
    old.put_out("b", "c", topic="in")
    old.run(commands.Bind(1, TENANT, "#RULE/r", 10, "", owner=rule_commands.BINDING_OWNER))
    claim = rule_commands.Claim("r", 1, old.state.find_queue(TENANT, "#RULE/r").epoch)
    old.put_out("A", "B", source=rule_commands.RuleInput(claim, 0, bytes(2)))
    live.salvage(old)
    assert (old.bodies("q"), live.bodies("q"), live.bodies("#RULE/r")) == ("A B", "B", "a c")


def test_sessions_and_retained_messages_are_salvaged_and_no_newer_value_is_replaced(old):
    old.put("last", last_value="one")
    connect(old, 1, "t")
    live = old.twin().promote()
    old.put_out("old", sender=Sender(retain=True))
    old.put_out("kept", topic="u", sender=Sender(retain=True))
    live.put_out("new", sender=Sender(retain=True))
    newest = live.state.tenants[TENANT].mqtt.retained.records["t"]
    live.salvage(old)
    (session,) = live.state.tenants[TENANT].mqtt.members
    assert (live.bodies(session), live.bodies("last")) == ("new old", "new")
    assert dead_letters(live) == [DeadLetter("superseded", "last")]
    records = live.state.tenants[TENANT].mqtt.retained.records
    assert (records["t"], list(records)) == (newest, ["t", "u"])


def test_what_was_owed_to_a_queue_or_site_that_is_missing_becomes_a_dead_letter(old):
    live = old.twin().promote()
    old.put("later")
    old.run(far_interest(1, "t"))
    connect(old, 1, "t")
    connect(old, 2, "t")
    old.put_out("1")
    before = snapshot_of(live.state)
    first, _ = live.salvager(old).commands()
    forecast = apply_commands.forecast(live.state, first)
    assert snapshot_of(live.state) == before
    assert live.salvage(old)[0] == forecast
    session = next(iter(old.state.tenants[TENANT].mqtt.members))
    origins = ["later", session, "#OUTBOX/far"]
    assert dead_letters(live) == [DeadLetter("no-destination", each) for each in origins]


def test_a_full_queue_stops_salvage_which_then_goes_on_in_order(old):
    live = old.twin().promote()
    live.put("q", max_messages=2)
    old.put_out("1", "2", "3")
    old.put_out("4")
    first, *rest = live.salvage(old)
    assert (first.stored, first.problem.code) == (2, "queue-full")
    assert rest == [apply_commands.OUT_OF_ORDER] * 2
    live.put("q")
    assert (live.salvaged(old), live.bodies("q")) == (2, "1 2 3 4")


def test_a_tenant_that_is_missing_or_was_made_separately_needs_the_operators_word(old):
    live = old.twin().promote()
    old.run(commands.PutTenant("shop", TenantSettings()))
    old.run(commands.PutQueue("shop", "q", commands.QueueChanges(subscriptions=("t",)), True))
    old.put_out("1", tenant="shop")
    with pytest.raises(MeshMQError, match="'shop', which the live site lacks"):
        live.salvage(old, new_tenants=["shop"])
    live.run(commands.PutTenant("shop", TenantSettings()))
    with pytest.raises(MeshMQError, match="made separately"):
        live.salvage(old)
    assert live.salvaged(old, new_tenants=["shop"]) == 1


def test_only_an_earlier_generation_of_the_same_live_site_is_salvaged(old):
    live, isolated = old.twin().promote(), old.twin().promote()
    isolated.state.is_isolated = True
    for site, folder, code in [
        (live, Folder("stranger").start(), "wrong-site"),
        (live, live.twin(), "nothing-to-salvage"),
        (old, live, "wrong-generation"),
        (isolated, old, "site-isolated"),
    ]:
        with pytest.raises(MeshMQError) as refusal:
            site.salvager(folder)
        assert refusal.value.code == code


def test_a_copy_that_was_restored_under_another_name_is_another_site(old):
    copy = salvage.describe(old.twin().promote().state, "staging")
    with pytest.raises(MeshMQError, match="leads to site staging"):
        salvage.Salvager(salvage.examine(old.disk, quiet), copy, quiet)


def test_the_ledger_is_bounded_and_never_forgets_a_gap():
    ledger, stream = SalvageLedger(), ("far", TENANT, "far-life")
    for start in range(0, 1000, 2):
        ledger.record_gap(stream, start, start + 1)
        ledger.record_stored((TENANT, b"client"), start, start + 1)
    gaps = ledger.gaps[stream]
    assert len(gaps) == len(ledger.stored[TENANT, b"client"]) == 64
    assert all(any(low <= each < high for low, high in gaps) for each in range(0, 1000, 2))


def test_in_sync_a_batch_that_the_old_voters_logged_again_is_stored_once(old):
    old.send("other", 0)
    live = old.twin()
    live.commits = old.commits = False
    live.send("other", 1, message("inherited"))
    live.promote(is_in_doubt=False)
    old.term += 1
    old.send("third", 0, message("new"))
    old.send("other", 1, message("inherited"))
    live.salvage(old)
    assert live.bodies("q") == "inherited new"


def test_what_came_to_the_live_site_first_and_then_to_the_old_one_is_stored_once(old):
    live = old.twin().promote()
    live.put_out("0", **numbered(live, 0))
    old.put_out("0", "1", **numbered(old, 0, is_resend=True))
    live.salvage(old)
    assert live.bodies("q") == "0 1"


def test_a_refusal_that_the_old_site_may_have_replaced_is_not_repeated(old):
    old.put("small", max_messages=1)
    old.put_out("filler")
    old.commits = False
    old.put_out("x", **numbered(old, 0))
    live = old.twin().promote(is_in_doubt=False)
    (outcome,) = live.put_out("x", **numbered(live, 0, is_resend=True)).outcomes
    assert outcome.problem.code == "outcome-unknown"


def test_a_resend_that_salvage_may_bring_is_not_called_refused(old):
    old.put("small", max_messages=1)
    live = old.twin().promote()
    live.put_out("filler")
    codes = [
        live.put_out("x", **numbered(live, at, at, is_resend)).outcomes[0].problem.code
        for at, is_resend in enumerate([True, False])
    ]
    assert codes == ["outcome-unknown", "queue-full"]


@pytest.mark.parametrize(("later_terms", "sent_again"), [(0, "3"), (1, "2 3"), (None, "2 3")])
def test_a_confirmation_covers_an_uncommitted_end_only_if_no_later_leader_sent_it(
    old, later_terms, sent_again
):
    old.run(far_interest(1, "t"))
    live = old.twin().promote()
    old.put_out("1")
    old.commits = False
    old.put_out("2", "3")
    term = None if later_terms is None else old.term + later_terms
    live.run(OldStreamConfirmed("far", TENANT, "life", 2, term))
    live.salvage(old)
    assert live.bodies("far") == sent_again


@pytest.mark.parametrize("is_salvaged_first", [True, False])
def test_a_clock_that_leaps_after_the_fork_repeats_nothing(old, is_salvaged_first):
    live = old.twin().promote()
    old.put_out("0", **numbered(old, 0))
    live.now_ms += 86_400_000
    live.put("other", subscriptions=())
    if is_salvaged_first:
        live.salvage(old)
    live.put_out("0", **numbered(live, 0, is_resend=is_salvaged_first))
    live.salvage(old)
    assert live.bodies("q") == "0"
