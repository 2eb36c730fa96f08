"""Follows a SEMP path down the kinds, and reads or changes what it leads to."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple
from weakref import WeakValueDictionary

from meshmq.errors import MeshMQError
from meshmq_node.admin.semp import errors
from meshmq_node.admin.semp.about import About
from meshmq_node.admin.semp.answers import View, children_of
from meshmq_node.admin.semp.attributes import Values, checked, defaults_of
from meshmq_node.admin.semp.kinds import VPN_NAME, Change, Kind, Place, Services
from meshmq_node.admin.semp.vpns import Vpns
from meshmq_node.admin.services import documents
from meshmq_node.gateway.gateway import Login
from meshmq_node.gateway.security import permissions
from meshmq_node.statemachine import commands


class Request(NamedTuple):
    method: str
    login: Login
    base: str  # The URL up to and with the API's name.
    levels: list[str]  # From the API's name on.
    query: Mapping[str, str]
    body: bytes


class Answer(NamedTuple):
    parts: Values
    meta: Values


class _Root(Kind):
    children = About(), Vpns()
    methods = ("GET",)


class Face:
    """Methods raise MeshMQError."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._writing: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def answer(self, request: Request) -> Answer:
        api, *levels = request.levels
        if api not in Kind.apis:
            raise errors.bad_path(api, [f"{each}/msgVpns" for each in Kind.apis])
        place, rest = Place(self._services, request.login, api, _Root()), iter(levels)
        for level in rest:
            actions = place.kind.actions if api == "action" else {}
            kinds = {each.collection: each for each in children_of(place.kind, api)}
            if level in actions and next(rest, None) is None:
                return await self._act(request, place, level)
            if (kind := kinds.get(level)) is None:
                raise errors.bad_path(level, [*kinds, *actions])
            if (name := next(rest, None) if kind.keys else "") is None:
                return await self._collection(request, place, kind)
            place = self._enter(place, kind, name)
        return await self._object(request, place)

    def _enter(self, parent: Place, kind: Kind, name: str) -> Place:
        """Before anything is looked up, so that no answer says what another tenant has."""
        if kind.keys == (VPN_NAME,):
            try:
                permissions.check_tenant(parent.login, name)
            except MeshMQError as error:
                self._services.gateway.access.refuse(parent.login, error.problem)
                raise
        return parent.inside(kind, name)

    async def _act(self, request: Request, place: Place, name: str) -> Answer:
        if request.method != "PUT":
            raise errors.bad_method(request.method, ["PUT"])
        action = place.kind.actions[name]
        given = checked(documents.load(request.body), action.attributes, {})
        await self._services.management.catch_up()
        await _find(place)
        await action.run(place, defaults_of(action.attributes) | given)
        return Answer({}, {})

    async def _collection(self, request: Request, parent: Place, kind: Kind) -> Answer:
        _check_method(request, parent, kind, ("GET", "POST"))
        view = View(parent, kind, request.query, request.base)
        if request.method == "GET":
            await self._services.management.catch_up()
            await _find(parent)
            return Answer(*await view.page())
        document = documents.load(request.body)
        for key in kind.keys:
            if document.get(key) in (None, ""):
                raise errors.missing(key)
            if not isinstance(document[key], str):
                raise errors.bad_value(key, "It must be a string.")
        place = self._enter(parent, kind, ",".join(document[key] for key in kind.keys))
        return await self._write(request.method, place, document, view)

    async def _object(self, request: Request, place: Place) -> Answer:
        _check_method(request, place, place.kind, ("GET", "PUT", "PATCH", "DELETE"))
        view = View(place.parent, place.kind, request.query, request.base)
        if request.method == "GET":
            await self._services.management.catch_up()
            return Answer(view.one(place, await _find(place)), {})
        if request.method != "DELETE":
            return await self._write(request.method, place, documents.load(request.body), view)

        async def plan() -> Change:
            return await place.kind.remove(place, await _find(place))

        await self._commit(place, plan)
        return Answer({}, {})

    async def _write(self, method: str, place: Place, document: Values, view: View) -> Answer:
        kind = place.kind
        given = kind.given(document, place.identity)

        async def plan() -> Change:
            await _find(place.parent)
            for name, actual in kind.in_force(place).items():
                actual.check(name, given.get(name, actual.value))
            old = await (place.values() if method == "PATCH" else kind.read(place))
            if old is not None and method == "POST":
                raise errors.already_exists(",".join(kind.keys), place.name)
            kept = {
                name: value
                for name, value in (old or {}).items()
                if method == "PATCH" or name.startswith("_") or kind.attributes[name].is_secret
            }
            return await kind.write(place, old, kind.merged(old or {}, kept, given))

        await self._commit(place, plan)
        return Answer(view.one(place, await _find(place)), {})

    async def _commit(self, place: Place, plan: Callable[[], Awaitable[Change]]) -> None:
        """Terraform sends many changes to one object at once, perhaps through several nodes.

        Each is worked out from the state, so one that another has overtaken is worked out again.
        """
        management = self._services.management
        name = place.identity[VPN_NAME]

        async def noted() -> commands.Noted:
            tenant = place.state.tenants.get(name)
            revision = tenant.semp_notes.revision if tenant else 0
            changes, notes = await plan()
            return commands.Noted(name, revision, [*changes], [*notes])

        async with self._writing.setdefault(name, asyncio.Lock()):
            await management.catch_up()
            version = place.state.interest_version
            await management.commit_planned(noted)
        reached = place.state.interest_version
        await management.wait_for_sites(reached if reached != version else 0)


async def _find(place: Place) -> Values:
    """The error names the first object on the path that is missing."""
    if place.above is None:
        return {}
    await _find(place.above)
    return await place.values()


def _check_method(request: Request, place: Place, kind: Kind, usual: tuple[str, ...]) -> None:
    allowed = [each for each in usual if each in kind.methods] if place.api == "config" else ["GET"]
    if request.method not in allowed:
        raise errors.bad_method(request.method, allowed)
