"""AMQP 0-9-1 clients that act at random and damage their frames, against a node in memory."""

from random import Random

from tests.support.amqp091_fuzzing import check_conversations

ANSWERS = {
    *(312, 403, 404, 405, 406, 501, 503, 504, 505, 540),
    *("basic.deliver", "basic.getok", "basic.ack", "basic.cancel", "basic.cancelok"),
    *("tx.commitok", "tx.rollbackok", "exchange.bindok", "queue.deleteok", "connection.closeok"),
}


def test_no_conversation_breaks_a_rule_or_leaves_anything_behind():
    answers = set()
    for seed in range(20):
        print("seed", seed)
        for socket in check_conversations(Random(seed).randbytes(3000)):
            answers |= {each.fields.get("reply_code", each.name) for each in socket.commands}
    assert not ANSWERS - answers
