"""A large transaction's bodies go in parts, and are read back whole from wherever they are."""

from random import Random

import pytest

from meshmq import envelope
from meshmq_node.cluster import parts
from meshmq_node.cluster.costs import ENTRY_BYTES
from meshmq_node.cluster.message_reader import MessageReader
from meshmq_node.statemachine.commands import Part, Publish, Transaction
from meshmq_node.statemachine.snapshot import state_snapshot
from tests.support.old_folders import Folder
from tests.support.state_machine import TENANT

SIZES = 0, 128, 129, 5000, 100_000, ENTRY_BYTES - 1, ENTRY_BYTES, ENTRY_BYTES + 1, 3 * ENTRY_BYTES


def stage(site, seed):
    """Log the parts of a large transaction, and return its envelopes and its command."""
    random = Random(seed)
    bodies = [random.randbytes(random.choice(SIZES)) for _ in range(25)]
    packed = [envelope.pack(b"t", b"", body) for body in bodies]
    command, pieces = parts.cut(Publish(TENANT, "", "", packed, transaction=Transaction([], [])))
    for piece in pieces:
        site.run(Part(piece))
    assert command.transaction.moved
    return packed, command


def read_all(site, start=0):
    backlog, found = site.state.find_queue(TENANT, "q").backlog, []
    reader = MessageReader(lambda at: site.store.read(at)[2][1:], site.state.incarnation_at)
    positions = backlog.positions(0, backlog.end)
    while (at := start + len(found)) < backlog.end:
        found += reader.run_at(positions, at, backlog.parts.get(at))[1]
    return found


@pytest.fixture
def site():
    site = Folder().start()
    site.put("q")
    return site


@pytest.mark.parametrize("seed", range(4))
def test_every_body_is_read_back_from_any_start_and_kept_by_a_snapshot(site, seed):
    first_part = site.index + 1
    packed, command = stage(site, seed)
    site.restore()
    site.run(command)
    site.restore()
    assert all(read_all(site, start) == packed[start:] for start in range(len(packed)))
    assert site.state.find_queue(TENANT, "q").backlog.bytes == sum(map(len, packed))
    kept, _ = state_snapshot.capture(site.state)()
    assert set(kept) == set(range(first_part, site.index + 1))


def test_salvage_brings_a_transaction_whose_parts_came_before_the_fork(site):
    packed, command = stage(site, 0)
    live = site.twin().promote()
    site.run(command)
    commands = list(live.salvager(site).commands())[:-1]
    bodies = [each[envelope.body_start(each) :] for some in commands for each in some.envelopes]
    assert bodies == [each[envelope.body_start(each) :] for each in packed]


def test_a_large_entry_is_read_once_however_much_else_passes_through_the_cache(site):
    header = envelope.encode_header(envelope.Header((("a", "x" * 60_000),)))
    packed = [envelope.pack(b"t", header, b"")] * 80
    site.run(Publish(TENANT, "", "", packed, transaction=Transaction([], [])))
    large, reads = site.index, []
    for _ in range(20):
        site.put_out("x" * 250_000)
    reader = MessageReader(
        lambda at: reads.append(at) or site.store.read(at)[2][1:], site.state.incarnation_at
    )
    positions = site.state.find_queue(TENANT, "q").backlog.positions(0, 100)
    for at in range(20):
        reader.run_at([positions[at]], 0, None)
        reader.run_at([positions[80 + at]], 0, None)
        reader.forget_large()
    assert reads.count(large) == 1
    reader.forget_large()
    assert not reader.is_cached(positions[0])
