"""Simulated operators apply every kind of command, and the checks catch their mutants."""

from collections import Counter
from typing import get_args

import pytest

from meshmq_node.statemachine import commands
from meshmq_node.statemachine.apply import late_commands
from meshmq_node.statemachine.declared.commands import DeclaredCommand
from meshmq_node.statemachine.exchanges.commands import ExchangeCommand
from tests.simulator.__main__ import SEEDS_FOR_EVERY_KIND, report
from tests.simulator.coverage import COMMAND_KINDS, label, never_applied
from tests.simulator.events import Violation
from tests.simulator.operations.mutants import MUTANTS
from tests.simulator.operations.world import WorldWithOperators
from tests.simulator.runner import (
    counts_of_passing_run,
    has_exchanges,
    has_remote_queues,
    has_standby,
    run_seed,
    world_for,
)

SEEDS = range(2, 1000, 5)


def test_one_seed_in_five_has_operators():
    operated = [seed for seed in range(20) if isinstance(world_for(seed), WorldWithOperators)]
    assert operated == list(SEEDS[:4])


def test_the_first_seeds_keep_every_invariant():
    counts = sum(map(counts_of_passing_run, SEEDS[:5]), Counter())
    assert "Publish" not in never_applied(counts)


@pytest.mark.slow
def test_a_few_seeds_apply_every_kind_of_command_and_keep_every_invariant():
    """Seeds run until everything has been seen, so a change to the cores only makes this longer."""
    events = (
        "sites restored",
        "sites recovered",
        "nodes fenced",
        "requests answered deadline-passed",
    )
    events += "requests answered object-replaced", "messages missed"
    counts = sum(map(counts_of_passing_run, SEEDS[:19]), Counter())
    # Only a consumer at another site leads to a LiftFence.
    remote_runs = map(counts_of_passing_run, filter(has_remote_queues, range(200)))
    counts += next(each for each in remote_runs if each[label("LiftFence")])
    # Only a forced promotion leads to a BeginGeneration, and to salvage.
    standby_runs = map(counts_of_passing_run, filter(has_standby, range(200)))
    kinds = label("Salvage"), label("OldStreamConfirmed")
    counts += next(each for each in standby_runs if all(each[kind] for kind in kinds))
    # Only the exchange workload declares, and only a node that was thought lost sends KeepQueues.
    for seed in filter(has_exchanges, range(31, 1000)):
        counts += counts_of_passing_run(seed)
        if all(
            counts[label(kind.__name__)] for kind in get_args(DeclaredCommand | ExchangeCommand)
        ):
            break
    for seed in SEEDS[19:60]:
        counts += counts_of_passing_run(seed)
        if not (missing := never_applied(counts) + [each for each in events if not counts[each]]):
            break
    assert not missing


@pytest.mark.pure
def test_a_command_that_is_voided_is_not_counted(monkeypatch):
    refusal, voided = late_commands.refusal, []

    def void_purges(state, guard, command, term):
        if isinstance(command, commands.Purge):
            voided.append(command)
            return late_commands.OTHER_TERM
        return refusal(state, guard, command, term)

    monkeypatch.setattr(late_commands, "refusal", void_purges)
    run = next(run for run in map(run_seed, SEEDS[:10]) if voided)
    assert "Purge" in never_applied(run.counts)
    assert "Publish" not in never_applied(run.counts)


def test_many_seeds_fail_if_a_kind_was_never_applied(capsys):
    counts = Counter(map(label, COMMAND_KINDS))
    assert not report(counts, 200, SEEDS_FOR_EVERY_KIND, 0)
    del counts[label("Retire")]
    assert not report(counts, 200, SEEDS_FOR_EVERY_KIND - 1, 0)
    capsys.readouterr()
    assert report(counts, 200, SEEDS_FOR_EVERY_KIND, 0)
    assert "never applied: Retire\n" in capsys.readouterr().out


@pytest.mark.pure
@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda mutant: mutant.__name__)
def test_a_mutant_is_caught_by_the_check_that_is_meant_for_it(mutant, monkeypatch):
    expected = mutant(monkeypatch)
    errors = (run_seed(seed).error for seed in SEEDS[:30])
    assert any(isinstance(each, Violation) and str(each).startswith(expected) for each in errors)
