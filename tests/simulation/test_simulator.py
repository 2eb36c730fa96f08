"""A quick, fixed share of the simulator's seeds, and proof that it can catch a bug."""

import os
import re
import subprocess
import sys
from collections import Counter

import pytest

from tests.simulator.events import Violation
from tests.simulator.exchanges import mutants as exchange_mutants
from tests.simulator.mutants import (
    MUTANTS,
    bias_towards,
    freeing_the_key_of_a_message_that_will_expire,
    run_until_caught,
)
from tests.simulator.queue_workload_log import QueueWorkloadLog
from tests.simulator.runner import counts_of_passing_run, has_exchanges, has_operators, run_seed
from tests.support.paths import SOURCE_PATH

SEEDS_IN_A_TEST = 25

# These mutants must be caught for the bug itself, and not for some side effect.
SYMPTOMS = {
    "emptying_a_queue_for_a_replay": "loss: a replay took",
    "deleting_all_that_a_cancelled_replay_brought": "loss: a replay took",
    "ending_a_session_with_its_messages": "loss: sessions over their quota",
    "dead_lettering_once_for_each_session": "sessions left two dead letters",
    "letting_a_late_bind_evict_the_consumer": "was turned away: A newer consumer",
    "keeping_a_message_for_a_member_that_is_away": "loss: the group lacks",
    "obeying_a_deposed_leader": "never lost a node",
    "storing_nothing_in_a_temporary_queue": "loss: the temporary queue",
    "emptying_a_temporary_queue_when_its_client_returns": "loss: the temporary queue",
    "delivering_no_direct_message": "though all was well",
    "two_active_consumers_at_two_sites": "two active consumers at two sites",
    "activating_a_standby_within_the_lease": "two active consumers at two sites",
    "committing_without_the_standby": "loss: in sync, the old region committed",
    "promoting_a_shorter_log": "loss: in sync, the old region committed",
    "letting_an_old_generation_go_on": "goes on in an old generation",
    "committing_without_the_acknowledgements": "after its acknowledgement",
    "acknowledging_before_the_queues_are_checked": "half commit:",
    "applying_a_resent_commit_again": "stored ('feeder",
    "rewinding_nothing": "was worked on before",
}


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in (25, 50, 75))]
)
def test_seeds_keep_every_invariant(first):
    counts = Counter()
    for seed in range(first, first + SEEDS_IN_A_TEST):
        if not has_operators(seed):  # test_operations.py runs the others.
            counts += counts_of_passing_run(seed)
    assert counts["snapshots installed"] and counts["torn tails cut off"]
    assert counts["remote deliveries"]
    assert counts["generations begun"] and counts["nodes fenced"]
    assert counts["transactions rolled back"] and counts["resent commits' answers compared"]
    assert counts["messages that crossed sites through an exchange"]
    assert counts["dead letters published: rejected"] and counts["messages passed to an alternate"]


@pytest.mark.pure
@pytest.mark.slow
@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda mutant: mutant.__name__)
def test_a_mutant_is_caught_and_its_seed_replays_exactly(mutant, monkeypatch):
    caught = run_until_caught(mutant)[-1]
    assert SYMPTOMS.get(mutant.__name__, "") in str(caught.error)
    assert run_until_caught(mutant, caught.seed)[0].trace == caught.trace
    bias_towards(mutant, monkeypatch)
    assert run_seed(caught.seed).error is None


@pytest.mark.pure
@pytest.mark.slow
@pytest.mark.parametrize("mutant", exchange_mutants.MUTANTS, ids=lambda mutant: mutant.__name__)
def test_a_mutant_of_exchanges_is_caught_by_the_check_that_is_meant_for_it(mutant, monkeypatch):
    expected = mutant(monkeypatch)
    seeds = filter(has_exchanges, range(31, 200))  # The first two have no other workload.
    errors = (run_seed(seed).error for seed in seeds)
    assert any(isinstance(each, Violation) and re.match(expected, str(each)) for each in errors)


@pytest.mark.pure
def test_only_the_log_shows_that_a_dead_letter_was_overtaken(monkeypatch):
    mutant = freeing_the_key_of_a_message_that_will_expire
    caught = run_until_caught(mutant)[-1]
    assert "was ahead of it" in str(caught.error)
    bias_towards(mutant, monkeypatch)
    mutant(monkeypatch)
    monkeypatch.setattr(QueueWorkloadLog, "check_keys", lambda *_: None)
    assert run_seed(caught.seed).error is None


def test_a_seed_gives_the_same_run_in_another_process():
    """The other process runs the plain source, so a compiled run compares the two forms."""

    def output_with(hash_seed):
        return subprocess.run(
            [sys.executable, "-m", "tests.simulator", "--seed", "289"],
            env=os.environ | {"PYTHONHASHSEED": hash_seed, "PYTHONPATH": SOURCE_PATH},
            capture_output=True,
            check=True,
            text=True,
        ).stdout

    first = output_with("1")
    assert first == output_with("2")
    assert f"digest: {run_seed(289).digest}" in first
