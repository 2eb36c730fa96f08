"""What the state machine keeps for REST: idempotency keys, and consumers that have a ticket."""

from msgspec.structs import replace

from meshmq.wire import MessageDisposition
from meshmq_node.statemachine import effects, idempotency, problems
from meshmq_node.statemachine.commands import (
    Barrier,
    Batch,
    Bind,
    DeleteTenant,
    IdempotencyKey,
    PutTenant,
    Redeem,
)
from meshmq_node.statemachine.settings import TenantSettings
from tests.support.state_machine import TENANT, Site, publish, snapshot_of


def once(number: int) -> IdempotencyKey:
    return IdempotencyKey(number.to_bytes(16), bytes(8))


def pass_time(site: Site, seconds: int) -> None:
    for _ in range(seconds // 10):
        site.now_ms += 10_000
        site.run(Barrier())


def test_a_key_survives_a_snapshot_a_new_incarnation_and_a_full_disk():
    site = Site()
    site.put("q")
    first = site.run(publish(1, once=once(1)))
    site.restore()
    site.state.begin("next-life", site.index + 1)
    again = site.run(publish(1, once=once(1), refusal=problems.disk_full("node")))
    assert (again.outcomes, again.repeats, site.depth("q")) == (first.outcomes, 1, 1)


def test_a_key_ends_with_its_tenant():
    site, command = Site(), replace(publish(1, once=once(1)), tenant="acme")
    for _ in range(2):
        site.run(PutTenant("acme", TenantSettings()))
        assert site.run(command).repeats == 0
        site.restore()
        assert site.run(command).repeats == 1
        site.run(DeleteTenant("acme"))
        assert site.run(command).outcomes[0].problem.code == "tenant-not-found"


def test_a_key_lasts_a_day_however_a_clock_leaps():
    site = Site()
    first = site.publish(once=once(1))
    site.now_ms += 10**12
    pass_time(site, 86_390)
    assert site.publish(once=once(1)) == first
    pass_time(site, 10)
    assert site.publish(once=once(1)) != first


def test_when_keys_are_too_many_old_ones_go_and_young_ones_never(monkeypatch):
    monkeypatch.setattr(idempotency, "KEYS_MAX", 3)
    site = Site()
    site.put("q")
    ids = [site.publish(once=once(number)) for number in range(3)]
    pass_time(site, 50)
    assert site.run(publish(1, once=once(3))) == idempotency.TOO_MANY
    assert (site.publish(once=once(0)), site.depth("q")) == (ids[0], 3)
    pass_time(site, 10)
    site.publish(once=once(3))
    assert (len(site.state.accepted_keys.capture()), site.depth("q")) == (3, 4)
    assert site.publish(once=once(1)) == ids[1] and site.publish(once=once(0)) != ids[0]


def test_a_ticket_is_served_once_and_redeemed_from_another_node_after_a_snapshot():
    site = Site()
    site.put("q")
    site.publish(2)
    site.run(Bind(1, TENANT, "q", 10, "client", ticket=b"ticket"))
    assert site.handed() == [(1, 0, False), (1, 1, False)]
    site.run(Bind(2, TENANT, "q", 10, "client"))
    before = snapshot_of(site.state)
    site.restore()
    assert snapshot_of(site.state) == before
    site.publish(1)
    assert site.handed() == []
    site.apply(
        Batch("other", 1, 0, [Redeem(TENANT, "node", 1, b"ticket", None, MessageDisposition.ACK)])
    )
    assert [each.consumer for each in site.made(effects.Evicted)] == [1]
    assert (site.handed(), site.depth("q")) == ([(2, 2, False)], 1)
