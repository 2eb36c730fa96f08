"""Random MQTT and operator commands, applied to a state machine and to a restored copy."""

from random import Random

import pytest

from meshmq import envelope
from meshmq.envelope import Header, Stamp
from meshmq.wire import MessageDisposition
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.commands import Batch, Bind, IdempotencyKey, Publish, Settle
from meshmq_node.statemachine.mqtt import commands as mqtt
from meshmq_node.statemachine.mqtt import retained
from meshmq_node.statemachine.queues.delivery_attributes import NO_ATTRIBUTES
from meshmq_node.statemachine.queues.replay import ReplayPlan
from meshmq_node.statemachine.settings import QueueChanges, ReplayLogSettings, TenantSettings
from meshmq_node.statemachine.sites.forwarding_flags import ForwardingFlags
from meshmq_node.statemachine.snapshot import state_snapshot
from tests.support.invariants import unaccounted
from tests.support.state_machine import GROUP, TENANT, Site, snapshot_of

FILTERS = ["t/#", "t/+", "t/a", "#", "!t/*", "$share/g/t/#", "$share/h/t/a", "$queue/q"]


def some_messages(random):
    header = envelope.encode_header(Header(ttl_ms=random.choice([None, None, 1500])))
    topic = random.choice([b"t", b"t/a", b"t/b", b"!t/*", b"#P2P/QUE/q"])
    return [envelope.pack(topic, header, bytes(random.choice([0, 20, 90])))] * random.randint(1, 3)


def session_commands(state, random, node, name, number):
    tenant, boot = state.tenants.get(name), state.boots.get(node)
    client_id, client = random.choice("abc"), random.choice([*(boot.clients if boot else ()), 1])
    held = tenant and tenant.mqtt.sessions.get(client_id)
    will = mqtt.Will(some_messages(random)[0], random.choice([0, 900]), random.random() < 0.5)
    asked = state.now_ms, held.generation if held else 0, random.random() < 0.2
    wanted = [mqtt.Subscription(each, random.randrange(3)) for each in random.choices(FILTERS, k=3)]
    ids, sent = random.choices(range(1, 5), k=3), some_messages(random)
    sender = mqtt.Sender(client, random.random() < 0.5, ids[: len(sent)], random.random() < 0.5)
    return [
        *[mqtt.Open(number, name, "", client_id, *asked, random.choice([0, 9000]), will)] * 3,
        *[mqtt.Subscribe(client, wanted)] * 3,
        *[Publish(name, "", client_id, sent, sender=sender)] * 3,
        mqtt.Close(client, random.choice([None, 0]), random.random() < 0.5),
        mqtt.Unsubscribe(client, random.choices(FILTERS, k=2)),
        mqtt.Exchanges(client, ids[:1], [(ids[1], 0)], ids[2:]),
        mqtt.Recall(client, "#", ["t", "t/a"], number),
        *(
            Publish(
                key[0], "", key[1], [due.will.envelope], sender=mqtt.Sender(will=due.generation)
            )
            for key, due in list(state.due_wills.items())[:1]
        ),
    ]


def operator_commands(random, name, queue, other):
    limits = {"max_bytes": random.choice([None, 900]), "retained_max_messages": 2}
    settings = TenantSettings(**limits, mqtt_session_max_bytes=random.choice([300, 9000]))
    changes = QueueChanges(subscriptions=("t/>",), dead_letter_queue=other.name)
    start = queue.backlog.lowest
    rare = [commands.DeleteTenant(name), commands.DeleteQueue(name, queue.name)]
    return [
        commands.PutTenant(name, settings),
        commands.PutQueue(name, random.choice(["q", queue.name]), changes, True),
        commands.Purge(name, queue.name),
        commands.Remove(name, queue.name, queue.id, start),
        commands.Move(
            name, queue.name, queue.id, other.name, False, [(start, start + 2, NO_ATTRIBUTES)]
        ),
        commands.PutReplayLog(name, ReplayLogSettings()),
        commands.StartReplay(name, queue.name, ReplayPlan()),
        random.choice([*rare, *(commands.Apply([each], 100) for each in rare)]),
    ]


def some_command(state, random, node, number):
    name = random.choice([TENANT, "other"])
    if name not in state.tenants:
        return commands.PutTenant(name, TenantSettings())
    queue, other = random.choices(list(state.tenants[name].queues.values()), k=2)
    sent, site = some_messages(random), state.sites.get("far")
    once = IdempotencyKey(random.choice([b"a", b"b"]) * 16, random.choice([b"a", b"b"]) * 8)
    interest = random.sample([(name, each, "t/>") for each in (GROUP, retained.INTEREST, "q")], 2)
    arrived = site.imported.get((name, "far-life"), 0) if site else 0
    stamp = Stamp("far-life", number, 0, state.now_ms, "", "")
    note = ForwardingFlags((), True, True, random.random() < 0.5)
    ticket = random.choice([b"", b"ticket"])
    choices = [
        *session_commands(state, random, node, name, number),
        *random.sample(operator_commands(random, name, queue, other), 4),
        Publish(name, "", "", sent[:1], once=once),
        Bind(number, name, queue.name, 3, "", owner=mqtt.BINDING_OWNER, ticket=ticket),
        commands.SiteInterest("far", "far-life", 0, number, interest, []),
        commands.Import(name, "far", "far-life", arrived, (0, 0), stamp, sent, note=note),
        random.choice([mqtt.SendCopies("far", name)] * 3 + [commands.ForgetSite("far")]),
        random.choice([commands.NodeLost(node, 1), commands.Release("far", name, "life", number)]),
    ]
    for each in queue.consumers[:1]:
        disposition = random.choice(list(MessageDisposition))
        choices.append(Settle(each.number, each.epoch, disposition, [(0, number)]))
        choices.append(
            commands.Redeem(name, each.node, each.number, each.ticket, None, disposition)
        )
    return random.choice(choices)


def check_invariants(state):
    for tenant in state.tenants.values():
        queues = tenant.queues.values()
        assert tenant.queued_bytes == sum(queue.backlog.bytes for queue in queues)
        assert not any(map(unaccounted, queues))
        assert set(tenant.mqtt.members) == {
            name for name in tenant.queues if name.startswith(("#MQTT/", "#SHARE/"))
        }


@pytest.mark.parametrize("seed", range(8))
def test_no_order_of_commands_raises_or_makes_a_restored_machine_diverge(seed):
    random, steady, restored = Random(seed), Site(), Site()
    numbers = iter(range(1, 10_000))
    for _ in range(200):
        node, state = random.choice(["node", "node", "peer"]), steady.state
        made = [
            some_command(state, random, node, next(numbers)) for _ in range(random.randint(1, 4))
        ]
        batch = Batch(node, 1, state.boots[node].next_batch if node in state.boots else 0, made)
        steady.now_ms = restored.now_ms = steady.now_ms + random.choice([0, 0, 100, 1000])
        steady.apply(batch)
        restored.apply(batch)
        assert steady.effects == restored.effects
        assert snapshot_of(steady.state) == snapshot_of(restored.state)
        assert (
            state_snapshot.capture(steady.state)()[0] == state_snapshot.capture(restored.state)()[0]
        )
        check_invariants(steady.state)
        restored.restore()
