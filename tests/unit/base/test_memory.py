"""The pools of the memory budget limit each tenant, and serve those who wait in order."""

from meshmq_node.base.memory import Account, InputPool, OutputPool, Pool, Reservation

MB = 10**6


def test_no_tenant_can_take_a_whole_pool():
    pool = Pool(90 * MB)
    for tenant, share in (("first", 60), ("second", 20)):
        while pool.room(tenant) > 0:
            pool.add(tenant, MB)
        assert pool.held_by(tenant) == share * MB
    assert pool.room("third") > 0


def test_large_input_waits_for_room_in_turn_and_small_input_never_does():
    pool, granted = InputPool(64 * MB), []
    senders = [Reservation(pool, lambda at=at: granted.append(at)) for at in range(150)]
    for at, sender in enumerate(senders):
        sender.move_to("busy")
        if sender.resize(100, 10 * MB):
            granted.append(at)
        pool.serve()
    for tenant, size in (("busy", 100_000), ("other", 10 * MB)):
        (newcomer := Reservation(pool, None)).move_to(tenant)
        assert newcomer.resize(100, size)
        newcomer.close()
    for sender in senders:
        assert pool.used <= pool.limit and not sender.is_waiting
        sender.close()
        pool.serve()
    assert granted == list(range(150)) and not pool.used


def test_messages_of_undeclared_size_cannot_all_stop_halfway():
    pool = InputPool(16 * MB)
    held = dict.fromkeys((Reservation(pool, lambda: None) for _ in range(20)), 0)
    for _ in range(1000):
        for sender in [each for each in held if not each.is_waiting]:
            held[sender] += MB // 4
            if held[sender] < 10 * MB:
                sender.resize(held[sender], held[sender] + MB // 4)
            else:
                sender.close()
                del held[sender]
        pool.serve()
        assert pool.used <= pool.limit + 10 * MB
    assert not held and not pool.used


def test_a_piece_that_many_await_is_counted_until_the_last_lets_go():
    pool, piece = OutputPool(MB), bytes(100_000)
    accounts = [Account(pool) for _ in range(100)]
    for account in accounts:
        pool.hold(account, memoryview(piece)[5:])
    for account in accounts:
        assert len(piece) < pool.used < 1.1 * len(piece)
        pool.release(account, memoryview(piece)[5:])
    assert not pool.used
