"""At any index, a state that is loaded from a snapshot behaves like the original from then on."""

from functools import cache

import pytest
from msgspec.structs import replace

from meshmq_node.statemachine.history import message_history
from meshmq_node.statemachine.snapshot import queue_snapshot
from tests.simulator import runner, snapshot_equivalence
from tests.simulator.events import Violation
from tests.simulator.operations.world import WorldWithOperators
from tests.simulator.users import WorldWithUsers
from tests.simulator.world import World

FORKS = 1

# Each kind of world, and how to tell one.
KINDS = {
    "queues": (World, lambda world: world.queue_workload),
    "mqtt": (World, lambda world: world.has_mqtt_workload),
    "rules": (World, lambda world: world.rules),
    "users": (WorldWithUsers, lambda world: not world.queue_workload),
    "operators": (WorldWithOperators, lambda world: True),
}


@cache
def recordings_of(kind):
    make, is_of_kind = KINDS[kind]
    world = next(each for each in map(make, range(1000)) if is_of_kind(each))
    recordings = snapshot_equivalence.record(world.checks)
    with runner._logging_to(world.events):
        world.run()
    return recordings


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_loaded_from_a_snapshot_behaves_like_the_original(kind, monkeypatch):
    recordings = recordings_of(kind)
    # Small history pages fill up during the run, and are quick to compress.
    monkeypatch.setattr(message_history, "PAGE_RECORDS", 128)
    assert sum(snapshot_equivalence.replay(each, FORKS) for each in recordings) > 200


@pytest.mark.pure
@pytest.mark.parametrize(
    ("capture", "left_out"),
    [("_capture_consumer", {"handed": 0}), ("_capture_stages", {"keys": b"", "newest": b""})],
    ids=["what a consumer was handed", "the last message of each key"],
)
def test_a_field_that_is_left_out_of_the_snapshot_is_caught(capture, left_out, monkeypatch):
    """The two snapshots are equal at the fork, so only later entries can show the difference."""
    recordings, whole = recordings_of("queues"), getattr(queue_snapshot, capture)
    monkeypatch.setattr(queue_snapshot, capture, lambda part: replace(whole(part), **left_out))
    with pytest.raises(Violation, match="snapshot: at"):
        for recording in recordings:
            snapshot_equivalence.replay(recording, FORKS)
