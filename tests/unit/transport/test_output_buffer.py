"""The buffer of a client's output, held to a plain string of bytes."""

from hypothesis import given
from hypothesis import strategies as st

from meshmq_node.base.memory import SMALL_BYTES, Account, OutputPool
from meshmq_node.transport.output_buffer import OutputBuffer

LARGE = bytes(range(256)) * (SMALL_BYTES // 128)
PIECES = st.binary(min_size=1, max_size=9) | st.sampled_from([LARGE, memoryview(LARGE)[7:]])
SIZES = st.integers(1, 12) | st.integers(1, 3 * len(LARGE))


@given(st.lists(st.tuples(st.integers(0, 1), PIECES | SIZES | st.sampled_from(["a", "b"]))))
def test_bytes_leave_in_order_and_their_tenant_is_charged_until_they_have(steps):
    pool = OutputPool(10**6)
    accounts = [Account(pool, "a"), Account(pool, "a")]
    buffers, expected = [OutputBuffer(pool, each) for each in accounts], [b"", b""]
    for which, step in steps:
        if isinstance(step, int):
            assert buffers[which].take(step) == expected[which][:step]
            expected[which] = expected[which][step:]
        elif isinstance(step, str):
            # A large piece is shared only within a tenant, so the two move together.
            buffers[1 - which].clear()
            expected[1 - which] = b""
            for buffer in buffers:
                buffer.move_to(step)
        else:
            buffers[which].add(step)
            expected[which] += step
        assert [each.size for each in buffers] == [len(each) for each in expected]
        assert pool.held_by(accounts[0].tenant) == pool.used
        assert bool(pool.used) == any(expected)
        assert {each.room for each in accounts} == {pool.room(accounts[0].tenant)}
    for buffer in buffers:
        buffer.clear()
    assert pool.used == pool.held_by("a") == pool.held_by("b") == 0
