"""A quick, fixed share of the simulator's seeds, and proof that it can catch a bug."""

import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.simulator.mutants import (
    PLANTS,
    favour,
    freeing_the_key_of_a_message_that_will_expire,
    hunt,
)
from tests.simulator.queue_workload_log import WorkshopLog
from tests.simulator.runner import counts_of_sound_run, has_operators, run_seed
from tests.support.paths import ROOT

SEEDS_IN_A_TEST = 25

# These must be caught for what they do, and not for some side effect.
SYMPTOMS = {
    "emptying_a_queue_for_a_replay": "loss: a replay took",
    "deleting_all_that_a_cancelled_replay_brought": "loss: a replay took",
    "ending_a_session_with_its_messages": "loss: sessions over their quota",
    "dead_lettering_once_for_each_session": "sessions left two dead letters",
    "letting_a_late_bind_evict_the_consumer": "was turned away: A newer consumer",
    "obeying_a_deposed_leader": "never lost a node",
    "storing_nothing_in_a_temporary_queue": "loss: the temporary queue",
    "emptying_a_temporary_queue_when_its_client_returns": "loss: the temporary queue",
    "delivering_no_direct_message": "though all was well",
}


@pytest.mark.parametrize("first", range(0, 4 * SEEDS_IN_A_TEST, SEEDS_IN_A_TEST))
def test_seeds_keep_every_promise(first):
    counts = Counter()
    for seed in range(first, first + SEEDS_IN_A_TEST):
        if not has_operators(seed):  # test_simulated_operations.py runs the others.
            counts += counts_of_sound_run(seed)
    assert counts["snapshots installed"] and counts["torn tails cut off"]


@pytest.mark.pure
@pytest.mark.parametrize("plant", PLANTS, ids=lambda plant: plant.__name__)
def test_a_planted_bug_is_caught_and_its_seed_replays_exactly(plant, monkeypatch):
    caught = hunt(plant)[-1]
    assert SYMPTOMS.get(plant.__name__, "") in str(caught.error)
    assert hunt(plant, caught.seed)[0].trace == caught.trace
    favour(plant, monkeypatch)
    assert run_seed(caught.seed).error is None


@pytest.mark.pure
def test_only_the_log_shows_that_a_dead_letter_was_overtaken(monkeypatch):
    plant = freeing_the_key_of_a_message_that_will_expire
    caught = hunt(plant)[-1]
    assert "was ahead of it" in str(caught.error)
    favour(plant, monkeypatch)
    plant(monkeypatch)
    monkeypatch.setattr(WorkshopLog, "check_keys", lambda *_: None)
    assert run_seed(caught.seed).error is None


def test_a_seed_gives_the_same_run_in_another_process():
    """That process runs the plain source, so if this one is compiled, the forms are compared."""

    def story(hash_seed):
        return subprocess.run(
            [sys.executable, "-m", "tests.simulator", "--seed", "289"],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            cwd=ROOT,
            capture_output=True,
            check=True,
            text=True,
        ).stdout

    first = story("1")
    assert first == story("2")
    assert f"digest: {run_seed(289).digest}" in first
