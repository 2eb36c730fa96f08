"""Warns of changes to the site's policy that could let messages out, and requires confirmation."""

from collections.abc import Collection, Iterator, Sequence
from hashlib import sha256
from itertools import islice

import msgspec

from meshmq.errors import MeshMQError, Problem, quoted
from meshmq_mesh.export_widening import ExportListComparer, TooComplex
from meshmq_mesh.policy import Policy
from meshmq_node.statemachine.commands import PutPolicy
from meshmq_node.statemachine.state import State

_EFFORT = 50_000  # This much work on comparing export lists takes about 50 ms.
_NAMED_MAX = 5


def warnings_for(
    state: State, known: Sequence[str], new: Policy, new_links: Collection[str] = ()
) -> list[str]:
    """Return the warnings that the operator must confirm before the new policy is stored.

    `known` names the other sites. An unknown site is taken for a misspelling unless a link has the
    same name, because a linked site may not have been reached yet.
    """
    old, found = state.remote_sites.policy, []
    named = {*old.export_to, *known, *state.links, *new_links}
    if unknown := sorted(new.export_to.keys() - named):
        others = f"It knows {_listed(known)}." if known else "It knows none."
        found.append(f"This site knows no other site named {_listed(unknown)}. {others}")
    try:
        found += islice(_widenings(old, new), _NAMED_MAX + 1)
    except TooComplex:
        found.append("The export lists change too much to compare, and may let more out.")
    if len(found) > _NAMED_MAX:
        found[_NAMED_MAX:] = ["Other sites' lists may widen too."]
    return found


def require_confirmation(found: Sequence[str], *, is_confirmed: bool) -> None:
    """Raise MeshMQError if there are warnings and the operator has not confirmed them."""
    if found and not is_confirmed:
        message = f"{' '.join(found)} Nothing was changed."
        raise MeshMQError(Problem("consent-needed", message, "To agree, add confirm=true."))


def basis_of(state: State) -> str:
    return sha256(msgspec.msgpack.encode(state.remote_sites.policy)).hexdigest()[:16]


def command_for(state: State, new: Policy) -> PutPolicy:
    """Return a command that is refused if another change to the policy is committed first.

    Call this and `warnings_for` with no await between them, so that both see the same policy.
    """
    return PutPolicy(new, state.remote_sites.policy if state.version > 1 else None)


def _widenings(old: Policy, new: Policy) -> Iterator[str]:
    comparer, named = ExportListComparer(_EFFORT), sorted({*old.export_to, *new.export_to})
    anyone = "sites that have no list of their own" if named else "any site"
    pairs = [(anyone, old.export, new.export)]
    pairs += [(f"site {quoted(s)}", old.export_list(s), new.export_list(s)) for s in named]
    for where, before, after in pairs:
        patterns = list(dict.fromkeys(islice(comparer.widenings(before, after), 2 * _NAMED_MAX)))
        if patterns and after is None and ">" in patterns:
            yield f"Every topic could then be exported to {where}."
        elif patterns:
            yield f"More of {_listed(patterns)} could then be exported to {where}."


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(quoted, names[:_NAMED_MAX])) + " and others" * (len(names) > _NAMED_MAX)
