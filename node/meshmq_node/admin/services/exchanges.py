"""Management of exchanges and bindings. Methods raise MeshMQError."""

import asyncio
from collections.abc import Iterable

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict, replace

from meshmq.errors import MeshMQError
from meshmq_node.admin.services import bindings
from meshmq_node.admin.services.management import Document, Management
from meshmq_node.admin.services.paging import Page
from meshmq_node.admin.services.users import given_fields
from meshmq_node.base.exchange_topics import TOPIC_EXCHANGE
from meshmq_node.statemachine.exchanges import checks, commands, problems
from meshmq_node.statemachine.exchanges.settings import (
    BUILT_IN,
    ExchangeBinding,
    ExchangeSettings,
    ExchangeType,
)
from meshmq_node.statemachine.exchanges.table import Exchange
from meshmq_node.statemachine.tenant import Tenant


class ExchangeChanges(Struct, frozen=True, forbid_unknown_fields=True):
    type: ExchangeType | UnsetType = UNSET
    durable: bool | UnsetType = UNSET
    auto_delete: bool | UnsetType = UNSET
    internal: bool | UnsetType = UNSET
    alternate: str | UnsetType | None = UNSET
    mesh: bool | UnsetType = UNSET
    local: bool | UnsetType = UNSET


def defaults_of(name: str) -> ExchangeSettings:
    return BUILT_IN.get(name) or ExchangeSettings()


def checked(
    name: str, changes: ExchangeChanges, present: ExchangeSettings | None = None
) -> ExchangeSettings:
    """Apply the changes to the `present` settings, or else to the defaults. Raises InvalidInput."""
    settings = replace(present or defaults_of(name), **given_fields(changes))
    checks.check_exchange(name, settings)
    return settings


def find(tenant: Tenant, name: str) -> Exchange:
    if (exchange := tenant.exchanges.by_name.get(name)) is None:
        raise MeshMQError(problems.not_found(name))
    return exchange


class ExchangeManagement:
    def __init__(self, management: Management) -> None:
        self._management = management

    async def exchanges(self, tenant: str, page: Page) -> Document:
        await self._management.catch_up()
        by_name = self._management.find_tenant(tenant).exchanges.by_name
        return page.render("exchanges", by_name, lambda name: _describe(by_name[name]))

    async def exchange(self, tenant: str, name: str) -> Document:
        await self._management.catch_up()
        return _describe(self._find(tenant, name))

    async def put(
        self, tenant: str, name: str, changes: ExchangeChanges, *, replace: bool
    ) -> Document:
        present = None
        if not replace:
            await self._management.catch_up()
            present = self._find(tenant, name).settings
            self._management.require_unchanged((tenant, "exchange", name))
        settings = checked(name, changes, present)
        await self._management.commit(commands.PutExchange(tenant, name, settings))
        pending = await self._spread(tenant, name)
        return _describe(self._find(tenant, name)) | {"pending_sites": pending}

    async def delete(self, tenant: str, name: str, *, if_unused: bool) -> Document:
        checks.check_exchange(name, ExchangeSettings())
        await self._management.commit(commands.DeleteExchange(tenant, name, if_unused))
        await self._management.wait_for_nodes()
        return {"name": name}

    async def bindings(
        self, tenant: str, page: Page, source: str | None, queue: str | None, exchange: str | None
    ) -> Document:
        """List the bindings that have all of these ends."""
        await self._management.catch_up()
        found = _with_ends(self._management.find_tenant(tenant), source, queue, exchange)
        # Sorting as many as a tenant may have would stall the event loop.
        return await asyncio.to_thread(_render, page, list(found))

    async def change_binding(
        self, command: commands.AddBinding | commands.RemoveBinding
    ) -> Document:
        is_changed = await self._management.commit(command)
        pending = await self._spread(command.tenant, command.binding.source)
        return bindings.describe(command.binding) | {
            "changed": is_changed,
            "pending_sites": pending,
        }

    async def _spread(self, tenant: str, name: str) -> list[str]:
        """Wait until this site routes by a change, and return the sites that do not yet."""
        exchange = self._management.find_tenant(tenant).exchanges.by_name.get(name)
        is_shared = exchange is not None and exchange.settings.mesh
        version = self._management.status.state.interest_version if is_shared else 0
        return await self._management.wait_for_sites(version)

    def _find(self, tenant: str, name: str) -> Exchange:
        return find(self._management.find_tenant(tenant), name)


def _describe(exchange: Exchange) -> Document:
    return {
        "name": exchange.name,
        **asdict(exchange.settings),
        "built_in": exchange.name in BUILT_IN,
        "topic": None if exchange.name == TOPIC_EXCHANGE else exchange.root,
        "binding_count": len(exchange.bindings),
    }


def _with_ends(
    tenant: Tenant, source: str | None, queue: str | None, exchange: str | None
) -> Iterable[ExchangeBinding]:
    table = tenant.exchanges
    if queue and exchange:
        return ()
    if destination := queue or exchange:
        leading = table.bindings_to(destination, queue is None)
        return (each for each in leading if source in (None, each.source))
    sources = (each for name, each in table.by_name.items() if source in (None, name))
    return (binding for each in sources for binding in each.bindings)


def _render(page: Page, found: list[ExchangeBinding]) -> Document:
    named = {
        bindings.sort_key(each): each
        for each in found
        if page.search in f"{each.source}\0{each.destination}\0{each.key}".casefold()
    }
    unsearched = page._replace(search="")
    return unsearched.render("bindings", named, lambda name: bindings.describe(named[name]))
