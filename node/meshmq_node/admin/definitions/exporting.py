"""Describes a site's objects for an export, leaving out secrets and settings at their defaults."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import msgspec
from msgspec import NODEFAULT, Struct

from meshmq.topics import DEAD_MESSAGE_QUEUE
from meshmq_node.admin.definitions import bindings, layout
from meshmq_node.admin.definitions.kinds import BINDING, ENDPOINT, EXCHANGE, ONLY, QUEUE, Kind
from meshmq_node.admin.definitions.restrictions import Notes
from meshmq_node.statemachine.exchanges.settings import BUILT_IN, ExchangeBinding
from meshmq_node.statemachine.settings import DEAD_QUEUE_SETTINGS, QueueSettings
from meshmq_node.statemachine.state import State

_fields_of = cache(msgspec.structs.fields)


def held(state: State, tenant: str, kind: Kind) -> Mapping[str, Any]:
    if kind.is_of_site:
        return dict(kind.read(state))
    return dict(kind.read(state.tenants[tenant])) if tenant in state.tenants else {}


def portable(state: State, tenant: str, kind: Kind) -> Mapping[str, Any]:
    """Like `held`, but with no reference to an object that an export leaves out.

    Such a dead-letter queue is replaced by the default one, and such a binding is dropped.
    """
    if kind is BINDING:
        return _portable_bindings(state, tenant)
    return {
        name: msgspec.structs.replace(stored, dead_letter_queue=DEAD_MESSAGE_QUEUE)
        if unexported_dead_letter_queue(state, tenant, stored)
        else stored
        for name, stored in held(state, tenant, kind).items()
    }


def _portable_bindings(state: State, tenant: str) -> dict[str, list[ExchangeBinding]]:
    queues, exchanges = (
        {name for name, stored in held(state, tenant, kind).items() if is_left_out(stored)}
        for kind in (QUEUE, EXCHANGE)
    )
    return {
        source: [
            each
            for each in listed
            if each.destination not in (exchanges if each.to_exchange else queues)
        ]
        for source, listed in held(state, tenant, BINDING).items()
        if source not in exchanges
    }


def unexported_dead_letter_queue(state: State, tenant: str, stored: object) -> str | None:
    """Return the dead-letter queue that these settings name, if it is deleted or is left out."""
    name = stored.dead_letter_queue if isinstance(stored, QueueSettings) else None
    if name is None or name == DEAD_MESSAGE_QUEUE:
        return None
    queue = state.find_queue(tenant, name)
    return name if queue is None or is_left_out(queue.settings) else None


def is_local(stored: object) -> bool:
    return bool(getattr(stored, "local", False))


def is_left_out(stored: object) -> bool:
    """Exports and pruning pass over what is local, and what comes and goes with clients."""
    return is_local(stored) or bool(getattr(stored, "auto_delete", False))


def is_built_in(kind: Kind, name: str) -> bool:
    return _built_in_settings(kind, name) is not None


def _built_in_settings(kind: Kind, name: str) -> Struct | None:
    if kind is EXCHANGE:
        return BUILT_IN.get(name)
    return DEAD_QUEUE_SETTINGS if kind is QUEUE and name == DEAD_MESSAGE_QUEUE else None


def section(kind: Kind, objects: Mapping[str, Any], notes: Notes) -> dict[str, Any] | None:
    """Return one kind's section of the file, or None if there is nothing to export."""
    if kind is BINDING:
        return bindings.section(objects) or None
    shown = {
        name: brief(kind, name, objects[name]) | notes.shown(kind.key, name)
        for name in sorted(objects)
        if not is_left_out(objects[name])
    }
    if kind.is_single:
        return shown.get(ONLY)
    return {
        name: each for name, each in shown.items() if each or not is_built_in(kind, name)
    } or None


def brief(kind: Kind, name: str, stored: Struct) -> dict[str, Any]:
    defaults = _built_in_settings(kind, name)
    same = set()
    for field in _fields_of(type(stored)):
        made = field.default if field.default_factory is NODEFAULT else field.default_factory()
        if getattr(stored, field.name) == getattr(defaults, field.name, made):
            same.add(field.encode_name)
    return {key: value for key, value in whole(kind, stored).items() if key not in same}


def whole(kind: Kind, stored: Struct) -> dict[str, Any]:
    known = kind.shape.__struct_encode_fields__
    document = {key: value for key, value in with_secrets(stored).items() if key in known}
    if kind.hide is not None:
        return kind.hide(document)
    for path in kind.secrets:
        holder, last = layout.holder_of(document, path)
        if holder is not None:
            holder.pop(last, None)
    if kind is ENDPOINT:
        return {"subscription": document.pop("subscriptions")[0], **document}
    return document


def with_secrets(stored: Struct) -> dict[str, Any]:
    fields = zip(stored.__struct_encode_fields__, msgspec.structs.astuple(stored), strict=True)
    document: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(dict(fields)))
    return document
