"""Entity tags, and the conditions on them that a change may carry.

A tag names the entry that last gave an object its settings. So traffic never changes it, and it
says nothing of the settings, which may hold secrets.
"""

from meshmq.errors import Problem
from meshmq_node.statemachine.commands import Precondition
from meshmq_node.statemachine.rules.parts import SHAPES
from meshmq_node.statemachine.state import ObjectName, State

ANY = "*"


def entity_tag(state: State, subject: ObjectName) -> str | None:
    """Return an object's tag, or None if it does not exist or the site is at version 1.

    Version 1 does not record changes.
    """
    if state.version == 1 or not _exists(state, subject):
        return None
    tenant_index = state.tenants[subject[0]].first_index if subject[0] else 0
    index = max(tenant_index, state.created.get(subject, 0), state.changed.get(subject, 0))
    # A restored site reuses log indexes, so an index alone could stand for other settings.
    return f"{state.incarnation}-{index}"


def refusal(state: State, precondition: Precondition) -> Problem | None:
    subject, wanted, unwanted = (
        precondition.subject,
        precondition.if_match,
        precondition.if_none_match,
    )
    matches = {ANY, entity_tag(state, subject)} if _exists(state, subject) else set()
    noun = subject[1].replace("-", " ")
    if wanted is not None and matches.isdisjoint(wanted):
        if not matches:
            return _failed(f"The {noun} does not exist. It may have been deleted.")
        remedy = "Read it again, and repeat the change if it is still wanted."
        return _failed(f"The {noun} has been changed since it was read.", remedy)
    if not matches.isdisjoint(unwanted or ()):
        return _failed(f"The {noun} exists already.")
    return None


def _failed(cause: str, remedy: str = "") -> Problem:
    return Problem("precondition-failed", f"{cause} Nothing was changed.", remedy)


def _exists(state: State, subject: ObjectName) -> bool:
    tenant_name, kind, name = subject
    if kind in ("link", "policy"):
        return kind == "policy" or name in state.links
    if (tenant := state.tenants.get(tenant_name)) is None:
        return False
    match kind:
        case "queue":
            return name in tenant.queues
        case "exchange":
            return name in tenant.exchanges.by_name
        case "user":
            return name in tenant.users
        case "profile":
            return name in tenant.profiles
        case "replay-log":
            return tenant.replay_log is not None
        case _ if kind in SHAPES:
            return name in tenant.rule_table.parts[kind]
    return kind == "tenant"
