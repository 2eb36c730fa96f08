"""Decides who may point a receiver at a loopback or private address."""

from msgspec.structs import replace
from yarl import URL

from meshmq.errors import Problem, Refused
from meshmq_node.base import address_filter
from meshmq_node.gateway.gateway import Gateway, Login
from meshmq_node.rules import request_templates
from meshmq_node.statemachine.rules.parts import Part, Receiver


def with_allow_private(
    gateway: Gateway, login: Login, new: Part, old: Part | None, *, is_edit: bool = True
) -> Part:
    """Return a checked receiver with its `allow_private` decided. Other parts are unchanged.

    Only the operator may choose the value. An edit sends back the settings that it was shown, so an
    unchanged value does not count as a choice. Raises Refused.
    """
    if not isinstance(new, Receiver):
        return new
    before = old.allow_private if isinstance(old, Receiver) else None
    is_moved = not isinstance(old, Receiver) or old.destinations != new.destinations
    is_chosen = new.allow_private is not None and not (is_edit and new.allow_private == before)
    if login.is_operator and is_chosen:
        return new
    return replace(
        new, allow_private=allow_private_for(gateway, login, new) if is_moved else before
    )


def allow_private_for(gateway: Gateway, login: Login, receiver: Receiver) -> bool | None:
    """Return `allow_private` for a receiver whose URLs this login has given. Raises Refused."""
    for url in () if login.is_operator else receiver.destinations:
        _check_public(gateway, URL(request_templates.split_url(url)[0]).raw_host or "")
    return login.is_operator if gateway.site_version > 1 else None


def _check_public(gateway: Gateway, host: str) -> None:
    """Refuse a private IP address early. The webhook client also checks each connection."""
    if address_filter.is_address(host) and (
        refusal := address_filter.refusal(host, gateway.receiver_networks, allow_private=False)
    ):
        message = f"The address {host} is refused, as {refusal}. Nothing was changed."
        raise Refused(Problem("not-authorized", message, "Use a public one, or ask the operator."))
