"""The bounds on open transactions, on a node that runs in memory."""

import pytest

from meshmq import envelope, transaction_limits
from meshmq.envelope import Header
from meshmq_node.gateway.security.login import Login
from meshmq_node.statemachine.commands import ProducerSequence, PutQueue, PutTenant
from meshmq_node.statemachine.settings import QueueChanges, TenantSettings
from tests.support.memory_node import MemoryNode

LOGIN = Login("default", "", "client", "anonymous", True)


@pytest.fixture
def node():
    return MemoryNode()


def filled(node, count, size=0, **options):
    transaction = node.gateway.transactions.begin(LOGIN, **options)
    packed = envelope.pack(b"#P2P/QUE/a", b"", bytes(size))
    node.gateway.transactions.publish(transaction, [packed] * count)
    return transaction


def commit(node, transaction):
    answers = []
    node.gateway.transactions.commit(transaction, answers.append)
    node.settle()
    ((outcome,),) = answers
    return outcome.problem.code if outcome.problem else outcome.count


@pytest.mark.parametrize(("count", "size"), [(10_001, 0), (300, 100_000)])
def test_the_node_enforces_the_limits_itself_and_lets_go_at_once(node, count, size):
    transaction = filled(node, count, size)
    assert node.core.memory.transactions.used == 0
    assert commit(node, transaction) == "transaction-too-large"


def test_open_transactions_share_a_pool_which_one_alone_may_overdraw(node):
    pool = node.core.memory.transactions
    pool.limit = 100_000
    large, refused = filled(node, 3, 50_000), filled(node, 1)
    assert pool.used > 150_000
    assert (commit(node, refused), commit(node, large)) == ("overloaded", 3)
    first, second = filled(node, 1, 20_000), filled(node, 1, 20_000)
    node.gateway.transactions.roll_back(first)
    assert (commit(node, second), pool.used) == (1, 0)


def test_a_transaction_expires_and_frees_its_memory(node):
    told = []
    transaction = filled(node, 1, expired=lambda: told.append(True))
    node.step(transaction_limits.OPEN_S_MAX - 1)
    assert not told
    node.step(2)
    assert (told, node.core.memory.transactions.used) == ([True], 0)
    assert commit(node, transaction) == "transaction-expired"


def test_one_that_has_failed_expires_too_since_its_protocol_may_hold_messages_for_it(node):
    told = []
    transaction = filled(node, 10_001, expired=lambda: told.append(True))
    node.step(transaction_limits.OPEN_S_MAX + 1)
    assert (told, node.gateway.transactions.open_count) == ([True], 0)
    assert commit(node, transaction) == "transaction-too-large"


def test_the_rate_limit_takes_a_transaction_whole_and_charges_for_it_afterwards(node):
    node.core.batcher.submit(PutTenant("default", TenantSettings(max_publish_rate=10)))
    node.settle()
    assert commit(node, filled(node, 30)) == 30
    node.step(2.2)
    assert commit(node, filled(node, 5)) == "rate-limited"
    node.step(0.4)
    assert commit(node, filled(node, 5)) == 5


def test_a_resent_commit_spends_the_rate_only_once(node):
    node.core.batcher.submit(PutTenant("default", TenantSettings(max_publish_rate=10)))
    node.settle()
    numbers = ProducerSequence(bytes(16), 0, 0, node.clock.wall_ms)
    for _ in range(2):
        node.gateway.transactions.commit(filled(node, 4), lambda _: None, numbers)
        node.settle()
    assert commit(node, filled(node, 6)) == 6


def test_a_refused_transaction_spends_none_of_the_rate(node):
    node.core.batcher.submit(PutTenant("default", TenantSettings(max_publish_rate=10)))
    node.core.batcher.submit(PutQueue("default", "a", QueueChanges(max_messages=10), True))
    node.settle()
    assert commit(node, filled(node, 1000)) == "queue-full"
    assert commit(node, filled(node, 10)) == 10


def test_one_tenant_s_overdraft_does_not_stop_another_s_small_transaction(node):
    node.core.memory.transactions.limit = 100_000
    other = node.gateway.transactions.begin(Login("other", "", "client", "anonymous", True))
    node.gateway.transactions.publish(other, [bytes(500_000)])
    assert (other.problem, commit(node, filled(node, 1))) == (None, 1)


def test_the_headers_that_one_entry_must_hold_are_bounded(node):
    header = envelope.encode_header(Header((("a", "x" * 60_000),)))
    for count, answer in (83, 83), (84, "transaction-too-large"):
        transaction = filled(node, 0)
        node.gateway.transactions.publish(transaction, [envelope.pack(b"t", header, b"")] * count)
        assert commit(node, transaction) == answer
