"""The part of /api/v1 that is about exchanges and bindings."""

from meshmq_node.admin.api import schemas
from meshmq_node.admin.api.calls import Call, Route
from meshmq_node.admin.api.parameters import SEARCHING, Parameter, search_page_of
from meshmq_node.admin.services import request_bodies
from meshmq_node.admin.services.bindings import BindingRequest
from meshmq_node.admin.services.exchanges import ExchangeChanges, ExchangeManagement
from meshmq_node.admin.services.management import Document, Management
from meshmq_node.statemachine.exchanges.commands import AddBinding, RemoveBinding
from meshmq_node.statemachine.exchanges.settings import ExchangeBinding, ExchangeSettings

_IF_UNUSED = Parameter("if_unused", "Refuse it if a binding leads from the exchange.", bool)
_ENDS = (
    Parameter("source", "Only those that lead from this exchange."),
    Parameter("queue", "Only those that lead to this queue."),
    Parameter("exchange", "Only those that lead to this exchange."),
)

_EXCHANGE_FACTS = {
    "name": str,
    "built_in": bool,
    "topic": str | None,
    "binding_count": int,
    "pending_sites": schemas.Pending,
}
_CHANGE_FACTS = {"changed": bool, "pending_sites": list[str]}
_Exchange = schemas.shape("Exchange", ExchangeSettings, **_EXCHANGE_FACTS)
_Changed = schemas.shape("BindingChanged", schemas.Binding, **_CHANGE_FACTS)


def routes(management: Management) -> list[Route]:
    exchanges = ExchangeManagement(management)

    async def page(call: Call) -> Document:
        return await exchanges.exchanges(call.tenant, search_page_of(call.query))

    async def show(call: Call) -> Document:
        return await exchanges.exchange(call.tenant, call.names[0])

    async def put(call: Call) -> Document:
        changes = request_bodies.parse(call.body, ExchangeChanges, frozenset(_EXCHANGE_FACTS))
        return await exchanges.put(
            call.tenant, call.names[0], changes, replace=call.method == "PUT"
        )

    async def delete(call: Call) -> Document:
        if_unused = _IF_UNUSED.flag(call.query)
        return await exchanges.delete(call.tenant, call.names[0], if_unused=if_unused)

    async def bindings(call: Call) -> Document:
        ends = (each.text(call.query) for each in _ENDS)
        return await exchanges.bindings(call.tenant, search_page_of(call.query), *ends)

    async def bind(call: Call) -> Document:
        return await exchanges.change_binding(AddBinding(call.tenant, _binding(call)))

    async def unbind(call: Call) -> Document:
        return await exchanges.change_binding(RemoveBinding(call.tenant, _binding(call)))

    one, listed = "exchanges/*", schemas.listing("exchanges", _Exchange)
    bound = schemas.listing("bindings", schemas.Binding)
    return [
        Route("GET", "exchanges", page, "List the exchanges", None, SEARCHING, listed),
        Route("GET", one, show, "Show an exchange", returns=_Exchange),
        Route("PUT", one, put, "Make or replace an exchange", ExchangeChanges, (), _Exchange),
        Route("PATCH", one, put, "Change an exchange", ExchangeChanges, (), _Exchange),
        Route("DELETE", one, delete, "Delete an exchange", None, (_IF_UNUSED,), schemas.Named),
        Route("GET", "bindings", bindings, "List bindings", None, (*_ENDS, *SEARCHING), bound),
        Route("POST", f"{one}/bind", bind, "Add a binding", BindingRequest, (), _Changed),
        Route("POST", f"{one}/unbind", unbind, "Remove a binding", BindingRequest, (), _Changed),
    ]


def _binding(call: Call) -> ExchangeBinding:
    read_only = frozenset(("source", *_CHANGE_FACTS))
    return request_bodies.parse(call.body, BindingRequest, read_only).checked(call.names[0])
