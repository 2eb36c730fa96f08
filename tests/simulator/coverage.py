"""Counts the kinds of command that a run has applied, so that none goes untried unnoticed."""

from typing import get_args

from meshmq.errors import Problem
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.effects import Answered, Moved, Published, RefusedChange
from meshmq_node.statemachine.entries import open_entry

# Unreadable only stands in for what cannot be decoded, and is never written.
COMMAND_KINDS = sorted({kind.__name__ for kind in get_args(commands.Command)} - {"Unreadable"})


def label(kind):
    return f"commands applied: {kind}"


def never_applied(counts):
    return [kind for kind in COMMAND_KINDS if not counts[label(kind)]]


def is_refusal(command, result):
    if isinstance(result, Published):
        return all(outcome.problem for outcome in result.outcomes)
    if isinstance(result, Moved):
        return not result.count
    return isinstance(result, Problem | RefusedChange) or (
        isinstance(command, commands.Remove) and not result
    )


def count_commands(core, counts):
    """Count each command of this node's own batches, unless it was refused or voided.

    Compiled code cannot be wrapped, so the results are read from the list in which the state
    gathers the next entry's effects.
    """
    watcher, effects = core.on_applied, core.state.effects
    stage = core.state.version, len(core.state.generations)

    def on_applied(index, entry):
        nonlocal effects, stage
        gathered, effects = effects, core.state.effects
        for effect in gathered:
            if isinstance(effect, Answered):
                count(open_entry(entry)[1].commands, effect.results)
        # Nobody waits for a new version or generation, so those commands have no result.
        if stage != (now := (core.state.version, len(core.state.generations))):
            stage, batch = now, open_entry(entry)[1]
            if (batch.node, batch.number) == (core.me.id, commands.UNNUMBERED):
                count(batch.commands, [None] * len(batch.commands))
        watcher(index, entry)

    def count(listed, results):
        for command, result in zip(listed, results, strict=True):
            counts[label(type(command).__name__)] += not is_refusal(command, result)

    core.on_applied = on_applied
