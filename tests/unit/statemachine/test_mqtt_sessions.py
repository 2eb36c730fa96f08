"""MQTT's sessions, pulls and idempotency keys in the state machine, fed with commands directly."""

import pytest

from meshmq.envelope import Stamp
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.mqtt import commands as mqtt
from meshmq_node.statemachine.mqtt import retained
from meshmq_node.statemachine.settings import TenantSettings
from meshmq_node.statemachine.sites.forwarding_flags import ForwardingFlags
from meshmq_node.statemachine.sites.remote_sites import RemoteSite
from tests.support.state_machine import BYTES, GROUP, TENANT, Site, connect, envelopes


def test_a_retained_message_reaches_a_group_at_one_site_though_another_keeps_it():
    origin, keeper = Site(), Site()
    for site in origin, keeper:
        connect(site, 1, "$share/g/t/#")
    interest = [(TENANT, GROUP, "t/>"), (TENANT, retained.INTEREST, "t/>")]
    origin.run(commands.SiteInterest("far", "far-life", 0, 1, interest, []))
    origin.publish(topic="t/a", sender=mqtt.Sender(retain=True))
    note, _ = origin.state.sites["far"].outboxes[TENANT].flags.at(0)
    stamp, sent = Stamp("near-life", 1, 0, 0, "", ""), envelopes(1, "t/a")
    keeper.run(commands.Import(TENANT, "near", "near-life", 0, (0, 0), stamp, sent, note=note))
    assert keeper.state.tenants[TENANT].mqtt.retained.count == 1
    assert (origin.depth(GROUP), keeper.depth(GROUP)) == (1, 0)


@pytest.mark.parametrize(
    "note", [ForwardingFlags(is_retained=True), ForwardingFlags(is_retained=True, is_copy=True)]
)
def test_retained_messages_of_another_site_keep_to_the_limits(note):
    site, limits = Site(), TenantSettings(retained_max_messages=2, retained_max_bytes=3 * BYTES)
    site.run(commands.PutTenant(TENANT, limits))
    site.put("q", subscriptions=(">",))
    sent = [*(envelopes(1, topic)[0] for topic in "abc"), envelopes(1, "a")[0] + bytes(2 * BYTES)]
    stamp = Stamp("far-life", 1, 0, 0, "", "")
    site.run(commands.Import(TENANT, "far", "far-life", 0, (0, 0), stamp, sent, note=note))
    site.restore()
    session_table = site.state.tenants[TENANT].mqtt
    assert (list(session_table.retained.records), session_table.counters.retained_refused) == (
        ["b"],
        2,
    )
    assert site.depth("q") == (0 if note.is_copy else 4)
    assert site.state.sites["far"].imported[TENANT, "far-life"] == 4


def test_abandoned_sessions_whose_copies_would_overfill_the_tenant_end_and_refuse_nothing():
    site = Site()
    site.put("q")
    site.run(commands.PutTenant(TENANT, TenantSettings(max_bytes=10 * BYTES)))
    for client in range(1, 13):
        connect(site, client, "t")
        site.run(mqtt.Close(client))
    assert site.publish() == [f"{site.index}-0"]
    tenant = site.state.tenants[TENANT]
    assert (site.depth("q"), tenant.mqtt.counters.over_quota) == (1, 8)
    assert tenant.queued_bytes == 5 * BYTES


def test_a_new_quota_holds_for_sessions_that_are_connected():
    site = Site()
    site.run(commands.PutTenant(TENANT, TenantSettings(mqtt_session_max_bytes=BYTES)))
    connect(site, 1, "t")
    assert site.publish(2)[1] == "queue-full"
    site.run(commands.PutTenant(TENANT, TenantSettings(mqtt_session_max_bytes=2 * BYTES)))
    assert site.publish(2) == [f"{site.index}-0", "queue-full"]


def test_filters_are_not_counted_among_a_sites_subscriptions_whoever_asks():
    site = RemoteSite("us")
    queues = [("acme", "q", "a/>"), ("acme", "q", "b/>"), ("other", "q", "a/>")]
    site.interest = dict.fromkeys([*queues, ("acme", retained.INTEREST, "c/>"), ("", "", "a/>")])
    assert [site.count_subscriptions(each) for each in (None, "acme", "nobody")] == [3, 2, 0]
