"""The part of /api/v1 that says what depends on an object, for whoever is about to delete it."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from heapq import nsmallest
from typing import NamedTuple

from meshmq import topics
from meshmq.errors import MeshMQError, quoted
from meshmq_node.admin.api import schemas
from meshmq_node.admin.api.calls import Call, Route
from meshmq_node.admin.services import exchanges
from meshmq_node.admin.services.management import Document, Management
from meshmq_node.rules.plans import CLIENT_PREFIX
from meshmq_node.statemachine import problems
from meshmq_node.statemachine.apply import user_commands
from meshmq_node.statemachine.exchanges.settings import BUILT_IN
from meshmq_node.statemachine.queues.kinds import QueueKind
from meshmq_node.statemachine.rules import problems as rule_problems
from meshmq_node.statemachine.rules.parts import Kind, Rule, TopicTemplate
from meshmq_node.statemachine.tenant import Tenant

_NAMED_MAX = 10
_BLOCKS_DELETION = "must be changed or deleted first"


class _Group(NamedTuple):
    kind: str
    names: Iterable[str]
    # This ends a sentence that starts with the names, so it must suit both one name and several.
    fate: str


_Finder = Callable[[Tenant, str], Iterator[_Group]]


def routes(management: Management) -> list[Route]:
    async def answer(find: _Finder, call: Call) -> Document:
        await management.catch_up()
        tenant = management.find_tenant(call.names[0] if find is _of_tenant else call.tenant)
        groups = (_describe(each) for each in find(tenant, call.names[0]))
        return {"dependents": [each for each in groups if each["count"]]}

    finders: dict[str, _Finder] = {
        "queue": _of_queue,
        "topic-endpoint": lambda tenant, name: _of_queue(
            tenant, QueueKind.TOPIC_ENDPOINT.queue_name(name)
        ),
        "exchange": _of_exchange,
        "user": _of_user,
        "profile": _of_profile,
        "receiver": partial(_of_part, "receiver"),
        "topic-template": partial(_of_part, "topic-template"),
        "tenant": _of_tenant,
    }
    return [
        Route(
            "GET",
            f"{kind}s/*/dependents",
            partial(answer, find),
            f"Say what deleting one {kind.replace('-', ' ')} would affect",
            returns=schemas.Dependents,
        )
        for kind, find in finders.items()
    ]


def _describe(group: _Group) -> Document:
    every = set(group.names)
    names, count = nsmallest(_NAMED_MAX, every), len(every)
    more = f" and {count - len(names):,} more" if count > len(names) else ""
    noun = group.kind.capitalize().replace("Mqtt-", "MQTT ") + "s" * (count != 1)
    return {
        "kind": group.kind,
        "names": names,
        "count": count,
        "blocks": group.fate == _BLOCKS_DELETION,
        "message": f"{noun} {', '.join(map(quoted, names))}{more} {group.fate}.",
    }


def _of_queue(tenant: Tenant, name: str) -> Iterator[_Group]:
    if name not in tenant.queues:
        raise MeshMQError(problems.queue_not_found(name))
    rule_table, topic = tenant.rule_table, topics.QUEUE_PREFIX + name
    yield _Group("rule", rule_table.rules_consuming(name), _BLOCKS_DELETION)
    yield _Group(
        "rule",
        (each for each, rule in rule_table.rules.items() if _fixed_topic(tenant, rule) == topic),
        "will dead-letter each event, with no queue to send it to",
    )
    yield _Group(
        "queue",
        (each.name for each in tenant.queues.values() if each.settings.dead_letter_queue == name),
        f"will send dead letters to {topics.DEAD_MESSAGE_QUEUE} instead",
    )
    sources = (each.source for each in tenant.exchanges.bindings_to(name))
    yield _Group("exchange", sources, "will be unbound from it")
    yield _Group("client", tenant.mqtt.members.get(name, ()), "will lose its MQTT session")
    consumers = (each.client_id for each in tenant.queues[name].consumers)
    clients = (each for each in consumers if not each.startswith(CLIENT_PREFIX))
    yield _Group("client", clients, "will stop consuming")


def _of_exchange(tenant: Tenant, name: str) -> Iterator[_Group]:
    table, leaving = tenant.exchanges, exchanges.find(tenant, name).bindings
    for kind, to_exchange in ("queue", False), ("exchange", True):
        ends = (each.destination for each in leaving if each.to_exchange == to_exchange)
        yield _Group(kind, ends, "will get no more messages from it")
    sources = (each.source for each in table.bindings_to(name, to_exchange=True))
    yield _Group("exchange", sources, "will be unbound from it")
    yield _Group(
        "exchange",
        (each.name for each in table.by_name.values() if each.settings.alternate == name),
        "will have no alternate for what no binding matches",
    )
    queues = tenant.queues.values()
    yield _Group(
        "queue",
        (each.name for each in queues if each.settings.dead_letter_exchange == name),
        "will send dead letters to a dead-letter queue instead",
    )


def _fixed_topic(tenant: Tenant, rule: Rule) -> str | None:
    """Return the topic that a rule republishes on, if it is the same for every event."""
    template = tenant.rule_table.parts["topic-template"].get(rule.topic_template or "")
    if rule.receiver is not None or not isinstance(template, TopicTemplate):
        return None
    texts = [level.text for level in template.levels if level.text is not None]
    return "/".join(texts) if len(texts) == len(template.levels) else None


def _of_user(tenant: Tenant, name: str) -> Iterator[_Group]:
    if name not in tenant.users:
        raise MeshMQError(user_commands.user_not_found(name))
    yield _Group(
        "rule",
        (each for each, rule in tenant.rule_table.rules.items() if rule.owner == name),
        "will stop for want of an owner, and events will wait",
    )
    yield _Group(
        "queue",
        (each.name for each in tenant.queues.values() if each.settings.owner == name),
        "will be left with an owner who does not exist",
    )
    yield _Group(
        "mqtt-session",
        (each.client_id for each in tenant.mqtt.sessions.values() if each.user == name),
        "can no longer be resumed",
    )
    if tenant.settings.oauth is not None and tenant.settings.oauth.default_user == name:
        yield _Group("tenant", [tenant.name], "will refuse tokens that name no user of its own")


def _of_profile(tenant: Tenant, name: str) -> Iterator[_Group]:
    if name not in tenant.profiles:
        raise MeshMQError(user_commands.profile_not_found(name))
    holders = (each for each, user in tenant.users.items() if user.profile == name)
    yield _Group("user", holders, _BLOCKS_DELETION)


def _of_part(kind: Kind, tenant: Tenant, name: str) -> Iterator[_Group]:
    if name not in tenant.rule_table.parts[kind]:
        raise MeshMQError(rule_problems.not_found(kind, name))
    yield _Group("rule", tenant.rule_table.users_of(kind, name), _BLOCKS_DELETION)


def _of_tenant(tenant: Tenant, name: str) -> Iterator[_Group]:
    held: dict[str, Iterable[str]] = {
        "rule": tenant.rule_table.rules,
        "receiver": tenant.rule_table.parts["receiver"],
        "queue": (each.name for each in tenant.queues.values() if each.kind is QueueKind.ORDINARY),
        "endpoint": (
            each.kind.short_name(each.name)
            for each in tenant.queues.values()
            if each.kind is QueueKind.TOPIC_ENDPOINT
        ),
        "exchange": tenant.exchanges.by_name.keys() - BUILT_IN.keys(),
        "user": tenant.users,
        "mqtt-session": tenant.mqtt.sessions,
    }
    for kind, names in held.items():
        yield _Group(kind, names, "will be deleted with it")
