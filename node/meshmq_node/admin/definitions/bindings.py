"""The `bindings` section of a file, which has a list under each exchange that they lead from.

Bindings have no names, and clients add their own. So a file only adds those that it lists, and
the rest go only with pruning.
"""

from collections.abc import Mapping

from meshmq_node.admin.services import bindings
from meshmq_node.admin.services.management import Document
from meshmq_node.statemachine.commands import Command, DeleteQueue
from meshmq_node.statemachine.exchanges.commands import DeleteExchange
from meshmq_node.statemachine.exchanges.settings import ExchangeBinding
from meshmq_node.statemachine.tenant import Tenant


def by_source(tenant: Tenant) -> dict[str, list[ExchangeBinding]]:
    exchanges = tenant.exchanges.by_name
    return {name: list(each.bindings) for name, each in exchanges.items() if each.bindings}


def exists(tenant: Tenant, binding: ExchangeBinding) -> bool:
    exchange = tenant.exchanges.by_name.get(binding.source)
    return exchange is not None and binding in exchange.bindings


def section(held: Mapping[str, list[ExchangeBinding]]) -> Document:
    return {
        source: list(map(bindings.brief, sorted(held[source], key=bindings.sort_key)))
        for source in sorted(held)
        if held[source]
    }


def change(action: str, tenant: str, binding: ExchangeBinding) -> Document:
    """A deletion has the settings too, since nothing else tells it from its exchange's others."""
    side = "to" if action == "create" else "from"
    settings = {key: {side: value} for key, value in bindings.brief(binding).items()}
    where = {"tenant": tenant, "name": binding.source}
    return {"action": action, "kind": "binding", **where, "settings": settings}


def ends_of(binding: ExchangeBinding) -> tuple[tuple[str, str], ...]:
    kind = "exchange" if binding.to_exchange else "queue"
    return ("exchange", binding.source), (kind, binding.destination)


def end_deleted_by(command: Command) -> tuple[str, str] | None:
    if isinstance(command, DeleteExchange):
        return "exchange", command.name
    return ("queue", command.name) if isinstance(command, DeleteQueue) else None
