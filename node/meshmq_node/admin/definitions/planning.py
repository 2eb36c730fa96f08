"""Compares a file with the site, and lists the commands that would make the site match it."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from meshmq.errors import MeshMQError, Problem, quoted
from meshmq.topics import DEFAULT_TENANT
from meshmq_node.admin.definitions import bindings, exporting, file_errors, layout, restrictions
from meshmq_node.admin.definitions.file_errors import KeyPath
from meshmq_node.admin.definitions.kinds import (
    BINDING,
    CLIENT_PROFILE,
    ONLY,
    POLICY,
    QUEUE,
    TENANT,
    Kind,
)
from meshmq_node.admin.definitions.layout import SITE, Entry, Part
from meshmq_node.admin.definitions.restrictions import Notes
from meshmq_node.admin.services import pattern_checks, private_receivers, request_bodies
from meshmq_node.admin.services.bindings import sort_key
from meshmq_node.admin.services.restrictions import Restrictions
from meshmq_node.admin.services.rule_secrets import HIDDEN
from meshmq_node.gateway.gateway import Gateway, Login
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.commands import Command
from meshmq_node.statemachine.exchanges.commands import RemoveBinding
from meshmq_node.statemachine.exchanges.settings import ExchangeBinding
from meshmq_node.statemachine.queues.kinds import QueueKind, kind_of
from meshmq_node.statemachine.rules.parts import Receiver
from meshmq_node.statemachine.settings import QueueChanges
from meshmq_node.statemachine.state import State

# A file's changes are applied in one step, during which a node does nothing else.
CHANGES_MAX = 2500

_TOO_MANY = Problem(
    "limit-reached",
    f"This would make over {CHANGES_MAX:,} changes at once. Nothing was changed.",
    "Apply it in parts first.",
)
_UNRESOLVED = "Only `meshmq apply` reads a secret from a file or a variable."


class Step(NamedTuple):
    command: Command
    key: KeyPath
    # The change as the response shows it, or None for a step that only supports another.
    change: dict[str, Any] | None


class Plan:
    """The commands that a file asks for. Methods raise MeshMQError.

    Planning yields to the event loop after each object, so that a large file does not stall the
    node.
    """

    def __init__(
        self, gateway: Gateway, state: State, login: Login, check_right: Callable[[Kind], None]
    ) -> None:
        self._gateway = gateway
        self._login = login
        self.unchanged = 0
        self._state = state
        self._check_right = check_right
        self._puts: list[Step] = []
        self._deletions: list[Step] = []

    @property
    def steps(self) -> list[Step]:
        steps = _limits_last(self._puts) + self._deletions[::-1]
        changes = restrictions.in_sequence(step.command for step in steps)
        return [step._replace(command=each) for step, each in zip(steps, changes, strict=True)]

    async def match(self, tenant: str, part: Part, pruned: list[Kind]) -> None:
        if tenant != SITE and tenant not in self._state.tenants:
            part = part._replace(sections={TENANT.key: {}} | part.sections)
        notes, first_deletion = Notes(self._state, tenant), len(self._deletions)
        for kind in layout.kinds_of(tenant):
            if kind is BINDING:
                listed = await self._add_bindings(tenant, part, self._deletions[first_deletion:])
                if kind in pruned:
                    self._prune_bindings(tenant, listed)
                continue
            objects, named = exporting.held(self._state, tenant, kind), set()
            first = len(self._puts)
            for entry in layout.entries(tenant, part, kind):
                named.add(entry.name)
                old = objects.get(entry.name)
                await self._put(self._with_dead_letter_queue(entry, old, part), old, notes)
                await asyncio.sleep(0)
            self._puts[first:first] = _dead_letter_queues(self._puts[first:], self._state)
            if kind in pruned:
                self._prune(tenant, kind, objects, named)
        if CLIENT_PROFILE in pruned:
            named = {entry.name for entry in layout.entries(tenant, part, CLIENT_PROFILE)}
            self._prune_client_profiles(tenant, notes, named, first_deletion)

    async def _add_bindings(
        self, tenant: str, part: Part, deletions: list[Step]
    ) -> set[ExchangeBinding]:
        """Return all the bindings that the file lists."""
        present, listed = self._state.tenants.get(tenant), set()
        deleted = {bindings.end_deleted_by(step.command) for step in deletions}
        for entry in layout.entries(tenant, part, BINDING):
            await asyncio.sleep(0)
            with _located(entry, {}, None):  # No one setting can be left out to find a fault.
                binding = _checked(entry, entry.settings, None)
            for noun, name in (each for each in bindings.ends_of(binding) if each in deleted):
                message = f"It needs {noun} {quoted(name)}, which pruning would delete."
                raise file_errors.invalid_at(entry.key, message, f"List that under `{noun}s`.")
            if present is not None and bindings.exists(present, binding):
                self.unchanged += 1
            elif binding not in listed:
                change = bindings.change("create", tenant, binding)
                command = BINDING.put(tenant, entry.name, binding)
                self._add(self._puts, Step(command, entry.key, change))
            listed.add(binding)
        return listed

    def _prune_bindings(self, tenant: str, listed: set[ExchangeBinding]) -> None:
        held = exporting.portable(self._state, tenant, BINDING).values()
        unlisted = [each for some in held for each in some if each not in listed]
        for binding in sorted(unlisted, key=sort_key, reverse=True):
            change = bindings.change("delete", tenant, binding)
            self._add(self._deletions, Step(RemoveBinding(tenant, binding), (), change))

    def _with_dead_letter_queue(self, entry: Entry, old: Struct | None, part: Part) -> Entry:
        """Keep a dead-letter queue that exports leave out, unless the file lists that queue."""
        name = exporting.unexported_dead_letter_queue(self._state, entry.tenant, old)
        if name is None or name in (part.sections.get(QUEUE.key) or ()):
            return entry
        return entry._replace(settings={"dead_letter_queue": name} | entry.settings)

    def prune_tenant(self, tenant: str) -> None:
        """Delete a tenant that the file does not name.

        The default tenant, and one that holds a local object, stay and lose only their other
        objects.
        """
        every = [
            (each, exporting.held(self._state, tenant, each)) for each in layout.kinds_of(tenant)
        ]
        if tenant not in self._state.tenants or self._state.tenants[tenant].settings.local:
            return
        has_local = any(exporting.is_local(each) for _, held in every for each in held.values())
        if has_local or tenant == DEFAULT_TENANT:
            first_deletion = len(self._deletions)
            for kind, objects in every:
                self._prune(tenant, kind, objects, set())
            self._prune_client_profiles(tenant, Notes(self._state, tenant), set(), first_deletion)
        else:
            change = _change("delete", TENANT, tenant, ONLY, {})
            self._add(self._deletions, Step(commands.DeleteTenant(tenant), (), change))

    def _prune(self, tenant: str, kind: Kind, objects: Mapping[str, Any], named: set[str]) -> None:
        if kind is TENANT or kind is POLICY:
            return  # Their defaults would lift limits, so only a file that names them resets them.
        if kind is CLIENT_PROFILE:
            return  # Client profiles are pruned after users, because those in use must stay.
        if kind is BINDING:
            self._prune_bindings(tenant, set())
            return
        for name in sorted(objects.keys() - named, reverse=True):
            if not (exporting.is_left_out(objects[name]) or exporting.is_built_in(kind, name)):
                change = _change("delete", kind, tenant, name, {})
                self._add(self._deletions, Step(kind.put(tenant, name, None), (), change))

    def _prune_client_profiles(self, tenant: str, notes: Notes, named: set[str], at: int) -> None:
        """`at` is the index in `_deletions` of this tenant's first deletion."""
        if self._state.version < 2:
            # Before version 2, client profiles restrict no one, and a file cannot change them.
            return
        for command, _, _ in self._deletions[at:]:
            if isinstance(command, commands.PutUser):
                notes.forget_user(command.name)
        for name, deletion in notes.deletions(named):
            change = _change("delete", CLIENT_PROFILE, tenant, name, {})
            self._add(self._deletions, Step(deletion, (), change))

    def _check_version(self, key: KeyPath) -> None:
        """A node of version 1 would ignore a restriction, and cannot dry-run a change to one."""
        if self._state.version < 2:
            unfinished = self._gateway.upgrade_unfinished("SEMP restrictions in a file")
            raise file_errors.error_at(key, unfinished)

    def _new_limits(self, entry: Entry, given: dict[str, Any], notes: Notes) -> Restrictions | None:
        """Remove the `semp` key from `given`, and return its restrictions if they are new.

        None keeps the present restrictions, as a file with no such key does.
        """
        section, key = entry.kind.key, (*entry.key, restrictions.KEY)
        if section not in restrictions.RESTRICTED or restrictions.KEY not in given:
            return None
        try:
            new = notes.checked(section, given.pop(restrictions.KEY))
        except request_bodies.BadSetting as error:
            raise file_errors.error_at((*key, *filter(None, [error.key])), error.problem) from None
        except MeshMQError as error:
            raise file_errors.error_at(key, error.problem) from None
        return None if new == notes.present(section, entry.name) else new

    async def _put(self, entry: Entry, old: Struct | None, notes: Notes) -> None:
        kind, name = entry.kind, entry.name
        given = _completed(entry, old)
        limits = self._new_limits(entry, given, notes)
        with _located(entry, given, old):
            new = _checked(entry, given, old)
            new = await kind.prepare(new, old) if kind.prepare else new
            new = kind.adopt(new, old, self._login) if kind.adopt else new
            if isinstance(new, Receiver) and isinstance(old, Receiver | None):
                new = private_receivers.with_allow_private(
                    self._gateway, self._login, new, old, is_edit=False
                )
            if new == old and limits is None:
                self.unchanged += 1
                return
            self._check_right(kind)
            noted = new if kind is CLIENT_PROFILE else limits
            restriction = None if noted is None else notes.put(kind.key, name, noted)
        action = "create" if old is None else "change"
        differences = _differences(kind, name, old, new)
        if limits is not None:
            before = {} if old is None else {"from": notes.present(kind.key, name).document()}
            differences[restrictions.KEY] = before | {"to": limits.document()}
        change = _change(action, kind, entry.tenant, name, differences)
        # An object is put even if only its note changes, so that no note outlives its object.
        changes = [] if kind is CLIENT_PROFILE else [kind.put(entry.tenant, name, new)]
        if restriction is not None:
            self._check_version(entry.key)
            changes.append(restriction)
        for at, command in enumerate(changes):
            self._add(self._puts, Step(command, entry.key, None if at else change))

    def _add(self, steps: list[Step], step: Step) -> None:
        if len(self._puts) + len(self._deletions) >= CHANGES_MAX:
            raise MeshMQError(_TOO_MANY)
        steps.append(step)


@contextmanager
def _located(entry: Entry, given: dict[str, Any], old: Struct | None) -> Iterator[None]:
    """Add the key at fault to an error about an entry."""
    try:
        yield
    except request_bodies.BadSetting as error:
        key = (*entry.key, *filter(None, [error.key]))
        raise file_errors.error_at(key, error.problem) from None
    except MeshMQError as error:
        key = (*entry.key, *_key_at_fault(entry, given, old, error.problem))
        raise file_errors.error_at(key, error.problem) from None


def _completed(entry: Entry, old: Struct | None) -> dict[str, Any]:
    """Return the entry's settings, with those added that a file keeps by leaving them out.

    These are secrets and `local`, which an export never has, and switches.
    """
    given = deepcopy(entry.settings)  # A YAML alias may share these values with other objects.
    if exporting.is_local(old):
        given.setdefault("local", True)
    # An operator pauses an object by hand, and applying a file must not undo that unasked.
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
            raise file_errors.invalid_at(
                (*entry.key, *path.split(".")), _UNRESOLVED, "Send the secret itself."
            )
        if last in (kept := layout.holder_of(before, path)[0] or {}):
            holder.setdefault(last, kept[last])
    return given


def _checked(entry: Entry, given: dict[str, Any], old: Struct | None) -> Any:
    shaped = request_bodies.convert(given, entry.kind.shape)
    checked = entry.kind.check(entry.name, shaped) if entry.kind.check else None
    new = shaped if checked is None else checked
    pattern_checks.check(new, old)
    return new


def _key_at_fault(
    entry: Entry, given: dict[str, Any], old: Struct | None, problem: Problem
) -> KeyPath:
    """Find the setting that failed a check, by leaving out each in turn until the problem goes."""
    for key in given:
        try:
            _checked(entry, {other: given[other] for other in given if other != key}, old)
        except MeshMQError as error:
            if error.problem == problem:
                continue
        return (key,) if problem.code != "not-authorized" else ()
    return ()


def _dead_letter_queues(steps: list[Step], state: State) -> list[Step]:
    """Return steps that create, with defaults, each new queue that an earlier step refers to.

    A dead-letter queue must exist before a queue names it, and two queues may name each other, so
    no order of the steps would be enough.
    """
    wanted, first = set(), []
    for command, key, _ in steps:
        if isinstance(command, commands.PutQueue):
            if command.name in wanted and not state.find_queue(command.tenant, command.name):
                bare = commands.PutQueue(command.tenant, command.name, QueueChanges(), True)
                if kind_of(command.name) is QueueKind.ORDINARY:
                    first.append(Step(bare, key, None))
            wanted.add(command.changes.dead_letter_queue)
    return first


def _limits_last(steps: list[Step]) -> list[Step]:
    """Apply a tenant's limits on subscriptions and replay after everything else.

    A tenant whose limit was lowered may hold more than the limit, and its export must still apply.
    """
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
            # A difference that shows even with the secrets hidden is listed already, and is kept.
            found.setdefault(path.removesuffix("_hash"), change | {"to": HIDDEN if now else None})
    return found


def _secret(stored: Struct | None, path: str) -> object:
    holder, last = layout.holder_of({} if stored is None else exporting.with_secrets(stored), path)
    return holder.get(last) if holder else None


def _change(action: str, kind: Kind, tenant: str, name: str, settings: object) -> dict[str, Any]:
    where = {"tenant": tenant or None, "name": tenant if kind is TENANT else name or None}
    return {"action": action, "kind": kind.noun, **where, "settings": settings}
