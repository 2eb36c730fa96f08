"""The parts of rules that do no I/O. No test here opens a connection."""

import asyncio
import errno
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from yarl import URL

from meshmq import envelope
from meshmq.envelope import Header
from meshmq.errors import InvalidInput
from meshmq.templates.levels import Level
from meshmq_node.admin.services import rule_secrets
from meshmq_node.base import address_filter
from meshmq_node.gateway.topic_statistics import TopicStatistics
from meshmq_node.rules import request_templates, requests
from meshmq_node.rules.pipeline import Pipeline
from meshmq_node.rules.plans import Plan
from meshmq_node.rules.webhook_client import WebhookClient
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.machine import Machine
from meshmq_node.statemachine.rules import seen_topics
from meshmq_node.statemachine.rules.commands import BINDING_OWNER, Claim, PutPart, Report, RuleInput
from meshmq_node.statemachine.rules.parts import Receiver, Rule, TopicTemplate
from meshmq_node.statemachine.rules.rule_table import RuleTable
from meshmq_node.statemachine.settings import QueueChanges, TenantSettings
from meshmq_node.statemachine.snapshot import state_snapshot
from meshmq_node.statemachine.state import State
from tests.support.invariants import unaccounted
from tests.support.rule_events import CONTEXT, event_of

TEMPLATE = TopicTemplate(levels=(Level(text="out"),))


def pipeline_of(**rule):
    return Pipeline(Plan("default", "r", Rule(**rule), TEMPLATE), "eu", 1000)


@pytest.mark.parametrize(
    "address",
    [
        "169.254.7.7",
        "fe80::1",
        "fe80::1%eth0",
        "::ffff:169.254.7.7",
        "::169.254.7.7",
        "64:ff9b::a9fe:707",
        "2002:a9fe:707::",
        "fd00:ec2::254",
        "0.0.0.0",
        "::",
        "224.0.0.1",
        "255.255.255.255",
        "a.name",
    ],
)
def test_the_address_filter_refuses_link_local_addresses_in_every_form(address):
    everything = [address_filter.read_network("0.0.0.0/0"), address_filter.read_network("::/0")]
    assert all(
        address_filter.refusal(address, each, allow_private=True) for each in ([], everything)
    )


@pytest.mark.parametrize(
    ("networks", "allowed"),
    [
        ("", "10.0.0.1 10.1.0.1 ::ffff:10.1.0.1 127.0.0.1 ::1 192.0.2.1"),
        ("10.0.0.0/8", "10.0.0.1 10.1.0.1 ::ffff:10.1.0.1"),
        ("10.0.0.0/8 !10.1.0.0/16 ::1", "10.0.0.1 ::1"),
        ("!10.0.0.0/8 !127.0.0.0/8", "::1 192.0.2.1"),
    ],
)
def test_the_operator_can_restrict_the_rest(networks, allowed):
    listed = list(map(address_filter.read_network, networks.split()))
    every = "10.0.0.1", "10.1.0.1", "::ffff:10.1.0.1", "127.0.0.1", "::1", "192.0.2.1"
    found = [each for each in every if not address_filter.refusal(each, listed, allow_private=True)]
    assert found == allowed.split()


@given(st.text("a./\\?#@:&=%2eE \r\n'é", max_size=8), st.sampled_from(["", "/", "/p"]))
def test_a_value_changes_neither_the_host_nor_the_shape_of_a_url(value, base):
    address = request_templates.UrlTemplate(
        f"http://hook.invalid:81{base}", "/${value:@}?q=${value:@}", CONTEXT
    )
    if value in (".", ".."):
        with pytest.raises(InvalidInput, match="level of the URL"):
            address.render(event_of(value))
        return
    url = URL(address.render(event_of(value)), encoded=True)
    assert (url.host, url.port, url.user, url.fragment) == ("hook.invalid", 81, None, "")
    assert (url.parts[-1], dict(url.query)) == (value, {"q": value}) or not value
    assert url.raw_path.count("/") == 1 + (base == "/p")


def test_a_path_that_starts_with_a_value_is_still_a_path():
    address = request_templates.UrlTemplate("http://hook.invalid", "${value:@} $${x}", CONTEXT)
    assert address.render(event_of(".other")) == "http://hook.invalid/.other%20$%7Bx%7D"


@pytest.mark.parametrize(
    "url",
    [
        "",
        "ftp://hook.invalid",
        "http://",
        "http://a..invalid",
        "http://hook.invalid:99999",
        "http://me:pw@hook.invalid",
        "http://${value:a}/",
        "http://hook.invalid${value:a}",
        "http://hook.invalid/${value:a",
        "http://hook.invalid/${system:moon}",
    ],
)
def test_a_bad_url_is_refused(url):
    with pytest.raises(InvalidInput):
        request_templates.UrlTemplate(url, "", CONTEXT)


@pytest.mark.parametrize(
    ("failures", "retry_after", "expected"),
    [
        (1, "", 0.5),
        (3, "", 2),
        (10**6, "", 60),
        (1, " 7 ", 7),
        (5, "1", 8),
        (1, "Thu, 01 Jan 1970 00:00:30 GMT", 20),
        (1, "Thu Jan  1 00:00:30 1970", 20),
        (1, "9" * 5000, 3600),
        (1, "-5", 0.5),
        (1, "Thu, 99 Jan 99999 00:00:30 GMT", 0.5),
    ],
    ids=range(10),
)
def test_the_wait_doubles_and_follows_retry_after(failures, retry_after, expected):
    assert requests.delay_s(Receiver(), failures, retry_after, 10_000) == expected


@pytest.mark.parametrize(
    ("path", "shown"),
    [
        ("?key=one&key=two&v=1", "?key=(secret)&key=(secret)&v=1"),
        ("?api%5Fkey=one&a[token]=two", "?api%5Fkey=(secret)&a[token]=(secret)"),
        ("/${value:a[?key=='b']|[0]}?sig=one", "/${value:a[?key=='b']|[0]}?sig=(secret)"),
        ("?key=${value:a && b}&sig=one${level:1}", "?key=${value:a && b}&sig=(secret)"),
    ],
)
def test_a_url_is_shown_without_its_secrets_and_taken_back_with_each_in_its_place(path, shown):
    stored = Rule(path=path)
    assert rule_secrets.hide(rule_secrets.plain(stored))["path"] == shown
    assert rule_secrets.restore(Rule(path=shown), stored) == stored


def test_each_output():
    def shaped(event, **rule):
        return json.loads(pipeline_of(**rule).body(event))

    data = {"id": 4, "old": {"city": "A"}, "new": {"city": "B", "zip": None}}
    plain = event_of({"data": data}, properties=(("p", 1),))
    cloud = event_of({"specversion": "1.1", "id": "7c1e", "type": "t", "data": data})
    assert shaped(plain, output="id", keys="{k: data.id}") == {"id": "life-7-0", "keys": {"k": 4}}
    assert shaped(cloud, output="id") == {"id": "7c1e", "keys": None}
    assert shaped(event_of(1, properties=(("ce_id", "e1"),)), output="id")["id"] == "e1"
    own = {"topic": "in/1", "time": "1970-01-01T00:00:01.000Z", "user": "ana", "key": None}
    assert shaped(
        cloud, output="metadata", keys="data.id", before="data.old", after="data.new"
    ) == {
        "id": "7c1e",
        "keys": 4,
        "before": data["old"],
        "after": data["new"],
        "attributes": own | {"properties": {}, "specversion": "1.1", "id": "7c1e", "type": "t"},
    }
    picked = shaped(plain, fields=("data.new.zip", "data.absent", "data.id.x", "data.id"))
    assert picked == {"data": {"new": {"zip": None}, "id": 4}}
    assert shaped(plain, fields={"to": "data.new.city"}) == {"to": "B"}
    with pytest.raises(InvalidInput, match="over the limit of 1,000"):
        shaped(event_of("x" * 600), fields={"a": "@", "b": "@"})


def test_a_republished_message_is_not_delayed_again_and_expires_with_its_source():
    packed = pipeline_of().republished(event_of(1, delay_ms=500, ttl_ms=200, key="k", hops=-9))
    assert envelope.header_of(packed) == Header(key="k", expires_at_ms=1700, hops=1)


def test_the_topics_seen_are_bounded_and_the_busy_ones_stay():
    rule_table, topic_statistics = RuleTable(), TopicStatistics()
    for second in range(0, 20, 2):
        for start in range(0, 6000, 1000):
            topics = [b"busy", b"busy", b"#P2P/INBOX/x", b"#P2P/INBOX/x"]
            topics += (b"%d/%d" % (second, start + n) for n in range(1000))
            topic_statistics.record("default", [envelope.pack(each, b"", b"") for each in topics])
        ((_, counts),) = topic_statistics.take(second)
        seen_topics.record(rule_table.seen, counts, second)
        assert len(rule_table.seen) <= seen_topics.SEEN_TOPICS_MAX
    assert rule_table.seen[b"busy"] == (120, 18) and b"#P2P/INBOX/x" not in rule_table.seen


class Site:
    """A state machine with one rule, whose worker holds three messages."""

    def __init__(self):
        self.machine, self._number = Machine(State(), "n", 1), 0
        self.machine.state.begin("life", 1)
        self.run(commands.PutQueue("default", "out", QueueChanges(subscriptions=("out",)), True))
        self.run(PutPart("default", "t", TEMPLATE))
        self.run(PutPart("default", "r", Rule(subscriptions=("in",), topic_template="t")))
        self.run(commands.Publish("default", "", "", [envelope.pack(b"in", b"", bytes(99))] * 3))
        self.run(commands.Bind(1, "default", "#RULE/r", 10, "", owner=BINDING_OWNER))

    @property
    def tenant(self):
        return self.machine.state.tenants["default"]

    @property
    def depths(self):
        return [self.tenant.queues[name].backlog.count for name in ("#RULE/r", "out")]

    def run(self, command, now_ms=0):
        self._number += 1
        self.machine.apply(
            self._number, now_ms, commands.Batch("n", 1, self._number - 1, [command])
        )

    def republish(self, epoch, start, fates):
        packed = [envelope.pack(b"out", b"", bytes(99))] * fates.count(0)
        source = RuleInput(Claim("r", 1, epoch), start, bytes(fates))
        self.run(commands.Publish("default", "", "", packed, source=source))


def test_a_stale_or_repeated_republish_stores_nothing():
    site = Site()
    site.republish(9, 0, [0, 0, 0])
    assert site.depths == [3, 0]
    for _ in range(2):
        site.republish(1, 0, [0, 1])
        assert site.depths == [1, 1]
    restored = (
        state_snapshot.restore(state_snapshot.capture(site.machine.state)()[1])
        .tenants["default"]
        .rule_table
    )
    assert restored == site.tenant.rule_table
    assert (restored.progress["r"].published, restored.progress["r"].event_filtered) == (1, 1)


def test_a_rule_drains_in_a_tenant_that_its_own_backlog_has_filled():
    site = Site()
    site.run(commands.PutTenant("default", TenantSettings(site.tenant.queued_bytes + 10)))
    site.republish(1, 0, [0, 0, 0])
    assert site.depths == [0, 3]


@pytest.mark.parametrize("order_by_key", [False, True])
def test_a_rule_on_the_last_dead_letter_queue_discards_nothing_and_goes_on(order_by_key):
    site, dead = Site(), "#DEAD_MSG_QUEUE"
    site.run(commands.PutQueue("default", dead, QueueChanges(order_by_key=order_by_key), False))
    site.run(Report(Claim("r", 1, 1), dead=[(0, "not-json"), (1, "not-json")]))
    site.run(PutPart("default", "last", Rule(queue=dead, topic_template="t")))
    site.run(commands.Bind(2, "default", dead, 1, ""))
    site.run(Report(Claim("last", 2, 1), dead=[(0, "status-400")], problem="It answered 400."))
    assert site.tenant.rule_table.progress["last"].problem == "It answered 400."
    site.machine = Machine(
        state_snapshot.restore(state_snapshot.capture(site.machine.state)()[1]), "n", 1
    )
    queue = site.tenant.dead_queue
    assert (queue.backlog.count, list(queue.in_flight)) == (2, [(1, 2)])
    site.run(Report(Claim("last", 2, 1), finished=[(1, bytes(1))]))
    assert (queue.backlog.count, list(queue.in_flight)) == (1, [])
    site.run(commands.Barrier(), 3_600_000)
    assert list(queue.in_flight) == [(0, 1)] and not unaccounted(queue)


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (OSError(errno.ECONNREFUSED, "Connect call failed"), "Connection refused"),
        # What aiohttp has when a name's addresses fail in different ways, as IPv4 and IPv6 may.
        (OSError("Multiple exceptions: [Errno 101] ..., [Errno 111] ..."), "no answer"),
    ],
)
async def test_a_receiver_that_is_not_reached_is_given_a_true_reason(monkeypatch, error, reason):
    async def fail(*arguments, **options):
        raise error

    monkeypatch.setattr("aiohappyeyeballs.start_connection", fail)
    url, webhook_client, reply = (
        "http://127.0.0.1:1/",
        WebhookClient(lambda: None, ()),
        asyncio.Future(),
    )
    connections = webhook_client.open_pool(Receiver(url))
    connections.send(requests.Request("POST", url, (), b"", "id"), reply.set_result)
    problem = (await reply).problem
    connections.close()
    await webhook_client.close()
    assert problem == f"was not reached: {reason}"
