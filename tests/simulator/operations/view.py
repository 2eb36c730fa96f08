"""What a site holds after one entry, as plain values that can be compared with the next."""

from dataclasses import dataclass, field

from meshmq import envelope
from meshmq_node.statemachine.commands import Import, Publish
from meshmq_node.statemachine.queues.backlog import ORDINAL_BITS

LATEST = "latest"  # The queue that keeps a last value.
SEEN = "seen/"  # Topics that start so end with the name of the client that published on them.


@dataclass
class View:
    now_ms: int = 0
    # Definitions, by kind and name. Each has an identity, which tells it from an earlier object of
    # the same name, and its settings.
    objects: dict = field(default_factory=dict)
    born: dict = field(default_factory=dict)  # When any node first had each of them.
    queued: set = field(default_factory=set)  # (tenant, queue, sequence, message)
    outgoing: set = field(default_factory=set)  # (tenant, site, number, message)
    values: dict = field(default_factory=dict)  # The message, by tenant and by topic or queue.
    epochs: set = field(default_factory=set)  # (tenant, queue, epoch)
    traces: set = field(default_factory=set)  # (tenant, a client that has left something in it)
    interest: dict = field(default_factory=dict)  # By site: the incarnation that it came from.

    def life(self, tenant):
        return self.objects.get(("tenant", tenant), (None,))[0]


def life_of(state, name):
    """Return an identity that tells a tenant from all others of its name, in every incarnation."""
    if (tenant := state.tenants.get(name)) is None:
        return None
    return tenant.first_index, state.incarnation_at(
        tenant.first_index
    ) if tenant.first_index else ""


def messages_in(index, batch):
    """Yield the position, the name and the command of each message in an entry."""
    position = index << ORDINAL_BITS
    for command in batch.commands:
        for packed in command.envelopes if isinstance(command, Publish | Import) else ():
            # A message that its node refused is logged as empty, and a withheld one has no body.
            if packed and envelope.topic_of(packed) != b"#P2P/WITHHELD":
                yield position, _name_of(packed), command
            position += 1


def _name_of(packed):
    """The entry may hold only the start of a large body, so this does not check the rest."""
    client, number, _ = packed[envelope.body_start(packed) :].split(b" ", 2)
    return client.decode(), int(number)


def take(state, names, before, now):
    """`names` has the message at each position. An object that `before` lacks was made `now`."""
    view = View(state.now_ms)
    view.objects = dict(_objects(state))
    for key, (identity, _) in view.objects.items():
        is_old = key in before.objects and before.objects[key][0] == identity
        view.born[key] = before.born[key] if is_old else now
    for name, tenant in state.tenants.items():
        _add_tenant(view, name, tenant, names)
    for site in state.sites.values():
        view.interest[site.name] = site.incarnation
        for tenant, outbox in site.outboxes.items():
            view.outgoing.update((tenant, site.name, *each) for each in _held(outbox, names))
    for entry in state.audit.entries():
        if entry.kind == "login" and entry.tenant in state.tenants:
            view.traces.add((entry.tenant, entry.source))
    return view


def _objects(state):
    yield ("policy",), (None, state.remote_sites.policy)
    for name, link in state.links.items():
        yield ("link", name), (None, link)
    for name, tenant in state.tenants.items():
        life = life_of(state, name)
        yield ("tenant", name), (life, tenant.settings)
        for queue in tenant.queues.values():
            if queue is tenant.dead_queue or queue.name[0] != "#":  # Clients make the others.
                yield ("queue", name, queue.name), ((life, queue.id), queue.settings)
        if (log := tenant.replay_log) is not None:
            yield ("log", name), ((life, log.created_ms), log.settings)
        tables = {"user": tenant.users, "profile": tenant.profiles, **tenant.rule_table.parts}
        for kind, table in tables.items():
            for each, settings in table.items():
                yield (kind, name, each), (life, settings)


def _add_tenant(view, name, tenant, names):
    for queue in tenant.queues.values():
        held = _held(queue, names)
        view.queued.update((name, queue.name, *each) for each in held)
        if held and queue.name == LATEST:
            view.values[name, LATEST] = held[-1][1]
        for consumer in queue.consumers:
            view.traces.add((name, consumer.client_id))
            if consumer.epoch:
                view.epochs.add((name, queue.name, consumer.epoch))
    for topic, record in tenant.mqtt.retained.records.items():
        view.values[name, topic] = names[record.position]
    view.traces.update((name, client) for client in tenant.mqtt.sessions)
    topics = map(bytes.decode, tenant.rule_table.seen)
    view.traces.update((name, each.removeprefix(SEEN)) for each in topics if each.startswith(SEEN))


def _held(place, names):
    backlog = place.backlog
    return [
        (sequence, names[position])
        for span in (backlog.held if backlog.count else ())
        for sequence, position in enumerate(backlog.positions(*span), span[0])
    ]
