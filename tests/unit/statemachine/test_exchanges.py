"""Exchanges and bindings in the state machine."""

from random import Random

import pytest

from meshmq import envelope
from meshmq.envelope import Header, Stamp
from meshmq.errors import InvalidInput
from meshmq.topics import DEAD_MESSAGE_QUEUE, check_subscription, matches
from meshmq_node.base.exchange_topics import address_of, topic_for
from meshmq_node.protocols.amqp091.field_types import Timestamp
from meshmq_node.statemachine import commands, effects
from meshmq_node.statemachine.exchanges import apply_commands, checks
from meshmq_node.statemachine.exchanges.commands import (
    AddBinding,
    DeleteExchange,
    PutExchange,
    RemoveBinding,
)
from meshmq_node.statemachine.exchanges.settings import EXCHANGES_PASSED_MAX, ExchangeSettings
from meshmq_node.statemachine.settings import TenantSettings
from meshmq_node.statemachine.sites.forwarding_flags import Routing
from tests.support.state_machine import TENANT, Site, far_interest, snapshot_of


class Broker(Site):
    def __init__(self):
        super().__init__()
        self.state.raise_version(2)

    @property
    def tenant(self):
        return self.state.tenants[TENANT]

    def exchange(self, name, kind="direct", **settings):
        return self.run(PutExchange(TENANT, name, ExchangeSettings(kind, **settings)))

    def bind(self, source, queue, key="", **arguments):
        if queue not in self.tenant.queues:
            self.put(queue, subscriptions=())
        return self.run(AddBinding(TENANT, checks.binding(source, queue, key, arguments)))

    def unbind(self, source, queue, key="", **arguments):
        return self.run(RemoveBinding(TENANT, checks.binding(source, queue, key, arguments)))

    def join(self, source, destination, key=""):
        return self.run(AddBinding(TENANT, checks.binding(source, destination, key, {}, True)))

    def arrivals(self, command):
        """Return the queues that gained a message, once for each."""
        before = {name: self.depth(name) for name in self.tenant.queues}
        self.result = self.run(command)
        return sorted(name for name in before for _ in range(self.depth(name) - before[name]))

    def send(self, exchange, key="", **headers):
        return self.arrivals(commands.Publish(TENANT, "", "c", [message(exchange, key, headers)]))

    def receive(self, exchange, key="", version=None, **headers):
        """Import a message that another site routed by this version of our interest."""
        number = self.state.site("far").imported.get((TENANT, "far-life"), 0)
        stamp, packed = Stamp("far-life", 1, 0, 0, "", ""), message(exchange, key, headers)
        command = commands.Import(TENANT, "far", "far-life", number, (0, 0), stamp, [packed])
        command.routing = Routing("life", version or self.state.interest_version)
        return self.arrivals(command)


def message(exchange, key, headers):
    header = envelope.encode_header(Header(tuple(headers.items())))
    return envelope.pack(topic_for(exchange, key).encode(), header, b"body")


@pytest.fixture
def broker():
    return Broker()


def words_match(wanted, words):
    if not wanted:
        return not words
    if wanted[0] == "#":
        return any(words_match(wanted[1:], words[at:]) for at in range(len(words) + 1))
    return bool(words) and wanted[0] in ("*", words[0]) and words_match(wanted[1:], words[1:])


def words_of(key):
    return key.split(".") if key else []


ODD_WORDS = ["a", "a", "b", "ab", "", "a*", ">", "a/b", "$x", "#P2P", "!a", "#noexport", "*", "#"]


@pytest.mark.parametrize("exchange", ["amq.topic", "x/*", "amq.direct"])
def test_keys_match_as_their_words_do_and_other_sites_are_asked_for_all_of_them(broker, exchange):
    random = Random(1)

    def key(words):
        return ".".join(random.choices(words, k=random.randrange(5)))

    broker.exchange("x/*", "topic", mesh=True)
    broker.exchange("amq.direct", mesh=True)
    bound = {f"q{n}": key(ODD_WORDS + ["*", "#"] * 4) for n in range(60)}
    for queue, pattern in bound.items():
        assert broker.bind(exchange, queue, pattern) is True
    interest = [pattern for tenant, _, pattern in broker.state.interest() if tenant]
    assert len(interest) == len(set(interest))
    for each in [key(ODD_WORDS) for _ in range(200)] + list(bound.values()):
        topic = topic_for(exchange, each)
        expected = [
            queue
            for queue, pattern in bound.items()
            if pattern == each
            or (exchange != "amq.direct" and words_match(words_of(pattern), words_of(each)))
        ]
        assert address_of(topic) == (exchange, each)
        assert [queue.name for queue in broker.tenant.route(topic).queues] == sorted(expected)
        assert not expected or any(matches(pattern, topic) for pattern in interest), each


def test_many_hashes_in_a_key_take_no_backtracking(broker):
    broker.bind("amq.topic", "q", "#.a." * 40 + "b")
    assert broker.send("amq.topic", "a." * 100 + "c") == []
    assert broker.send("amq.topic", "a." * 100 + "b") == ["q"]


def test_a_queue_gets_one_copy_however_many_ways_lead_to_it(broker):
    broker.put("q", subscriptions=("order/>",))
    broker.bind("amq.topic", "q", "order.*")
    broker.bind("amq.topic", "q", "#")
    broker.join("amq.topic", "amq.fanout", "#.new")
    broker.bind("amq.fanout", "q")
    assert broker.send("amq.topic", "order.new") == ["q"]


@pytest.mark.parametrize(
    "topic", ["#P2P/INBOX/a", "$reply/a", "#P2P/EXC/other/a", "#P2P/EXC/amq.topic/a", "#P2P/QTMP/a"]
)
def test_amq_topic_does_not_see_private_topics(broker, topic):
    broker.bind("amq.topic", "q", "#")
    assert broker.tenant.route(topic).queues == ()


@pytest.mark.parametrize(
    ("arguments", "headers", "is_taken"),
    [
        ({}, {}, True),
        ({"x-match": "any"}, {"a": 1}, False),
        ({"a": 1, "b": "x"}, {"a": 1}, False),
        ({"a": 1, "b": "x"}, {"a": 1.0, "b": b"x", "c": 2}, True),
        ({"x-match": "any", "a": 1, "b": "x"}, {"b": "x"}, True),
        ({"a": 1}, {"a": True}, False),
        ({"a": "True"}, {"a": True}, False),
        ({"a": None}, {"a": 5}, True),
        ({"a": None}, {}, False),
        ({"x-a": 1}, {}, True),
        ({"x-match": "all-with-x", "x-a": 1}, {}, False),
        ({"x-match": "any-with-x", "x-a": 1}, {"x-a": 1}, True),
    ],
)
def test_headers_decide(broker, arguments, headers, is_taken):
    broker.bind("amq.headers", "q", **arguments)
    assert broker.send("amq.headers", "any.key", **headers) == ["q"] * is_taken


def test_a_timestamp_in_a_binding_matches_the_number_that_a_message_has_for_it(broker):
    broker.bind("amq.headers", "q", at=Timestamp(5))
    assert [broker.send("amq.headers", at=each) for each in (5, 6)] == [["q"], []]


def test_neighbours_with_one_topic_part_by_their_headers(broker):
    broker.exchange("h", "headers", alternate="amq.fanout")
    broker.bind("h", "odd", n=1)
    broker.bind("amq.fanout", "rest")
    batch = [message("h", "", {"n": n % 2}) for n in range(5)]
    assert broker.arrivals(commands.Publish(TENANT, "", "c", batch)) == ["odd"] * 2 + ["rest"] * 3


def test_cycles_of_bindings_and_of_alternates_end(broker):
    broker.exchange("a", "fanout")
    broker.exchange("b", alternate="c")
    broker.exchange("c", alternate="b")
    for source, destination in ("aa", "ab"):
        broker.join(source, destination)
    broker.join("c", "a", "k")
    broker.bind("c", "q", "k")
    assert broker.send("a", "k") == ["q"]
    assert broker.send("a", "other") == []


def test_a_message_may_pass_only_so_many_exchanges(broker):
    for n in range(EXCHANGES_PASSED_MAX + 1):
        broker.exchange(f"x{n}", "fanout", alternate=f"x{n + 1}", mesh=True)
    broker.bind(f"x{EXCHANGES_PASSED_MAX}", "q")
    broker.join("x0", "x1")
    assert (broker.send("x1"), broker.send("x0")) == (["q"], [])
    assert broker.result.outcomes[0].problem.code == "limit-reached"
    assert broker.receive("x0") == [DEAD_MESSAGE_QUEUE]


def test_an_alternate_gets_only_what_no_binding_takes(broker):
    broker.exchange("x", alternate="amq.fanout")
    broker.bind("amq.fanout", "rest")
    broker.bind("x", "q", "k")
    broker.join("x", "amq.direct", "nowhere")
    assert [broker.send("x", key) for key in ("k", "other", "nowhere")] == [["q"], ["rest"], []]


def test_an_internal_exchange_is_entered_only_through_another(broker):
    broker.exchange("inner", "fanout", internal=True)
    broker.bind("inner", "q")
    broker.join("amq.fanout", "inner")
    assert broker.send("inner") == []
    assert broker.result.outcomes[0].problem.code == "exchange-protected"
    assert broker.send("amq.fanout") == ["q"]


def test_deleting_a_queue_deletes_a_chain_of_auto_delete_exchanges(broker):
    for name in "abc":
        broker.exchange(name, "fanout", auto_delete=True)
    broker.join("a", "b")
    broker.bind("b", "q")
    broker.run(commands.DeleteQueue(TENANT, "q"))
    table = broker.tenant.exchanges
    assert [name for name in "abc" if name in table.by_name] == ["c"]
    assert (table.binding_count, table.levels) == (0, 0)


def test_a_queue_made_again_has_no_bindings(broker):
    broker.bind("amq.fanout", "q")
    assert broker.send("amq.fanout") == ["q"]
    broker.run(commands.DeleteQueue(TENANT, "q"))
    broker.put("q", subscriptions=())
    assert broker.send("amq.fanout") == []


def test_a_declaration_must_repeat_the_settings_and_leaves_mesh_alone(broker):
    broker.exchange("x", "topic", mesh=True)
    assert broker.run(PutExchange(TENANT, "x", ExchangeSettings("topic"), True)) is False
    assert broker.tenant.exchanges.by_name["x"].settings.mesh
    problem = broker.run(PutExchange(TENANT, "x", ExchangeSettings("fanout"), True))
    assert (problem.code, "type" in problem.message) == ("declared-otherwise", True)


def test_refusals_name_their_causes(broker):
    broker.exchange("x")
    broker.bind("x", "q")
    refusals = [
        broker.exchange("amq.mine"),
        broker.exchange("amq.direct", "fanout"),
        broker.exchange("amq.topic", "topic"),
        broker.run(DeleteExchange(TENANT, "amq.direct")),
        broker.exchange("x", "topic"),
        broker.run(DeleteExchange(TENANT, "x", if_unused=True)),
        broker.bind("missing", "q"),
        broker.join("x", "missing"),
        broker.bind("amq.headers", "q", **{"x-match": "most"}),
        broker.bind("x", DEAD_MESSAGE_QUEUE),
        broker.put("q", subscriptions=(), home="far"),
    ]
    assert [each.code for each in refusals] == [
        *["exchange-protected"] * 4,
        *["exchange-in-use"] * 2,
        *["exchange-not-found"] * 2,
        "invalid-binding",
        "invalid-setting",
        "queue-in-use",
    ]


@pytest.mark.parametrize(
    "given",
    [
        ("", "q"),
        ("x", "q", "k" * 250),
        ("x", "q", "\0"),
        ("x", "q", "." * 124),
        ("x", "q", "", {"a": float("nan")}),
        ("x", "q", "", {"a": float("inf")}),
        ("x", "q", "", {"a": [1]}),
        ("x", "q", "", {"a": 2**70}),
        ("x", "q", "", {"a": "v" * 3000}),
        ("x", "q", "", {str(n): n for n in range(33)}),
    ],
)
def test_a_bad_binding_is_refused_before_the_log(given):
    with pytest.raises(InvalidInput):
        checks.binding(*given)


def test_other_sites_accept_the_patterns_of_the_longest_key(broker):
    broker.exchange("x", "topic", mesh=True)
    assert broker.bind("x", "q", "." * 123 + "#")
    for _, _, pattern in broker.state.interest():
        check_subscription(pattern, on_queue=True)


def test_limits_hold(broker, monkeypatch):
    monkeypatch.setattr(apply_commands, "EXCHANGES_PER_TENANT_MAX", 1)
    monkeypatch.setattr(apply_commands, "TESTED_BINDINGS_PER_TENANT_MAX", 1)
    broker.run(commands.PutTenant(TENANT, TenantSettings(max_subscriptions=2)))
    assert (broker.exchange("a"), broker.exchange("b").code) == (True, "limit-reached")
    assert broker.bind("amq.topic", "q", "#.a") is True
    assert broker.bind("amq.topic", "q", "#.b").code == "limit-reached"
    assert broker.bind("amq.topic", "q", "b.#") is True
    assert broker.bind("amq.topic", "q", "c").code == "limit-reached"
    assert broker.put("other", subscriptions=("t",)).code == "limit-reached"


def test_a_snapshot_keeps_exchanges_and_bindings(broker):
    broker.exchange("h", "headers", mesh=True, alternate="amq.fanout")
    broker.bind("h", "q", a=b"\xff", b=1.5)
    broker.bind("amq.fanout", "rest")
    before, interest = snapshot_of(broker.state), broker.state.interest()
    broker.restore()
    assert (snapshot_of(broker.state), broker.state.interest()) == (before, interest)
    assert (broker.send("h", a=b"\xff", b=1.5), broker.send("h")) == (["q"], ["rest"])


def test_changes_that_are_refused_together_leave_no_trace(broker):
    broker.bind("amq.direct", "q", "k")
    changes = [
        commands.DeleteQueue(TENANT, "q"),
        PutExchange(TENANT, "x", ExchangeSettings()),
        AddBinding(TENANT, checks.binding("x", "q")),
    ]
    assert broker.run(commands.Apply(changes, 0)).at == 2
    assert "x" not in broker.tenant.exchanges.by_name
    assert broker.send("amq.direct", "k") == ["q"]


def test_changes_that_are_made_together_may_remove_bindings_that_need_a_test(broker):
    broker.bind("amq.headers", "q", a=1)
    broker.bind("amq.topic", "q", "#.a")
    broker.put("new", subscriptions=())
    added = AddBinding(TENANT, checks.binding("amq.headers", "new", "", {"a": 1}))
    assert broker.run(commands.Apply([added, commands.DeleteQueue(TENANT, "q")], 0)) == 0
    assert (broker.send("amq.headers", a=1), broker.send("amq.topic", "a")) == (["new"], [])


def test_a_late_deletion_spares_an_exchange_that_was_made_again(broker):
    broker.exchange("x")
    seen = commands.Guard(seen_index=broker.index)
    broker.run(DeleteExchange(TENANT, "x"))
    broker.exchange("x")
    late = [seen, DeleteExchange(TENANT, "x")]
    broker.apply(commands.Batch("node", 1, broker.state.boots["node"].next_batch, late))
    assert broker.made(effects.Answered)[0].results[1].code == "object-replaced"


def test_only_a_mesh_exchange_goes_to_other_sites_or_asks_them(broker):
    broker.exchange("x", "fanout")
    broker.bind("x", "q")
    broker.run(far_interest(1, "#P2P/EXC/x/>"))
    topic, asked = topic_for("x", "k"), len(broker.state.interest())
    assert broker.tenant.route(topic).sites == ()
    broker.exchange("x", "fanout", mesh=True)
    assert broker.tenant.route(topic).sites == ("far",)
    assert len(broker.made(effects.InterestChanged)[0].added) == 2
    broker.run(DeleteExchange(TENANT, "x"))
    assert len(broker.made(effects.InterestChanged)[0].removed) == 2
    assert len(broker.state.interest()) == asked


@pytest.mark.parametrize("exchange", ["amq.fanout", "missing"])
def test_a_site_that_has_declared_nothing_exports_nothing_once_it_has_exchanges(exchange):
    site, topic = Site(), topic_for(exchange, "k")
    site.run(far_interest(1, f"#P2P/EXC/{exchange}/>"))
    assert site.state.tenants[TENANT].route(topic).sites == ("far",)
    site.run(commands.RaiseVersion(2))
    assert site.state.tenants[TENANT].route(topic).sites == ()
    site.restore()
    assert site.state.tenants[TENANT].route(topic).sites == ()


def test_true_and_1_make_two_bindings(broker):
    assert [broker.bind("amq.headers", "q", a=each) for each in (1, True, 1)] == [True, True, False]
    broker.unbind("amq.headers", "q", a=1)
    assert [broker.send("amq.headers", a=each) for each in (1, True)] == [[], ["q"]]


def test_an_import_that_bindings_turn_down_is_a_dead_letter_only_if_its_binding_went(broker):
    broker.run(far_interest(1))
    broker.exchange("h", "headers", mesh=True)
    broker.bind("h", "one", n=1)
    broker.bind("h", "two", n=2)
    assert (broker.receive("h", n=1), broker.receive("h", n=3)) == (["one"], [])
    before = broker.state.interest_version
    broker.unbind("h", "one", n=1)
    assert broker.receive("h", version=before, n=1) == [DEAD_MESSAGE_QUEUE]
    assert broker.receive("h", n=1) == []
    broker.run(DeleteExchange(TENANT, "h"))
    assert broker.receive("h", n=2) == [DEAD_MESSAGE_QUEUE]
