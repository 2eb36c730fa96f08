"""No event may stop a rule's worker, or hold its node for long. No test here does I/O."""

import json
from types import SimpleNamespace

import pytest

from meshmq import envelope
from meshmq.client import topic_template
from meshmq.envelope import Stamp
from meshmq.templates.events import Event
from meshmq.templates.expressions import STEPS_MAX
from meshmq.templates.levels import Level
from meshmq_node.base.memory import MemoryBudget, Pool
from meshmq_node.gateway.security.login import Login
from meshmq_node.rules import dry_run
from meshmq_node.rules.budgets import Budgets, Share
from meshmq_node.rules.outcome_reporter import OutcomeReporter
from meshmq_node.rules.pipeline import Pipeline
from meshmq_node.rules.plans import Plan
from meshmq_node.rules.requests import Reply
from meshmq_node.rules.worker_epoch import WorkerEpoch
from meshmq_node.statemachine.access.rights import EVERYTHING
from meshmq_node.statemachine.rules.commands import Claim
from meshmq_node.statemachine.rules.parts import Lookup, Receiver, Rule, TopicTemplate
from meshmq_node.statemachine.state import State

STAMP = Stamp("life", 7, 0, 1000, "ana", "client")
LOGIN = Login("default", "", "")


def node_status():
    clock = SimpleNamespace(now=0, wall_ms=0)
    me = SimpleNamespace(site="eu")
    return SimpleNamespace(clock=clock, me=me, state=State(), full_disk=None)


def gateway_with(republish):
    access = SimpleNamespace(rights=lambda login: EVERYTHING)
    publishers = SimpleNamespace(republish=republish)
    return SimpleNamespace(
        access=access,
        body_bytes_max=10**6,
        is_full=lambda client: False,
        publishers=publishers,
    )


def work_through(documents, value="'out'", **rule):
    """Returns the bodies that were republished, and the dead letters."""
    published, reports = [], []

    def republish(login, run, source, answer, cost_ns):
        published.extend(json.loads(each[envelope.body_start(each) :]) for each in run)
        answer([SimpleNamespace(problem=None)])

    gateway = gateway_with(republish)
    plan = Plan("default", "r", Rule(**rule), TopicTemplate(levels=(Level(value=value),)))
    reporter = OutcomeReporter(Claim("r", 1, 1), None, reports.append)
    worker_epoch = WorkerEpoch(
        gateway,
        node_status(),
        plan,
        LOGIN,
        reporter,
        None,
        Budgets(Pool(2**26)),
        None,
        lambda is_stored: None,
    )
    envelopes = [envelope.pack(b"in", b"", json.dumps(each).encode()) for each in documents]
    worker_epoch.take(STAMP, envelopes, 0)
    for _ in documents:
        worker_epoch.step()
    return published, [letter for report in reports for letter in report.dead]


def test_a_sum_with_too_many_digits_to_write_is_a_dead_letter():
    outcome = work_through([[10**4300 - 1] * 2, [1, 2]], value="sum(@)")
    assert outcome == ([[1, 2]], [(0, "expression-failed")])


def test_a_rules_expressions_share_one_limit_for_each_event():
    fits, too_many = [1] * (STEPS_MAX // 3), [1] * (STEPS_MAX * 2 // 3)
    outcome = work_through([fits, too_many, fits], fields={"a": "sum(@)", "b": "max(@)"})
    assert outcome == ([{"a": len(fits), "b": 1}] * 2, [(1, "expression-failed")])


def test_an_unforeseen_error_costs_one_dead_letter_and_not_the_node(monkeypatch):
    monkeypatch.setattr(Pipeline, "passes", lambda self, event: 1 / event.document())
    assert work_through([0, 1]) == ([1], [(0, "rule-failed")])


def test_a_dry_run_and_a_client_have_the_same_limit_as_a_worker():
    body, levels = json.dumps([1] * (STEPS_MAX * 2 // 3)).encode(), (Level(value="max(@)"),)
    plan = Plan("default", "r", Rule(), TopicTemplate(levels=levels))
    event = Event(STAMP, 0, envelope.pack(b"in", b"", body))
    tried = dry_run.run(plan, Pipeline(plan, "eu", 10**6), EVERYTHING, event, None)
    assert tried["outcome"] == "published"
    own = topic_template.TopicTemplate({"name": "t", "tenant": "", "levels": levels}, "eu", "", "")
    assert [own._render(b"", body) for _ in range(2)] == [b"1", b"1"]


def posting_epoch(shared, requests, **rule):
    receiver = Receiver(url="http://127.0.0.1")
    plan = Plan("default", "r", Rule(receiver="to", **rule), None, receiver, receiver)
    queue = SimpleNamespace(expired=SimpleNamespace(count=0), in_flight=range(10**6))
    queue.settings = SimpleNamespace(max_redeliveries=None)
    reporter = OutcomeReporter(Claim("r", 1, 1), queue, lambda report: None)
    connections = SimpleNamespace(
        send=lambda *request: requests.append(request), close=lambda: None
    )
    return WorkerEpoch(
        gateway_with(None),
        node_status(),
        plan,
        LOGIN,
        reporter,
        lambda _: connections,
        shared,
        lambda: 0,
        None,
    )


@pytest.mark.parametrize("rule", [{}, {"bundle_size": 1000}, {"lookup": Lookup("to")}])
def test_stuck_rules_share_one_budget_and_leave_room_for_another(rule):
    pool = Pool(6 * (limit := 800_000))
    shared, requests = Budgets(pool), []
    packed = envelope.pack(b"in", b"", b'"%b"' % (b"a" * 4000))
    stuck, taken = [posting_epoch(shared, [], **rule) for _ in range(20)], 0
    healthy = posting_epoch(shared, requests, **rule)
    for worker_epoch in stuck:
        while worker_epoch.has_room:
            worker_epoch.take(STAMP, [packed], taken := taken + 1)
            worker_epoch.step()
    assert limit / 4 < taken * len(packed) < 2 * limit

    answered = 0
    for sequence in range(30):
        assert healthy.has_room
        healthy.take(STAMP, [packed], sequence)
        healthy.step()
        while requests:
            request, done = requests.pop()
            answered += request.method == "POST"
            done(Reply(200, body=b'{"a": 1}'))
            healthy.step()
    assert answered >= 30 // (3 if "bundle_size" in rule else 1)
    for worker_epoch in (*stuck, healthy):
        worker_epoch.close()
    assert vars(shared) == vars(Budgets(pool)) and not pool.used


def test_stuck_rules_with_huge_messages_stop_no_rule_of_another_tenant():
    pool = MemoryBudget().rules
    arrivals = Budgets(pool).arrivals
    for _ in range(100):
        if (stuck := Share(arrivals, "careless", 2**23)).has_room:
            stuck.add(10_000_000)
    assert arrivals.limit < pool.used < pool.limit
    assert Share(arrivals, "other", 2**23).has_room
