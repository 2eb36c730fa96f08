"""What each site version stores, declared apart from the classes that the code and the API use.

A field reaches the log or a snapshot only if the site's version lists it. Any other is left out
while it has its default, and is refused otherwise, so no node is sent what it cannot read.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import msgspec
from msgspec import NODEFAULT, UNSET, Struct, inspect

from meshmq_node.statemachine.migrations import version1

_QUEUE_SETTINGS_2 = (
    "home home_queue remote_sites dead_letter_exchange dead_letter_routing_key redeliver_at_once "
    "max_priority max_waiting_messages max_waiting_bytes waiting_overflow auto_delete max_unused_ms"
)
# By version: new structures, and new last fields of earlier ones.
ADDED_FIELDS = {
    # Released in 0.1.0.
    1: version1.FIELDS,
    # Not released yet. It is fixed once tests/data has its format-2.json.
    2: {
        "Batch": "tenant_index asked_ms",
        "Bind": "claim site is_screened is_sole priority",
        "ConsumerSnapshot": "site is_screened is_passive is_sole priority",
        "SessionTableSnapshot": "dead_positions",
        "Counters": "missed",
        "DeliveryAttributes": "ranks framing_bytes",
        "DisplacedSnapshot": "backlog returning",
        "BeginGeneration": "generation is_in_doubt",
        "ForgetSite": "keeps_messages",
        "Fork": "committed last terms",
        "Generation": "incarnations number started_ms fork term heirs",
        "Guard": "term deadline_ms seen_index audit precondition discard_max",
        "Import": "routing queue term",
        "Lease": "holder",
        "LeaseClaim": "serial seen_index asked_ms",
        "LeaseHolder": "node claim index",
        "LiftFence": "tenant queue epoch",
        "OAuthSettings": "ca",
        "OutboxFlagsSnapshot": "addressed",
        "OutOfReach": "sites",
        "Precondition": "subject if_match if_none_match",
        "Profile": "exchanges declare",
        "Progress": "receiver",
        "PendingDeadLettersSnapshot": "backlog origin reason target is_keyed",
        "Publish": "is_direct transaction dead_letters",
        "PutPolicy": "replaces",
        "PutUser": "expected_password_hashes",
        "QueueChanges": _QUEUE_SETTINGS_2,
        "QueueSettings": _QUEUE_SETTINGS_2,
        "QueueSnapshot": "displaced pending restored failing exempt exempt_bytes is_held_up "
        "acknowledged_end fences declaration lifetime framing_bytes in_flight_framing_bytes",
        "RaiseVersion": "version",
        "Receiver": "allow_private",
        "Reclaim": "site tenant stream end is_forgotten",
        "RememberGeneration": "site generation",
        "Redeem": "site",
        "Replay": "scan_next dead_lettered discarded unaudited audit",
        "ReplayLogSnapshot": "cancellations",
        "Report": "receiver recovered",
        "Resume": "",
        "MoveBacklog": "tenant queue queue_id target messages is_last",
        "Retirement": "version started_ms incoming is_drained",
        "RetirementProgress": "version incoming",
        "Review": "index start end",
        "Routing": "incarnation version",
        "SessionCounters": "dead_lettered_messages",
        "SetRetiring": "is_retiring",
        "ReplayScanned": "tenant queue queue_id replay start end returning",
        "Settle": "keeps_order",
        "Settlement": "queue settle",
        "SiteSnapshot": "refused unselected routings removals holds terms",
        "StateSnapshot": "created changed deleted_tenants skipped is_isolated retirement "
        "out_of_reach generations site_generations salvage",
        "TenantSnapshot": "withdrawn value_writers missed outboxes_missed exchanges",
        "Transaction": "settlements mandatory moved part_bytes",
        "Unbind": "is_interrupted has_let_go",
        "User": "old_password_hash exchanges declare",
        "ValueWriter": "index time_ms missed",
        "WithdrawnSnapshot": "ends forgotten",
        "Withhold": "site tenant review end ranges",
        # Queues that clients declare.
        "Cancel": "consumer epoch unsent",
        "ClientDeclaration": "is_durable is_exclusive is_auto_delete is_quorum arguments",
        "DeclareQueue": "tenant queue connection user declaration changes",
        "DeleteDeclared": "tenant queue connection if_unused if_empty",
        "Get": "tenant queue connection consumer client_id",
        "InspectQueue": "tenant queue connection",
        "KeepQueues": "connection",
        "Lifetime": "used_ms unconsumed_ends_ms connection user node unowned_ends_ms",
        "PurgeWaiting": "tenant queue connection",
        "ReleaseQueues": "connection",
        "SetCredit": "consumer credit",
        # Exchanges.
        "AddBinding": "tenant binding connection",
        "DeadLetterAddress": "exchange routing_key fallback",
        "DeleteExchange": "tenant name if_unused",
        "ExchangeBinding": "source destination key arguments to_exchange",
        "ExchangeSettings": "type durable auto_delete internal alternate mesh local",
        "ExchangeTableSnapshot": "exchanges bindings former_addresses",
        "FormerAddress": "queue end address",
        "PutExchange": "tenant name settings is_declaration",
        "RemoveBinding": "tenant binding connection",
        # Salvage.
        "EndedIncarnation": "forked_ms rule_inputs confirmed settled reached is_whole "
        "forked_clock_ms export_terms",
        "FromClient": "producer number floor",
        "FromNode": "node boot number once",
        "FromSite": "site stream number",
        "Holder": "name dead_letter flags address",
        "LogPoint": "incarnation term position is_committed",
        "LogSalvaged": "after ends",
        "OldStreamConfirmed": "site tenant stream end term",
        "ProducerSequence": "is_first",
        "Salvage": "tenant start after source stamp holders envelopes large",
        "SalvageLedger": "ended stored gaps heirs_boots",
    },
}


class NotStorable(Exception):
    """The site's version has no place for a structure or a field. The text names it."""


class _Layout(NamedTuple):
    kept: list[tuple[str, str, bool]]  # The attribute, its stored name, and whether to look inside.
    left_out: dict[str, object]  # The default of each.
    unknown_names: frozenset[str]  # Of the fields that are left out here, or anywhere inside.
    omitted: dict[str, object]  # The defaults that a class with `omit_defaults` does not write.


def fields_at(name: str, version: int) -> list[str] | None:
    """The fields that a version stores of a structure, or None if it has no such structure."""
    found = [added[name] for at, added in ADDED_FIELDS.items() if at <= version and name in added]
    return " ".join(found).split() if found else None


def encode(value: Struct, version: int) -> bytes:
    """Raises NotStorable."""
    layout = _layout(type(value), version)
    return msgspec.msgpack.encode(value if layout is None else _cut(value, layout, version))


def structures_in(shape: inspect.Type) -> Iterator[inspect.StructType]:
    """Yield each structure that a value of this type may hold, at any depth."""
    waiting, seen = [shape], set[type]()
    while waiting:
        match each := waiting.pop():
            case inspect.StructType() if each.cls not in seen:
                seen.add(each.cls)
                waiting += (field.type for field in each.fields)
                yield each
            case inspect.Metadata():
                waiting.append(each.type)
            case inspect.UnionType():
                waiting += each.types
            case inspect.TupleType():
                waiting += each.item_types
            case inspect.CollectionType():
                waiting.append(each.item_type)
            case inspect.DictType():
                waiting += each.key_type, each.value_type


def _stored(value: Any, version: int) -> object:
    if isinstance(value, Struct):
        layout = _layout(type(value), version)
        return value if layout is None else _cut(value, layout, version)
    if isinstance(value, list | tuple):
        return [_stored(each, version) for each in value]
    if isinstance(value, dict):
        return {key: _stored(each, version) for key, each in value.items()}
    return value


def _cut(value: Struct, layout: _Layout, version: int) -> object:
    for name, default in layout.left_out.items():
        if getattr(value, name) != default:
            raise NotStorable(name)
    fields: dict[str, Any] = {
        key: _stored(getattr(value, name), version) if is_nested else getattr(value, name)
        for name, key, is_nested in layout.kept
        if name not in layout.omitted or not _is_default(getattr(value, name), layout.omitted[name])
    }
    if fields.get("only"):  # `only` names settings to change, which an older node would look up.
        fields["only"] = [name for name in fields["only"] if name not in layout.unknown_names]
    config = value.__struct_config__
    if config.tag_field is not None:
        fields = {config.tag_field: config.tag} | fields
    if config.array_like:
        return list(fields.values())
    return {key: each for key, each in fields.items() if each is not UNSET}


def _is_default(value: object, default: object) -> bool:
    """This is msgspec's own test, so a structure is stored as it was before it gained a field."""
    return value is default or (isinstance(value, list | set | dict) and not (value or default))


@cache
def _layout(cls: type[Struct], version: int) -> _Layout | None:
    """Return None in the quick and usual case that the version stores all of the class's fields."""
    if (known := fields_at(cls.__name__, version)) is None:
        raise NotStorable(cls.__name__)
    shape = next(structures_in(inspect.type_info(cls)))
    if not (unknown_names := _unknown_names(shape, version)):
        return None
    kept = [
        (field.name, field.encode_name, bool(_unknown_names(field.type, version)))
        for field in shape.fields
        if field.name in known
    ]
    left_out = {field.name: _default(field) for field in shape.fields if field.name not in known}
    optional = [field for field in shape.fields if not field.required]
    omits = cls.__struct_config__.omit_defaults and not shape.array_like
    omitted = {field.name: _default(field) for field in optional} if omits else {}
    return _Layout(kept, left_out, unknown_names, omitted)


def _unknown_names(shape: inspect.Type, version: int) -> frozenset[str]:
    names: set[str] = set()
    for each in structures_in(shape):
        if (known := fields_at(each.cls.__name__, version)) is None:
            names.add(each.cls.__name__)
        else:
            names.update(field.name for field in each.fields if field.name not in known)
    return frozenset(names)


def _default(field: inspect.Field) -> object:
    if field.default_factory is not NODEFAULT:
        return field.default_factory()
    # msgspec reports no default for a field whose default is UNSET.
    return UNSET if field.default is NODEFAULT else field.default
