"""Follows a SEMP path to an object, a collection or an action, and serves the request."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple
from weakref import WeakValueDictionary

from meshmq.errors import MeshMQError
from meshmq_node.admin.semp import errors
from meshmq_node.admin.semp.about import About
from meshmq_node.admin.semp.attributes import Values, checked, defaults_of
from meshmq_node.admin.semp.kinds import VPN_NAME, Change, Kind, ObjectRef, Services
from meshmq_node.admin.semp.responses import View, children_of
from meshmq_node.admin.semp.vpns import Vpns
from meshmq_node.admin.services import request_bodies
from meshmq_node.gateway.gateway import Login
from meshmq_node.gateway.security import permissions
from meshmq_node.statemachine import commands


class Request(NamedTuple):
    method: str
    login: Login
    base: str  # The URL up to and including the API's name, such as `config`.
    levels: list[str]  # The path's levels, starting with the API's name.
    query: Mapping[str, str]
    body: bytes


class Answer(NamedTuple):
    parts: Values
    meta: Values


class _Root(Kind):
    children = About(), Vpns()
    methods = ("GET",)


class Resolver:
    """Serves SEMP requests, independent of HTTP. Methods raise MeshMQError."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._writing: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def answer(self, request: Request) -> Answer:
        api, *levels = request.levels
        if api not in Kind.apis:
            raise errors.bad_path(api, [f"{each}/msgVpns" for each in Kind.apis])
        ref, rest = ObjectRef(self._services, request.login, api, _Root()), iter(levels)
        for level in rest:
            actions = ref.kind.actions if api == "action" else {}
            kinds = {each.collection: each for each in children_of(ref.kind, api)}
            if level in actions and next(rest, None) is None:
                return await self._act(request, ref, level)
            if (kind := kinds.get(level)) is None:
                raise errors.bad_path(level, [*kinds, *actions])
            if (name := next(rest, None) if kind.keys else "") is None:
                return await self._collection(request, ref, kind)
            ref = self._enter(ref, kind, name)
        return await self._object(request, ref)

    def _enter(self, parent: ObjectRef, kind: Kind, name: str) -> ObjectRef:
        """Step down one level.

        Access to a VPN is checked first, so no error reveals what it holds.
        """
        if kind.keys == (VPN_NAME,):
            try:
                permissions.check_tenant(parent.login, name)
            except MeshMQError as error:
                self._services.gateway.access.refuse(parent.login, error.problem)
                raise
        return parent.inside(kind, name)

    async def _act(self, request: Request, ref: ObjectRef, name: str) -> Answer:
        if request.method != "PUT":
            raise errors.bad_method(request.method, ["PUT"])
        action = ref.kind.actions[name]
        given = checked(request_bodies.load(request.body), action.attributes, {})
        await self._services.management.catch_up()
        await _find(ref)
        await action.run(ref, defaults_of(action.attributes) | given)
        return Answer({}, {})

    async def _collection(self, request: Request, parent: ObjectRef, kind: Kind) -> Answer:
        _check_method(request, parent, kind, ("GET", "POST"))
        view = View(parent, kind, request.query, request.base)
        if request.method == "GET":
            await self._services.management.catch_up()
            await _find(parent)
            return Answer(*await view.page())
        document = request_bodies.load(request.body)
        for key in kind.keys:
            if document.get(key) in (None, ""):
                raise errors.missing(key)
            if not isinstance(document[key], str):
                raise errors.bad_value(key, "It must be a string.")
        ref = self._enter(parent, kind, ",".join(document[key] for key in kind.keys))
        return await self._write(request.method, ref, document, view)

    async def _object(self, request: Request, ref: ObjectRef) -> Answer:
        _check_method(request, ref, ref.kind, ("GET", "PUT", "PATCH", "DELETE"))
        view = View(ref.parent, ref.kind, request.query, request.base)
        if request.method == "GET":
            await self._services.management.catch_up()
            return Answer(view.one(ref, await _find(ref)), {})
        if request.method != "DELETE":
            return await self._write(request.method, ref, request_bodies.load(request.body), view)

        async def plan() -> Change:
            return await ref.kind.remove(ref, await _find(ref))

        await self._commit(ref, plan)
        return Answer({}, {})

    async def _write(self, method: str, ref: ObjectRef, document: Values, view: View) -> Answer:
        kind = ref.kind
        given = kind.given(document, ref.identity)

        async def plan() -> Change:
            await _find(ref.parent)
            for name, actual in kind.effective_values(ref).items():
                actual.check(name, given.get(name, actual.value))
            old = await (ref.values() if method == "PATCH" else kind.read(ref))
            if old is not None and method == "POST":
                raise errors.already_exists(",".join(kind.keys), ref.name)
            kept = {
                name: value
                for name, value in (old or {}).items()
                if method == "PATCH" or name.startswith("_") or kind.attributes[name].is_secret
            }
            return await kind.write(ref, old, kind.merged(old or {}, kept, given))

        await self._commit(ref, plan)
        return Answer(view.one(ref, await _find(ref)), {})

    async def _commit(self, ref: ObjectRef, plan: Callable[[], Awaitable[Change]]) -> None:
        """Commit a planned change, and plan it again if another change to the tenant came first.

        Terraform sends many changes to one object at once, perhaps through several nodes.
        """
        management = self._services.management
        name = ref.identity[VPN_NAME]

        async def noted() -> commands.Noted:
            tenant = ref.state.tenants.get(name)
            revision = tenant.semp_notes.revision if tenant else 0
            changes, notes = await plan()
            return commands.Noted(name, revision, [*changes], [*notes])

        async with self._writing.setdefault(name, asyncio.Lock()):
            await management.catch_up()
            version = ref.state.interest_version
            await management.commit_planned(noted)
        reached = ref.state.interest_version
        await management.wait_for_sites(reached if reached != version else 0)


async def _find(ref: ObjectRef) -> Values:
    """Return the object's attributes. An error names the first missing object on the path."""
    if ref.above is None:
        return {}
    await _find(ref.above)
    return await ref.values()


def _check_method(request: Request, ref: ObjectRef, kind: Kind, usual: tuple[str, ...]) -> None:
    allowed = [each for each in usual if each in kind.methods] if ref.api == "config" else ["GET"]
    if request.method not in allowed:
        raise errors.bad_method(request.method, allowed)
