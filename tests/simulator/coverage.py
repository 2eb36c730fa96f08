"""Counts the kinds of command that a run has applied, so that none goes untried unnoticed."""

from typing import get_args

from meshmq.errors import Problem
from node.broker import commands
from node.broker.effects import Answered, Declined, Moved, Published

# Unreadable only stands in for what cannot be decoded, and is never written.
COMMAND_KINDS = sorted({kind.__name__ for kind in get_args(commands.Command)} - {"Unreadable"})


def label(kind):
    return f"commands applied: {kind}"


def never_applied(counts):
    return [kind for kind in COMMAND_KINDS if not counts[label(kind)]]


def is_refusal(result):
    if isinstance(result, Published):
        return all(outcome.problem for outcome in result.outcomes)
    if isinstance(result, Moved):
        return not result.count
    return isinstance(result, Problem | Declined)


def count_commands(core, counts):
    """Count each command of this node's own batches, unless it was refused or voided.

    Compiled code cannot be wrapped, so the results are read from the list in which the state
    gathers the next entry's effects.
    """
    watcher, effects = core.on_applied, core.state.effects

    def on_applied(index, entry):
        nonlocal effects
        gathered, effects = effects, core.state.effects
        for effect in gathered:
            if isinstance(effect, Answered):
                batch = commands.open_entry(entry)[1]
                for command, result in zip(batch.commands, effect.results, strict=True):
                    counts[label(type(command).__name__)] += not is_refusal(result)
        watcher(index, entry)

    core.on_applied = on_applied
