"""Commands that start, advance and call off this site's retirement: see sites/retirement.py."""

from msgspec.structs import replace

from meshmq_node.statemachine import work
from meshmq_node.statemachine.commands import RetirementProgress, SetRetiring
from meshmq_node.statemachine.sites.retirement import Retirement
from meshmq_node.statemachine.state import State


def set_retiring(state: State, command: SetRetiring) -> bool:
    """Returns whether the site was retiring before."""
    was_retiring = state.retirement is not None
    if command.is_retiring != was_retiring:
        started = Retirement(state.interest_version + 1, state.now_ms)
        _announce(state, started if command.is_retiring else None)
    return was_retiring


def record_progress(state: State, command: RetirementProgress) -> None:
    retirement = state.retirement
    if retirement is None or retirement.version != command.version:
        return  # It was called off, and the reports say nothing of a later one.
    retirement = replace(retirement, incoming=retirement.incoming | command.incoming)
    state.retirement = retirement
    if may_finish(state, retirement):
        _announce(state, replace(retirement, is_drained=True))


def may_finish(state: State, retirement: Retirement) -> bool:
    """Whether the last message between this site and the others has just been confirmed."""
    return not retirement.is_drained and all(
        not site.outbox_depth and (not site.is_known or retirement.incoming.get(name) == 0)
        for name, site in state.sites.items()
    )


def _announce(state: State, retirement: Retirement | None) -> None:
    old = state.interest()
    state.retirement = retirement
    new = state.interest()
    state.work.add((len(old) + len(new)) * work.MESSAGE_NS)
    state.announce_interest(old, new)
