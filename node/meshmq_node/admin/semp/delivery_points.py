"""SEMP's REST delivery points, with their queue bindings and REST consumers.

SEMP lets these be made in any order, so each delivery point is stored whole in a note. While it has
an enabled consumer, that consumer is also stored as a receiver, and each binding whose queue exists
as a rule.
"""

from collections.abc import Collection

import msgspec
from msgspec.structs import replace

from meshmq import topics
from meshmq.errors import MeshMQError, quoted
from meshmq_node.admin.semp import delivery_point_rules, errors, unsupported
from meshmq_node.admin.semp.attributes import Attribute, Values, check_label, ignored, one_of, text
from meshmq_node.admin.semp.clients import check_client_profile
from meshmq_node.admin.semp.delivery_point_rules import part_name
from meshmq_node.admin.semp.kinds import DEFAULT, Change, Kind, Nested, ObjectRef
from meshmq_node.admin.services import private_receivers, rule_checks, rules
from meshmq_node.statemachine import problems
from meshmq_node.statemachine.commands import Command
from meshmq_node.statemachine.rules.commands import DeletePart, PutPart
from meshmq_node.statemachine.rules.parts import PARTS_MAX, Part, Receiver

_NOTES = "delivery-point"
_POINT_BYTES_MAX = 256 * 2**10
_CONSUMERS, _BINDINGS = "_restConsumers", "_queueBindings"
_SECRET = text(maximum=2000, is_secret=True)
_TOKEN_ENDPOINT = "authenticationOauthClientTokenEndpoint"
# A consumer's hidden attribute: whether the operator gave its hosts, which may then be private.
_ALLOW_PRIVATE = "_allowPrivate"
_SECRETS_BY_SCHEME = {
    "http-basic": "authenticationHttpBasicPassword",
    "http-header": "authenticationHttpHeaderValue",
    "oauth-client": "authenticationOauthClientSecret",
}
_POINT = {
    "enabled": Attribute(False),
    "clientProfileName": text(DEFAULT),
    "service": text(),
    "vendor": text(),
}


def _note(ref: ObjectRef) -> Values:
    """Return the note of the delivery point that this object is, or belongs to."""
    return ref.tenant.semp_notes.of(_NOTES).get(ref.identity["restDeliveryPointName"], {})


def _active_consumer(point: Values) -> str | None:
    """Return the consumer that gets the messages: the oldest that is enabled and has a host."""
    consumers = point.get(_CONSUMERS, {}).items()
    return next((name for name, each in consumers if each["enabled"] and each["remoteHost"]), None)


def _has_moved(old: Values, new: Values) -> bool:
    """Return whether a consumer's host changes.

    Setting the first host does not count, because the secrets may be given before the host.
    """
    keys = ["remoteHost", "remotePort", "tlsEnabled"] if old.get("remoteHost") else []
    keys += [_TOKEN_ENDPOINT] if old.get(_TOKEN_ENDPOINT) else []
    return any(old[key] != new[key] for key in keys)


def _fault(ref: ObjectRef, queue: str) -> str:
    """Return why a binding is not delivering, or "" if it is."""
    tenant, point = ref.tenant, _note(ref)
    name = part_name(ref.identity["restDeliveryPointName"], queue)
    if not point["enabled"]:
        return "The delivery point is not enabled."
    if not _active_consumer(point):
        return "No REST consumer is enabled and has a remoteHost."
    if queue not in tenant.queues:
        return "Its queue does not exist."
    if name not in tenant.rule_table.rules:
        return "It has no rule. Save the delivery point again."
    rule = ref.services.rules.describe(tenant.name, "rule", name)
    if rule["state"] == "running":
        return ""
    return str(rule["problem"]["message"] if rule["problem"] else f"Its rule is {rule['state']}.")


def _health(faults: list[str]) -> Values:
    return {"up": not any(faults), "lastFailureReason": next(filter(None, faults), "")}


def _health_of_point(ref: ObjectRef) -> Values:
    faults = [_fault(ref, queue) for queue in _note(ref).get(_BINDINGS, ())]
    return _health(faults or ["No queue is bound."])


class _Headers(Nested):
    keys = ("headerName",)
    maximum = 50

    def __init__(self, collection: str, value: Attribute) -> None:
        self.collection, self.attributes = collection, {"headerValue": value}

    def members(self, parent: ObjectRef) -> dict[str, Values]:
        return dict(_note(parent).get(_BINDINGS, {}).get(parent.name, {}).get(self.field(), {}))


class _Bindings(Nested):
    collection = "queueBindings"
    keys = ("queueBindingName",)
    maximum = 100
    attributes = ignored(gatewayReplaceTargetAuthorityEnabled=False) | {
        "postRequestTarget": text(maximum=2000),
        "requestTargetEvaluation": one_of("none", "substitution-expressions"),
    }
    monitor_attributes = "up", "lastFailureReason"
    children = (
        _Headers("protectedRequestHeaders", _SECRET),
        _Headers("requestHeaders", text(maximum=2000)),
    )

    def members(self, parent: ObjectRef) -> dict[str, Values]:
        return dict(_note(parent).get(_BINDINGS, {}))

    def monitor_values(self, ref: ObjectRef) -> Values:
        return _health([_fault(ref, ref.name)])

    async def write(self, ref: ObjectRef, old: Values | None, new: Values) -> Change:
        topics.check_queue_name(ref.name)
        for name in (*new.get("_requestHeaders", ()), *new.get("_protectedRequestHeaders", ())):
            check_label("headerName", name)
        rule = delivery_point_rules.rule(ref.parent.name, ref.name, new, True, None)
        rule_checks.check(part_name(ref.parent.name, ref.name), rule)
        return await super().write(ref, old, new)


class _TrustedNames(Nested):
    """These names are only stored. The VPN attribute that would enforce them is refused."""

    collection = "tlsTrustedCommonNames"
    keys = ("tlsTrustedCommonName",)
    methods = "GET", "POST", "DELETE"
    maximum = 50

    def members(self, parent: ObjectRef) -> dict[str, Values]:
        return dict(_note(parent).get(_CONSUMERS, {}).get(parent.name, {}).get(self.field(), {}))

    async def write(self, ref: ObjectRef, old: Values | None, new: Values) -> Change:
        check_label(self.keys[0], ref.name)
        return await super().write(ref, old, new)


class _Consumers(Nested):
    collection = "restConsumers"
    keys = ("restConsumerName",)
    maximum = 16
    attributes = unsupported.REST_CONSUMER | {
        "enabled": Attribute(False),
        "remoteHost": text(maximum=253),
        "remotePort": Attribute(8080, minimum=1, maximum=65_535),
        "tlsEnabled": Attribute(False),
        "httpMethod": one_of("post", "put"),
        "maxPostWaitTime": Attribute(30, minimum=1, maximum=300),
        "retryDelay": Attribute(3, minimum=1, maximum=300),
        "rejectedStatusCodeList": text(maximum=2000),
        "authenticationScheme": one_of("none", "http-basic", "http-header", "oauth-client"),
        "authenticationHttpBasicUsername": text(),
        "authenticationHttpBasicPassword": _SECRET,
        "authenticationHttpHeaderName": text(),
        "authenticationHttpHeaderValue": _SECRET,
        "authenticationOauthClientId": text(),
        "authenticationOauthClientSecret": _SECRET,
        "authenticationOauthClientScope": text(),
        _TOKEN_ENDPOINT: text(maximum=2048),
    }
    monitor_attributes = "up", "lastFailureReason"
    children = (_TrustedNames(),)

    def members(self, parent: ObjectRef) -> dict[str, Values]:
        return dict(_note(parent).get(_CONSUMERS, {}))

    def monitor_values(self, ref: ObjectRef) -> Values:
        point = _note(ref)
        if (serving := _active_consumer(point)) == ref.name:
            return _health_of_point(ref)
        if serving and point[_CONSUMERS][ref.name]["enabled"]:
            return _health([f"It stands by, since {quoted(serving)} gets every message."])
        return _health(["It is not enabled, or has no host."])

    def merged(self, old: Values, kept: Values, given: Values) -> Values:
        """When the host changes, drop each stored secret, or refuse if the secret is in use."""
        new = super().merged(old, kept, given)
        for scheme, secret in _SECRETS_BY_SCHEME.items() if _has_moved(old, new) else ():
            if secret in given or not new.pop(secret, ""):
                continue
            if scheme == new["authenticationScheme"]:
                raise errors.not_allowed(
                    f"The stored {secret} is for another host.", "Give it again with this change."
                )
        return new

    async def write(self, ref: ObjectRef, old: Values | None, new: Values) -> Change:
        check_label(self.keys[0], ref.name)
        delivery_point_rules.statuses(new["rejectedStatusCodeList"])
        if new["remoteHost"]:
            receiver = delivery_point_rules.receiver(new, None)
            rule_checks.check(part_name(ref.parent.name), receiver)
            keys = "remoteHost", "remotePort", "tlsEnabled", _TOKEN_ENDPOINT
            if old is None or any(old[key] != new[key] for key in keys):
                allowed = private_receivers.allow_private_for(
                    ref.services.gateway, ref.login, receiver
                )
                new = new | {_ALLOW_PRIVATE: allowed}
        return await super().write(ref, old, new)


class DeliveryPoints(Kind):
    collection = "restDeliveryPoints"
    keys = ("restDeliveryPointName",)
    attributes = _POINT
    monitor_attributes = "up", "lastFailureReason"
    children = _Bindings(), _Consumers()

    def names(self, parent: ObjectRef) -> Collection[str]:
        return parent.tenant.semp_notes.of(_NOTES)

    async def read(self, ref: ObjectRef) -> Values | None:
        return _note(ref) or None

    def monitor_values(self, ref: ObjectRef) -> Values:
        return _health_of_point(ref)

    async def write(self, ref: ObjectRef, old: Values | None, new: Values) -> Change:
        check_label(self.keys[0], ref.name)
        await check_client_profile(ref.parent, new)
        if old is None and self.count(ref.parent) >= PARTS_MAX:
            raise errors.not_allowed(f"A VPN takes {PARTS_MAX:,} delivery points.")
        if len(msgspec.msgpack.encode(new)) > _POINT_BYTES_MAX:
            raise errors.not_allowed(f"A delivery point takes {_POINT_BYTES_MAX:,} bytes in all.")
        new = _with_current_allow_private(ref, new)
        return Change(_commands(ref, old or {}, new), [(_NOTES, ref.name, new)])

    async def remove(self, ref: ObjectRef, old: Values) -> Change:
        return Change(_commands(ref, old, {}), [(_NOTES, ref.name, None)])


def _with_current_allow_private(ref: ObjectRef, point: Values) -> Values:
    """Copy the receiver's `allow_private` into the note.

    The operator may have changed it on the receiver, which is deleted while no consumer is enabled.
    """
    present = ref.tenant.rule_table.parts["receiver"].get(part_name(ref.name))
    if not isinstance(present, Receiver):
        return point
    consumers = {
        name: each | {_ALLOW_PRIVATE: present.allow_private}
        if each["remoteHost"]
        and delivery_point_rules.receiver(each, None).destinations == present.destinations
        else each
        for name, each in point.get(_CONSUMERS, {}).items()
    }
    return point | {_CONSUMERS: consumers}


def _parts(ref: ObjectRef, point: Values) -> dict[str, Part]:
    """Return the receiver and then the rules, which refer to it. Raises MeshMQError."""
    if not (serving := _active_consumer(point)):
        return {}
    tenant, name = ref.tenant, part_name(ref.name)
    present = tenant.rule_table.parts["receiver"].get(name)
    consumer = point[_CONSUMERS][serving]
    receiver = delivery_point_rules.receiver(consumer, present)
    if not isinstance(present, Receiver) or present.destinations != receiver.destinations:
        receiver = replace(receiver, allow_private=consumer.get(_ALLOW_PRIVATE))
    parts: dict[str, Part] = {name: receiver}
    for queue, binding in point.get(_BINDINGS, {}).items():
        if queue not in tenant.queues:
            continue
        present = tenant.rule_table.rules.get(name := part_name(ref.name, queue))
        rule = delivery_point_rules.rule(ref.name, queue, binding, point["enabled"], present)
        parts[name] = rules.with_secrets_and_owner(rule, present, ref.login)
    return parts


def _points_bound_to(ref: ObjectRef, queue: str) -> dict[str, Values]:
    points = ref.tenant.semp_notes.of(_NOTES)
    return {name: each for name, each in points.items() if queue in each.get(_BINDINGS, ())}


def rules_for_new_queue(ref: ObjectRef, queue: str) -> list[Command]:
    """Return the commands that add a new queue's rules, since it may be bound before it is made."""
    tenant, found = ref.tenant, list[Command]()
    for name, point in _points_bound_to(ref, queue).items():
        if _active_consumer(point) and part_name(name) in tenant.rule_table.parts["receiver"]:
            present = tenant.rule_table.rules.get(part := part_name(name, queue))
            binding = point[_BINDINGS][queue]
            rule = delivery_point_rules.rule(name, queue, binding, point["enabled"], present)
            with_secrets_and_owner = rules.with_secrets_and_owner(rule, present, ref.login)
            found.append(PutPart(tenant.name, part, with_secrets_and_owner, present))
    return found


def unbindings(ref: ObjectRef, queue: str) -> list[Command]:
    """Delete the rules of a queue that is about to be deleted. Its bindings stay."""
    tenant, names = ref.tenant, (part_name(each, queue) for each in _points_bound_to(ref, queue))
    return [
        DeletePart(tenant.name, "rule", each) for each in names if each in tenant.rule_table.rules
    ]


def _commands(ref: ObjectRef, old: Values, new: Values) -> list[Command]:
    """Return the commands that update a delivery point's receiver and rules.

    Every reason for a refusal is checked here first, so that either all are applied or none.
    """
    tenant, parts, receiver = ref.tenant, _parts(ref, new), part_name(ref.name)
    rule_table, own = (
        tenant.rule_table,
        {part_name(ref.name, each) for each in old.get(_BINDINGS, ())},
    )
    gone = sorted(name for name in own if name in rule_table.rules and name not in parts)
    found: list[Command] = [DeletePart(tenant.name, "rule", name) for name in gone]
    is_needed = parts or not own.issuperset(rule_table.users_of("receiver", receiver))
    if receiver in rule_table.parts["receiver"] and not is_needed:
        found.append(DeletePart(tenant.name, "receiver", receiver))
    for kind in ("receiver", "rule"):
        wanted = {name for name, part in parts.items() if kind == part.KIND}
        if len(wanted | rule_table.parts[kind].keys()) > PARTS_MAX:
            raise MeshMQError(problems.too_many(f"{kind}s in a tenant", PARTS_MAX))
    for name, part in parts.items():
        if (present := rule_table.parts[part.KIND].get(name)) != part:
            found.append(PutPart(tenant.name, name, part, present))
    return found
