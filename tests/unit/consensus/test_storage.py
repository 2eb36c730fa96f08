"""A node's files: through power cuts at every step, damage at every byte, and a full disk."""

import copy
import struct
import zlib

import pytest

from meshmq_consensus import hard_state, leader, snapshot
from meshmq_consensus.log import Sizes
from meshmq_consensus.records import FORMAT_VERSION, Damaged, NewerFormat
from tests.simulator.disk import Interrupted
from tests.simulator.events import Events
from tests.support.replicas import Replicas
from tests.support.storage import lived_in, lone_node, reopen, segments_of


@pytest.mark.parametrize("seed", range(4))
def test_a_power_cut_at_any_step_of_append_roll_snapshot_and_sweep_loses_nothing(seed):
    for steps in range(1000):
        site, node = lone_node()
        node.disk._events = Events(seed * 1000 + steps)
        node.disk.steps_before_crash, kept = steps, []
        try:
            for number in range(14):
                site.propose("A", b"message %02d" % number)
                kept.append(b"message %02d" % number)
                if number % 6 == 5:
                    del kept[-5:-1], node.indexes[-5:-1]
                    site.compact("A")
        except Interrupted:
            node.disk.steps_before_crash = None
        else:
            break
        site.restart("A", power_cut=True)
        assert site["A"].store.damage is None
        site.elect("A")
        assert [body for body in site.applied("A") if body in kept] == kept
        assert None not in site.applied("A")
    assert 60 < steps < 999


def test_what_a_killed_process_left_unsynced_is_synced_before_it_is_relied_on():
    for seed in range(10):
        site, node = lone_node(Sizes())
        # The hard state is written, and not synced.
        node.disk._events, node.disk.steps_before_crash = Events(seed), 3
        with pytest.raises(Interrupted):
            site.propose("A", b"x")
        node.disk.steps_before_crash = None
        vouched_for = reopen(node.disk).log.synced_index
        node.disk.lose_power()
        assert reopen(node.disk).log.synced_index == vouched_for == 3


def test_a_flipped_bit_anywhere_is_found_and_placed_and_nothing_is_changed():
    _, node = lived_in()
    for name in [*segments_of(node.disk), snapshot.NAME]:
        data = node.disk.files[name].data
        for offset in range(len(data)):
            data[offset] ^= 0x10
            before = {name: bytes(file.data) for name, file in node.disk.files.items()}
            damage = reopen(node.disk).damage
            assert damage is not None, (name, offset)
            assert damage.path == f"A/{name}" and offset - 100 < damage.offset <= offset
            assert before == {name: file.data for name, file in node.disk.files.items()}
            data[offset] ^= 0x10
    assert reopen(node.disk).damage is None


def test_a_file_that_is_cut_short_anywhere_or_missing_is_damage_and_no_torn_tail():
    _, node = lived_in()
    needed = set(node.indexes)
    for name in [*segments_of(node.disk), snapshot.NAME]:
        for size in [None, *range(len(node.disk.files[name].data))]:
            disk = copy.copy(node.disk)
            disk.files = copy.deepcopy(node.disk.files)
            if size is None:
                del disk.files[name]
            else:
                del disk.files[name].data[size:]
            store = reopen(disk)
            # A cut between two records of a retired segment may take only what nobody needs.
            assert store.damage or all(store.read(index) for index in needed), (name, size)


def test_bytes_past_the_synced_offset_are_cut_off():
    site, node = lived_in()
    expected, last = node.applied, node.disk.files[segments_of(node.disk)[-1]]
    size = len(last.data)
    last.data += b"half a record"
    site.restart("A")
    assert len(last.data) == size
    site.elect("A")
    assert node.applied == expected


def test_a_flipped_bit_in_the_hard_state_takes_back_no_vote():
    _, node = lived_in()
    data, stored = node.disk.files[hard_state.NAME].data, hard_state.read(node.disk)
    for offset in [start + at for start in (0, 512, 4096, 4608) for at in range(80)]:
        data[offset] ^= 1
        assert hard_state.read(node.disk) == stored
        data[offset] ^= 1
    data[:] = bytes(len(data))
    with pytest.raises(Damaged, match="A/mark"):
        reopen(node.disk)


@pytest.mark.parametrize("kind", ["segment", "snapshot", "mark"])
def test_a_newer_format_is_refused_and_not_taken_for_damage(kind):
    _, node = lived_in()
    data = node.disk.files[next(name for name in node.disk.names() if name.endswith(kind))].data
    data[8:12] = struct.pack("<I", FORMAT_VERSION + 1)
    data[12:16] = struct.pack("<I", zlib.crc32(data[:12]))
    said = f"format version {FORMAT_VERSION + 1}, and this release reads up to {FORMAT_VERSION}"
    with pytest.raises(NewerFormat, match=said):
        reopen(node.disk)


def test_one_old_entry_pins_little():
    site, node = lone_node(Sizes(segment_bytes=10_000, tail_bytes=0, follower_tail_bytes=0))
    site.propose("A", b"old")
    used = []
    for _ in range(6):
        site.propose("A", *[bytes(500)] * 100)
        del node.indexes[1:]
        site.compact("A")
        used.append(node.disk.used)
    assert max(used) < 20_000  # The hard state, one segment, and a few small files.
    site.restart("A")
    assert node.applied == [b"old"]


def test_a_write_that_finds_no_room_is_not_applied_until_it_has():
    site, node = lone_node(Sizes(free_bytes_min=1000, reserve_bytes=500))
    node.disk.capacity = node.disk.used + node.disk.reserve
    site.propose("A", b"fits in the reserve")
    site.exchange("A", seconds=0.1)
    assert node.applied == [b"fits in the reserve"] and site["A"].space.is_full
    site.propose("A", bytes(5000))
    site.exchange("A", seconds=0.1)
    assert len(node.applied) == 1
    node.disk.capacity = 2**30
    site.exchange("A", seconds=0.1)
    assert len(node.applied) == 2 and not site["A"].space.is_full and node.disk.reserve
    site.restart("A", power_cut=True)
    site.elect("A")
    assert node.applied == [b"fits in the reserve", bytes(5000)]


def test_a_snapshot_that_finds_no_room_leaves_the_last_one_valid():
    site, node = lived_in()
    expected, before = node.applied, site["A"].store.header
    node.disk.capacity = node.disk.used + node.disk.reserve
    site.compact("A")
    assert site["A"].store.header == before
    node.disk.capacity = 2**30
    site.restart("A", power_cut=True)
    site.elect("A")
    assert node.applied == expected


def test_an_entry_survives_a_power_cut_on_its_only_other_holder_while_the_leader_is_away():
    site = Replicas(sizes=Sizes())
    site.elect("ABC")
    site.propose("A", b"on A and B")
    site.deliver("A", "B")
    site.deliver("B", "A")
    assert site.applied("A") == [b"on A and B"]
    site.restart("B", power_cut=True)
    with pytest.raises(AssertionError, match="was not elected"):
        site.elect("CB")
    site.elect("BC")
    assert site.applied("C") == [b"on A and B"]


def damaged_holder_of_the_only_other_copy():
    site = Replicas(sizes=Sizes())
    site.elect("ABC")
    site.propose("A", b"on A and B")
    site.exchange("AB")
    disk = site.nodes["B"].disk
    disk.files[segments_of(disk)[-1]].data[-3] ^= 1
    site.restart("B")
    return site


@pytest.mark.parametrize("candidate", ["BC", "CB"])
def test_a_damaged_node_neither_leads_nor_elects_a_node_that_lacks_what_it_lost(candidate):
    site = damaged_holder_of_the_only_other_copy()
    with pytest.raises(AssertionError, match="was not elected"):
        site.elect(candidate)
    site.restart("B")  # B must remember what it lost across restarts too.
    with pytest.raises(AssertionError, match="was not elected"):
        site.elect(candidate)


def test_a_damaged_node_is_repaired_from_the_leader_and_may_then_lead():
    site = damaged_holder_of_the_only_other_copy()
    site.exchange("AB", rounds=12, seconds=0.3)
    assert site.applied("B") == [b"on A and B"]
    assert [name for name in site.nodes["B"].disk.names() if name.endswith(".damaged")]
    site.restart("B", power_cut=True)
    site.elect("BC")
    assert site.applied("C") == [b"on A and B"]


def test_a_repair_finishes_on_a_disk_that_cannot_hold_both_copies():
    sizes = Sizes(2000, 0, 0, 0, free_bytes_min=2000, reserve_bytes=500)
    site = Replicas(sizes=sizes)
    site.elect("ABC")
    site.propose("A", *[bytes(500)] * 100)
    site.exchange("ABC")
    site.compact("A")
    disk = site.nodes["B"].disk
    disk.capacity = disk.used + 12_000
    disk.files[segments_of(disk)[3]].data[-3] ^= 1
    site.restart("B")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(leader, "MESSAGE_BYTES", 500)  # In proportion to the segments.
        site.exchange("AB", rounds=60, seconds=0.1)
    assert site.applied("B") == [bytes(500)] * 100
