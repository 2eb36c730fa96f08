"""Posts that arrive together share a command, and each still gets its own answer."""

import asyncio

from meshmq import envelope
from meshmq_node.gateway.security.login import Login
from meshmq_node.protocols.rest.publish_groups import PublishGroups
from meshmq_node.statemachine.commands import IdempotencyKey
from meshmq_node.transport import waiting
from tests.support.memory_node import MemoryNode

OPERATOR = Login("default", "", "till", is_operator=True)
TO_A, TO_NONE, TO_MISSING = (
    envelope.pack(topic, b"", b"x") for topic in (b"#P2P/QUE/a", b"t", b"#P2P/QUE/missing")
)


async def answers_to(node, posts):
    groups = PublishGroups(node.gateway)
    answers = [groups.publish(*post) for post in posts]
    await asyncio.sleep(0)
    node.settle()
    return [each.result() for each in answers]


def depth(node):
    return node.core.status.state.find_queue("default", "a").backlog.count


async def test_each_post_of_a_turn_gets_its_own_id_or_refusal():
    node = MemoryNode()
    messages = TO_A, TO_A, TO_MISSING, TO_NONE, TO_A
    posts = [(OPERATOR, packed, False, None) for packed in messages]
    *answers, unmatched = await answers_to(node, [*posts, (OPERATOR, TO_NONE, True, None)])
    assert (answers.pop(2).code, unmatched.code) == ("queue-not-found", "no-match")
    assert [each.queues for each in answers] == [1, 1, 0, 1]
    entries, ordinals = zip(*(each.id.rsplit("-", 1) for each in answers), strict=True)
    assert (len(set(entries)), ordinals, depth(node)) == (1, ("0", "1", "3", "4"), 3)


async def test_a_post_never_takes_the_rights_or_the_key_of_another():
    node, key = MemoryNode(), IdempotencyKey(bytes(16), bytes(8))
    stranger = Login("default", "", "till")
    posts = [(OPERATOR, None), (stranger, None), (OPERATOR, key), (OPERATOR, key), (OPERATOR, None)]
    first, refused, keyed, repeat, last = await answers_to(
        node, [(login, TO_A, False, each) for login, each in posts]
    )
    assert (refused.code, repeat) == ("not-authorized", keyed)
    assert len({first.id, keyed.id, last.id}) == depth(node) == 3


async def test_posts_that_the_site_answers_too_late_have_an_unknown_outcome(monkeypatch):
    monkeypatch.setattr(waiting, "ANSWER_S_MAX", 0.01)
    node = MemoryNode()
    groups = PublishGroups(node.gateway)
    answers = await asyncio.gather(*(groups.publish(OPERATOR, TO_A, False, None) for _ in range(2)))
    assert [each.code for each in answers] == ["outcome-unknown"] * 2
    node.settle()
    assert depth(node) == 2


async def test_large_posts_count_against_the_log_without_waiting_for_the_turn_to_end():
    node = MemoryNode()
    groups, large = PublishGroups(node.gateway), envelope.pack(b"t", b"", bytes(90_000))
    answers = [groups.publish(OPERATOR, large, False, None) for _ in range(2)]
    node.settle()
    assert all(each.result().id for each in answers)
