"""Compares a file with the site, and lists the commands that would make the site match it."""

import asyncio
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from meshmq.errors import MeshMQError, Problem
from meshmq.topics import DEFAULT_TENANT
from node.admin import documents, new_patterns, reach
from node.admin.rule_secrets import HIDDEN
from node.broker import commands
from node.broker.commands import Command
from node.broker.rules.parts import Receiver
from node.broker.settings import QueueChanges
from node.broker.state import State
from node.definitions import exporting, layout, places
from node.definitions.kinds import ONLY, POLICY, QUEUE, TENANT, Kind
from node.definitions.layout import SITE, Entry, Part
from node.definitions.places import Key
from node.gateway import Gateway, Login

CHANGES_MAX = 2500  # They are made in one step, during which a node does nothing else.

_TOO_MANY = Problem(
    "limit-reached",
    f"This would make over {CHANGES_MAX:,} changes at once. Nothing was changed.",
    "Apply it in parts first.",
)
_UNRESOLVED = "Only `meshmq apply` reads a secret from a file or a variable."


class Step(NamedTuple):
    command: Command
    key: Key
    change: dict[str, Any] | None  # As the answer shows it. None only serves another step.


class Plan:
    """Methods raise MeshMQError. They let the node work between one object and the next."""

    def __init__(self, gateway: Gateway, login: Login, check_right: Callable[[Kind], None]) -> None:
        self._gateway = gateway
        self._login = login
        self.unchanged = 0
        self._state = gateway.core.state
        self._check_right = check_right
        self._puts: list[Step] = []
        self._deletions: list[Step] = []

    @property
    def steps(self) -> list[Step]:
        return _limits_last(self._puts) + self._deletions[::-1]

    async def match(self, tenant: str, part: Part, pruned: list[Kind]) -> None:
        if tenant != SITE and tenant not in self._state.tenants:
            part = part._replace(sections={TENANT.key: {}} | part.sections)
        for kind in layout.kinds_of(tenant):
            objects, named = exporting.held(self._state, tenant, kind), set()
            first = len(self._puts)
            for entry in layout.entries(tenant, part, kind):
                named.add(entry.name)
                old = objects.get(entry.name)
                await self._put(self._with_dead_letter_queue(entry, old, part), old)
                await asyncio.sleep(0)
            self._puts[first:first] = _dead_letter_queues(self._puts[first:], self._state)
            if kind in pruned:
                self._prune(tenant, kind, objects, named)

    def _with_dead_letter_queue(self, entry: Entry, old: Struct | None, part: Part) -> Entry:
        """One that an export leaves out is kept by a file that knows nothing of it."""
        name = exporting.unexported_dead_letter_queue(self._state, entry.tenant, old)
        if name is None or name in (part.sections.get(QUEUE.key) or ()):
            return entry
        return entry._replace(settings={"dead_letter_queue": name} | entry.settings)

    def prune_tenant(self, tenant: str) -> None:
        """One that holds something local stays, for the sake of that."""
        every = [
            (each, exporting.held(self._state, tenant, each)) for each in layout.kinds_of(tenant)
        ]
        if tenant not in self._state.tenants or self._state.tenants[tenant].settings.local:
            return
        has_local = any(exporting.is_local(each) for _, held in every for each in held.values())
        if has_local or tenant == DEFAULT_TENANT:
            for kind, objects in every:
                self._prune(tenant, kind, objects, set())
        else:
            change = _change("delete", TENANT, tenant, ONLY, {})
            self._add(self._deletions, Step(commands.DeleteTenant(tenant), (), change))

    def _prune(self, tenant: str, kind: Kind, objects: Mapping[str, Any], named: set[str]) -> None:
        if kind is TENANT or kind is POLICY:
            return  # Their defaults would lift limits, so only a file that names them resets them.
        for name in sorted(objects.keys() - named, reverse=True):
            if not (exporting.is_local(objects[name]) or exporting.is_built_in(kind, name)):
                change = _change("delete", kind, tenant, name, {})
                self._add(self._deletions, Step(kind.put(tenant, name, None), (), change))

    async def _put(self, entry: Entry, old: Struct | None) -> None:
        kind, name = entry.kind, entry.name
        given = _completed(entry, old)
        try:
            new = _checked(entry, given, old)
            new = await kind.prepare(new, old) if kind.prepare else new
            new = kind.adopt(new, old, self._login) if kind.adopt else new
            if isinstance(new, Receiver) and isinstance(old, Receiver | None):
                new = reach.settled(self._gateway, self._login, new, old, is_edit=False)
            if new == old:
                self.unchanged += 1
                return
            self._check_right(kind)
        except documents.BadSetting as error:
            raise places.at((*entry.key, *filter(None, [error.key])), error.problem) from None
        except MeshMQError as error:
            key = (*entry.key, *_culprit(entry, given, old, error.problem))
            raise places.at(key, error.problem) from None
        action = "create" if old is None else "change"
        change = _change(action, kind, entry.tenant, name, _differences(kind, name, old, new))
        self._add(self._puts, Step(kind.put(entry.tenant, name, new), entry.key, change))

    def _add(self, steps: list[Step], step: Step) -> None:
        if len(self._puts) + len(self._deletions) >= CHANGES_MAX:
            raise MeshMQError(_TOO_MANY)
        steps.append(step)


def _completed(entry: Entry, old: Struct | None) -> dict[str, Any]:
    """An export has neither secrets nor the mark `local`, so to leave those out is to keep them."""
    given = deepcopy(entry.settings)  # An alias may share its parts with other objects.
    if exporting.is_local(old):
        given.setdefault("local", True)
    # A pause is made by hand, and for a reason of which a file knows nothing.
    for switch in entry.kind.switches if old is not None else ():
        given.setdefault(switch, getattr(old, switch))
    keeps = entry.kind.secrets and not entry.kind.hide
    before = exporting.with_secrets(old) if old is not None and keeps else {}
    for path in entry.kind.secrets:
        holder, last = layout.holder_of(given, path)
        if (
            holder is None
            or path.partition(".")[0] not in entry.kind.shape.__struct_encode_fields__
        ):
            continue
        if layout.is_reference(holder.get(last)):
            raise places.wrong(
                (*entry.key, *path.split(".")), _UNRESOLVED, "Send the secret itself."
            )
        if last in (kept := layout.holder_of(before, path)[0] or {}):
            holder.setdefault(last, kept[last])
    return given


def _checked(entry: Entry, given: dict[str, Any], old: Struct | None) -> Any:
    shaped = documents.convert(given, entry.kind.shape)
    checked = entry.kind.check(entry.name, shaped) if entry.kind.check else None
    new = shaped if checked is None else checked
    new_patterns.check(new, old)
    return new


def _culprit(entry: Entry, given: dict[str, Any], old: Struct | None, problem: Problem) -> Key:
    """A check does not say which setting failed it. That is the one whose absence matters."""
    for key in given:
        try:
            _checked(entry, {other: given[other] for other in given if other != key}, old)
        except MeshMQError as error:
            if error.problem == problem:
                continue
        return (key,) if problem.code != "not-authorized" else ()
    return ()


def _dead_letter_queues(steps: list[Step], state: State) -> list[Step]:
    """A queue must exist before another names it, and two may name each other."""
    wanted, first = set(), []
    for command, key, _ in steps:
        if isinstance(command, commands.PutQueue):
            if command.name in wanted and not state.find_queue(command.tenant, command.name):
                bare = commands.PutQueue(command.tenant, command.name, QueueChanges(), True)
                first += [] if command.name.startswith("#") else [Step(bare, key, None)]
            wanted.add(command.changes.dead_letter_queue)
    return first


def _limits_last(steps: list[Step]) -> list[Step]:
    """A tenant may hold more than a limit that was lowered later, and so may its export."""
    first, last = [], []
    for step in steps:
        if isinstance(command := step.command, commands.PutTenant):
            lifted = replace(command.settings, max_subscriptions=None, replay_max_bytes=None)
            last += [step._replace(change=None)] if lifted != command.settings else []
            step = step._replace(command=commands.PutTenant(command.name, lifted))
        first.append(step)
    return first + last


def _differences(kind: Kind, name: str, old: Struct | None, new: Struct) -> dict[str, Any]:
    if old is None:
        found = {key: {"to": value} for key, value in exporting.brief(kind, name, new).items()}
    else:
        before, after = exporting.whole(kind, old), exporting.whole(kind, new)
        changed = (key for key in after if after[key] != before.get(key))
        found = {key: {"from": before.get(key), "to": after[key]} for key in changed}
    for path in kind.secrets:
        was, now = _secret(old, path), _secret(new, path)
        if was != now and (was or now):
            change = {"from": HIDDEN if was else None} if old is not None else {}
            # Headers that differ even with their secrets hidden have been shown so already.
            found.setdefault(path.removesuffix("_hash"), change | {"to": HIDDEN if now else None})
    return found


def _secret(stored: Struct | None, path: str) -> object:
    holder, last = layout.holder_of({} if stored is None else exporting.with_secrets(stored), path)
    return holder.get(last) if holder else None


def _change(action: str, kind: Kind, tenant: str, name: str, settings: object) -> dict[str, Any]:
    where = {"tenant": tenant or None, "name": tenant if kind is TENANT else name or None}
    return {"action": action, "kind": kind.noun, **where, "settings": settings}
