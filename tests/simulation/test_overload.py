"""Applying entries takes simulated time, so these tests can see stalls, elections and delays."""

from math import inf
from types import SimpleNamespace

import pytest

from meshmq import envelope
from meshmq_node.cluster import batching, costs
from meshmq_node.gateway.security.login import Login
from meshmq_node.statemachine import work
from meshmq_node.statemachine.commands import PutQueue, PutTenant
from meshmq_node.statemachine.settings import QueueChanges, TenantSettings
from tests.simulator.world import World

pytestmark = pytest.mark.pure  # These patch constants, which the compiled form has built in.


def overload(queues, messages, slowness):
    """Each node publishes a share of a burst. A slow machine makes a small one count as large."""
    world = World(2)
    events, site, waits = world.events, world.sites[0], {}
    hosts = [world.add_host(site) for _ in range(3)]
    for host in hosts:
        host.seeds = tuple(each.address for each in hosts)
        host.start()
    events.run_until(lambda: None if site.is_sound else "a leader", 10)
    leader = site.leader
    wanted = {**{f"q{number}": "a/>" for number in range(queues)}, "one": "a/1"}
    commands = [PutTenant("other", TenantSettings())]
    for name, subscription in wanted.items():
        commands.append(
            PutQueue("default", name, QueueChanges(subscriptions=(subscription,)), True)
        )
    for command in commands:
        leader.feed(leader.core.batcher.submit, command)
    events.run_for(2)
    term = leader.core.replica.log.term

    def publish(host, tenant, topics, done):
        sent = [envelope.pack(topic.encode(), b"", b"") for topic in topics]
        login = Login(tenant, "", host.name, is_operator=True)
        host.now(host.life, host.feed, host.gateway.publishers.publish, login, sent, done)

    def stand_by(host):
        started_at = events.now
        waits[host, started_at] = inf

        def answered(outcomes):
            waits[host, started_at] = events.now + host.step_s - started_at
            if lacking():
                events.after(host.step_s + 0.05, stand_by, host)

        publish(host, "other", ["orders"], answered)

    def lacking():
        held = [each.core.state.tenants["default"].queues["q0"].backlog.count for each in hosts]
        return None if held == [messages] * 3 else f"messages, as the nodes hold {held}"

    for host in hosts:
        host.slowness = slowness
        publish(host, "default", [f"a/{1 + at % 2}" for at in range(messages // 3)], lambda _: None)
        stand_by(host)
    events.run_until(lambda: lacking() or ("an answer" if inf in waits.values() else None), 120)
    events.run_for(1)
    return SimpleNamespace(
        elections=max(each.core.replica.log.term for each in hosts) - term,
        wait_s=max(waits.values()),
        step_s=max(each.longest_step_s for each in hosts),
    )


def test_a_burst_to_many_queues_keeps_no_other_tenant_waiting(monkeypatch):
    run = overload(queues=200, messages=240, slowness=6)
    assert run.elections == 0 and run.wait_s < 1, run
    for module in (costs, batching):
        monkeypatch.setattr(module, "ENTRY_COST_NS", 10**12)
    monkeypatch.setattr("meshmq_node.cluster.admission.HEAVY_NS", inf)
    uncut = overload(queues=200, messages=240, slowness=6)
    assert uncut.wait_s > 1, uncut


def test_an_entry_that_cannot_be_cut_causes_no_election(monkeypatch):
    monkeypatch.setattr(work, "_PULSE_NS", 40_000)
    run = overload(queues=300, messages=3, slowness=2000)
    assert run.step_s > 4 and run.elections == 0, run
    monkeypatch.setattr(work, "_PULSE_NS", inf)
    monkeypatch.setattr("meshmq_consensus.replica.Replica.discount_stall", lambda *_: None)
    assert overload(queues=300, messages=3, slowness=2000).elections > 0
