"""The definitions that each tenant should have, and random management commands of every kind."""

from meshmq.topics import DEAD_MESSAGE_QUEUE
from meshmq_mesh.policy import Policy
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.access.users import Profile, User
from meshmq_node.statemachine.queues.delivery_attributes import NO_ATTRIBUTES
from meshmq_node.statemachine.queues.replay import ReplayPlan
from meshmq_node.statemachine.rules.commands import DeletePart, PutPart
from meshmq_node.statemachine.rules.parts import DeclaredEvent, Receiver, Rule
from meshmq_node.statemachine.settings import (
    LinkSettings,
    QueueChanges,
    ReplayLogSettings,
    TenantSettings,
)
from tests.simulator.operations.checks import WORK_QUEUES
from tests.simulator.operations.view import LATEST

TENANTS = "acme", "zeta"
HISTORY = "history"  # Replays go here, as they would hide a loss from any other queue.
_ANY_LOSS = 10**9


def queues_at(site):
    return {
        **{name: QueueChanges(subscriptions=(f"data/{name}",)) for name in WORK_QUEUES},
        HISTORY: QueueChanges(subscriptions=("data/b",)),
        LATEST: QueueChanges(subscriptions=(f"value/{site.name}",), last_value="one"),
    }


def missing_definitions(site, state, name):
    """Return the commands that would create whatever the tenant lacks."""
    tenant = state.tenants.get(name)
    changes = [
        commands.PutQueue(name, queue, settings, True)
        for queue, settings in queues_at(site).items()
        if tenant is None or queue not in tenant.queues
    ]
    if tenant is None:
        changes.insert(0, commands.PutTenant(name, TenantSettings()))
        changes.append(commands.PutReplayLog(name, ReplayLogSettings(max_bytes=500)))
        changes.append(commands.PutUser(name, "ann", User()))
        changes.append(PutPart(name, "hook", Receiver(url="http://simulated")))
    return changes


def bundle(changes):
    return commands.Apply(changes, _ANY_LOSS)


def whole_move(source, target):
    """Return the one step that moves all that a queue or an outbox holds."""
    spans = [(*span, NO_ATTRIBUTES) for span in source.backlog.held]
    return commands.MoveBacklog(*source.place, target, spans, True)


def any_command(random, site, state, tenant):
    """Return a command that may be refused. `state` is what the caller can read at its node."""
    form = random.random()
    if form < 0.35:
        return _message_command(random, state, tenant)
    if form < 0.8:
        return _definition(random, site, tenant)
    changes = [_definition(random, site, tenant) for _ in range(random.randint(1, 2))]
    if form < 0.9:
        return bundle(changes)
    revision = state.tenants[tenant].semp_notes.revision if tenant in state.tenants else 0
    return commands.Noted(tenant, revision, changes, [("queue", "a", {"note": revision})])


def _definition(random, site, tenant):
    mark, queue = random.randint(10**6, 10**9), random.choice(list(queues_at(site)))

    def or_deleted(settings):
        return settings if random.random() < 0.65 else None

    rule = Rule(subscriptions=("data/b",), receiver="hook", description=str(mark))
    weighted = [
        (3, commands.PutQueue(tenant, queue, QueueChanges(max_bytes=mark), False)),
        (1, commands.PutQueue(tenant, queue, queues_at(site)[queue], True)),
        (2, commands.DeleteQueue(tenant, queue)),
        (2, commands.PutTenant(tenant, TenantSettings(max_connections=mark), ["max_connections"])),
        (1, commands.DeleteTenant(tenant)),
        (2, commands.PutReplayLog(tenant, or_deleted(ReplayLogSettings(500, mark)))),
        (2, commands.PutUser(tenant, "bob", or_deleted(User(description=str(mark))))),
        (2, commands.PutProfile(tenant, "staff", or_deleted(Profile(description=str(mark))))),
        (2, PutPart(tenant, "post", rule)),
        (1, PutPart(tenant, "sale", DeclaredEvent(topic="data/a", description=str(mark)))),
        (2, DeletePart(tenant, *random.choice([("rule", "post"), ("event", "sale")]))),
        (2, commands.PutLink("spare", or_deleted(LinkSettings((f"spare{mark}:5551",))))),
        (
            2,
            commands.PutPolicy(
                Policy(random.choice([None, ("!data/a",)]), outbox_max_messages=mark)
            ),
        ),
    ]
    return _choose(random, weighted)


def _message_command(random, state, tenant):
    name = random.choice([*WORK_QUEUES, DEAD_MESSAGE_QUEUE])
    weighted = [
        (2, commands.Purge(tenant, name)),
        (2, commands.TrimReplayLog(tenant, random.choice([None, state.now_ms - 1000]))),
        (3, commands.StartReplay(tenant, HISTORY, ReplayPlan())),
        (2, commands.CancelReplay(tenant, HISTORY)),
        *((0.7, commands.ForgetSite(site, keeps_messages=True)) for site in state.sites),
    ]
    queues = (state.find_queue(tenant, each) for each in (*WORK_QUEUES, DEAD_MESSAGE_QUEUE))
    for queue in (each for each in queues if each and each.backlog.count):
        first, place = queue.backlog.lowest, (tenant, queue.name, queue.id)
        target = random.choice([each for each in WORK_QUEUES if each != queue.name])
        spans = [(first, first + 1, NO_ATTRIBUTES)]
        weighted.append((5, commands.Remove(*place, first)))
        weighted.append((5, commands.Move(*place, target, random.random() < 0.3, spans)))
        weighted.append((4, whole_move(queue, target)))
    return _choose(random, weighted)


def _choose(random, weighted):
    weights, choices = zip(*weighted, strict=True)
    return random.choices(choices, weights)[0]
