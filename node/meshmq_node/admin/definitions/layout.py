"""How a file is laid out: the site's own kinds at the top, and each tenant's under `tenants`.

A file with no `tenants` is about the caller's tenant alone, whose kinds are then at the top.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from meshmq import topics
from meshmq.errors import MeshMQError, nearest, quoted
from meshmq_node.admin.definitions import file_errors
from meshmq_node.admin.definitions.file_errors import KeyPath
from meshmq_node.admin.definitions.kinds import KINDS, ONLY, Kind

TENANTS = "tenants"
SITE = ""  # This is used in place of a tenant's name for the site's own sections.

_LIST_REMEDY = "Write them as in: bindings: {orders: [{queue: billing, key: new}]}"


class Entry(NamedTuple):
    kind: Kind
    tenant: str
    name: str
    key: KeyPath
    settings: dict[str, Any]


class Part(NamedTuple):
    """The sections of a file that belong to one tenant, or to the site."""

    key: KeyPath
    sections: dict[str, Any]  # By the key of their kind.


def kinds_of(tenant: str) -> list[Kind]:
    return [kind for kind in KINDS if kind.is_of_site == (tenant == SITE)]


def parts(document: dict[str, Any], own_tenant: str) -> dict[str, Part]:
    """Split a document by tenant, with the site's own sections last. Raises InvalidInput."""
    _check_keys((), document, [TENANTS, *(kind.key for kind in KINDS)])
    of_site = {kind.key: document[kind.key] for kind in kinds_of(SITE) if kind.key in document}
    rest = {key: value for key, value in document.items() if key not in (TENANTS, *of_site)}
    if TENANTS not in document:
        return ({own_tenant: Part((), rest)} if rest else {}) | {SITE: Part((), of_site)}
    for stray in rest:
        raise file_errors.invalid_at(
            (stray,), "It is in no tenant.", "Move it to one of those in `tenants`."
        )
    found = {}
    for name, value in _mapping((TENANTS,), document[TENANTS]).items():
        key = TENANTS, name
        try:
            topics.check_name(name, "tenant")
        except MeshMQError as error:
            raise file_errors.error_at(key, error.problem) from None
        found[name] = Part(key, _mapping(key, value))
        _check_keys(key, found[name].sections, [kind.key for kind in kinds_of(name)])
    return found | {SITE: Part((), of_site)}


def entries(tenant: str, part: Part, kind: Kind) -> Iterator[Entry]:
    """Yield the objects in one kind's section. Raises InvalidInput."""
    if kind.key not in part.sections:
        return
    key, section = (*part.key, kind.key), part.sections[kind.key]
    if kind.is_single and section is None:
        raise file_errors.invalid_at(
            key, "It is empty.", "Write {} for the defaults, or leave it out."
        )
    if kind.is_single:
        yield Entry(kind, tenant, ONLY, key, _mapping(key, section))
        return
    if kind.is_list and isinstance(section, list):
        raise file_errors.invalid_at(key, "It must hold a list for each exchange.", _LIST_REMEDY)
    for name, value in _mapping(key, section).items():
        if not kind.is_list:
            yield Entry(kind, tenant, name, (*key, name), _mapping((*key, name), value))
            continue
        for at, item in enumerate(_list((*key, name), value)):
            yield Entry(kind, tenant, name, (*key, name, str(at)), item)


def holder_of(settings: dict[str, Any], path: str) -> tuple[dict[str, Any] | None, str]:
    """Split a dotted path into the mapping that holds its last key, or None, and that key."""
    *above, last = path.split(".")
    found: Any = settings
    for key in above:
        found = found.get(key) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else None, last


def secrets_in(document: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str, KeyPath]]:
    """Yield each secret in a file as its mapping, its key in that mapping, and its full path."""
    for tenant, part in parts(document, "any").items():
        for kind in kinds_of(tenant):
            for entry in entries(tenant, part, kind):
                for path in kind.secrets:
                    holder, last = holder_of(entry.settings, path)
                    if holder is not None and last in holder:
                        yield holder, last, (*entry.key, *path.split("."))


def refuse_guessed_secrets(document: dict[str, Any]) -> None:
    """Refuse non-ASCII secrets, for a file whose encoding was guessed. Raises InvalidInput."""
    for holder, last, key in secrets_in(document):
        if not is_reference(holder[last]) and not str(holder[last]).isascii():
            message = "The file is not UTF-8, and a secret's characters are never guessed at."
            raise file_errors.invalid_at(key, message, "Save the file as UTF-8.")


def is_reference(value: object) -> bool:
    return isinstance(value, dict) and len(value) == 1 and ("file" in value or "env" in value)


def _mapping(key: KeyPath, value: object) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        remedy = "Give each thing under its name, as in: queues: {orders: {access: exclusive}}"
        raise file_errors.invalid_at(key, "It must hold keys, each with a value.", remedy)
    return value or {}


def _list(key: KeyPath, value: object) -> list[dict[str, Any]]:
    if value in (None, {}):
        return []
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise file_errors.invalid_at(key, "It must be a list of bindings.", _LIST_REMEDY)
    return value


def _check_keys(above: KeyPath, given: dict[str, Any], known: list[str]) -> None:
    for key in given:
        if key not in known:
            message = f"There is no section {quoted(key)} here."
            raise file_errors.invalid_at(
                (*above, key), message, f"Did you mean {nearest(key, known)!r}?"
            )
