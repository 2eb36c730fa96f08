"""At any index, a state that is loaded from a snapshot behaves like the original from then on."""

from functools import cache

import pytest
from msgspec.structs import replace

from meshmq_node.statemachine.history import message_history
from meshmq_node.statemachine.snapshot import queue_snapshot
from tests.simulator import runner, snapshot_equivalence
from tests.simulator.events import Violation
from tests.simulator.operations.world import OperatedWorld
from tests.simulator.users import GuardedWorld
from tests.simulator.world import World

FORKS = 1

# Each kind of world, and how to tell one.
KINDS = {
    "workshop": (World, lambda world: world.workshop),
    "devices": (World, lambda world: world.has_devices),
    "rules": (World, lambda world: world.rules),
    "users": (GuardedWorld, lambda world: not world.workshop),
    "operators": (OperatedWorld, lambda world: True),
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
def test_a_twin_behaves_like_the_original(kind, monkeypatch):
    recordings = recordings_of(kind)
    monkeypatch.setattr(
        message_history, "PAGE_RECORDS", 128
    )  # Pages then turn, and are quick to pack.
    assert sum(snapshot_equivalence.replay(each, FORKS) for each in recordings) > 200


@pytest.mark.pure
@pytest.mark.parametrize(
    ("capture", "left_out"),
    [("_capture_consumer", {"handed": 0}), ("_capture_stages", {"keys": b"", "newest": b""})],
    ids=["what a consumer was handed", "the last message of each key"],
)
def test_a_field_that_is_left_out_of_the_image_is_caught(capture, left_out, monkeypatch):
    """The two images are equal at the fork, so only what follows can show it."""
    recordings, whole = recordings_of("workshop"), getattr(queue_snapshot, capture)
    monkeypatch.setattr(queue_snapshot, capture, lambda part: replace(whole(part), **left_out))
    with pytest.raises(Violation, match="twin"):
        for recording in recordings:
            snapshot_equivalence.replay(recording, FORKS)
